//! The places where conversations outlive the process, and what a stored one must have in common with this decoder.

use std::io;
use std::sync::Arc;

use sublet_domain::{Error, TokenCount};
use sublet_llama::{CacheType, CacheTypes, RopeSettings, Snapshot};
use sublet_scheduler::Layout;
use sublet_storage::{FileName, Folder, Key, Memory, SlotFile, Stamp, Storage};

use crate::config::{Config, StorageConfig};
use crate::models::Models;

/// Raise it when the own runner gives the bytes of a page or a state another meaning. `tests/test_disk_cache.py` notices.
const OWN_LAYOUT: u32 = 1;

/// Those of the files of a [`StorageConfig`], from before they were loaded.
pub type Stamps = Vec<io::Result<Stamp>>;

pub fn stamps(config: &StorageConfig) -> Stamps {
    config.files.iter().filter(|_| config.folder.is_some()).map(|(_, path, _)| Stamp::of(path)).collect()
}

pub struct Tiers {
    /// What the launcher keeps while the model sleeps.
    pub memory: Option<(Arc<Memory>, Storage)>,
    pub disk: Option<(Folder, Storage)>,
    /// Whether an earlier decoder has left anything in memory.
    pub has_slept: bool,
    was_given_folder: bool,
}

/// All that the bytes of the cache depend on, but for the files.
fn settings(config: &Config, models: &Models, layout: Layout, has_head: bool) -> String {
    let name = |kind: CacheType| CacheType::NAMES.iter().find(|known| known.1 == kind).map_or("", |known| known.0);
    let types = |types: CacheTypes| format!("{} {}", name(types.keys), name(types.values));
    let model = &config.model;
    let runner = match layout {
        Layout::Paged(pages) => format!("own {OWN_LAYOUT} {} {}", pages.page_size.0, pages.state_size.0),
        Layout::Unified { .. } => {
            let rope = if models.text.is_extended_by(config.sizes.context) { " long" } else { "" };
            // Without flash attention the values are transposed.
            format!("stock {} {:?}{rope}", Snapshot::format(), model.flash_attention)
        }
    };
    // The layers on the host have a part of each page and state to themselves.
    let layers = model.weights.gpu_layers.map_or("all".into(), |count| count.to_string());
    let device = if models.text.backend().is_gpu() { format!("gpu {layers}") } else { "cpu".into() };
    let head = if has_head { types(model.draft_cache) } else { "none".into() };
    let (cache, vision) = (types(model.cache), &config.storage.vision);
    let rope = model.weights.rope;
    let rope = if rope == RopeSettings::default() { String::new() } else { format!("{rope:?}\n") };
    format!("runner {runner}\ndevice {device}\ncache {cache}\nhead {head}\nvision {vision}\n{rope}")
}

impl Tiers {
    /// One that cannot be opened is logged and left out.
    pub fn open(config: &Config, models: &Models, layout: Layout, has_head: bool, stamps: Stamps) -> Self {
        let (storage, settings) = (&config.storage, settings(config, models, layout, has_head));
        let memory = storage.memory.clone().and_then(|file| {
            let memory = Memory::open(file).inspect_err(|error| tracing::warn!("sleep will drop the cache: {error}"));
            let (memory, model) = (Arc::new(memory.ok()?), Key::of_model(&format!("{settings}{}", storage.stamps)));
            Some((Arc::clone(&memory), Storage::in_memory(memory, model, layout, config.engine.cache_ram)))
        });
        let disk = storage.folder.clone().map(Folder::new).and_then(|folder| {
            let mut description = settings.clone();
            for ((flag, path, samples), stamp) in storage.files.iter().zip(stamps) {
                let hash = stamp.map_err(Into::into).and_then(|stamp| folder.hash_of(path, &stamp, samples));
                let hash =
                    hash.inspect_err(|error| tracing::warn!("{folder} is not used: {}: {error}", path.display()));
                description += &format!("{flag} {}\n", hash.ok()?);
            }
            Some((folder.clone(), Storage::on_disk(folder, Key::of_model(&description), layout, storage.limit)))
        });
        let has_slept = memory.as_ref().is_some_and(|(_, storage)| storage.size().is_ok_and(|size| size.0 > 0));
        Self { memory, disk, has_slept, was_given_folder: storage.folder.is_some() }
    }

    /// Those that may have a prefix, the faster first.
    pub fn readable(&self) -> impl Iterator<Item = &Storage> {
        let memory = self.memory.iter().filter(|_| self.has_slept).map(|(_, storage)| storage);
        memory.chain(self.disk.iter().map(|(_, storage)| storage))
    }

    /// The cache on disk, unless the folder is only for named files.
    pub fn shelf(&self) -> Option<&Storage> {
        self.disk.as_ref().map(|(_, storage)| storage).filter(|storage| storage.has_room())
    }

    /// The memory, unless it may take nothing or nothing will wake the model.
    pub fn bed(&self) -> Option<&(Arc<Memory>, Storage)> {
        self.memory.as_ref().filter(|(memory, storage)| storage.has_room() && memory.is_wanted())
    }

    /// Whether a decoder that stops now has anywhere to put its conversations.
    pub fn keeps_anything(&self) -> bool {
        self.shelf().is_some() || self.bed().is_some()
    }

    pub fn folder(&self) -> Result<&(Folder, Storage), Error> {
        self.disk.as_ref().ok_or_else(|| match self.was_given_folder {
            true => Error::Unavailable("--slot-save-path is not in use; the log says why".into()),
            false => Error::Unsupported("saving, restoring and erasing slots needs --slot-save-path".into()),
        })
    }

    /// A saved slot that fits the context.
    pub fn open_file(&self, name: &FileName, context: TokenCount) -> Result<SlotFile, Error> {
        let (folder, storage) = self.folder()?;
        let file = storage.open_file((folder, name)).map_err(cannot_restore)?;
        match file.sequence().len() {
            length if length > context.get() => {
                Err(cannot_restore(format!("it has {length} tokens, and the context holds {context}")))
            }
            _ => Ok(file),
        }
    }
}

pub fn cannot_restore(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("cannot restore the slot from that file: {cause}"))
}
