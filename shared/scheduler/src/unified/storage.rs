//! Whole conversations on their way to storage and back.

use super::{Unified, busy};
use crate::cache::{Cache, Ledger};
use crate::checkpoints::Checkpoint;
use crate::slot::{Slot, WORTH_KEEPING};
use crate::step::{CopyId, Facts, Move};
use crate::stored::{Conversation, Piece, Saved};

fn conversation(held: &Slot, whole: Option<CopyId>) -> Conversation<CopyId> {
    let saved = |it: &Checkpoint| Saved { place: it.place, state: it.state, last_page: None };
    Conversation { sequence: held.sequence.clone(), checkpoints: held.checkpoints.iter().map(saved).collect(), whole }
}

impl Unified {
    pub(super) fn copy_out(&mut self, ledger: &mut Ledger, slot: usize) -> Conversation<CopyId> {
        let has_cells = ledger.slots[slot].read > 0;
        let whole = has_cells.then(|| ledger.moves.save(|copy| Move::SaveSequence { slot, copy }));
        self.copies.extend(whole);
        conversation(&ledger.slots[slot], whole)
    }

    /// Each time it is copied and written whole. So between two flushes a conversation waits until it has grown by a
    /// quarter, which keeps all that is so written within five times its size.
    pub(super) fn next_unwritten(&mut self, ledger: &mut Ledger, flushes: bool) -> Option<Conversation<CopyId>> {
        let is_due = |held: &Slot| held.is_unwritten() && (flushes || held.read >= held.written + held.written / 4);
        if let Some(parked) = self.parked.iter_mut().find(|parked| is_due(&parked.slot)) {
            parked.slot.written = parked.slot.read;
            return Some(conversation(&parked.slot, Some(parked.copy)));
        }
        let slot = ledger.slots.iter().position(is_due)?;
        ledger.slots[slot].written = ledger.slots[slot].read;
        Some(self.copy_out(ledger, slot))
    }

    pub(super) fn conversations(&mut self, ledger: &mut Ledger) -> Vec<Conversation<CopyId>> {
        let parked = self.parked.drain(..).map(|it| (it.slot.idle_since, conversation(&it.slot, Some(it.copy))));
        let mut by_age: Vec<_> = parked.collect();
        for slot in 0..ledger.slots.len() {
            if ledger.slots[slot].read >= WORTH_KEEPING {
                by_age.push((ledger.slots[slot].idle_since, self.copy_out(ledger, slot)));
            }
            self.empty(ledger, slot);
        }
        by_age.sort_by_key(|&(used, _)| used);
        by_age.into_iter().map(|(_, conversation)| conversation).collect()
    }

    pub(super) fn take_in(&mut self, ledger: &mut Ledger, slot: usize, piece: Piece<CopyId>, facts: &dyn Facts) {
        piece.clone().map(|_, copy| self.copies.insert(copy));
        self.is_unsettled = true;
        let Piece::Whole { copy, held, length, checkpoints } = piece else { return };
        // The cells that it has shared with other slots become its own.
        let shared = self.occupancy.in_common(slot, busy(ledger).filter(|&other| other != slot));
        let more = shared + held.saturating_sub(ledger.slots[slot].sequence.len());
        if length <= ledger.slots[slot].read || !self.fits(ledger, &|_| 0, more) {
            return;
        }
        ledger.moves.push(Move::Clear { slot });
        self.occupancy.set(slot, 0);
        self.make_room(ledger, held, facts);
        ledger.moves.push(Move::RestoreSequence { slot, copy });
        self.occupancy.set(slot, held);
        let loading = &mut ledger.slots[slot];
        loading.read = held;
        loading.checkpoints = checkpoints.iter().map(|it| Checkpoint { place: it.place, state: it.state }).collect();
        let prompt = loading.sequence.clone();
        self.cut(ledger, slot, length, &prompt);
    }
}
