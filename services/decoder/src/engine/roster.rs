//! The jobs that the engine has taken: the scheduler, and a task for each of its requests but those that restore a slot.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use sublet_domain::{EngineStatus, Error, Finish, SlotStatus, Token, TokenCount};
use sublet_scheduler::{Config, Facts, Request, RequestId, Scheduler, SlotSize, Step};

use super::conversation::Conversation;
use super::drafter::Records;
use super::pictures::Courier;
use super::task::Task;

const BUSY: &str = "a step names only busy slots";

pub struct Roster {
    scheduler: Scheduler,
    tasks: BTreeMap<RequestId, Task>,
    slots: usize,
    /// That of the reply that ended last.
    last_acceptance: Records,
}

struct Known<'a> {
    tasks: &'a BTreeMap<RequestId, Task>,
    encoder_waits: bool,
    size: &'a dyn Fn(usize) -> SlotSize,
}

impl Facts for Known<'_> {
    fn encoder_waits(&self) -> bool {
        self.encoder_waits
    }

    fn is_encoded(&self, request: RequestId, picture: usize) -> bool {
        self.tasks[&request].pictures.is_encoded(picture)
    }

    fn size(&self, slot: usize) -> SlotSize {
        (self.size)(slot)
    }
}

impl Roster {
    pub fn new(config: Config) -> Self {
        let (tasks, last_acceptance) = Default::default();
        Self { scheduler: Scheduler::new(config), tasks, slots: config.slots, last_acceptance }
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    /// Lets `change` work on the scheduler between two steps.
    pub fn change<T>(
        &mut self,
        size: &dyn Fn(usize) -> SlotSize,
        change: impl FnOnce(&mut Scheduler, &dyn Facts) -> T,
    ) -> T {
        change(&mut self.scheduler, &Known { tasks: &self.tasks, encoder_waits: false, size })
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub fn busy_slots(&self) -> usize {
        (0..self.slots).filter_map(|slot| self.scheduler.request(slot)).count()
    }

    fn request(&self, slot: usize) -> RequestId {
        self.scheduler.request(slot).expect(BUSY)
    }

    pub fn task(&self, slot: usize) -> &Task {
        &self.tasks[&self.request(slot)]
    }

    pub fn task_mut(&mut self, slot: usize) -> &mut Task {
        self.tasks.get_mut(&self.request(slot)).expect(BUSY)
    }

    pub fn conversation(&self, slot: usize) -> Conversation<'_> {
        let (sequence, pages) = (self.scheduler.sequence(slot), self.scheduler.pages(slot));
        Conversation { slot, sequence, pictures: &self.task(slot).pictures, pages }
    }

    pub fn submit(&mut self, request: Request, task: Task) {
        self.tasks.insert(self.scheduler.submit(request), task);
    }

    /// Takes in the pictures that have come. Ends the tasks whose picture has failed, or whose caller has left.
    pub fn tend(&mut self) {
        let trouble = |(&request, task): (&RequestId, &mut Task)| Some((request, task.tend().err()?));
        for (request, error) in self.tasks.iter_mut().filter_map(trouble).collect::<Vec<_>>() {
            self.end(request, Err(error));
        }
    }

    /// Ends every task.
    pub fn dismiss(&mut self) {
        for request in self.tasks.keys().copied().collect::<Vec<_>>() {
            self.end(request, Err(Error::Unavailable("the decoder is stopping".into())));
        }
    }

    /// The next step. `size` tells what copies of a slot would take.
    pub fn plan(&mut self, encoder_waits: bool, size: &dyn Fn(usize) -> SlotSize) -> Step {
        self.scheduler.plan(&Known { tasks: &self.tasks, encoder_waits, size })
    }

    /// The slot has all that it gets from the caches. Fetching that began at `since`, and counts as time for the prompt.
    pub fn start(&mut self, slot: usize, since: Instant) {
        let (cached, acceptance) = (self.scheduler.cached(slot), self.last_acceptance.handed_on());
        self.task_mut(slot).start(slot, cached, since, acceptance);
    }

    /// The step's moves have failed.
    pub fn start_over(&mut self) {
        self.scheduler.start_over();
    }

    /// Asks for the pictures that the running prompts come to next.
    pub fn ask_for_pictures(&mut self, courier: &Courier) {
        // Storage may have a picture's cells.
        for slot in (0..self.slots).filter(|&slot| !self.scheduler.is_loading(slot)) {
            if let Some(task) = self.scheduler.request(slot).and_then(|request| self.tasks.get_mut(&request)) {
                task.pictures.ask(self.scheduler.sequence(slot), self.scheduler.cached(slot), courier, &task.span);
            }
        }
    }

    /// A pass has left `cells` more in a slot's cache, and has added `tokens` to its reply. With an `outcome` the task
    /// ends, and what it has read stays cached.
    pub fn record(&mut self, slot: usize, cells: usize, tokens: &[Token], outcome: Option<Result<Finish, Error>>) {
        self.scheduler.advance(slot, cells, tokens);
        if let Some(outcome) = outcome {
            self.end(self.request(slot), outcome);
        }
    }

    /// Ends a slot's task after a fault that leaves its cache in doubt.
    pub fn abort(&mut self, slot: usize, fault: Error) {
        tracing::error!(slot, "{fault}");
        let request = self.request(slot);
        self.scheduler.abort(request);
        self.end(request, Err(fault));
    }

    fn end(&mut self, request: RequestId, outcome: Result<Finish, Error>) {
        self.scheduler.finish(request);
        let task = self.tasks.remove(&request).expect("a task ends once");
        if task.is_replying() {
            self.last_acceptance = task.acceptance;
        }
        task.end(outcome);
    }

    /// The step's work took this long.
    pub fn spent(&mut self, took: Duration) {
        self.scheduler.spent(took);
    }

    /// An idle slot goes on showing how long its last reply was.
    pub fn publish(&self, status: &mut EngineStatus) {
        status.queued = TokenCount::of(self.scheduler.queued()).0;
        for (slot, status) in status.slots.iter_mut().enumerate() {
            let request = self.scheduler.request(slot);
            let task = request.and_then(|request| self.tasks.get(&request));
            let generated = task.map_or(status.generated, Task::generated);
            *status =
                SlotStatus { busy: request.is_some(), cached: TokenCount::of(self.scheduler.cached(slot)), generated };
        }
    }
}
