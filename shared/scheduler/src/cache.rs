//! What the scheduler asks of either kind of cache.

use std::collections::BTreeMap;
use std::ops::Range;

use sublet_domain::Bytes;

use crate::checkpoints::{Checkpoint, Place};
use crate::moves::Moves;
use crate::slot::{Slot, Wish};
use crate::step::{CopyId, Facts, Page};
use crate::stored::{Conversation, Export, ExportId, Location, Piece};

/// The state that the scheduler and its cache both work on.
#[derive(Default)]
pub struct Ledger {
    pub slots: Vec<Slot>,
    pub moves: Moves,
    /// The steps so far, which is all the time that "least recently used" needs.
    pub now: u64,
    /// The copies that each export needs, which are not dropped. Its last checkpoint's state comes last.
    pub exports: BTreeMap<ExportId, Vec<CopyId>>,
    pub exports_named: u64,
    /// What counted against the limit when the cache last settled.
    pub host_memory: Bytes,
}

impl Ledger {
    pub fn pin(&mut self, conversation: Conversation<CopyId>) -> Export {
        self.exports_named += 1;
        let states = conversation.checkpoints.iter().map(|saved| saved.state);
        self.exports.insert(ExportId(self.exports_named), conversation.whole.into_iter().chain(states).collect());
        (ExportId(self.exports_named), conversation)
    }

    pub fn is_pinned(&self, copy: CopyId) -> bool {
        self.exports.values().any(|copies| copies.contains(&copy))
    }
}

/// What the cache has for a prompt in one slot.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// The cells that need not be read.
    pub cached: usize,
    /// The cells that the cache has seen, whether or not it can go on from there.
    pub seen: usize,
    /// Of those that need not be read, the cells that running requests hold already.
    pub in_use: usize,
}

/// The cells on the device.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheUse {
    /// Those that hold a conversation, running or idle.
    pub used: usize,
    /// Those that slots would hold beside these, if they shared no prefix.
    pub shared: usize,
    /// All of them.
    pub total: usize,
}

/// The cells on the device, and their copies in host memory.
pub trait Cache {
    /// Whether a prefix is usable only up to a checkpoint.
    fn needs_checkpoints(&self) -> bool;

    /// Whether the running requests fit if each grows by `growth(slot)` cells, and beside them `more` new cells.
    fn fits(&self, ledger: &Ledger, growth: &dyn Fn(usize) -> usize, more: usize) -> bool;

    fn usage(&self, ledger: &Ledger) -> CacheUse;

    fn offer(&self, ledger: &Ledger, slot: usize, wish: Wish<'_>) -> Offer;

    /// Makes an idle slot busy, with the cells and checkpoints of the offer. Its sequence is then the caller's to set.
    fn start(&mut self, ledger: &mut Ledger, slot: usize, wish: Wish<'_>, facts: &dyn Facts);

    /// Makes room for these slots to reach these lengths, which fit, at the cost of idle conversations.
    fn reserve(&mut self, ledger: &mut Ledger, lengths: &[(usize, usize)], facts: &dyn Facts);

    /// The slot has read more cells.
    fn advanced(&mut self, _: &Ledger, _slot: usize) {}

    /// Saves a checkpoint where the slot stands.
    fn checkpoint(&mut self, ledger: &mut Ledger, slot: usize, place: Place) -> Checkpoint;

    /// Takes one of a slot's checkpoints out of its list.
    fn thin(&mut self, ledger: &mut Ledger, slot: usize, index: usize);

    /// Makes a busy slot idle. If it is reusable it keeps what it can.
    fn stop(&mut self, ledger: &mut Ledger, slot: usize);

    /// Empties an idle slot, and keeps its conversation if that is worth it.
    fn park(&mut self, ledger: &mut Ledger, slot: usize, facts: &dyn Facts);

    /// Drops copies until host memory is within its limit. It is called last in each plan.
    fn settle(&mut self, ledger: &mut Ledger);

    /// Drops all that is cached. No slot is busy.
    fn forget(&mut self, ledger: &mut Ledger);

    /// Empties an idle slot, and drops what only its conversation has a use for.
    fn erase(&mut self, ledger: &mut Ledger, slot: usize);

    fn has_unwritten(&self, ledger: &Ledger) -> bool {
        ledger.slots.iter().any(Slot::is_unwritten)
    }

    /// An idle conversation that is worth writing now. From here on it counts as written.
    fn export_unwritten(&mut self, ledger: &mut Ledger, flushes: bool) -> Option<Conversation<CopyId>>;

    /// All that an idle slot holds.
    fn export(&mut self, ledger: &mut Ledger, slot: usize) -> Conversation<CopyId>;

    /// All that is cached, the least recently used first. It stays only while it is pinned. No slot is busy.
    fn export_all(&mut self, ledger: &mut Ledger) -> Vec<Conversation<CopyId>>;

    /// Where these of the full pages before a checkpoint are.
    fn locate(&self, _state: CopyId, _pages: Range<usize>) -> Vec<Location> {
        Vec::new()
    }

    /// Some copies are pinned no longer.
    fn released(&mut self, ledger: &mut Ledger);

    /// Gives a busy slot a piece of its prompt, and sees to it that the piece's copies are dropped in time.
    fn load(&mut self, ledger: &mut Ledger, slot: usize, piece: Piece<CopyId>, facts: &dyn Facts);

    /// A slot's pages, in the order of its cells.
    fn pages(&self, _slot: usize) -> &[Page] {
        &[]
    }

    /// The pages in use that a lease overwrites.
    fn lent(&self) -> Vec<Page> {
        Vec::new()
    }
}
