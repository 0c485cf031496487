//! The caches on the device: how much each slot holds, and how a slot goes back to an earlier length.

use std::sync::Arc;

use sublet_domain::{Bytes, Error};
use sublet_llama::{Context, Extent, Snapshot};

use super::internal;
use super::mtp::{Mtp, SavedHead};
use super::sequence::Sequence;

/// A state that cannot be cut back, saved at one length.
pub struct Checkpoint {
    length: usize,
    state: Snapshot,
    hidden: Option<Vec<f32>>,
}

/// How far a conversation has been read, and the lengths that it can go back to.
#[derive(Clone, Default)]
pub struct Bookmarks {
    /// The cells in the model's cache.
    pub read: usize,
    /// In order of length.
    checkpoints: Vec<Arc<Checkpoint>>,
}

impl Bookmarks {
    fn size(&self) -> Bytes {
        self.checkpoints.iter().map(|checkpoint| checkpoint.state.size()).sum()
    }
}

/// A slot's caches, in host memory.
pub struct SavedSlot {
    pub bookmarks: Bookmarks,
    target: Snapshot,
    head: Option<SavedHead>,
}

impl SavedSlot {
    pub fn size(&self) -> Bytes {
        self.bookmarks.size() + self.target.size() + self.head.as_ref().map_or(Bytes(0), SavedHead::size)
    }
}

/// The model's and the drafter's caches, which move together.
pub struct Caches {
    pub target: Context,
    pub mtp: Option<Mtp>,
    pub slots: Vec<Bookmarks>,
    /// The most checkpoints of a slot, or none if the model's cache can be cut anywhere.
    pub checkpoint_limit: Option<usize>,
}

impl Caches {
    pub fn new(target: Context, mtp: Option<Mtp>, slots: usize, checkpoints: usize) -> Self {
        let irreversible = target.model().is_recurrent() || target.model().has_sliding_window();
        Self {
            target,
            mtp,
            slots: vec![Bookmarks::default(); slots],
            checkpoint_limit: irreversible.then_some(checkpoints),
        }
    }

    /// The cells that all slots hold.
    pub fn used(&self) -> usize {
        self.slots.iter().map(|slot| slot.read).sum()
    }

    /// The longest length, up to `most`, that a conversation can go on from.
    pub fn resumable(&self, bookmarks: &Bookmarks, most: usize) -> usize {
        if most >= bookmarks.read || self.checkpoint_limit.is_none() {
            return most.min(bookmarks.read);
        }
        bookmarks.checkpoints.iter().map(|checkpoint| checkpoint.length).rfind(|&length| length <= most).unwrap_or(0)
    }

    /// Goes back to `length`, which is [`Self::resumable`]. After a failure the slot must be cleared.
    pub fn cut(&mut self, slot: usize, sequence: &Sequence, length: usize) -> Result<(), Error> {
        if length == 0 {
            self.clear(slot);
        }
        let bookmarks = &mut self.slots[slot];
        if length == bookmarks.read {
            return Ok(());
        }
        bookmarks.read = length;
        bookmarks.checkpoints.retain(|checkpoint| checkpoint.length <= length);
        let checkpoint = bookmarks.checkpoints.last();
        if let Some(checkpoint) = checkpoint {
            self.target.restore(slot, &checkpoint.state).map_err(internal)?;
        }
        self.target.cut(slot, sequence.position(length)).map_err(internal)?;
        let hidden = checkpoint.and_then(|checkpoint| checkpoint.hidden.as_deref());
        self.mtp.as_mut().map_or(Ok(()), |mtp| mtp.cut(slot, sequence, length, hidden))
    }

    pub fn clear(&mut self, slot: usize) {
        self.target.clear(slot);
        self.mtp.iter_mut().for_each(|mtp| mtp.clear(slot));
        self.slots[slot] = Bookmarks::default();
    }

    /// Saves a checkpoint where the slot stands.
    pub fn checkpoint(&mut self, slot: usize) -> Result<(), Error> {
        let Bookmarks { read, checkpoints } = &mut self.slots[slot];
        if checkpoints.len() >= self.checkpoint_limit.unwrap_or(0).max(1) {
            // The first follows the system prompt, which the next conversation is likely to share.
            checkpoints.remove(usize::from(checkpoints.len() > 1));
        }
        let state = self.target.snapshot(slot, Extent::Irreversible).map_err(internal)?;
        let hidden = self.mtp.as_ref().map(|mtp| mtp.last_hidden(slot).to_vec());
        checkpoints.push(Arc::new(Checkpoint { length: *read, state, hidden }));
        Ok(())
    }

    /// The size that [`Self::save`] would give.
    pub fn saved_size(&self, slot: usize) -> Bytes {
        let head = self.mtp.as_ref().map_or(Bytes(0), |mtp| mtp.saved_size(slot));
        self.slots[slot].size() + self.target.snapshot_size(slot, Extent::Whole) + head
    }

    /// Copies a slot to the host.
    pub fn save(&mut self, slot: usize) -> Result<SavedSlot, Error> {
        Ok(SavedSlot {
            bookmarks: self.slots[slot].clone(),
            target: self.target.snapshot(slot, Extent::Whole).map_err(internal)?,
            head: self.mtp.as_mut().map(|mtp| mtp.save(slot)).transpose()?,
        })
    }

    /// Fills an empty slot. After a failure it must be cleared.
    pub fn restore(&mut self, slot: usize, saved: &SavedSlot) -> Result<(), Error> {
        self.slots[slot] = saved.bookmarks.clone();
        self.target.restore(slot, &saved.target).map_err(internal)?;
        self.mtp.as_mut().zip(saved.head.as_ref()).map_or(Ok(()), |(mtp, head)| mtp.restore(slot, head))
    }
}
