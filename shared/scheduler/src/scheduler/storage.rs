//! What the scheduler does for the tiers below host memory: it holds conversations still while they are written, and
//! lets a slot take a stored prefix in place of reading it. All of it happens between two steps, and leaves moves.

use std::ops::Range;

use sublet_domain::Bytes;

use super::Scheduler;
use crate::chunk::PASS_IN_ROWS;
use crate::sequence::Sequence;
use crate::step::{CopyId, Facts, Move};
use crate::stored::{Export, ExportId, Location, Piece};

impl Scheduler {
    /// The moves that the calls below have left. They must be made before the next call.
    pub fn take_moves(&mut self) -> Vec<Move> {
        self.cache.settle(&mut self.ledger);
        self.ledger.moves.take()
    }

    /// What counts against the limit of host memory.
    pub fn host_memory(&self) -> Bytes {
        self.ledger.host_memory
    }

    /// Whether an idle conversation has grown since it was last exported.
    pub fn has_unwritten(&self) -> bool {
        self.cache.has_unwritten(&self.ledger)
    }

    /// One of those conversations, if it is worth writing now. When the caller `flushes`, each is.
    pub fn export_unwritten(&mut self, flushes: bool) -> Option<Export> {
        let export = self.cache.export_unwritten(&mut self.ledger, flushes).map(|it| self.ledger.pin(it));
        (0..self.config.slots).for_each(|slot| self.thin(slot));
        export
    }

    /// All that an idle slot holds.
    pub fn export_slot(&mut self, slot: usize) -> Export {
        let conversation = self.cache.export(&mut self.ledger, slot);
        let export = self.ledger.pin(conversation);
        self.thin(slot);
        export
    }

    /// All that is cached, the least recently used first. Each leaves the cache when it is released. No slot is busy.
    pub fn export_all(&mut self) -> Vec<Export> {
        self.cache.export_all(&mut self.ledger).into_iter().map(|it| self.ledger.pin(it)).collect()
    }

    /// Where these full pages of an export are, unless the cache has been dropped.
    pub fn locate(&self, export: ExportId, pages: Range<usize>) -> Option<Vec<Location>> {
        Some(self.cache.locate(*self.ledger.exports.get(&export)?.last()?, pages))
    }

    /// An export has been written, or never will be.
    pub fn release(&mut self, export: ExportId) {
        self.ledger.exports.remove(&export);
        self.cache.released(&mut self.ledger);
    }

    /// Whether an export holds on to a part of the slot's conversation.
    pub fn is_exporting(&self, slot: usize) -> bool {
        self.ledger.slots[slot].checkpoints.iter().any(|checkpoint| self.ledger.is_pinned(checkpoint.state))
    }

    /// Empties an idle slot, drops what only its conversation has a use for, and gives its cells.
    pub fn erase(&mut self, slot: usize) -> Sequence {
        let sequence = self.sequence(slot).clone();
        self.cache.erase(&mut self.ledger, slot);
        sequence
    }

    /// Whether the slot's request waits for [`Self::end_load`].
    pub fn is_loading(&self, slot: usize) -> bool {
        self.running[slot].as_ref().is_some_and(|running| running.is_loading)
    }

    /// A name for a copy that has come from storage.
    pub fn name_copy(&mut self) -> CopyId {
        self.ledger.moves.name()
    }

    /// Gives a slot a piece of its prompt. The piece is dropped if the slot is no longer loading, or has no room for it.
    pub fn load(&mut self, slot: usize, piece: Piece<CopyId>, facts: &dyn Facts) {
        self.relieve(facts);
        if !self.is_loading(slot) {
            return self.discard(piece);
        }
        let before = self.cached(slot);
        self.cache.load(&mut self.ledger, slot, piece, facts);
        let read = self.cached(slot);
        if let Some(running) = self.running[slot].as_mut().filter(|_| read != before) {
            running.due.retain(|place| place.length >= read + PASS_IN_ROWS);
            self.ledger.slots[slot].written = read;
            self.thin(slot);
        }
    }

    /// Drops a piece's copies.
    pub fn discard(&mut self, piece: Piece<CopyId>) {
        piece.map(|_, copy| self.ledger.moves.push(Move::Drop(copy)));
    }

    /// No more pieces will come, so the slot reads the rest of its prompt. A request that restores must be ended instead.
    pub fn end_load(&mut self, slot: usize) {
        self.running[slot].iter_mut().for_each(|running| running.is_loading = false);
        self.may_admit = true;
    }
}
