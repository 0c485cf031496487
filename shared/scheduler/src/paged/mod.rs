//! The cache of a runner that has pages.
//!
//! A slot holds its pages and its state, also while it is idle. The prefix tree holds the full pages before each
//! checkpoint. Those that no slot holds stay on the device until their place is needed, and then go to host memory.

mod pool;
mod storage;
mod tree;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use sublet_domain::Bytes;

use self::pool::Pool;
use self::tree::{Found, NodeId, Tier, Tree};
use crate::cache::{Cache, CacheUse, Ledger, Offer};
use crate::checkpoints::{Checkpoint, Place};
use crate::chunk::PASS_IN_ROWS;
use crate::config::Pages;
use crate::slot::{Slot, WORTH_KEEPING, Wish, oldest_idle};
use crate::step::{CopyId, Facts, Move, Page};
use crate::stored::{Conversation, Location, Piece};

/// Pages come back from host memory this many at a time, so that those which make way need little memory beside them.
const SWAPPED_AT_ONCE: usize = 256;

pub struct Paged {
    sizes: Pages,
    cache_ram: Bytes,
    pool: Pool,
    tree: Tree,
    /// The pages of each slot.
    tables: Vec<Vec<Page>>,
    /// The tree's pages on the device.
    resident: BTreeMap<Page, NodeId>,
    /// The size of the tree's pages in host memory.
    swapped: Bytes,
    /// The checkpoints that stay only because an export needs them.
    doomed: BTreeSet<CopyId>,
    /// Whether host memory may have passed its limit.
    is_unsettled: bool,
}

impl Paged {
    pub fn new(sizes: Pages, slots: usize, cache_ram: Bytes) -> Self {
        Self {
            sizes,
            cache_ram,
            pool: Pool::new(sizes.count, sizes.lent),
            tree: Tree::new(sizes.cells),
            tables: vec![Vec::new(); slots],
            resident: BTreeMap::new(),
            swapped: Bytes(0),
            doomed: BTreeSet::new(),
            is_unsettled: false,
        }
    }

    /// The pages that a slot lacks to reach `length`.
    fn lacks(&self, slot: usize, length: usize) -> usize {
        length.div_ceil(self.sizes.cells).saturating_sub(self.tables[slot].len())
    }

    fn extend(&mut self, ledger: &mut Ledger, slot: usize, length: usize) {
        let count = self.lacks(slot, length);
        self.make_room(ledger, count);
        self.tables[slot].extend((0..count).map(|_| self.pool.take()));
    }

    /// What the tree has of a prompt, and whether the slot as it stands is at least as far.
    fn find(&self, slot: &Slot, wish: Wish<'_>) -> (Found, bool) {
        let found = self.tree.find(wish.prompt, wish.most);
        let saved = found.checkpoints.last().map_or(1, |last| last.place.length);
        (found, slot.read >= saved && slot.shared_with(wish) == slot.read)
    }

    /// Moves a node's cells, and lets go of their old place.
    fn relocate(&mut self, ledger: &mut Ledger, node: NodeId, tier: Tier) {
        self.vacate(ledger, self.tree.tier(node));
        self.tree.set_tier(node, tier);
        match tier {
            Tier::Device(page) => {
                self.pool.hold(page);
                self.resident.insert(page, node);
            }
            Tier::Host(_) => (self.swapped, self.is_unsettled) = (self.swapped + self.sizes.page_size, true),
            Tier::Nowhere => {}
        }
    }

    fn vacate(&mut self, ledger: &mut Ledger, tier: Tier) {
        match tier {
            Tier::Device(page) => {
                self.pool.release(page);
                self.resident.remove(&page);
            }
            Tier::Host(copy) => {
                self.swapped = self.swapped.saturating_sub(self.sizes.page_size);
                ledger.moves.push(Move::Drop(copy));
            }
            Tier::Nowhere => {}
        }
    }

    /// Frees pages until `count` are: those of the tree, by least recent use and from a conversation's end, and then
    /// those of idle slots.
    fn make_room(&mut self, ledger: &mut Ledger, count: usize) {
        while self.pool.free() < count {
            let unheld = self.resident.iter().filter(|&(&page, _)| !self.pool.is_shared(page));
            let mut unheld: Vec<_> = unheld
                .map(|(&page, &node)| (self.pool.last_use(page), Reverse(self.tree.start(node)), page, node))
                .collect();
            let missing = count - self.pool.free();
            if unheld.is_empty() {
                let slot = oldest_idle(&ledger.slots).expect("the running requests fit");
                self.keep_and_empty(ledger, slot);
            } else if unheld.len() > missing {
                unheld.select_nth_unstable(missing);
            }
            for (.., page, node) in unheld.into_iter().take(missing) {
                let copy = ledger.moves.save(|copy| Move::SavePage { page, copy });
                self.relocate(ledger, node, Tier::Host(copy));
            }
        }
    }

    /// Gives a busy slot the pages before a checkpoint. It holds those of `table` already.
    fn fetch(&mut self, ledger: &mut Ledger, path: &[NodeId], mut table: Vec<Option<Page>>) -> Vec<Page> {
        let absent: Vec<_> = (0..path.len()).filter(|&index| table[index].is_none()).collect();
        for indices in absent.chunks(SWAPPED_AT_ONCE) {
            self.make_room(ledger, indices.len());
            for &index in indices {
                let page = match self.tree.tier(path[index]) {
                    Tier::Host(copy) => {
                        let page = self.pool.take();
                        ledger.moves.push(Move::RestorePage { page, copy });
                        self.relocate(ledger, path[index], Tier::Device(page));
                        Some(page)
                    }
                    // An idle slot that made way has handed in its own.
                    _ => self.hold(path[index]),
                };
                table[index] = page;
            }
        }
        table.into_iter().flatten().collect()
    }

    /// Holds a node's page for a busy slot, if it is on the device.
    fn hold(&mut self, node: NodeId) -> Option<Page> {
        let Tier::Device(page) = self.tree.tier(node) else { return None };
        self.pool.hold(page);
        self.pool.run(page);
        Some(page)
    }

    fn keep_and_empty(&mut self, ledger: &mut Ledger, slot: usize) {
        let (read, saved) = (ledger.slots[slot].read, ledger.slots[slot].saved());
        if read >= WORTH_KEEPING && read >= saved + PASS_IN_ROWS {
            self.checkpoint(ledger, slot, Place::at(read));
        }
        self.empty(ledger, slot);
    }

    fn empty(&mut self, ledger: &mut Ledger, slot: usize) {
        self.tables[slot].drain(..).for_each(|page| self.pool.release(page));
        ledger.slots[slot] = Slot::default();
        self.is_unsettled = true;
    }

    fn remove(&mut self, ledger: &mut Ledger, state: CopyId) {
        let (entry, tiers) = self.tree.remove(state);
        [state].into_iter().chain(entry.last_page).for_each(|copy| ledger.moves.push(Move::Drop(copy)));
        tiers.into_iter().for_each(|tier| self.vacate(ledger, tier));
        ledger.slots.iter_mut().for_each(|slot| slot.checkpoints.retain(|checkpoint| checkpoint.state != state));
    }

    /// One that a slot lists is spared.
    fn remove_doomed(&mut self, ledger: &mut Ledger) {
        for state in self.doomed.extract_if(.., |&state| !ledger.is_pinned(state)).collect::<Vec<_>>() {
            let is_listed = ledger.slots.iter().flat_map(|slot| &slot.checkpoints).any(|other| other.state == state);
            if !is_listed && self.tree.contains(state) {
                self.remove(ledger, state);
            }
        }
    }
}

impl Cache for Paged {
    fn needs_checkpoints(&self) -> bool {
        true
    }

    fn fits(&self, ledger: &Ledger, growth: &dyn Fn(usize) -> usize, more: usize) -> bool {
        let busy = ledger.slots.iter().enumerate().filter(|(_, slot)| slot.is_busy);
        let lacking: usize = busy.map(|(index, slot)| self.lacks(index, slot.sequence.len() + growth(index))).sum();
        lacking + more.div_ceil(self.sizes.cells) <= self.pool.available()
    }

    fn usage(&self, _: &Ledger) -> CacheUse {
        let Pages { count, cells, .. } = self.sizes;
        let shared = self.tables.iter().enumerate().filter_map(|(slot, table)| {
            self.tables[..slot].iter().map(|other| table.iter().zip(other).take_while(|(a, b)| a == b).count()).max()
        });
        CacheUse {
            used: (count - self.pool.free()) * cells,
            shared: shared.sum::<usize>() * cells,
            total: count * cells,
        }
    }

    fn offer(&self, ledger: &Ledger, slot: usize, wish: Wish<'_>) -> Offer {
        let (found, goes_on) = self.find(&ledger.slots[slot], wish);
        let seen = ledger.slots.iter().map(|slot| slot.shared_with(wish)).fold(found.seen, usize::max);
        let (cached, running) = if goes_on {
            (ledger.slots[slot].read, self.tables[slot].iter().filter(|&&page| self.pool.is_running(page)).count())
        } else {
            let is_running =
                |&&node: &&NodeId| matches!(self.tree.tier(node), Tier::Device(page) if self.pool.is_running(page));
            (found.checkpoints.last().map_or(0, |last| last.place.length), found.path.iter().filter(is_running).count())
        };
        Offer { cached, seen: wish.prompt.border_at_or_before(seen), in_use: running * self.sizes.cells }
    }

    fn start(&mut self, ledger: &mut Ledger, slot: usize, wish: Wish<'_>, _: &dyn Facts) {
        let (Found { checkpoints, path, .. }, goes_on) = self.find(&ledger.slots[slot], wish);
        if goes_on {
            self.tables[slot].iter().for_each(|&page| self.pool.run(page));
            ledger.slots[slot].is_busy = true;
            return ledger.moves.push(Move::Resume { slot, length: ledger.slots[slot].read, checkpoint: None });
        }
        let shared = ledger.slots[slot].shared_with(wish);
        if ledger.slots[slot].is_forked_at(shared) {
            self.keep_and_empty(ledger, slot);
        } else {
            while ledger.slots[slot].saved() > shared {
                self.thin(ledger, slot, ledger.slots[slot].checkpoints.len() - 1);
            }
            self.empty(ledger, slot);
        }
        let held = path.iter().map(|&node| self.hold(node)).collect();
        self.tables[slot] = self.fetch(ledger, &path, held);
        let last = checkpoints.last().copied();
        if let Some(last) = last {
            let entry = self.tree.entry(last.state);
            entry.used = ledger.now;
            if let Some(copy) = entry.last_page {
                self.make_room(ledger, 1);
                let page = self.pool.take();
                self.tables[slot].push(page);
                ledger.moves.push(Move::RestorePage { page, copy });
            }
        }
        let read = last.map_or(0, |last| last.place.length);
        ledger.moves.push(Move::Resume { slot, length: read, checkpoint: last.map(|last| last.state) });
        ledger.slots[slot] = Slot { read, checkpoints, is_busy: true, ..Slot::default() };
    }

    fn reserve(&mut self, ledger: &mut Ledger, lengths: &[(usize, usize)], _: &dyn Facts) {
        lengths.iter().for_each(|&(slot, length)| self.extend(ledger, slot, length));
    }

    fn checkpoint(&mut self, ledger: &mut Ledger, slot: usize, place: Place) -> Checkpoint {
        let path = self.tree.grow(&ledger.slots[slot].sequence, place.length);
        for (index, &node) in path.iter().enumerate() {
            // The same cells may have been read twice. The page that no slot holds is the one to give up.
            if !matches!(self.tree.tier(node), Tier::Device(known) if self.pool.is_shared(known)) {
                self.relocate(ledger, node, Tier::Device(self.tables[slot][index]));
            }
        }
        let sequence = &ledger.slots[slot].sequence;
        let state = self.tree.checkpoint_at(&path, sequence, place.length).unwrap_or_else(|| {
            let state = ledger.moves.save(|copy| Move::SaveState { slot, copy });
            let partial = (!place.length.is_multiple_of(self.sizes.cells)).then(|| self.tables[slot][path.len()]);
            let last_page = partial.map(|page| ledger.moves.save(|copy| Move::SavePage { page, copy }));
            self.tree.add(&path, sequence, Checkpoint { place, state }, last_page);
            state
        });
        self.doomed.remove(&state);
        let entry = self.tree.entry(state);
        entry.used = ledger.now;
        entry.checkpoint.place = entry.checkpoint.place.max(place);
        entry.checkpoint
    }

    /// It stays in the tree if another conversation may need it.
    fn thin(&mut self, ledger: &mut Ledger, slot: usize, index: usize) {
        let branches = self.tree.branches_after(&ledger.slots[slot].checkpoints, index);
        let state = ledger.slots[slot].checkpoints.remove(index).state;
        self.is_unsettled = true;
        if !branches {
            self.doomed.insert(state);
            self.remove_doomed(ledger);
        }
    }

    fn stop(&mut self, ledger: &mut Ledger, slot: usize) {
        self.tables[slot].iter().for_each(|&page| self.pool.rest(page, ledger.now));
        let Slot { sequence, read, is_busy, is_reusable, .. } = &mut ledger.slots[slot];
        if !*is_reusable || *read == 0 || sequence.border_at_or_before(*read) < *read {
            return self.empty(ledger, slot);
        }
        *is_busy = false;
        sequence.truncate(*read);
        self.tables[slot].drain(read.div_ceil(self.sizes.cells)..).for_each(|page| self.pool.release(page));
    }

    fn park(&mut self, ledger: &mut Ledger, slot: usize, _: &dyn Facts) {
        self.keep_and_empty(ledger, slot);
    }

    /// The checkpoints that slots list do not count, and go last. Those of exports stay. A checkpoint takes along the pages
    /// that only it needs.
    fn settle(&mut self, ledger: &mut Ledger) {
        if !std::mem::take(&mut self.is_unsettled) {
            return;
        }
        let listed: HashSet<_> = ledger.slots.iter().flat_map(|slot| &slot.checkpoints).map(|it| it.state).collect();
        let by_age = self.tree.entries().filter(|entry| !ledger.is_pinned(entry.checkpoint.state)).map(|entry| {
            let (state, page) = (entry.checkpoint.state, entry.last_page.map(|_| self.sizes.page_size));
            let is_listed = listed.contains(&state);
            let size = if is_listed { Bytes(0) } else { self.sizes.state_size + page.unwrap_or_default() };
            (is_listed, entry.used, state, size)
        });
        let mut by_age: Vec<_> = by_age.collect();
        by_age.sort_unstable();
        let mut states: Bytes = by_age.iter().map(|&(.., size)| size).sum();
        for (.., state, size) in by_age {
            if states + self.swapped <= self.cache_ram {
                break;
            }
            states = states.saturating_sub(size);
            self.remove(ledger, state);
        }
        ledger.host_memory = states + self.swapped;
    }

    fn forget(&mut self, ledger: &mut Ledger) {
        (0..self.tables.len()).for_each(|slot| self.empty(ledger, slot));
        let states: Vec<_> = self.tree.entries().map(|entry| entry.checkpoint.state).collect();
        states.into_iter().for_each(|state| self.remove(ledger, state));
    }

    fn erase(&mut self, ledger: &mut Ledger, slot: usize) {
        (0..ledger.slots[slot].checkpoints.len()).rev().for_each(|index| self.thin(ledger, slot, index));
        self.empty(ledger, slot);
    }

    fn export_unwritten(&mut self, ledger: &mut Ledger, _: bool) -> Option<Conversation<CopyId>> {
        let slot = ledger.slots.iter().position(Slot::is_unwritten)?;
        ledger.slots[slot].written = ledger.slots[slot].read;
        Some(self.conversation(ledger, slot, PASS_IN_ROWS))
    }

    fn export(&mut self, ledger: &mut Ledger, slot: usize) -> Conversation<CopyId> {
        self.conversation(ledger, slot, 1)
    }

    fn export_all(&mut self, ledger: &mut Ledger) -> Vec<Conversation<CopyId>> {
        self.conversations(ledger)
    }

    fn locate(&self, state: CopyId, pages: Range<usize>) -> Vec<Location> {
        let location = |&node: &NodeId| match self.tree.tier(node) {
            Tier::Device(page) => Location::Device(page),
            Tier::Host(copy) => Location::Host(copy),
            Tier::Nowhere => unreachable!("the pages before a checkpoint are somewhere"),
        };
        self.tree.path(state)[pages].iter().map(location).collect()
    }

    fn released(&mut self, ledger: &mut Ledger) {
        self.remove_doomed(ledger);
        self.is_unsettled = true;
    }

    fn load(&mut self, ledger: &mut Ledger, slot: usize, piece: Piece<CopyId>, _: &dyn Facts) {
        self.take_in(ledger, slot, piece);
    }

    fn pages(&self, slot: usize) -> &[Page] {
        &self.tables[slot]
    }

    fn lent(&self) -> Vec<Page> {
        self.pool.live_lent()
    }
}
