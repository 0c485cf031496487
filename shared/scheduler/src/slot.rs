//! The slots, and which of the idle ones a request takes.

use std::cmp::Reverse;

use crate::checkpoints::Checkpoint;
use crate::chunk::PASS_IN_ROWS;
use crate::sequence::Sequence;

/// Fewer cells than this are read again about as fast as they are copied.
pub const WORTH_KEEPING: usize = 256;

/// The place of one conversation on the device.
#[derive(Clone, Default)]
pub struct Slot {
    /// That of its request, or as much of the last one's as it holds.
    pub sequence: Sequence,
    /// The cells in the cache.
    pub read: usize,
    /// Of those, the cells that it has exported or loaded.
    pub written: usize,
    /// In order of length.
    pub checkpoints: Vec<Checkpoint>,
    pub is_busy: bool,
    /// Whether other requests may start from its cells.
    pub is_reusable: bool,
    /// The step at which its last request ended.
    pub idle_since: u64,
}

impl Slot {
    /// The length of its last checkpoint, or zero.
    pub fn saved(&self) -> usize {
        self.checkpoints.last().map_or(0, |checkpoint| checkpoint.place.length)
    }

    /// Whether it is idle, and has enough cells that storage lacks.
    pub fn is_unwritten(&self) -> bool {
        !self.is_busy && self.is_reusable && self.read >= WORTH_KEEPING.max(self.written + PASS_IN_ROWS)
    }

    /// How many of the cells that it holds a prompt could take.
    pub fn shared_with(&self, wish: Wish<'_>) -> usize {
        if !self.is_reusable {
            return 0;
        }
        wish.prompt.border_at_or_before(wish.prompt.shared_with(&self.sequence).min(self.read).min(wish.most))
    }

    /// Whether a prompt that has `shared` of its cells is another conversation, so that this one should be kept beside
    /// it. A reply that does not come back says nothing: it is regenerated, or sent without its thinking.
    pub fn is_forked_at(&self, shared: usize) -> bool {
        let own = if shared < WORTH_KEEPING { self.read } else { self.sequence.prompt_len().min(self.read) };
        own >= shared + WORTH_KEEPING
    }
}

/// What a request wants of the cache.
#[derive(Clone, Copy)]
pub struct Wish<'a> {
    pub prompt: &'a Sequence,
    /// The most cells that it may take.
    pub most: usize,
    /// The only slot that will do.
    pub slot: Option<usize>,
}

/// The idle slot whose conversation the prompt goes on with, or else the one that will be missed least.
pub fn choose(slots: &[Slot], wish: Wish<'_>) -> Option<usize> {
    let allowed = |&index: &usize| !slots[index].is_busy && wish.slot.is_none_or(|wanted| wanted == index);
    (0..slots.len()).filter(allowed).max_by_key(|&index| {
        let slot = &slots[index];
        let (shared, is_missed) = (slot.shared_with(wish), slot.read >= WORTH_KEEPING);
        // Every prompt shares its first few cells with every other, which is no reason to take a slot's cache.
        let shared = if slot.is_forked_at(shared) || (is_missed && shared < WORTH_KEEPING) { 0 } else { shared };
        let is_whole = shared == slot.read;
        (shared, is_whole && shared > 0, !is_missed, Reverse(is_missed.then_some(slot.idle_since)), Reverse(index))
    })
}

/// The idle slot that has held cells for longest.
pub fn oldest_idle(slots: &[Slot]) -> Option<usize> {
    let holding = (0..slots.len()).filter(|&index| !slots[index].is_busy && slots[index].read > 0);
    holding.min_by_key(|&index| slots[index].idle_since)
}
