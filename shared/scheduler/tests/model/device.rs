//! A model of a runner. A cell holds a hash of everything up to it, so any wrong or stale cell shows.

use std::collections::{HashMap, HashSet};

use sublet_domain::Bytes;
use sublet_scheduler::{Config, CopyId, Layout, Move, Page, SlotSize};

pub const PAGE: usize = 64;
pub const STATE: Bytes = Bytes(500);
const GARBAGE: u64 = 0;

#[derive(Clone, Debug, PartialEq)]
pub enum Copied {
    State(u64),
    Page(Vec<u64>),
    Sequence(Vec<u64>, u64),
}

#[derive(Clone, Default)]
struct Slot {
    /// The hash of the last cell that it has read.
    state: u64,
    /// In a unified cache: which cells it holds, and their contents.
    cells: Vec<(u64, u64)>,
}

pub struct Device {
    config: Config,
    pub pages: Vec<Vec<u64>>,
    slots: Vec<Slot>,
    pub copies: HashMap<CopyId, Copied>,
    cells_named: u64,
    /// How often each kind of move has been made.
    pub moves: HashMap<&'static str, usize>,
}

impl Device {
    pub fn new(config: Config) -> Self {
        let count = if let Layout::Paged(pages) = config.layout { pages.count } else { 0 };
        let (pages, slots) = (vec![vec![GARBAGE; PAGE]; count], vec![Slot::default(); config.slots]);
        Self { config, pages, slots, copies: HashMap::new(), cells_named: 0, moves: HashMap::new() }
    }

    fn is_reversible(&self) -> bool {
        matches!(self.config.layout, Layout::Unified { reversible: true })
    }

    /// A cell takes a byte.
    pub fn size(&self, slot: usize) -> SlotSize {
        SlotSize { sequence: STATE + Bytes::of(self.slots[slot].cells.len()), state: STATE }
    }

    pub fn host_memory(&self) -> Bytes {
        let size = |saved: &Copied| match saved {
            Copied::State(_) => STATE,
            Copied::Page(_) => Bytes::of(PAGE),
            Copied::Sequence(cells, _) => STATE + Bytes::of(cells.len()),
        };
        self.copies.values().map(size).sum()
    }

    pub fn page(&self, copy: CopyId) -> &[u64] {
        let Copied::Page(cells) = &self.copies[&copy] else { panic!("no page") };
        cells
    }

    fn save(&mut self, copy: CopyId, saved: Copied) {
        assert!(self.copies.insert(copy, saved).is_none());
    }

    fn restore_state(&mut self, slot: usize, checkpoint: Option<CopyId>) {
        if let Some(copy) = checkpoint {
            let Copied::State(state) = self.copies[&copy] else { panic!("no state") };
            self.slots[slot].state = state;
        }
    }

    pub fn apply(&mut self, next: Move) {
        let kind = match next {
            Move::SaveState { slot, copy } => {
                self.save(copy, Copied::State(self.slots[slot].state));
                "save state"
            }
            Move::Drop(copy) => {
                self.copies.remove(&copy);
                "drop"
            }
            Move::SavePage { page, copy } => {
                self.save(copy, Copied::Page(self.pages[page as usize].clone()));
                "save page"
            }
            Move::RestorePage { page, copy } => {
                self.pages[page as usize] = self.page(copy).to_vec();
                "restore page"
            }
            Move::Resume { slot, checkpoint, .. } => {
                self.restore_state(slot, checkpoint);
                "resume"
            }
            Move::SaveSequence { slot, copy } => {
                let Slot { state, cells } = &self.slots[slot];
                self.save(copy, Copied::Sequence(cells.iter().map(|cell| cell.1).collect(), *state));
                "save sequence"
            }
            Move::RestoreSequence { slot, copy } => {
                let Copied::Sequence(cells, state) = self.copies[&copy].clone() else { panic!("no sequence") };
                assert!(self.slots[slot].cells.is_empty());
                self.append(slot, &cells);
                self.slots[slot].state = state;
                "restore sequence"
            }
            Move::Share { from, to } => {
                assert!(self.slots[to].cells.is_empty());
                self.slots[to] = self.slots[from].clone();
                "share"
            }
            Move::Cut { slot, length, checkpoint, .. } => {
                self.slots[slot].cells.truncate(length);
                self.restore_state(slot, checkpoint);
                "cut"
            }
            Move::Clear { slot } => {
                self.slots[slot] = Slot::default();
                "clear"
            }
        };
        *self.moves.entry(kind).or_default() += 1;
    }

    fn append(&mut self, slot: usize, hashes: &[u64]) {
        self.slots[slot].cells.extend((self.cells_named..).zip(hashes.iter().copied()));
        self.cells_named += hashes.len() as u64;
        if self.slots.iter().map(|slot| slot.cells.len()).sum::<usize>() > self.config.context {
            let used: HashSet<_> = self.slots.iter().flat_map(|slot| &slot.cells).map(|cell| cell.0).collect();
            assert!(used.len() <= self.config.context, "the cache has overflowed");
        }
    }

    /// A pass that finds `before` in the cache, and writes `new` and then `rejected` cells of a draft.
    pub fn run(&mut self, slot: usize, pages: &[Page], before: &[u64], new: &[u64], rejected: usize) {
        assert!(self.is_reversible() || before.last().is_none_or(|&last| last == self.slots[slot].state));
        let written = [new, &vec![GARBAGE; rejected]].concat();
        if self.pages.is_empty() {
            assert!(self.slots[slot].cells.iter().map(|cell| &cell.1).eq(before));
            self.append(slot, &written);
            self.slots[slot].cells.truncate(before.len() + new.len());
        } else {
            for (index, cells) in before.chunks(PAGE).enumerate() {
                assert_eq!(&self.pages[pages[index] as usize][..cells.len()], cells);
            }
            for (cell, hash) in (before.len()..).zip(written) {
                self.pages[pages[cell / PAGE] as usize][cell % PAGE] = hash;
            }
        }
        self.slots[slot].state = new[new.len() - 1];
    }

    pub fn lend(&mut self, live: &[Page]) {
        let lent = if let Layout::Paged(pages) = self.config.layout { pages.lent } else { 0 };
        (0..lent).filter(|&page| !live.contains(&(page as Page))).for_each(|page| self.pages[page].fill(GARBAGE));
    }
}
