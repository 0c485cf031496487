//! The cache of the stock runner, in which only slots hold cells.
//!
//! A slot can share another's cells. A conversation that loses its slot is parked: copied whole to host memory.

mod occupancy;
mod storage;

use std::collections::{BTreeSet, VecDeque};

use sublet_domain::Bytes;

pub use self::occupancy::Occupancy;
use crate::cache::{Cache, CacheUse, Ledger, Offer};
use crate::checkpoints::{Checkpoint, Place};
use crate::chunk::PASS_IN_ROWS;
use crate::sequence::Sequence;
use crate::slot::{Slot, WORTH_KEEPING, Wish, oldest_idle};
use crate::step::{CopyId, Facts, Move};
use crate::stored::{Conversation, Piece};

/// Attention runs over every slot's cells, masked or not. This many idle ones would slow the running requests, so their
/// conversation is parked when another starts.
const WORTH_MOVING_ASIDE: usize = 2048;

/// A parked conversation must have this many more cells than a slot has, to be worth its copy.
const RESTORE_IN_ROWS: usize = 32;

/// A conversation in host memory, as it was in its slot.
struct Parked {
    slot: Slot,
    copy: CopyId,
    /// With its checkpoints.
    size: Bytes,
}

/// Where a prefix comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Slot(usize),
    Parked(usize),
}

pub struct Unified {
    cells: usize,
    is_reversible: bool,
    cache_ram: Bytes,
    occupancy: Occupancy,
    /// Oldest first.
    parked: VecDeque<Parked>,
    /// All that have been made and not dropped.
    copies: BTreeSet<CopyId>,
    /// Whether copies may have lost their last use, or passed their limit.
    is_unsettled: bool,
}

fn busy(ledger: &Ledger) -> impl Iterator<Item = usize> {
    (0..ledger.slots.len()).filter(|&slot| ledger.slots[slot].is_busy)
}

impl Unified {
    pub fn new(cells: usize, is_reversible: bool, slots: usize, cache_ram: Bytes) -> Self {
        let (occupancy, parked, copies) = (Occupancy::new(slots), VecDeque::new(), BTreeSet::new());
        Self { cells, is_reversible, cache_ram, occupancy, parked, copies, is_unsettled: false }
    }

    /// The longest length, up to `most`, that a conversation can go on from.
    fn resumable(&self, held: &Slot, most: usize) -> usize {
        if most == held.read || self.is_reversible {
            return most;
        }
        held.checkpoints.iter().map(|it| it.place.length).rfind(|&length| length <= most).unwrap_or(0)
    }

    /// The slot's own cells, unless another's or a parked conversation's are worth fetching.
    fn best(&self, ledger: &Ledger, slot: usize, wish: Wish<'_>) -> (Source, Offer) {
        let others = ledger.slots.iter().enumerate().filter(|&(other, _)| other != slot);
        let parked = self.parked.iter().enumerate().filter(|(_, it)| self.fits(ledger, &|_| 0, it.slot.read));
        let mut seen = ledger.slots[slot].shared_with(wish);
        let (mut source, mut cached) = (Source::Slot(slot), self.resumable(&ledger.slots[slot], seen));
        let mut to_beat = cached + PASS_IN_ROWS;
        let others = others.map(|(other, held)| (Source::Slot(other), held, 0));
        for (other, held, cost) in
            others.chain(parked.map(|(index, it)| (Source::Parked(index), &it.slot, RESTORE_IN_ROWS)))
        {
            let shared = held.shared_with(wish);
            seen = seen.max(shared);
            let resumable = self.resumable(held, shared);
            if resumable >= to_beat + cost {
                (source, cached, to_beat) = (other, resumable, resumable + 1);
            }
        }
        let in_use = match source {
            Source::Slot(source) => self.occupancy.in_common(source, busy(ledger)).min(cached),
            Source::Parked(_) => 0,
        };
        (source, Offer { cached, seen, in_use })
    }

    /// Takes a slot back to `length`, which is resumable and a prefix of `sequence`.
    fn cut(&mut self, ledger: &mut Ledger, slot: usize, length: usize, sequence: &Sequence) {
        let held = &mut ledger.slots[slot];
        if length == 0 {
            self.empty(ledger, slot);
        } else if length < held.read {
            (held.read, held.written) = (length, held.written.min(length));
            held.checkpoints.retain(|checkpoint| checkpoint.place.length <= length);
            let checkpoint = held.checkpoints.last().map(|checkpoint| checkpoint.state);
            ledger.moves.push(Move::Cut { slot, length, position: sequence.position(length), checkpoint });
            self.occupancy.set(slot, length);
            self.is_unsettled = true;
        }
    }

    fn empty(&mut self, ledger: &mut Ledger, slot: usize) {
        ledger.moves.push(Move::Clear { slot });
        ledger.slots[slot] = Slot::default();
        self.occupancy.set(slot, 0);
        self.is_unsettled = true;
    }

    /// Copies an idle slot's conversation to host memory, and says whether it is there now.
    fn save(&mut self, ledger: &mut Ledger, slot: usize, facts: &dyn Facts) -> bool {
        let held = &ledger.slots[slot];
        if held.read < WORTH_KEEPING {
            return false;
        }
        let sizes = facts.size(slot);
        let size = sizes.sequence + held.checkpoints.iter().map(|_| sizes.state).sum();
        if size > self.cache_ram {
            return false;
        }
        let copy = ledger.moves.save(|copy| Move::SaveSequence { slot, copy });
        self.copies.insert(copy);
        self.keep(Parked { slot: held.clone(), copy, size });
        true
    }

    /// Adds a conversation in place of its own earlier stages.
    fn keep(&mut self, parked: Parked) {
        self.drop_stages_of(&parked.slot.sequence);
        self.parked.push_back(parked);
    }

    fn drop_stages_of(&mut self, sequence: &Sequence) {
        self.parked.retain(|earlier| earlier.slot.sequence.shared_with(sequence) < earlier.slot.read);
        self.is_unsettled = true;
    }

    /// Parks idle conversations, the oldest first, until `cells` more fit.
    fn make_room(&mut self, ledger: &mut Ledger, cells: usize, facts: &dyn Facts) {
        while self.occupancy.used() + cells > self.cells {
            self.park(ledger, oldest_idle(&ledger.slots).expect("the running requests fit"), facts);
        }
    }

    fn restore(&mut self, ledger: &mut Ledger, slot: usize, parked: Parked, wish: Wish<'_>, facts: &dyn Facts) {
        self.make_room(ledger, parked.slot.read, facts);
        ledger.moves.push(Move::RestoreSequence { slot, copy: parked.copy });
        ledger.slots[slot] = parked.slot.clone();
        self.occupancy.set(slot, parked.slot.read);
        if parked.slot.is_forked_at(parked.slot.shared_with(wish)) {
            self.keep(parked);
        }
    }
}

impl Cache for Unified {
    fn needs_checkpoints(&self) -> bool {
        !self.is_reversible
    }

    fn fits(&self, ledger: &Ledger, growth: &dyn Fn(usize) -> usize, more: usize) -> bool {
        let unread = |slot: usize| ledger.slots[slot].sequence.len() + growth(slot) - ledger.slots[slot].read;
        let held = self.occupancy.used_by(|slot| ledger.slots[slot].is_busy);
        held + busy(ledger).map(unread).sum::<usize>() + more <= self.cells
    }

    fn usage(&self, ledger: &Ledger) -> CacheUse {
        let held: usize = (0..ledger.slots.len()).map(|slot| self.occupancy.held(slot)).sum();
        let used = self.occupancy.used();
        CacheUse { used, shared: held - used, total: self.cells }
    }

    fn offer(&self, ledger: &Ledger, slot: usize, wish: Wish<'_>) -> Offer {
        self.best(ledger, slot, wish).1
    }

    fn start(&mut self, ledger: &mut Ledger, slot: usize, wish: Wish<'_>, facts: &dyn Facts) {
        let (source, offer) = self.best(ledger, slot, wish);
        let parked = if let Source::Parked(index) = source { self.parked.remove(index) } else { None };
        if ledger.slots[slot].is_forked_at(ledger.slots[slot].shared_with(wish)) {
            self.save(ledger, slot, facts);
        }
        if source != Source::Slot(slot) {
            self.empty(ledger, slot);
        }
        if let Some(parked) = parked {
            self.restore(ledger, slot, parked, wish, facts);
        } else if let Source::Slot(from) = source
            && from != slot
        {
            ledger.moves.push(Move::Share { from, to: slot });
            let Slot { read, checkpoints, .. } = &ledger.slots[from];
            ledger.slots[slot] = Slot { read: *read, checkpoints: checkpoints.clone(), ..Slot::default() };
            self.occupancy.share(from, slot);
        }
        self.cut(ledger, slot, offer.cached, wish.prompt);
        ledger.slots[slot].is_busy = true;
        for other in 0..ledger.slots.len() {
            let in_the_way = self.occupancy.held(other) - self.occupancy.in_common(other, busy(ledger));
            if in_the_way >= WORTH_MOVING_ASIDE && self.save(ledger, other, facts) {
                self.empty(ledger, other);
            }
        }
    }

    fn reserve(&mut self, ledger: &mut Ledger, lengths: &[(usize, usize)], facts: &dyn Facts) {
        let cells = lengths.iter().map(|&(slot, length)| length - ledger.slots[slot].read).sum();
        self.make_room(ledger, cells, facts);
    }

    fn advanced(&mut self, ledger: &Ledger, slot: usize) {
        self.occupancy.set(slot, ledger.slots[slot].read);
    }

    fn checkpoint(&mut self, ledger: &mut Ledger, slot: usize, place: Place) -> Checkpoint {
        let state = ledger.moves.save(|copy| Move::SaveState { slot, copy });
        self.copies.insert(state);
        Checkpoint { place, state }
    }

    fn thin(&mut self, ledger: &mut Ledger, slot: usize, index: usize) {
        ledger.slots[slot].checkpoints.remove(index);
        self.is_unsettled = true;
    }

    /// A slot that ends inside a picture goes back as far as it must.
    fn stop(&mut self, ledger: &mut Ledger, slot: usize) {
        let held = &mut ledger.slots[slot];
        let most = held.sequence.border_at_or_before(held.read);
        let length = if held.is_reusable { self.resumable(held, most) } else { 0 };
        let mut sequence = std::mem::take(&mut held.sequence);
        self.cut(ledger, slot, length, &sequence);
        sequence.truncate(length);
        (ledger.slots[slot].sequence, ledger.slots[slot].is_busy) = (sequence, false);
    }

    fn park(&mut self, ledger: &mut Ledger, slot: usize, facts: &dyn Facts) {
        self.save(ledger, slot, facts);
        self.empty(ledger, slot);
    }

    fn settle(&mut self, ledger: &mut Ledger) {
        if !std::mem::take(&mut self.is_unsettled) {
            return;
        }
        while self.parked.iter().map(|parked| parked.size).sum::<Bytes>() > self.cache_ram {
            self.parked.pop_front();
        }
        ledger.host_memory = self.parked.iter().map(|parked| parked.size).sum();
        let held = ledger.slots.iter().chain(self.parked.iter().map(|parked| &parked.slot));
        let states = held.flat_map(|slot| &slot.checkpoints).map(|checkpoint| checkpoint.state);
        let pinned = ledger.exports.values().flatten().copied();
        let live = states.chain(pinned).chain(self.parked.iter().map(|parked| parked.copy)).collect();
        self.copies.difference(&live).for_each(|&copy| ledger.moves.push(Move::Drop(copy)));
        self.copies = live;
    }

    fn forget(&mut self, ledger: &mut Ledger) {
        (0..ledger.slots.len()).for_each(|slot| self.empty(ledger, slot));
        self.parked.clear();
    }

    fn erase(&mut self, ledger: &mut Ledger, slot: usize) {
        self.drop_stages_of(&ledger.slots[slot].sequence);
        self.empty(ledger, slot);
    }

    fn has_unwritten(&self, ledger: &Ledger) -> bool {
        ledger.slots.iter().chain(self.parked.iter().map(|parked| &parked.slot)).any(Slot::is_unwritten)
    }

    fn export_unwritten(&mut self, ledger: &mut Ledger, flushes: bool) -> Option<Conversation<CopyId>> {
        self.next_unwritten(ledger, flushes)
    }

    fn export(&mut self, ledger: &mut Ledger, slot: usize) -> Conversation<CopyId> {
        self.copy_out(ledger, slot)
    }

    fn export_all(&mut self, ledger: &mut Ledger) -> Vec<Conversation<CopyId>> {
        self.conversations(ledger)
    }

    fn released(&mut self, _: &mut Ledger) {
        self.is_unsettled = true;
    }

    fn load(&mut self, ledger: &mut Ledger, slot: usize, piece: Piece<CopyId>, facts: &dyn Facts) {
        self.take_in(ledger, slot, piece, facts);
    }
}
