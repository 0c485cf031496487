//! What a folder and shared memory have in common: a place for records, and one for their index.

use std::{fmt, io};

use rusqlite::{Connection, TransactionBehavior};

use crate::Result;
use crate::buffer::{Buffer, Buffers};
use crate::index::{Index, Spot};
use crate::record::Record;

/// A record takes whole blocks of a file system, or whole pages of memory.
pub const GRAIN: u64 = 4096;

/// What a transaction may do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// One at a time, also among processes. Records are written and deleted only within one.
    Write,
}

pub trait Medium: fmt::Display + Send + Sync {
    /// Runs `work` as one transaction. With nothing to read it may not be run.
    fn transact(&self, access: Access, work: &mut dyn FnMut(&Index<'_>) -> Result<()>) -> Result<()>;

    /// The start of a new record.
    fn place(&self, size: u64) -> u64;

    /// How much more it should take.
    fn room(&self) -> u64;

    fn write(&self, spot: Spot, record: &Record<'_>) -> io::Result<()>;

    fn read(&self, spot: Spot, buffers: &Buffers) -> Result<Vec<Buffer>>;

    fn delete(&self, spot: Spot);

    /// Makes the index and the records agree, after a kill.
    fn sweep(&self, _: &Index<'_>) -> Result<()> {
        Ok(())
    }
}

impl dyn Medium + '_ {
    /// The default if there is no index yet.
    pub fn query<T: Default>(&self, work: impl Fn(&Index<'_>) -> Result<T>) -> Result<T> {
        self.run(Access::Read, work)
    }

    pub fn change<T: Default>(&self, work: impl Fn(&Index<'_>) -> Result<T>) -> Result<T> {
        self.run(Access::Write, work)
    }

    fn run<T: Default>(&self, access: Access, work: impl Fn(&Index<'_>) -> Result<T>) -> Result<T> {
        let mut outcome = T::default();
        self.transact(access, &mut |index| work(index).map(|found| outcome = found))?;
        Ok(outcome)
    }
}

/// [`Medium::transact`] on an open database. The first that writes makes the tables, and sweeps.
pub fn transact(
    medium: &dyn Medium,
    connection: &mut Connection,
    access: Access,
    work: &mut dyn FnMut(&Index<'_>) -> Result<()>,
) -> Result<()> {
    let behavior = if access == Access::Write { TransactionBehavior::Immediate } else { TransactionBehavior::Deferred };
    let transaction = connection.transaction_with_behavior(behavior)?;
    let index = Index(&transaction);
    if !index.exists()? {
        if access == Access::Read {
            return Ok(());
        }
        index.create()?;
        medium.sweep(&index)?;
    }
    work(&index)?;
    Ok(transaction.commit()?)
}
