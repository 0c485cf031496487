//! One model's view of a folder or of shared memory. `write` and `load` have the two main paths.

use std::fmt;
use std::sync::Arc;

use sublet_domain::Bytes;
use sublet_scheduler::{Layout, Sequence};

use crate::Result;
use crate::folder::Folder;
use crate::index::Spot;
use crate::key::{BLOCK, Key, Prefixes};
use crate::medium::Medium;
use crate::memory::Memory;

/// The conversations of one model. The limit is for those of all models together.
pub struct Storage {
    pub(crate) medium: Arc<dyn Medium>,
    pub(crate) model: Key,
    pub(crate) layout: Layout,
    pub(crate) limit: Bytes,
}

impl Storage {
    /// In a folder.
    pub fn on_disk(folder: Folder, model: Key, layout: Layout, limit: Bytes) -> Self {
        Self::new(Arc::new(folder), model, layout, limit)
    }

    /// In shared memory.
    pub fn in_memory(memory: Arc<Memory>, model: Key, layout: Layout, limit: Bytes) -> Self {
        Self::new(memory, model, layout, limit)
    }

    fn new(medium: Arc<dyn Medium>, model: Key, layout: Layout, limit: Bytes) -> Self {
        assert!(!matches!(layout, Layout::Paged(pages) if pages.cells != BLOCK), "the format has other pages");
        Self { medium, model, layout, limit }
    }

    /// Whether its limit lets it take anything.
    pub fn has_room(&self) -> bool {
        self.limit > Bytes(0)
    }

    /// The room that the records of all models take.
    pub fn size(&self) -> Result<Bytes> {
        self.medium.query(|index| index.total().map(Bytes))
    }

    /// Checks the index, clears away what a kill has left, and keeps to a limit that has been lowered.
    pub fn tidy(&self) -> Result<()> {
        self.medium.change(|index| index.check().and_then(|()| self.medium.sweep(index)))?;
        self.trim(self.limit)
    }

    /// Evicts by least recent use, until no more than `size` is left.
    pub fn trim(&self, size: Bytes) -> Result<()> {
        self.medium.change(|index| index.evict(size.0, i64::MAX).map(|gone| self.delete(gone)))
    }

    /// Deletes a conversation and its earlier stages, but for what others need.
    pub fn erase(&self, sequence: &Sequence) -> Result<()> {
        let prefixes = Prefixes::new(self.model, sequence);
        self.medium.change(|index| {
            let keys = [index.prefixes_of(&prefixes)?, index.earlier_stages(&prefixes)?].concat();
            index.remove(keys).map(|gone| self.delete(gone))
        })
    }

    pub(crate) fn delete(&self, gone: Vec<Spot>) {
        gone.into_iter().for_each(|spot| self.medium.delete(spot));
    }
}

impl fmt::Display for Storage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.medium.fmt(out)
    }
}
