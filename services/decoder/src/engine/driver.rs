//! The engine's loop: plan a step, run it, record what came of it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use sublet_scheduler::{Request, Start, Step, Work};
use tokio::sync::oneshot;

use super::archive::{Archive, Bench, Errand};
use super::decode::Rounds;
use super::device::Device;
use super::pictures::Courier;
use super::prefill::prefill;
use super::roster::Roster;
use super::status::Status;
use super::task::Task;
use crate::meter::Meter;

/// A caller that leaves wakes nobody, nor does a deadline. So while anything is pending the engine looks this often.
const LOOK_AGAIN: Duration = Duration::from_millis(50);

/// What reaches the engine from other threads.
pub enum Message {
    Job(Box<(Request, Task)>),
    Slot(Errand),
    /// Ends the jobs, stores the conversations, and answers.
    Stop(oneshot::Sender<()>),
}

/// Everything that the engine's thread owns.
pub struct Driver {
    pub roster: Roster,
    pub device: Device,
    pub archive: Archive,
    pub rounds: Rounds,
    pub courier: Courier,
    pub status: Arc<Status>,
    pub meter: Arc<Meter>,
}

impl Driver {
    /// Runs until every handle of the engine is gone.
    pub fn run(mut self, arrivals: &Receiver<Message>) {
        loop {
            self.status.begin_step();
            match arrivals.try_recv() {
                Ok(message) => self.receive(message),
                Err(TryRecvError::Empty) => self.step(),
                Err(TryRecvError::Disconnected) => return,
            }
        }
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Job(job) => self.roster.submit(Request { source: self.archive.source(), ..job.0 }, job.1),
            Message::Slot(errand) => self.archive.take(errand),
            Message::Stop(done) => {
                self.status.rest();
                self.roster.dismiss();
                self.archive.close(&mut Bench { roster: &mut self.roster, device: &mut self.device });
                let _ = done.send(());
            }
        }
    }

    fn step(&mut self) {
        self.roster.tend();
        self.archive.tend(&mut Bench { roster: &mut self.roster, device: &mut self.device });
        let Step { moves, started, work } =
            self.roster.plan(self.device.is_asked_for(), &|slot| self.device.size(slot));
        let moving = Instant::now();
        if let Err(error) = self.device.apply(&moves, self.roster.scheduler()) {
            tracing::warn!("the prefix cache is dropped, and the running prompts are prefilled again: {error}");
            return self.roster.start_over();
        }
        for Start { slot, .. } in started {
            self.device.start(slot);
            match self.roster.scheduler().is_loading(slot) {
                true => self.archive.load(self.roster.scheduler(), slot, moving),
                false => self.roster.start(slot, moving),
            }
        }
        self.roster.ask_for_pictures(&self.courier);
        self.roster.publish(&mut self.status.slots());
        self.meter.cache(self.roster.scheduler().cache_use());
        let (began, is_work) = (Instant::now(), work != Work::Wait);
        self.work(work);
        self.roster.spent(began.elapsed());
        self.archive.stepped(is_work.then(|| began.elapsed()));
    }

    fn work(&mut self, work: Work) {
        match work {
            Work::Read { slot, cells } => {
                let began = Instant::now();
                self.meter.pass(cells.len(), self.roster.busy_slots());
                prefill(&mut self.device, &mut self.roster, slot, cells);
                self.meter.read_for(began.elapsed());
            }
            Work::Decode { slots, depth } => {
                self.meter.pass(0, self.roster.busy_slots());
                self.rounds.decode(&mut self.device, &mut self.roster, &slots, depth);
            }
            Work::Lend { live } => {
                // The lease has a deadline of its own.
                self.status.rest();
                if let Err(error) = self.device.lend(&live) {
                    tracing::warn!("the prefix cache is dropped, since it lies in the encoder's way: {error}");
                    self.roster.start_over();
                }
            }
            Work::Wait => {
                self.status.rest();
                self.meter.arena(None);
                let is_settled = self.roster.is_empty() && self.archive.is_settled(self.roster.scheduler());
                if is_settled { std::thread::park() } else { std::thread::park_timeout(LOOK_AGAIN) }
            }
        }
    }
}
