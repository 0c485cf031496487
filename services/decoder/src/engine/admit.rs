//! Gives waiting tasks a slot, with as much of their prompt in it as any cache holds, and finds room in the shared cache.

use std::cmp::Reverse;
use std::time::Instant;

use sublet_domain::Error;

use super::caches::Bookmarks;
use super::parking::Parked;
use super::schedule::checkpoint_places;
use super::sequence::Sequence;
use super::task::Task;
use super::worker::{Slot, Worker};

/// Fewer cells than this are read again about as fast as they are copied.
const WORTH_PARKING: usize = 256;

/// Attention runs over every slot's cells, masked or not. An idle conversation this long would slow the running ones,
/// so it is parked when another starts.
const WORTH_MOVING_ASIDE: usize = 2048;

/// A task starts beside others only if its reply has this much room.
const ROOM_TO_START: usize = 256;

/// What a cached conversation has to offer a prompt.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Offer {
    /// The cells that need not be read again.
    reusable: usize,
    /// The cells that are the same.
    shared: usize,
}

impl Offer {
    /// Whether the prompt is another conversation, so that the cached one should be kept beside it. A reply that does
    /// not come back says nothing: it is regenerated, or sent without its thinking.
    fn is_a_fork_of(self, cached: &Sequence) -> bool {
        cached.prompt_len() >= self.shared + WORTH_PARKING
            || (self.shared < WORTH_PARKING && cached.len() >= self.shared + WORTH_PARKING)
    }
}

impl Worker {
    /// Starts waiting tasks, in order, while there are slots and room.
    pub(super) fn admit(&mut self) {
        let mut index = 0;
        while let Some(task) = self.waiting.get(index) {
            let running = self.running_cells();
            let room = task.max_tokens.map_or(ROOM_TO_START, |most| most.get().min(ROOM_TO_START));
            let no_room = running > 0 && running + task.sequence.len() + room > self.limits.cells;
            if no_room || self.idle_slots().next().is_none() {
                return;
            }
            match self.best_slot(task) {
                // It waits for one slot, and holds up nobody who can take another.
                None => index += 1,
                Some(slot) => {
                    if let Some(task) = self.waiting.remove(index) {
                        self.start(slot, task);
                    }
                }
            }
        }
    }

    /// The cells that running tasks hold or are about to read.
    pub(super) fn running_cells(&self) -> usize {
        self.slots.iter().filter_map(Slot::task).map(|task| task.sequence.len()).sum()
    }

    fn idle_slots(&self) -> impl Iterator<Item = (usize, &Sequence, Instant)> {
        self.slots.iter().enumerate().filter_map(|(index, slot)| match slot {
            Slot::Idle { cached, since } => Some((index, cached, *since)),
            Slot::Busy { .. } => None,
        })
    }

    fn offer(&self, task: &Task, cached: &Sequence, bookmarks: &Bookmarks) -> Offer {
        if task.pool.is_some() || !task.cache_prompt && !task.has_started() {
            return Offer::default();
        }
        // The last cell is always read, for its logits.
        let most = task.sequence.border_at_or_before(task.sequence.len() - 1);
        let shared = task.sequence.shared_with(cached).min(most);
        Offer { reusable: self.caches.resumable(bookmarks, shared), shared }
    }

    /// The slot with the most of the prompt, or else the one whose cache will be missed least.
    fn best_slot(&self, task: &Task) -> Option<usize> {
        let allowed = self.idle_slots().filter(|(slot, ..)| task.wanted_slot.is_none_or(|wanted| wanted == *slot));
        let ranked = allowed.map(|(slot, cached, since)| {
            let offer = self.offer(task, cached, &self.caches.slots[slot]);
            // Every prompt shares its first few tokens with every other, which is no reason to take a slot's cache.
            let is_missed = cached.len() >= WORTH_PARKING;
            let offer = if is_missed && offer.shared < WORTH_PARKING { Offer::default() } else { offer };
            (offer, !is_missed, Reverse(is_missed.then_some(since)), Reverse(slot))
        });
        ranked.max().map(|(.., slot)| slot.0)
    }

    fn start(&mut self, slot: usize, mut task: Task) {
        let now = Instant::now();
        let long = self.idle_slots().filter(|&(other, cached, _)| other != slot && cached.len() >= WORTH_MOVING_ASIDE);
        for other in long.map(|(other, ..)| other).collect::<Vec<_>>() {
            if self.park(other) {
                self.empty(other);
            }
        }
        let offer = self.fill_slot(slot, &task).unwrap_or_else(|error| {
            tracing::warn!("a cached prompt is read again: {error}");
            self.caches.clear(slot);
            Offer::default()
        });
        if let Some(most) = self.caches.checkpoint_limit.filter(|_| task.cache_prompt) {
            let tokens = task.sequence.tokens().iter().enumerate();
            let turn_ends: Vec<_> =
                tokens.filter(|(_, token)| self.ends_turn(**token)).map(|(cell, _)| cell + 1).collect();
            task.checkpoints_due = checkpoint_places(&task.sequence, offer.reusable, offer.shared, &turn_ends, most);
            task.checkpoints_due.reverse();
        }
        if !task.has_started() {
            task.acceptance = self.last_acceptance.handed_on();
        }
        task.start(slot, offer.reusable, now);
        self.slots[slot] = Slot::Busy { task: Box::new(task), since: now };
    }

    /// Leaves in an idle slot the longest prefix of the task that it or a parked conversation holds.
    fn fill_slot(&mut self, slot: usize, task: &Task) -> Result<Offer, Error> {
        let Slot::Idle { cached, .. } = &self.slots[slot] else { return Ok(Offer::default()) };
        let mut offer = self.offer(task, cached, &self.caches.slots[slot]);
        let is_fork = offer.is_a_fork_of(cached);
        let parked = self.parking.iter().map(|parked| self.offer(task, &parked.sequence, &parked.caches.bookmarks));
        let best = parked.zip(0..).max().unwrap_or_default();
        if best.0.reusable > offer.reusable + WORTH_PARKING / 2
            && let Some(parked) = self.parking.take(best.1)
        {
            offer = best.0;
            self.evict(slot);
            self.make_room(parked.sequence.len(), slot);
            if self.caches.used() + parked.sequence.len() > self.limits.cells {
                self.parking.park(parked);
                return Ok(Offer::default());
            }
            self.caches.restore(slot, &parked.caches)?;
            if offer.is_a_fork_of(&parked.sequence) {
                self.parking.park(parked);
            }
        } else {
            offer.shared = offer.shared.max(best.0.shared);
            if is_fork {
                self.park(slot);
            }
        }
        self.caches.cut(slot, &task.sequence, offer.reusable)?;
        Ok(offer)
    }

    /// Copies an idle slot's conversation to host memory, and says whether it is there now.
    fn park(&mut self, slot: usize) -> bool {
        let Slot::Idle { cached, .. } = &self.slots[slot] else { return false };
        if cached.len() < WORTH_PARKING || self.caches.saved_size(slot) > self.parking.limit {
            return false;
        }
        let saved =
            self.caches.save(slot).inspect_err(|error| tracing::warn!("a conversation was not parked: {error}"));
        saved.map(|caches| self.parking.park(Parked { sequence: cached.clone(), caches })).is_ok()
    }

    fn empty(&mut self, slot: usize) {
        self.caches.clear(slot);
        self.slots[slot] = Slot::idle(Sequence::default());
    }

    fn evict(&mut self, slot: usize) {
        self.park(slot);
        self.empty(slot);
    }

    /// Evicts idle conversations, the oldest first and never that of `spared`, until `cells` more would fit.
    pub(super) fn make_room(&mut self, cells: usize, spared: usize) {
        while self.caches.used() + cells > self.limits.cells {
            let holding = self.idle_slots().filter(|&(slot, ..)| slot != spared && self.caches.slots[slot].read > 0);
            let Some((oldest, ..)) = holding.min_by_key(|&(.., since)| since) else { return };
            self.evict(oldest);
        }
    }

    /// While the running tasks have outgrown the cache, sends the youngest back to the head of the queue.
    pub(super) fn relieve(&mut self) {
        while self.running_cells() > self.limits.cells {
            let running = self.slots.iter().enumerate().filter_map(|(index, slot)| match slot {
                Slot::Busy { since, .. } => Some((*since, index)),
                Slot::Idle { .. } => None,
            });
            let Some((slot, task)) = running.max().and_then(|(_, slot)| Some((slot, self.take_task(slot)?))) else {
                return;
            };
            self.keep_cached(slot, task.sequence.clone());
            self.evict(slot);
            self.waiting.push_front(task);
        }
    }
}
