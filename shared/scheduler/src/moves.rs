//! Collects the moves of the next step.

use std::collections::HashSet;

use crate::step::{CopyId, Move};

#[derive(Default)]
pub struct Moves {
    pending: Vec<Move>,
    copies_named: u64,
}

impl Moves {
    pub fn push(&mut self, next: Move) {
        self.pending.push(next);
    }

    pub fn name(&mut self) -> CopyId {
        self.copies_named += 1;
        CopyId(self.copies_named)
    }

    /// Adds a move that makes a copy, and names the copy.
    pub fn save(&mut self, save: impl FnOnce(CopyId) -> Move) -> CopyId {
        let copy = self.name();
        self.push(save(copy));
        copy
    }

    /// The moves so far, arranged to need the least host memory: a copy that this step drops unread is dropped first,
    /// or never made.
    pub fn take(&mut self) -> Vec<Move> {
        let pending = std::mem::take(&mut self.pending);
        let all = |of: fn(&Move) -> Option<CopyId>| pending.iter().filter_map(of).collect::<HashSet<_>>();
        let (saved, unread) = (all(made), &all(dropped) - &all(read));
        let is_unread = |copy: Option<CopyId>| copy.is_some_and(|copy| unread.contains(&copy));
        let first = pending.iter().filter(|it| is_unread(dropped(it).filter(|copy| !saved.contains(copy))));
        first.chain(pending.iter().filter(|it| !is_unread(dropped(it).or(made(it))))).copied().collect()
    }
}

fn made(it: &Move) -> Option<CopyId> {
    match *it {
        Move::SaveState { copy, .. } | Move::SavePage { copy, .. } | Move::SaveSequence { copy, .. } => Some(copy),
        _ => None,
    }
}

fn read(it: &Move) -> Option<CopyId> {
    match *it {
        Move::RestorePage { copy, .. } | Move::RestoreSequence { copy, .. } => Some(copy),
        Move::Resume { checkpoint, .. } | Move::Cut { checkpoint, .. } => checkpoint,
        _ => None,
    }
}

fn dropped(it: &Move) -> Option<CopyId> {
    if let Move::Drop(copy) = *it { Some(copy) } else { None }
}
