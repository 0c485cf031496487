//! Conversations that have lost their slot, kept in host memory within a byte limit.

use std::collections::VecDeque;

use sublet_domain::Bytes;

use super::caches::SavedSlot;
use super::sequence::Sequence;

/// A conversation in host memory.
pub struct Parked {
    pub sequence: Sequence,
    pub caches: SavedSlot,
}

/// The parked conversations, oldest first.
pub struct Parking {
    conversations: VecDeque<Parked>,
    pub limit: Bytes,
}

impl Parking {
    pub fn new(limit: Bytes) -> Self {
        Self { conversations: VecDeque::new(), limit }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Parked> {
        self.conversations.iter()
    }

    pub fn take(&mut self, index: usize) -> Option<Parked> {
        self.conversations.remove(index)
    }

    /// Adds a conversation in place of its own earlier stages, and drops the oldest until all fit.
    pub fn park(&mut self, parked: Parked) {
        self.conversations.retain(|earlier| earlier.sequence.shared_with(&parked.sequence) < earlier.sequence.len());
        self.conversations.push_back(parked);
        while self.iter().map(|parked| parked.caches.size()).sum::<Bytes>() > self.limit {
            self.conversations.pop_front();
        }
    }
}
