//! The hash of a model's file. It covers every byte, so the folder remembers it for as long as the file is untouched.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Instant;
use std::{io, thread};

use crate::folder::Folder;
use crate::key::Key;
use crate::medium::Medium;
use crate::{Error, Result};

/// A file's hash is that of the hashes of its stretches of this size, so that threads can share the work.
const STRETCH: u64 = 64 << 20;
const THREADS: u64 = 8;

/// What any change to a file changes. No call can set the time of its inode's last change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stamp(String);

impl Stamp {
    /// That of the file which has this path now.
    pub fn of(path: &Path) -> io::Result<Self> {
        path.metadata().map(|status| Self::from_status(&status))
    }

    fn from_status(status: &Metadata) -> Self {
        let times = [status.mtime(), status.mtime_nsec(), status.ctime(), status.ctime_nsec()];
        Self(format!("{} {} {times:?}", status.ino(), status.len()))
    }
}

impl Folder {
    /// The hash of a file, if it still has the stamp that it had before it was loaded. `samples` stands for some of its
    /// bytes: in two read-only images with fixed times, different files can have one stamp.
    pub fn hash_of(&self, path: &Path, loaded: &Stamp, samples: &str) -> Result<Key> {
        let known_as = format!("{} {samples}", loaded.0);
        let (file, medium) = (File::open(path)?, self as &dyn Medium);
        let check = || (Stamp::from_status(&file.metadata()?) == *loaded).then_some(()).ok_or(Error::Changed);
        check()?;
        // An index that fails only costs time here, and is logged when a conversation needs it.
        if let Ok(Some(hash)) = medium.query(|index| index.file_hash(&known_as)) {
            return Ok(hash);
        }
        let began = Instant::now();
        let hash = hash(&file)?;
        check()?;
        tracing::info!("hashed {} for {self} in {:.1?}", path.display(), began.elapsed());
        let _ = medium.change(|index| index.set_file_hash(&known_as, hash));
        Ok(hash)
    }
}

fn hash(file: &File) -> io::Result<Key> {
    let size = file.metadata()?.len();
    let (count, mut hasher) = (size.div_ceil(STRETCH), blake3::Hasher::new());
    let share = |first: u64| {
        let mut buffer = vec![0; 1 << 20];
        let stretches = first..count.min(first + count.div_ceil(THREADS));
        let hashes = stretches.map(|stretch| {
            let (mut hasher, end) = (blake3::Hasher::new(), size.min((stretch + 1) * STRETCH));
            for start in (stretch * STRETCH..end).step_by(1 << 20) {
                let part = &mut buffer[..(end - start).min(1 << 20) as usize];
                file.read_exact_at(part, start)?;
                hasher.update(part);
            }
            Ok(<[u8; 32]>::from(hasher.finalize()))
        });
        hashes.collect::<io::Result<Vec<_>>>()
    };
    thread::scope(|scope| {
        let firsts = (0..count).step_by(count.div_ceil(THREADS).max(1) as usize);
        let spawn = |first| thread::Builder::new().spawn_scoped(scope, move || share(first));
        for worker in firsts.map(spawn).collect::<io::Result<Vec<_>>>()? {
            hasher.update(worker.join().map_err(|_| io::Error::other("hashing has failed"))??.as_flattened());
        }
        Ok(Key(hasher.finalize().into()))
    })
}
