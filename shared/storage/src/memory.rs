//! Shared memory that outlives the decoder: one sparse file, which grows at its end and gets holes.
//!
//! The index is in the process. On closing it becomes the last record, and the file's first bytes point to that.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use rusqlite::{Connection, MAIN_DB};
use rustix::fs::{FallocateFlags, SealFlags};

use crate::Result;
use crate::buffer::{Buffer, Buffers};
use crate::index::{Index, Spot};
use crate::key::{Key, Kind};
use crate::medium::{self, Access, GRAIN, Medium};
use crate::record::{self, Record};

/// A memfd with the conversations of a model that has slept.
pub struct Memory {
    file: Arc<File>,
    index: Mutex<Connection>,
    end: AtomicU64,
}

fn index_key() -> Key {
    Key([0; 32]).record(Kind::Index)
}

impl Memory {
    /// With what its last user has left, if that has closed it.
    pub fn open(file: Arc<File>) -> Result<Self> {
        let (mut pointer, end) = ([0; 8], file.metadata()?.len());
        let start = file.read_exact_at(&mut pointer, 0).map_or(0, |()| u64::from_le_bytes(pointer));
        let left = record::read(&file, &mut (start..end), index_key(), &Buffers::default()).unwrap_or_default();
        let mut index = Connection::open_in_memory()?;
        match left.first() {
            Some(left) => {
                index.deserialize_read_exact(MAIN_DB, &left[..], left.len(), false)?;
                // After a crash the index would be out of date.
                file.write_all_at(&[0; 8], 0)?;
                file.set_len(start)?;
            }
            None => file.set_len(0)?,
        }
        let end = if left.is_empty() { GRAIN } else { start };
        Ok(Self { file, index: Mutex::new(index), end: end.into() })
    }

    /// Whether anything will come back for it. Its holder says otherwise by sealing it.
    pub fn is_wanted(&self) -> bool {
        rustix::fs::fcntl_get_seals(&*self.file).is_ok_and(|seals| !seals.contains(SealFlags::GROW))
    }

    /// Leaves the index for the next user.
    pub fn close(&self) -> Result<()> {
        let mut connection = self.connection();
        if !Index(&connection).exists()? {
            return Ok(());
        }
        let index = connection.serialize(MAIN_DB)?;
        let record = Record { key: index_key(), parts: vec![&index[..]] };
        let start = self.place(record.size().next_multiple_of(GRAIN));
        record.write(&self.file, start)?;
        Ok(self.file.write_all_at(&start.to_le_bytes(), 0)?)
    }

    fn connection(&self) -> MutexGuard<'_, Connection> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Medium for Memory {
    fn transact(&self, access: Access, work: &mut dyn FnMut(&Index<'_>) -> Result<()>) -> Result<()> {
        medium::transact(self, &mut self.connection(), access, work)
    }

    fn place(&self, size: u64) -> u64 {
        self.end.fetch_add(size, Ordering::Relaxed)
    }

    fn room(&self) -> u64 {
        u64::MAX
    }

    fn write(&self, spot: Spot, record: &Record<'_>) -> io::Result<()> {
        record.write(&self.file, spot.start)
    }

    fn read(&self, spot: Spot, buffers: &Buffers) -> Result<Vec<Buffer>> {
        record::read(&self.file, &mut (spot.start..spot.start + spot.size), spot.key, buffers)
    }

    fn delete(&self, spot: Spot) {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if let Err(error) = rustix::fs::fallocate(&*self.file, hole, spot.start, spot.size) {
            tracing::debug!("{self} cannot give memory back: {error}");
        }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("the cache in host memory")
    }
}
