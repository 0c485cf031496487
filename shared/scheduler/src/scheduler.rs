//! The queue and the running requests: who starts, who makes way, and what the next step is.

mod storage;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use sublet_domain::Token;

use crate::cache::{Cache, CacheUse, Ledger, Offer};
use crate::checkpoints::{self, Outset, Place, WIDEST_GAP};
use crate::chunk::{ChunkLimits, PASS_IN_ROWS, next_chunk};
use crate::config::{Config, Layout};
use crate::paged::Paged;
use crate::request::{Caching, Request, RequestId, Source};
use crate::sequence::Sequence;
use crate::slot::{self, Slot, Wish};
use crate::step::{Facts, Page, Start, Step, Work};
use crate::turns::{Turn, Turns};
use crate::unified::Unified;

/// A request starts beside others only if its reply has this much room.
const ROOM_TO_START: usize = 256;

struct Waiting {
    request: Request,
    /// Whether it has had a slot, and had to give it up.
    was_preempted: bool,
    /// How many cells it could take from each slot's request, once that has read them.
    shared: Vec<usize>,
}

impl Waiting {
    fn wish(&self) -> Wish<'_> {
        let Request { prompt, caching, slot, .. } = &self.request;
        let reuses = *caching == Caching::On || (*caching == Caching::Fresh && self.was_preempted);
        // The last cell is always read, for its logits.
        Wish { prompt, most: if reuses { prompt.border_at_or_before(prompt.len() - 1) } else { 0 }, slot: *slot }
    }
}

struct Running {
    id: RequestId,
    /// Its prompt is in the slot.
    request: Request,
    /// The checkpoints that are yet to be saved.
    due: BTreeSet<Place>,
    /// Whether it waits for cells from storage.
    is_loading: bool,
}

/// Decides what a runner does next.
pub struct Scheduler {
    config: Config,
    cache: Box<dyn Cache>,
    ledger: Ledger,
    waiting: BTreeMap<RequestId, Waiting>,
    running: Vec<Option<Running>>,
    arrivals: u64,
    /// Whether anything has happened that may let a request start. A round of replies is no such thing.
    may_admit: bool,
    turns: Turns,
    /// The last step's turn, and whether replies ran.
    last_turn: (Turn, bool),
}

impl Scheduler {
    /// One with empty slots.
    pub fn new(config: Config) -> Self {
        let Config { context, slots, cache_ram, .. } = config;
        Self {
            config,
            cache: match config.layout {
                Layout::Paged(pages) => Box::new(Paged::new(pages, slots, cache_ram)),
                Layout::Unified { reversible } => Box::new(Unified::new(context, reversible, slots, cache_ram)),
            },
            ledger: Ledger { slots: vec![Slot::default(); slots], ..Ledger::default() },
            waiting: BTreeMap::new(),
            running: (0..slots).map(|_| None).collect(),
            arrivals: 0,
            may_admit: false,
            turns: Turns::default(),
            last_turn: (Turn::Wait, false),
        }
    }

    /// Queues a request.
    pub fn submit(&mut self, request: Request) -> RequestId {
        self.arrivals += 1;
        let id = RequestId(self.arrivals);
        self.enqueue(id, request, false);
        id
    }

    /// The next step. Its moves must be made even if its work is to wait.
    pub fn plan(&mut self, facts: &dyn Facts) -> Step {
        self.ledger.now += 1;
        self.relieve(facts);
        let started = if std::mem::take(&mut self.may_admit) { self.admit(facts) } else { Vec::new() };
        let replying: Vec<_> = (0..self.config.slots).filter(|&slot| self.is_decoding(slot)).collect();
        let readable = self.readable(!replying.is_empty(), facts);
        let turn = self.turns.next(!replying.is_empty(), facts.encoder_waits(), readable);
        self.last_turn = (turn.clone(), !replying.is_empty());
        let work = match turn {
            Turn::Read(slot, cells) => {
                self.cache.reserve(&mut self.ledger, &[(slot, cells.end)], facts);
                Work::Read { slot, cells }
            }
            Turn::Decode => self.round(replying, facts),
            Turn::Lend | Turn::Wait => Work::Wait,
        };
        self.cache.settle(&mut self.ledger);
        let work = if self.last_turn.0 == Turn::Lend { Work::Lend { live: self.cache.lent() } } else { work };
        Step { moves: self.ledger.moves.take(), started, work }
    }

    /// The step has left `cells` more in a slot's cache, and has added `tokens` to its reply.
    pub fn advance(&mut self, slot: usize, cells: usize, tokens: &[Token]) {
        self.may_admit |= !self.is_decoding(slot);
        self.ledger.slots[slot].read += cells;
        self.ledger.slots[slot].sequence.extend(tokens);
        self.cache.advanced(&self.ledger, slot);
        self.save_if_due(slot);
    }

    /// The step's work took this long.
    pub fn spent(&mut self, took: Duration) {
        self.turns.record(&self.last_turn.0, took, self.last_turn.1);
    }

    /// A request has ended, or its caller has left. What it has read stays cached.
    pub fn finish(&mut self, request: RequestId) {
        self.may_admit = true;
        if self.waiting.remove(&request).is_none()
            && let Some(slot) = self.slot_of(request)
        {
            self.stop(slot);
        }
    }

    /// A request has ended by a fault that leaves its slot in doubt.
    pub fn abort(&mut self, request: RequestId) {
        if let Some(slot) = self.slot_of(request) {
            self.ledger.slots[slot].is_reusable = false;
        }
        self.finish(request);
    }

    /// A step's moves have failed, so its work was not done. Drops all that is cached. The running requests start again,
    /// and ask nothing more of the cache, so that they cannot fail the same way.
    pub fn start_over(&mut self) {
        for slot in 0..self.config.slots {
            self.ledger.slots[slot].is_reusable = false;
            if let Some(running) = &mut self.running[slot] {
                running.request.caching = Caching::Off;
                self.requeue(slot);
            }
        }
        self.ledger.exports.clear();
        self.cache.forget(&mut self.ledger);
    }

    /// The request that runs in a slot.
    pub fn request(&self, slot: usize) -> Option<RequestId> {
        self.running[slot].as_ref().map(|running| running.id)
    }

    /// The prompt and the reply so far of a slot's request.
    pub fn sequence(&self, slot: usize) -> &Sequence {
        &self.ledger.slots[slot].sequence
    }

    /// The cells in a slot's cache.
    pub fn cached(&self, slot: usize) -> usize {
        self.ledger.slots[slot].read
    }

    /// A slot's pages, in the order of its cells. They cover at least the step's work.
    pub fn pages(&self, slot: usize) -> &[Page] {
        self.cache.pages(slot)
    }

    /// How full the cache on the device is.
    pub fn cache_use(&self) -> CacheUse {
        self.cache.usage(&self.ledger)
    }

    /// How many requests wait for a slot.
    pub fn queued(&self) -> usize {
        self.waiting.len()
    }

    fn slot_of(&self, request: RequestId) -> Option<usize> {
        (0..self.config.slots).find(|&slot| self.request(slot) == Some(request))
    }

    fn runners(&self) -> impl Iterator<Item = (usize, &Running)> {
        self.running.iter().enumerate().filter_map(|(slot, running)| Some((slot, running.as_ref()?)))
    }

    /// Whether the slot's prompt is behind it: all is in the cache but the token sampled last.
    fn is_decoding(&self, slot: usize) -> bool {
        let Slot { sequence, read, is_busy, .. } = &self.ledger.slots[slot];
        *is_busy && sequence.len() > sequence.prompt_len() && read + 1 == sequence.len() && !self.is_loading(slot)
    }

    fn takes_checkpoints(&self, request: &Request) -> bool {
        self.cache.needs_checkpoints() && self.config.checkpoints > 0 && request.caching == Caching::On
    }

    fn enqueue(&mut self, id: RequestId, request: Request, was_preempted: bool) {
        self.waiting.insert(id, Waiting { request, was_preempted, shared: vec![0; self.config.slots] });
        (0..self.config.slots).for_each(|slot| self.introduce(id, slot));
        self.may_admit = true;
    }

    /// Notes where a waiting request parts from a slot's, and has that one save a checkpoint there.
    fn introduce(&mut self, id: RequestId, slot: usize) {
        let takes_checkpoints = self.running[slot].as_ref().is_some_and(|it| self.takes_checkpoints(&it.request));
        let (Some(waiting), Some(running)) = (self.waiting.get_mut(&id), &mut self.running[slot]) else { return };
        let (held, wish) = (&self.ledger.slots[slot], waiting.wish());
        // A request that has read its whole prompt saves nothing more for others.
        let is_reading = held.is_reusable && held.read + 1 < held.sequence.len() && wish.most > 0;
        let most = held.sequence.border_at_or_before(wish.most.min(held.sequence.len() - 1));
        let shared = if is_reading { wish.prompt.shared_with(&held.sequence).min(most) } else { 0 };
        waiting.shared[slot] = shared;
        let before = running.due.iter().map(|place| place.length).rfind(|&length| length <= shared);
        if takes_checkpoints && shared > held.read && shared >= before.unwrap_or(held.saved()) + PASS_IN_ROWS {
            running.due.insert(Place::at(shared));
        }
    }

    /// Whether an older request is about to put much more of this one's prompt in the cache.
    fn will_be_read(&self, id: RequestId, waiting: &Waiting, offer: Offer) -> bool {
        self.runners().filter(|(_, running)| running.id < id).any(|(slot, running)| {
            let shared = waiting.shared[slot];
            let mut due = running.due.iter().map(|place| place.length);
            let usable =
                if self.cache.needs_checkpoints() { due.rfind(|&length| length <= shared) } else { Some(shared) };
            usable.is_some_and(|usable| usable > self.cached(slot) && usable >= offer.cached + PASS_IN_ROWS)
        })
    }

    fn has_room(&self, request: &Request, offer: Offer) -> bool {
        let replied = request.prompt.len() - request.prompt.prompt_len();
        let room = request.max_tokens.map_or(ROOM_TO_START, |most| most.saturating_sub(replied).min(ROOM_TO_START));
        let length = self.config.context.min(request.prompt.len() + room);
        self.cache.fits(&self.ledger, &|_| 0, length - offer.in_use)
    }

    /// Starts waiting requests, in order. One that has no room is passed for as long as an older one runs: until then it
    /// might have had to wait anyway. After that nobody passes it, so the room comes.
    fn admit(&mut self, facts: &dyn Facts) -> Vec<Start> {
        let mut started = Vec::new();
        for id in self.waiting.keys().copied().collect::<Vec<_>>() {
            let waiting = &self.waiting[&id];
            let Some(slot) = slot::choose(&self.ledger.slots, waiting.wish()) else { continue };
            let offer = self.cache.offer(&self.ledger, slot, waiting.wish());
            if self.will_be_read(id, waiting, offer) {
                continue;
            }
            if self.has_room(&waiting.request, offer) {
                started.extend(self.start(id, slot, offer, facts));
            } else if self.runners().all(|(_, running)| running.id > id) {
                break;
            }
        }
        started
    }

    fn start(&mut self, id: RequestId, slot: usize, offer: Offer, facts: &dyn Facts) -> Option<Start> {
        let waiting = self.waiting.remove(&id)?;
        self.cache.start(&mut self.ledger, slot, waiting.wish(), facts);
        let (most, cached) = (waiting.wish().most, self.cached(slot));
        let mut request = waiting.request;
        let is_loading = match request.source {
            Source::Prefill => false,
            Source::Storage => most >= cached + PASS_IN_ROWS,
            Source::File => true,
        };
        let mut due = BTreeSet::new();
        if self.takes_checkpoints(&request) {
            let outset = Outset { saved: self.ledger.slots[slot].saved(), cached, fork: offer.seen };
            due.extend(checkpoints::places(&request, outset, self.config.rows));
        }
        self.ledger.slots[slot].sequence = std::mem::take(&mut request.prompt);
        self.ledger.slots[slot].is_reusable = request.caching != Caching::Off;
        self.running[slot] = Some(Running { id, request, due, is_loading });
        self.thin(slot);
        self.save_if_due(slot);
        self.waiting.keys().copied().collect::<Vec<_>>().into_iter().for_each(|other| self.introduce(other, slot));
        Some(Start { request: id, slot, cached })
    }

    fn save_if_due(&mut self, slot: usize) {
        let Some(running) = &self.running[slot] else { return };
        let (read, saved) = (self.cached(slot), self.ledger.slots[slot].saved());
        let after_next_round = read + 1 + self.config.draft_depth.min(WIDEST_GAP / 2);
        let is_far = self.is_decoding(slot) && after_next_round > saved + WIDEST_GAP;
        let due = running.due.first().copied().filter(|place| place.length == read);
        let Some(place) = due.or((is_far && self.takes_checkpoints(&running.request)).then_some(Place::at(read)))
        else {
            return;
        };
        self.running[slot].iter_mut().for_each(|running| running.due.retain(|place| place.length > read));
        let checkpoint = self.cache.checkpoint(&mut self.ledger, slot, place);
        self.ledger.slots[slot].checkpoints.push(checkpoint);
        self.thin(slot);
    }

    fn thin(&mut self, slot: usize) {
        let (end, most) = (self.sequence(slot).len(), self.config.checkpoints);
        while let Some(index) = checkpoints::spare(&self.ledger.slots[slot].checkpoints, end, most) {
            self.cache.thin(&mut self.ledger, slot, index);
        }
    }

    fn stop(&mut self, slot: usize) -> Option<Running> {
        self.cache.stop(&mut self.ledger, slot);
        self.ledger.slots[slot].idle_since = self.ledger.now;
        self.running[slot].take()
    }

    /// Sends a slot's request back to its place in the queue, with its reply so far.
    fn requeue(&mut self, slot: usize) {
        let prompt = self.sequence(slot).clone();
        if let Some(Running { id, request, .. }) = self.stop(slot) {
            self.enqueue(id, Request { prompt, ..request }, true);
        }
    }

    /// While the running requests have outgrown the cache, preempts the youngest.
    fn relieve(&mut self, facts: &dyn Facts) {
        while !self.cache.fits(&self.ledger, &|_| 0, 0) {
            let (youngest, _) = self.runners().max_by_key(|(_, running)| running.id).expect("nothing fits anywhere");
            self.requeue(youngest);
            self.cache.park(&mut self.ledger, youngest, facts);
        }
    }

    /// What each slot that is still in its prompt could read now.
    fn readable(&self, replying: bool, facts: &dyn Facts) -> Vec<(usize, Range<usize>)> {
        let rows = if replying { self.config.rows_beside_replies } else { self.config.rows };
        let limits = ChunkLimits { rows, mixes: self.config.mixes_rows };
        let chunk = |(slot, running): (usize, &Running)| {
            let sequence = self.sequence(slot);
            let cells = self.cached(slot)..running.due.first().map_or(sequence.len(), |place| place.length);
            Some((slot, next_chunk(sequence, cells, limits, |picture| facts.is_encoded(running.id, picture))?))
        };
        self.runners()
            .filter(|&(slot, running)| !running.is_loading && !self.is_decoding(slot))
            .filter_map(chunk)
            .collect()
    }

    /// A round with the longest drafts that there is room for.
    fn round(&mut self, slots: Vec<usize>, facts: &dyn Facts) -> Work {
        let longest = slots.iter().map(|&slot| self.sequence(slot).len()).max().unwrap_or(0);
        let most = self.config.draft_depth.min(self.config.context - longest);
        let fits =
            |&depth: &usize| self.cache.fits(&self.ledger, &|slot| depth * usize::from(slots.contains(&slot)), 0);
        let depth = (1..=most).rfind(fits).unwrap_or(0);
        let lengths: Vec<_> = slots.iter().map(|&slot| (slot, self.sequence(slot).len() + depth)).collect();
        self.cache.reserve(&mut self.ledger, &lengths, facts);
        Work::Decode { slots, depth }
    }
}
