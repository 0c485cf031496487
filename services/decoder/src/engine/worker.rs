//! The engine's thread: it owns the contexts, and runs one step after another.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use sublet_domain::{EngineStatus, Error, Finish, SlotStatus, Token, TokenCount};
use sublet_llama::{Batch, Vocabulary};

use super::Shared;
use super::caches::Caches;
use super::drafter::{Chooser, Records};
use super::parking::Parking;
use super::pictures::Courier;
use super::schedule::{Step, Turns};
use super::sequence::Sequence;
use super::task::Task;
use crate::lessor::Lessor;
use crate::sampling::Sampled;

/// A caller that leaves wakes nobody, so while tasks wait for the encoder the engine looks this often.
const LOOK_AGAIN: Duration = Duration::from_millis(50);

/// The sizes that steps keep to.
pub struct Limits {
    /// The cache that all slots share.
    pub cells: usize,
    /// The rows of a pass.
    pub rows: usize,
    /// The rows of a pass that running replies wait for.
    pub rows_beside_replies: usize,
    /// The tokens of a draft.
    pub draft: usize,
}

/// What ends a reply.
pub struct Ending {
    pub vocabulary: Vocabulary,
    pub context: usize,
}

impl Ending {
    /// Adds a token to a reply, and says whether it is the last.
    pub fn emit(&self, task: &mut Task, sampled: Sampled) -> Option<Finish> {
        let ends_turn = self.vocabulary.is_end_of_generation(sampled.token);
        let ends_line = self.vocabulary.piece(sampled.token).contains(&b'\n');
        let limit = task.emit(sampled, self.context);
        let overdue = ends_line && task.time_limit.is_some_and(|limit| task.timings.generation_time > limit);
        ends_turn.then_some(Finish::EndOfTurn).or(limit).or(overdue.then_some(Finish::MaxTokens))
    }
}

/// One sequence of the contexts.
pub enum Slot {
    /// It holds what its last task left.
    Idle {
        cached: Sequence,
        since: Instant,
    },
    Busy {
        task: Box<Task>,
        since: Instant,
    },
}

impl Slot {
    pub fn idle(cached: Sequence) -> Self {
        Self::Idle { cached, since: Instant::now() }
    }

    pub fn task(&self) -> Option<&Task> {
        if let Self::Busy { task, .. } = self { Some(task) } else { None }
    }

    pub fn task_mut(&mut self) -> Option<&mut Task> {
        if let Self::Busy { task, .. } = self { Some(task) } else { None }
    }

    pub fn take_task(&mut self) -> Option<Task> {
        self.task()?;
        if let Self::Busy { task, .. } = std::mem::replace(self, Self::idle(Sequence::default())) {
            Some(*task)
        } else {
            None
        }
    }
}

/// Everything that the engine's thread owns.
pub struct Worker {
    pub caches: Caches,
    pub lessor: Lessor,
    pub courier: Courier,
    pub limits: Limits,
    pub ending: Ending,
    pub slots: Vec<Slot>,
    pub waiting: VecDeque<Task>,
    pub parking: Parking,
    pub chooser: Chooser,
    /// That of the reply that ended last.
    pub last_acceptance: Records,
    pub batch: Batch,
    pub shared: Arc<Shared>,
}

impl Worker {
    /// Runs until every handle of the engine is gone.
    pub fn run(mut self, arrivals: &Receiver<Task>) {
        let mut turns = Turns::default();
        loop {
            self.shared.begin_step();
            loop {
                match arrivals.try_recv() {
                    Ok(task) => self.waiting.push_back(task),
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return,
                }
            }
            self.drop_abandoned();
            self.relieve();
            self.admit();
            let replying = (0..self.slots.len()).any(|slot| self.is_decoding(slot));
            let step = turns.next(replying, self.lessor.is_asked(), self.readable(replying));
            self.publish_status();
            let started = Instant::now();
            match step.clone() {
                Step::Decode => {
                    self.count_pass(0);
                    self.decode();
                }
                Step::Read(slot, cells) => {
                    self.count_pass(cells.len());
                    self.read(slot, cells);
                    self.shared.meter.read_for(started.elapsed());
                }
                Step::Lend => {
                    // The lease has a deadline of its own.
                    self.shared.rest();
                    self.lessor.lend_if_asked();
                }
                Step::Wait => self.wait(),
            }
            turns.record(&step, started.elapsed(), replying);
        }
    }

    fn count_pass(&self, prompt_tokens: usize) {
        self.shared.meter.pass(prompt_tokens, self.slots.iter().filter_map(Slot::task).count());
    }

    fn wait(&self) {
        self.shared.rest();
        if self.waiting.is_empty() && self.running_cells() == 0 {
            std::thread::park();
        } else {
            std::thread::park_timeout(LOOK_AGAIN);
        }
    }

    /// Whether the slot's prompt is behind it: all is in the cache but the token sampled last.
    pub fn is_decoding(&self, slot: usize) -> bool {
        let read = self.caches.slots[slot].read;
        self.slots[slot].task().is_some_and(|task| task.is_replying() && read + 1 == task.sequence.len())
    }

    pub fn ends_turn(&self, token: Token) -> bool {
        token.0 >= 0 && self.ending.vocabulary.is_end_of_generation(token)
    }

    fn drop_abandoned(&mut self) {
        self.waiting.retain(|task| !task.is_abandoned());
        for slot in 0..self.slots.len() {
            if self.slots[slot].task().is_some_and(Task::is_abandoned) {
                self.finish(slot, Err(Error::Unavailable("the caller has left".into())));
            }
        }
    }

    /// Ends a slot's task, and keeps its cache for the next.
    pub fn finish(&mut self, slot: usize, outcome: Result<Finish, Error>) {
        if let Some(task) = self.take_task(slot) {
            self.last_acceptance = task.acceptance;
            let sequence = task.end(outcome);
            self.keep_cached(slot, sequence);
        }
    }

    /// Ends a slot's task after a fault that leaves its cache in doubt.
    pub fn abort(&mut self, slot: usize, fault: Error) {
        tracing::error!(slot, "{fault}");
        self.caches.clear(slot);
        self.finish(slot, Err(fault));
    }

    /// Leaves a slot idle with as much of `sequence` as has been read, or can be returned to if that ends in a picture.
    pub fn keep_cached(&mut self, slot: usize, mut sequence: Sequence) {
        let bookmarks = &self.caches.slots[slot];
        let length = self.caches.resumable(bookmarks, sequence.border_at_or_before(bookmarks.read));
        if self.caches.cut(slot, &sequence, length).is_err() {
            self.caches.clear(slot);
        }
        sequence.truncate(self.caches.slots[slot].read);
        self.slots[slot] = Slot::idle(sequence);
    }

    fn publish_status(&self) {
        let mut status = self.shared.status.lock().unwrap_or_else(PoisonError::into_inner);
        let EngineStatus { slots, queued } = &mut *status;
        *queued = TokenCount::of(self.waiting.len()).0;
        for ((status, slot), bookmarks) in slots.iter_mut().zip(&self.slots).zip(&self.caches.slots) {
            let generated = slot.task().map_or(status.generated, |task| task.timings.generated);
            *status = SlotStatus { busy: slot.task().is_some(), cached: TokenCount::of(bookmarks.read), generated };
        }
    }
}
