//! The engine: continuous batching, prompt caching and drafting on one thread, behind a handle that never blocks.

mod admit;
mod caches;
mod decode;
mod drafter;
mod job;
mod logits;
mod parking;
mod pictures;
mod pooling;
mod read;
mod schedule;
mod sequence;
mod setup;
mod task;
mod worker;

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::Thread;
use std::time::{Duration, Instant};

pub use job::{Job, JobEvent, JobEvents, PromptPart};
use pooling::OnePass;
pub use pooling::{Pooling, pooled};
pub(crate) use setup::{Setup, Started};
use sublet_domain::{DrafterKind, EngineStatus, Error, TokenCount};
use task::Task;
use tokio::sync::Semaphore;

use crate::meter::Meter;

/// A handle of the engine. Its thread ends when the last handle is dropped.
#[derive(Clone)]
pub struct Engine(Arc<Link>);

struct Link {
    /// Bounded by `places`.
    arrivals: mpsc::Sender<Task>,
    places: Arc<Semaphore>,
    queue_limit: usize,
    context: TokenCount,
    one_pass: Option<OnePass>,
    row_width: usize,
    drafters: Vec<DrafterKind>,
    shared: Arc<Shared>,
    /// Declared after `arrivals`, so that the thread wakes to find the channel closed.
    thread: WakeOnDrop,
}

struct WakeOnDrop(Thread);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.unpark();
    }
}

/// What the engine's thread shows to others.
struct Shared {
    status: Mutex<EngineStatus>,
    step_began: Mutex<Option<Instant>>,
    meter: Arc<Meter>,
}

impl Shared {
    fn begin_step(&self) {
        *self.step_began.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
    }

    fn rest(&self) {
        self.meter.arena(None);
        *self.step_began.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl Engine {
    /// Queues a job.
    pub fn submit(&self, job: Job) -> Result<JobEvents, Error> {
        let link = &self.0;
        let slots = self.status().slots.len();
        if let Some(slot) = job.slot.filter(|&slot| slot >= slots) {
            return Err(Error::Invalid(format!("there is no slot {slot}: the server has {slots}, counted from 0")));
        }
        if let Some(kind) = job.drafters.iter().flatten().find(|kind| !link.drafters.contains(kind)) {
            return Err(Error::Invalid(format!("the server was started without the drafter {}", kind.name())));
        }
        let place = link.places.clone().try_acquire_owned();
        let place = place.map_err(|_| Error::Busy(format!("{} requests are already waiting", link.queue_limit)))?;
        let (sender, events) = tokio::sync::mpsc::unbounded_channel();
        let task = Task::new(job, link.row_width, place, sender, link.shared.meter.clone());
        link.one_pass.map_or(Ok(()), |limit| limit.check(&task))?;
        let room_for_reply = TokenCount(task.pool.is_none().into());
        match TokenCount::of(task.sequence.len()) {
            TokenCount(0) => return Err(Error::Invalid("the prompt is empty".into())),
            prompt if prompt + room_for_reply > link.context => {
                return Err(Error::ContextExceeded { prompt, context: link.context });
            }
            _ => {}
        }
        link.arrivals.send(task).map_err(|_| Error::Unavailable("the decoder is stopping".into()))?;
        link.thread.0.unpark();
        Ok(events)
    }

    /// What the slots were doing at the start of the current step.
    pub fn status(&self) -> EngineStatus {
        self.0.shared.status.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// How long the current step has taken.
    pub fn step_time(&self) -> Duration {
        self.0
            .shared
            .step_began
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .map_or(Duration::ZERO, |began| began.elapsed())
    }
}

fn internal(error: sublet_llama::Error) -> Error {
    Error::Internal(error.to_string())
}
