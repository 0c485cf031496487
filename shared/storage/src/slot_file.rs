//! A slot under a name: one file with its manifest, and then its records in the order in which they are loaded.

use std::fs::{self, File, OpenOptions};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::SystemTime;

use rustix::fs::OFlags;
use sublet_domain::Bytes;
use sublet_scheduler::{Conversation, Layout, Piece, Sequence};

use crate::buffer::Buffers;
use crate::folder::{self, Folder, HOME};
use crate::key::{BLOCK, Key, Kind, Prefixes};
use crate::load::{Sink, saved};
use crate::manifest::Manifest;
use crate::record::{self, Record};
use crate::storage::Storage;
use crate::write::{PageSource, batches, checkpoint};
use crate::{Error, Result};

/// How llama-server's saved slots begin.
const LLAMA_MAGIC: &[u8] = b"qsgg";

/// The name of a file directly in the folder.
#[derive(Clone, Debug)]
pub struct FileName(String);

impl FileName {
    /// Refuses a path, and what some file system takes for one.
    pub fn new(name: String) -> Result<Self> {
        let is_forbidden = |letter: char| letter.is_control() || r#"/\:*?"<>|"#.contains(letter);
        Err(Error::Name(if name.is_empty() || name.len() > 255 {
            "must have 1 to 255 bytes"
        } else if name.contains(is_forbidden) || name.contains("..") {
            r#"must have no control character, no two dots in a row, and none of /\:*?"<>|"#
        } else if name.starts_with(' ') || name.ends_with([' ', '.']) {
            "must not start with a space, or end with a space or a dot"
        } else if name.eq_ignore_ascii_case(HOME) {
            "is that of the cache's own folder"
        } else {
            return Ok(Self(name));
        }))
    }
}

/// The folder may hold other things, such as the model, which no caller may replace.
fn check_replaceable(path: &Path) -> Result<()> {
    // If it cannot be looked at, it cannot be replaced either.
    let Ok(status) = path.symlink_metadata() else { return Ok(()) };
    let mut start = Vec::new();
    if status.is_file() {
        File::open(path)?.take(record::MAGIC.len() as u64).read_to_end(&mut start)?;
    }
    let is_slot = status.is_file() && (record::MAGIC.starts_with(&start) || start.starts_with(LLAMA_MAGIC));
    is_slot.then_some(()).ok_or(Error::Name("is taken by something that is not a saved slot"))
}

/// A named file whose manifest has been read.
pub struct SlotFile {
    file: File,
    manifest: Manifest,
    /// Its records after the manifest.
    rest: Range<u64>,
    model: Key,
    layout: Layout,
}

impl Storage {
    /// Writes a conversation under a name in `folder`, and gives the file's size. An earlier slot stays until this one is
    /// whole and on the disk, and anything else of that name is left alone.
    pub fn save_file<P: AsRef<[u8]>>(
        &self,
        (folder, name): (&Folder, &FileName),
        conversation: &Conversation<Vec<P>>,
        pages: PageSource<'_, P>,
    ) -> Result<Bytes> {
        let path = folder.path().join(&name.0);
        check_replaceable(&path)?;
        let moment = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let partial = folder.partial().join(format!("{}-{moment}", std::process::id()));
        let file = folder::create(&partial)?;
        let written = self.fill(&file, conversation, pages).and_then(|size| {
            file.sync_all()?;
            fs::rename(&partial, &path)?;
            Ok(size)
        });
        written.inspect_err(|_| drop(fs::remove_file(&partial)))
    }

    fn fill<P: AsRef<[u8]>>(
        &self,
        file: &File,
        conversation: &Conversation<Vec<P>>,
        pages: PageSource<'_, P>,
    ) -> Result<Bytes> {
        let (prefixes, mut size, mut done) = (Prefixes::new(self.model, &conversation.sequence), 0, 0);
        let mut append = |record: Record<'_>| record.write(file, size).map(|()| size += record.size());
        append(Record::new(self.model.record(Kind::SlotFile), [&Manifest::encode(conversation)]))?;
        for saved in &conversation.checkpoints {
            if let Layout::Paged(sizes) = self.layout {
                for batch in batches(done..saved.place.length / BLOCK, sizes.page_size) {
                    let copies = pages(batch.clone()).ok_or(Error::Gone)?;
                    batch.zip(&copies).try_for_each(|(page, copy)| append(Record::new(prefixes.page(page), [copy])))?;
                }
                done = saved.place.length / BLOCK;
            }
            append(checkpoint(&prefixes, saved))?;
        }
        if let Some(whole) = &conversation.whole {
            append(Record::new(prefixes.at(conversation.sequence.len()).record(Kind::Whole), whole))?;
        }
        Ok(Bytes(size))
    }

    /// Opens a file that this model has saved. A link is not followed, since it could lead out of the folder.
    pub fn open_file(&self, (folder, name): (&Folder, &FileName)) -> Result<SlotFile> {
        let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
        let file = OpenOptions::new().read(true).custom_flags(flags).open(folder.path().join(&name.0))?;
        let (key, mut rest) = (self.model.record(Kind::SlotFile), 0..file.metadata()?.len());
        let manifest = Manifest::decode(&record::read(&file, &mut rest, key, &Buffers::default())?)?;
        Ok(SlotFile { file, manifest, rest, model: self.model, layout: self.layout })
    }
}

impl SlotFile {
    /// Its cells.
    pub fn sequence(&self) -> &Sequence {
        &self.manifest.sequence
    }

    /// Its size.
    pub fn size(&self) -> Bytes {
        Bytes(self.rest.end)
    }

    /// Hands on all of it, for as long as it is wanted.
    pub fn load(&self, sink: Sink<'_>) -> Result<()> {
        let (prefixes, buffers) = (Prefixes::new(self.model, self.sequence()), Buffers::default());
        let (mut rest, mut done, mut checkpoints) = (self.rest.clone(), 0, Vec::new());
        let mut next = |key| record::read(&self.file, &mut rest, key, &buffers);
        let send = |piece| if sink(piece) { Ok(()) } else { Err(Error::Gone) };
        for &place in &self.manifest.checkpoints {
            let key = prefixes.at(place.length).record(Kind::Checkpoint);
            let Layout::Paged(sizes) = self.layout else {
                checkpoints.push(saved(place, next(key)?, self.layout)?);
                continue;
            };
            for batch in batches(done..place.length / BLOCK, sizes.page_size) {
                let copies = batch.clone().map(|page| next(prefixes.page(page))).collect::<Result<_>>()?;
                send(Piece::Pages { first: batch.start, copies })?;
            }
            done = place.length / BLOCK;
            send(Piece::Checkpoint(saved(place, next(key)?, self.layout)?))?;
        }
        if let (Layout::Unified { .. }, held @ 1..) = (self.layout, self.sequence().len()) {
            let copy = next(prefixes.at(held).record(Kind::Whole))?;
            send(Piece::Whole { copy, held, length: held, checkpoints })?;
        }
        Ok(())
    }
}
