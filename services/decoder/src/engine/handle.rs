//! The way to the engine from other threads.

use std::sync::{Arc, mpsc};
use std::thread::Thread;
use std::time::Duration;

use sublet_domain::{DrafterKind, EngineStatus, Error, TokenCount};
use sublet_storage::FileName;
use tokio::sync::oneshot;

use super::archive::{Deed, Errand, SlotResult};
use super::driver::Message;
use super::job::{Job, JobEvents};
use super::pooling::OnePass;
use super::queue::Queue;
use super::status::Status;
use super::task::{Setting, Task};
use crate::tiers::Tiers;

/// A handle of the engine. Its thread ends when the last handle is dropped.
#[derive(Clone)]
pub struct Engine(pub(super) Arc<Link>);

/// What to do with a slot. A text is the name of a file in the folder.
pub enum SlotAction {
    Save(String),
    Restore(String),
    Erase,
}

fn stopping() -> Error {
    Error::Unavailable("the decoder is stopping".into())
}

pub(super) struct Link {
    /// Bounded by `queue`.
    pub arrivals: mpsc::Sender<Message>,
    pub queue: Queue,
    pub setting: Arc<Setting>,
    pub one_pass: Option<OnePass>,
    pub drafters: Vec<DrafterKind>,
    pub status: Arc<Status>,
    pub tiers: Arc<Tiers>,
    /// Declared after `arrivals`, so that the thread wakes to find the channel closed.
    pub thread: WakeOnDrop,
}

pub(super) struct WakeOnDrop(pub Thread);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.unpark();
    }
}

impl Engine {
    /// Queues a job. If it `follows` another job of the same request, a full queue does not refuse it.
    pub fn submit(&self, job: Job, follows: bool) -> Result<JobEvents, Error> {
        self.check(&job)?;
        let link = &self.0;
        let (sender, events) = tokio::sync::mpsc::unbounded_channel();
        let arrival = Task::new(job, link.queue.join(follows)?, sender, Arc::clone(&link.setting));
        self.send(Message::Job(arrival.into())).map(|()| events)
    }

    /// Saves, restores or erases a slot, once it is idle.
    pub async fn manage_slot(&self, slot: usize, action: SlotAction) -> Result<SlotResult, Error> {
        let (tiers, context) = (Arc::clone(&self.0.tiers), self.0.setting.context);
        tiers.folder()?;
        self.check_slot(slot)?;
        let place = self.0.queue.join(false)?;
        let checked = |name| FileName::new(name).map_err(|error| Error::Invalid(error.to_string()));
        let deed = match action {
            SlotAction::Save(name) => Deed::Save(checked(name)?),
            SlotAction::Erase => Deed::Erase,
            SlotAction::Restore(name) => {
                let name = checked(name)?;
                let open = move || tiers.open_file(&name, context);
                Deed::Restore(tokio::task::spawn_blocking(open).await.map_err(|_| stopping())??.into())
            }
        };
        let (reply, result) = oneshot::channel();
        self.send(Message::Slot(Errand { slot, deed, reply, place }))?;
        result.await.map_err(|_| stopping())?
    }

    /// Returns when the conversations are where they outlive the process, if there is such a place.
    pub async fn stop(&self) {
        let (done, stopped) = oneshot::channel();
        if self.0.tiers.keeps_anything() && self.send(Message::Stop(done)).is_ok() {
            let _ = stopped.await;
        }
    }

    fn send(&self, message: Message) -> Result<(), Error> {
        self.0.arrivals.send(message).map_err(|_| stopping())?;
        self.0.thread.0.unpark();
        Ok(())
    }

    fn check_slot(&self, slot: usize) -> Result<(), Error> {
        let slots = self.0.status.slots().slots.len();
        let refusal = || Error::Invalid(format!("there is no slot {slot}: the server has {slots}, counted from 0"));
        (slot < slots).then_some(()).ok_or_else(refusal)
    }

    fn check(&self, job: &Job) -> Result<(), Error> {
        let link = &self.0;
        job.slot.map_or(Ok(()), |slot| self.check_slot(slot))?;
        if let Some(kind) = job.drafters.iter().flatten().find(|kind| !link.drafters.contains(kind)) {
            return Err(Error::Invalid(format!("the server was started without the drafter {}", kind.name())));
        }
        let (prompt, context) = (sublet_chat::length(&job.prompt), link.setting.context);
        link.one_pass.map_or(Ok(()), |limit| limit.check(prompt, job.pooling))?;
        let room_for_reply = TokenCount(job.pooling.is_none().into());
        match prompt {
            TokenCount(0) => Err(Error::Invalid("the prompt is empty".into())),
            prompt if prompt + room_for_reply > context => Err(Error::ContextExceeded { prompt, context }),
            _ => Ok(()),
        }
    }

    /// What the slots were doing at the start of the current step.
    pub fn status(&self) -> EngineStatus {
        self.0.status.slots().clone()
    }

    /// How long the current step has taken.
    pub fn step_time(&self) -> Duration {
        self.0.status.step_time()
    }
}
