//! What the archive works on between two steps.

use sublet_scheduler::{Facts, Scheduler};

use crate::engine::device::Device;
use crate::engine::roster::Roster;

pub struct Bench<'a> {
    pub roster: &'a mut Roster,
    pub device: &'a mut Device,
}

impl Bench<'_> {
    pub fn scheduler(&self) -> &Scheduler {
        self.roster.scheduler()
    }

    /// For a call that leaves no move behind, or one that may wait for the next step.
    pub fn tell<T>(&mut self, tell: impl FnOnce(&mut Scheduler) -> T) -> T {
        self.roster.change(&|slot| self.device.size(slot), |scheduler, _| tell(scheduler))
    }

    /// Makes a change and its moves. If those fail, all that is cached is dropped, exports included.
    pub fn change<T>(&mut self, change: impl FnOnce(&mut Scheduler, &dyn Facts) -> T) -> Option<T> {
        let change = |scheduler: &mut Scheduler, facts: &dyn Facts| (change(scheduler, facts), scheduler.take_moves());
        let (outcome, moves) = self.roster.change(&|slot| self.device.size(slot), change);
        if let Err(error) = self.device.apply(&moves, self.roster.scheduler()) {
            tracing::warn!("the prefix cache is dropped, and the running prompts are prefilled again: {error}");
            self.roster.start_over();
            return None;
        }
        Some(outcome)
    }
}
