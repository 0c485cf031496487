//! The folder: a file for each record, and the index. Several servers may share it.
//!
//! Nothing stays open between two transactions, so a folder that is deleted or replaced is simply found that way.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fmt, io};

use rusqlite::{Connection, OpenFlags};

use crate::Result;
use crate::buffer::{Buffer, Buffers};
use crate::index::{Index, Spot};
use crate::key::Key;
use crate::medium::{self, Access, Medium};
use crate::record::{self, Record};

/// All but the named files lie in here. Another version of the format will have another.
pub const HOME: &str = "sublet-cache-1";
const INDEX: &str = "index.sqlite";
/// How long to wait for another writer. A request waits for a reader, so that gives up sooner.
const WRITER_PATIENCE: Duration = Duration::from_secs(20);
const READER_PATIENCE: Duration = Duration::from_secs(2);
/// This much of the disk is left free, or a twentieth if that is less.
const RESERVE: u64 = 2 << 30;
/// A named file that has been half written for this long has lost its writer.
const ABANDONED: Duration = Duration::from_secs(3600);

/// The folder that `--slot-save-path` names.
#[derive(Clone, Debug)]
pub struct Folder {
    path: PathBuf,
    /// Whether the index was there at the last look.
    was_there: Arc<AtomicBool>,
}

/// A new file that only its owner can read, in folders of the same kind.
pub fn create(path: &Path) -> io::Result<File> {
    let open = || OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    open().or_else(|error| match path.parent() {
        Some(parent) if error.kind() == io::ErrorKind::NotFound => {
            DirBuilder::new().recursive(true).mode(0o700).create(parent).and_then(|()| open())
        }
        _ => Err(error),
    })
}

fn list(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Folder {
    /// It is made when the first thing is written.
    pub fn new(path: PathBuf) -> Self {
        Self { path, was_there: Arc::default() }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Where named files are written before they get their names.
    pub(crate) fn partial(&self) -> PathBuf {
        self.path.join(HOME).join("partial")
    }

    fn records(&self) -> PathBuf {
        self.path.join(HOME).join("records")
    }

    fn file(&self, key: Key) -> PathBuf {
        let name = key.to_string();
        self.records().join(&name[..2]).join(name)
    }

    fn attempt(&self, index: &Path, access: Access, work: &mut dyn FnMut(&Index<'_>) -> Result<()>) -> Result<()> {
        let is_there = index.exists();
        if self.was_there.swap(is_there, Ordering::Relaxed) && !is_there {
            tracing::warn!("{self} has vanished");
        }
        if !is_there {
            match access {
                Access::Read => return Ok(()),
                // SQLite would let others read it.
                Access::Write => match create(index) {
                    Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error.into()),
                    _ => {}
                },
            }
        }
        let mut connection = Connection::open_with_flags(index, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection.busy_timeout(if access == Access::Write { WRITER_PATIENCE } else { READER_PATIENCE })?;
        // A power cut may then cost the cache, but no request ever waits for the disk to confirm a write.
        connection.pragma_update(None, "synchronous", "OFF")?;
        medium::transact(self, &mut connection, access, work)
    }
}

impl Medium for Folder {
    fn transact(&self, access: Access, work: &mut dyn FnMut(&Index<'_>) -> Result<()>) -> Result<()> {
        let index = self.path.join(HOME).join(INDEX);
        match self.attempt(&index, access, work) {
            Err(error) if error.is_bad_index() => {
                tracing::warn!("{self} starts again from nothing: {error}");
                self.was_there.store(false, Ordering::Relaxed);
                fs::remove_file(&index)?;
                self.attempt(&index, access, work)
            }
            outcome => outcome,
        }
    }

    fn place(&self, _: u64) -> u64 {
        0
    }

    fn room(&self) -> u64 {
        rustix::fs::statvfs(&self.path).map_or(u64::MAX, |disk| {
            (disk.f_bavail * disk.f_frsize).saturating_sub(RESERVE.min(disk.f_blocks * disk.f_frsize / 20))
        })
    }

    fn write(&self, spot: Spot, record: &Record<'_>) -> io::Result<()> {
        // A server that was killed may have left it.
        self.delete(spot);
        record.write(&create(&self.file(spot.key))?, 0)
    }

    fn read(&self, spot: Spot, buffers: &Buffers) -> Result<Vec<Buffer>> {
        let file = File::open(self.file(spot.key))?;
        record::read(&file, &mut (0..file.metadata()?.len()), spot.key, buffers)
    }

    fn delete(&self, spot: Spot) {
        // If it stays, the next sweep finds it.
        let _ = fs::remove_file(self.file(spot.key));
    }

    fn sweep(&self, index: &Index<'_>) -> Result<()> {
        let mut missing: HashSet<_> = index.keys()?.into_iter().collect();
        for file in list(&self.records()).flat_map(|fan| list(&fan)) {
            let key = file.file_name().and_then(|name| Key::from_hex(name.to_str()?));
            if key.is_some_and(|key| !missing.remove(&key)) {
                fs::remove_file(file)?;
            }
        }
        if !missing.is_empty() {
            tracing::warn!("{self} has lost {} files, and drops what needed them", missing.len());
            index.remove(missing)?.into_iter().for_each(|spot| self.delete(spot));
        }
        let age = |file: &PathBuf| file.metadata().and_then(|status| status.modified()).ok()?.elapsed().ok();
        Ok(list(&self.partial()).filter(|file| age(file) > Some(ABANDONED)).try_for_each(fs::remove_file)?)
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the cache in {}", self.path.display())
    }
}
