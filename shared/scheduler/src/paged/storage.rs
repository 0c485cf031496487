//! Paged conversations on their way to storage and back.

use super::Paged;
use crate::cache::{Cache, Ledger};
use crate::checkpoints::Place;
use crate::step::{CopyId, Move};
use crate::stored::{Conversation, Piece, Saved};

impl Paged {
    /// A slot's conversation up to its last checkpoint, which is saved now if the end is `gap` cells or more from it.
    pub(super) fn conversation(&mut self, ledger: &mut Ledger, slot: usize, gap: usize) -> Conversation<CopyId> {
        let read = ledger.slots[slot].read;
        if read >= ledger.slots[slot].saved() + gap {
            let checkpoint = self.checkpoint(ledger, slot, Place::at(read));
            ledger.slots[slot].checkpoints.push(checkpoint);
        }
        let held = &ledger.slots[slot];
        let mut sequence = held.sequence.clone();
        sequence.truncate(held.saved());
        let checkpoints = held.checkpoints.iter().map(|checkpoint| self.tree.saved(checkpoint.state)).collect();
        Conversation { sequence, checkpoints, whole: None }
    }

    /// Each checkpoint, as a conversation of its own.
    pub(super) fn conversations(&mut self, ledger: &mut Ledger) -> Vec<Conversation<CopyId>> {
        for slot in 0..self.tables.len() {
            let (states, used) = (ledger.slots[slot].checkpoints.clone(), ledger.slots[slot].idle_since);
            states.iter().for_each(|checkpoint| self.tree.entry(checkpoint.state).used = used);
            self.keep_and_empty(ledger, slot);
        }
        let mut by_age: Vec<_> =
            self.tree.entries().map(|it| (it.used, it.checkpoint.place.length, it.checkpoint.state)).collect();
        by_age.sort_unstable();
        self.doomed.extend(by_age.iter().map(|&(.., state)| state));
        let alone = |(.., state): (u64, usize, CopyId)| Conversation {
            sequence: self.tree.sequence(state),
            checkpoints: vec![self.tree.saved(state)],
            whole: None,
        };
        by_age.into_iter().map(alone).collect()
    }

    pub(super) fn take_in(&mut self, ledger: &mut Ledger, slot: usize, piece: Piece<CopyId>) {
        let (cells, read) = (self.sizes.cells, ledger.slots[slot].read);
        let mut checkpoint = None;
        match piece.clone() {
            Piece::Pages { first, copies } => {
                self.extend(ledger, slot, (first + copies.len()) * cells);
                // The pages before the one that it stands in may be shared.
                for (index, copy) in (first..).zip(copies).filter(|&(index, _)| index >= read / cells) {
                    ledger.moves.push(Move::RestorePage { page: self.tables[slot][index], copy });
                }
            }
            Piece::Checkpoint(Saved { place, state, last_page }) if place.length > read => {
                self.extend(ledger, slot, place.length);
                if let Some(copy) = last_page {
                    ledger.moves.push(Move::RestorePage { page: self.tables[slot][place.length / cells], copy });
                }
                ledger.moves.push(Move::Resume { slot, length: place.length, checkpoint: Some(state) });
                ledger.slots[slot].read = place.length;
                checkpoint = Some(place);
            }
            Piece::Checkpoint(_) | Piece::Whole { .. } => {}
        }
        piece.map(|_, copy| ledger.moves.push(Move::Drop(copy)));
        if let Some(place) = checkpoint {
            let checkpoint = self.checkpoint(ledger, slot, place);
            ledger.slots[slot].checkpoints.push(checkpoint);
        }
    }
}
