//! The model's files on this machine.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sublet_llama::Gguf;
use sublet_sockets::Socket;
use tokio::task::spawn_blocking;

use crate::flags::Flags;
use crate::hub::Bundle;
use crate::{Error, hub};

/// A stamp covers this many stretches of a file, evenly spread from its start to its end, of this many bytes.
const SAMPLES: u64 = 16;
const SAMPLE_BYTES: u64 = 64 << 10;
/// How often the mapped files are looked at.
const WATCH_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Files {
    pub model: PathBuf,
    pub shards: Vec<PathBuf>,
    pub mmproj: Option<PathBuf>,
    pub draft: Option<PathBuf>,
    /// Every file that a service loads, as it was at the start.
    stamps: Vec<(Kind, PathBuf, Stamp)>,
}

/// What tells a file from another without reading it all. Inodes do not last on exFAT or FUSE, and two files can have
/// the same time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Stamp {
    modified: (i64, i64),
    /// A hash of its length and of samples.
    content: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    Model,
    Shard,
    Mmproj,
    Draft,
    Adapter,
}

impl Files {
    /// The files that the flags name, downloaded if need be.
    pub fn find(Flags { source: flags, drafting, adapters, embedding, .. }: &Flags) -> Result<Self, Error> {
        let mut stamps = Vec::new();
        let mut note = |kind: Kind, path: &Path| {
            let others = path.to_str().map(hub::parts).into_iter().flatten().map(PathBuf::from);
            for part in [path.to_owned()].into_iter().chain(others.filter(|part| part != path && part.exists())) {
                let stamp = kind.stamp(&part)?;
                stamps.push((kind, part, stamp));
            }
            Ok::<_, Error>(())
        };
        drafting.draft_file().into_iter().try_for_each(|path| note(Kind::Draft, path))?;
        adapters.all().iter().try_for_each(|adapter| note(Kind::Adapter, adapter.path.as_ref()))?;
        let Bundle { model, mmproj, table, head } = match (&flags.model, &flags.hf_repo) {
            (Some(model), None) => Bundle { model: model.clone(), ..Bundle::default() },
            (None, Some(reference)) => hub::fetch(reference, flags, drafting.wants_head_file())?,
            (Some(_), Some(_)) => return Err(Error::Flags("both --model and --hf-repo are set; keep one".into())),
            (None, None) => {
                return Err(Error::Flags("no model: give --model FILE or -hf USER/REPO; see --help".into()));
            }
        };
        let mmproj = flags.mmproj.clone().or(mmproj).filter(|_| flags.mmproj_auto);
        note(Kind::Model, &model)?;
        mmproj.iter().try_for_each(|path| note(Kind::Mmproj, path))?;
        head.iter().try_for_each(|path| note(Kind::Draft, path))?;
        let (shards, draft) = ([&flags.shard[..], &table[..]].concat(), drafting.draft_file().cloned().or(head));
        shards.iter().try_for_each(|path| note(Kind::Shard, path))?;
        if embedding.config().are_scores() {
            check_reranker(&model, &shards)?;
        }
        Ok(Self { model, shards, mmproj, draft, stamps })
    }

    /// Each file, with the flag that names it and the hash of its samples.
    pub fn all(&self) -> Vec<(&'static str, PathBuf, String)> {
        self.stamps.iter().map(|(kind, path, stamp)| (kind.flag(), path.clone(), stamp.content.clone())).collect()
    }

    /// A text that differs for any other files. An edit may miss the samples and put the file's time back, but it cannot
    /// set the time of the inode's last change.
    pub fn stamps(&self) -> String {
        let changed = |path: &Path| path.metadata().map(|status| (status.ctime(), status.ctime_nsec())).ok();
        format!(
            "{:?}",
            Vec::from_iter(self.stamps.iter().map(|(kind, path, stamp)| (kind, path, stamp, changed(path))))
        )
    }

    /// Fails unless the files that `services` load are those that the plan was made for.
    pub fn check_unchanged(&self, services: &[Socket]) -> Result<(), Error> {
        for (kind, path, stamp) in &self.stamps {
            if kind.readers().iter().any(|reader| services.contains(reader)) && kind.stamp(path)? != *stamp {
                return Err(Error::Changed { flag: kind.flag(), path: path.clone() });
            }
        }
        Ok(())
    }

    /// Ends when a file that the decoder maps has been written to, as by `cp`: its weights would change under it.
    /// Another file that is renamed over it does no harm, since the old one stays mapped.
    pub async fn overwritten(&self) -> Error {
        let mapped = self.stamps.iter().filter(|(kind, ..)| matches!(kind, Kind::Model | Kind::Shard | Kind::Draft));
        // If one cannot be opened, the decoder says so.
        let open =
            mapped.filter_map(|(kind, path, stamp)| Some((*kind, path.clone(), stamp.clone(), File::open(path).ok()?)));
        let open = Arc::new(open.collect::<Vec<_>>());
        loop {
            tokio::time::sleep(WATCH_PERIOD).await;
            let open = Arc::clone(&open);
            let look = move || {
                let (kind, path, ..) = open.iter().find(|(_, _, stamp, file)| stamp.is_outdated(file))?;
                Some(Error::Changed { flag: kind.flag(), path: path.clone() })
            };
            if let Ok(Some(error)) = spawn_blocking(look).await {
                return error;
            }
        }
    }
}

/// Without a classification head, llama.cpp would take the first value of a hidden state for the score.
fn check_reranker(model: &Path, shards: &[PathBuf]) -> Result<(), Error> {
    if Gguf::open(model, shards)?.tensors().keys().any(|name| name.starts_with("cls.")) {
        return Ok(());
    }
    Err(Error::Flags(format!("--reranking needs a reranker, and {} has no classification head", model.display())))
}

impl Kind {
    fn flag(self) -> &'static str {
        match self {
            Self::Model => "--model",
            Self::Shard => "--ple",
            Self::Mmproj => "--mmproj",
            Self::Draft => "--model-draft",
            Self::Adapter => "--lora",
        }
    }

    fn readers(self) -> &'static [Socket] {
        match self {
            Self::Model => &[Socket::Decoder, Socket::Encoder],
            Self::Mmproj => &[Socket::Encoder],
            Self::Shard | Self::Draft | Self::Adapter => &[Socket::Decoder],
        }
    }

    fn stamp(self, path: &Path) -> Result<Stamp, Error> {
        let stamp = File::open(path).and_then(|file| Stamp::of(&file));
        stamp.map_err(|cause| Error::File { flag: self.flag(), path: path.into(), cause })
    }
}

impl Stamp {
    /// This also catches a saved error page, before anything is started.
    fn of(file: &File) -> io::Result<Self> {
        let status = file.metadata()?;
        let mut hash = blake3::Hasher::new();
        hash.update(&status.len().to_le_bytes());
        let mut sample = vec![0; SAMPLE_BYTES.min(status.len()) as usize];
        for index in 0..SAMPLES {
            file.read_exact_at(&mut sample, status.len().saturating_sub(SAMPLE_BYTES) * index / (SAMPLES - 1))?;
            if index == 0 && !sample.starts_with(b"GGUF") {
                return Err(io::Error::other("it is not a GGUF file"));
            }
            hash.update(&sample);
        }
        Ok(Self { modified: (status.mtime(), status.mtime_nsec()), content: hash.finalize().to_string() })
    }

    /// Whether the open file has other content by now. `touch` alone does not count.
    fn is_outdated(&self, file: &File) -> bool {
        let is_newer = file.metadata().is_ok_and(|status| (status.mtime(), status.mtime_nsec()) != self.modified);
        is_newer && !Self::of(file).is_ok_and(|now| now.content == self.content)
    }
}
