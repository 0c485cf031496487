//! The caches on the device: how much each slot holds, and how a slot goes back to an earlier length.

use std::sync::Arc;

use sublet_domain::{Bytes, DrafterKind, Error};
use sublet_llama::{Context, Extent, Snapshot};

use super::drafter::{Drafter, Saved};
use super::internal;
use super::sequence::Sequence;

/// Some extent of a slot's caches, in host memory.
struct Copies {
    target: Snapshot,
    /// In the order of [`Caches::drafters`].
    drafters: Vec<Saved>,
}

impl Copies {
    fn size(&self) -> Bytes {
        self.target.size() + self.drafters.iter().map(Saved::size).sum()
    }
}

/// A state that cannot be cut back, saved at one length.
pub struct Checkpoint {
    length: usize,
    state: Copies,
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
    state: Copies,
}

impl SavedSlot {
    pub fn size(&self) -> Bytes {
        self.bookmarks.size() + self.state.size()
    }
}

/// The model's and the drafters' caches, which move together.
pub struct Caches {
    pub target: Context,
    pub drafters: Vec<Box<dyn Drafter>>,
    pub slots: Vec<Bookmarks>,
    /// The most checkpoints of a slot, or none if the model's cache can be cut anywhere.
    pub checkpoint_limit: Option<usize>,
}

impl Caches {
    pub fn new(target: Context, drafters: Vec<Box<dyn Drafter>>, slots: usize, checkpoints: usize) -> Self {
        let irreversible = target.model().is_irreversible();
        Self {
            target,
            drafters,
            slots: vec![Bookmarks::default(); slots],
            checkpoint_limit: irreversible.then_some(checkpoints),
        }
    }

    /// Whether a drafter needs the model's hidden states.
    pub fn has_head(&self) -> bool {
        self.drafters.iter().any(|drafter| drafter.kind() == DrafterKind::Head)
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
            self.target.restore(slot, &checkpoint.state.target).map_err(internal)?;
        }
        self.target.cut(slot, sequence.position(length)).map_err(internal)?;
        self.drafters.iter_mut().enumerate().try_for_each(|(index, drafter)| {
            drafter.cut(slot, sequence, length, checkpoint.map(|checkpoint| &checkpoint.state.drafters[index]))
        })
    }

    pub fn clear(&mut self, slot: usize) {
        self.target.clear(slot);
        self.drafters.iter_mut().for_each(|drafter| drafter.clear(slot));
        self.slots[slot] = Bookmarks::default();
    }

    /// Saves a checkpoint where the slot stands.
    pub fn checkpoint(&mut self, slot: usize) -> Result<(), Error> {
        let state = self.copy(slot, Extent::Irreversible)?;
        let Bookmarks { read, checkpoints } = &mut self.slots[slot];
        if checkpoints.len() >= self.checkpoint_limit.unwrap_or(0).max(1) {
            // The first follows the system prompt, which the next conversation is likely to share.
            checkpoints.remove(usize::from(checkpoints.len() > 1));
        }
        checkpoints.push(Arc::new(Checkpoint { length: *read, state }));
        Ok(())
    }

    fn copy(&mut self, slot: usize, extent: Extent) -> Result<Copies, Error> {
        Ok(Copies {
            target: self.target.snapshot(slot, extent).map_err(internal)?,
            drafters: self.drafters.iter_mut().map(|drafter| drafter.save(slot, extent)).collect::<Result<_, _>>()?,
        })
    }

    /// The size that [`Self::save`] would give.
    pub fn saved_size(&self, slot: usize) -> Bytes {
        let drafters = self.drafters.iter().map(|drafter| drafter.saved_size(slot)).sum();
        self.slots[slot].size() + self.target.snapshot_size(slot, Extent::Whole) + drafters
    }

    /// Copies a slot to the host.
    pub fn save(&mut self, slot: usize) -> Result<SavedSlot, Error> {
        Ok(SavedSlot { bookmarks: self.slots[slot].clone(), state: self.copy(slot, Extent::Whole)? })
    }

    /// Fills an empty slot. After a failure it must be cleared.
    pub fn restore(&mut self, slot: usize, saved: &SavedSlot) -> Result<(), Error> {
        self.slots[slot] = saved.bookmarks.clone();
        self.target.restore(slot, &saved.state.target).map_err(internal)?;
        self.drafters
            .iter_mut()
            .zip(&saved.state.drafters)
            .try_for_each(|(drafter, saved)| drafter.restore(slot, saved))
    }
}
