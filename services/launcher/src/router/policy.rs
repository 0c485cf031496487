//! Whose turn it is: which request may reach its model, and which model is loaded next. A pure state machine.
//!
//! Requests for models that are not loaded wait in one queue. The models that are in the way of the first take no new
//! requests, and give way once their replies have ended. A model that has loaded takes all that wait for it.

use std::collections::BTreeMap;

use super::room::{self, Needs};

/// One request, from its arrival to the end of its reply.
pub type Ticket = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Off,
    /// Its files are being found, or downloaded.
    Fetching,
    Fetched,
    Planning,
    Planned,
    Loading,
    Loaded,
    Stopping,
}

/// What the driver is to do. It reports the end of each step of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Admit(Ticket, String),
    /// Its model is not loaded, and it may not load it.
    Refuse(Ticket),
    Fetch(String),
    Plan(String),
    Start(String),
    Stop(String),
}

#[derive(Default)]
struct Model {
    phase: Phase,
    /// Before it has a plan, what making one needs.
    needs: Needs,
    last_ticket: Ticket,
    is_dismissed: bool,
}

struct Waiter {
    ticket: Ticket,
    model: String,
    may_load: bool,
}

pub struct Policy {
    most_loaded: usize,
    models: BTreeMap<String, Model>,
    queue: Vec<Waiter>,
    admitted: BTreeMap<Ticket, String>,
    actions: Vec<Action>,
}

impl Policy {
    pub fn new(most_loaded: usize) -> Self {
        Self { most_loaded, models: BTreeMap::new(), queue: Vec::new(), admitted: BTreeMap::new(), actions: Vec::new() }
    }

    pub fn phase(&self, model: &str) -> Phase {
        self.models.get(model).map(|model| model.phase).unwrap_or_default()
    }

    /// Whether it is loaded, or on its way there.
    pub fn is_running(&self, model: &str) -> bool {
        matches!(self.phase(model), Phase::Loading | Phase::Loaded) || self.is_wanted(model)
    }

    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    pub fn waiting_for(&self, model: &str) -> Vec<Ticket> {
        self.queue.iter().filter(|waiter| waiter.model == model).map(|waiter| waiter.ticket).collect()
    }

    /// Whether no model takes anything of that device.
    pub fn is_vacant(&self, on_gpu: bool) -> bool {
        self.models
            .values()
            .all(|model| model.needs.on_gpu != on_gpu || !matches!(model.phase, Phase::Loading | Phase::Loaded))
    }

    /// Tickets count upward.
    pub fn arrive(&mut self, ticket: Ticket, model: &str, may_load: bool) {
        self.models.entry(model.into()).or_default();
        self.queue.push(Waiter { ticket, model: model.into(), may_load });
    }

    /// Its reply has ended, or its client has left.
    pub fn leave(&mut self, ticket: Ticket) {
        self.queue.retain(|waiter| waiter.ticket != ticket);
        self.admitted.remove(&ticket);
    }

    /// Has a model stopped, once its replies have ended.
    pub fn dismiss(&mut self, model: &str) {
        let is_there = self.phase(model) != Phase::Off;
        self.model(model).is_dismissed = is_there;
    }

    pub fn set_needs(&mut self, model: &str, needs: Needs) {
        self.model(model).needs = needs;
    }

    /// The end of the step that `model` was in.
    pub fn reach(&mut self, name: &str, phase: Phase) {
        let model = self.model(name);
        model.phase = phase;
        model.is_dismissed &= phase != Phase::Off;
        if phase == Phase::Loaded {
            self.admit(name);
        }
    }

    /// Takes those that wait for a model out of the queue.
    pub fn give_up(&mut self, model: &str) -> Vec<Ticket> {
        self.queue.extract_if(.., |waiter| waiter.model == model).map(|waiter| waiter.ticket).collect()
    }

    /// What follows from all that has happened.
    pub fn decide(&mut self) -> Vec<Action> {
        let names = Vec::from_iter(self.models.keys().cloned());
        names.iter().for_each(|name| self.tend(name));
        let in_the_way = self.advance();
        for name in names.iter().filter(|name| !in_the_way.contains(name)) {
            if self.phase(name) == Phase::Loaded && !self.models[name].is_dismissed {
                self.admit(name);
            }
        }
        std::mem::take(&mut self.actions)
    }

    /// The steps of a model that concern no other.
    fn tend(&mut self, name: &str) {
        let (is_wanted, is_due) = (self.is_wanted(name), self.models[name].is_dismissed && !self.is_busy(name));
        match self.phase(name) {
            Phase::Off if is_wanted => self.begin(name, Phase::Fetching, Action::Fetch),
            Phase::Fetched | Phase::Planned if !is_wanted => self.reach(name, Phase::Off),
            Phase::Loaded if is_due => self.begin(name, Phase::Stopping, Action::Stop),
            _ => {}
        }
        if !self.is_running(name) {
            let refused = self.give_up(name);
            self.actions.extend(refused.into_iter().map(Action::Refuse));
        }
    }

    /// Brings the first model that waits a step further. Gives those that have to give way to it.
    fn advance(&mut self) -> Vec<String> {
        let any_in = |phase| self.models.values().any(|model| model.phase == phase);
        let (is_taken, is_clearing) = (any_in(Phase::Planning) || any_in(Phase::Loading), any_in(Phase::Stopping));
        let can_go_on = |name: &&String| matches!(self.phase(name), Phase::Fetched | Phase::Planned);
        let next = self.queue.iter().map(|waiter| &waiter.model).find(can_go_on);
        let Some(next) = next.filter(|_| !is_taken).cloned() else { return Vec::new() };

        let in_the_way = self.in_the_way_of(&next);
        for name in &in_the_way {
            if !self.is_busy(name) {
                self.begin(name, Phase::Stopping, Action::Stop);
            }
        }
        match self.phase(&next) {
            _ if is_clearing || !in_the_way.is_empty() => {}
            Phase::Fetched => self.begin(&next, Phase::Planning, Action::Plan),
            _ => self.begin(&next, Phase::Loading, Action::Start),
        }
        in_the_way
    }

    /// Idle models give way first, and of those the least recently used.
    fn in_the_way_of(&self, next: &str) -> Vec<String> {
        let mut loaded: Vec<_> = self.models.iter().filter(|(_, model)| model.phase == Phase::Loaded).collect();
        loaded.sort_by_key(|(name, model)| (self.is_busy(name), model.last_ticket));
        // A model whose plan fails should not have cost another its place.
        let most = if self.phase(next) == Phase::Fetched { usize::MAX } else { self.most_loaded - 1 };
        let needs: Vec<_> = loaded.iter().map(|(_, model)| model.needs).collect();
        let verdicts = loaded.into_iter().zip(room::who_stays(self.models[next].needs, &needs, most));
        verdicts.filter(|(_, stays)| !stays).map(|((name, _), _)| name.clone()).collect()
    }

    fn admit(&mut self, name: &str) {
        for ticket in self.give_up(name) {
            self.model(name).last_ticket = ticket;
            self.admitted.insert(ticket, name.into());
            self.actions.push(Action::Admit(ticket, name.into()));
        }
    }

    fn begin(&mut self, name: &str, phase: Phase, action: fn(String) -> Action) {
        self.model(name).phase = phase;
        self.actions.push(action(name.into()));
    }

    fn is_wanted(&self, name: &str) -> bool {
        self.queue.iter().any(|waiter| waiter.model == name && waiter.may_load)
    }

    fn is_busy(&self, name: &str) -> bool {
        self.admitted.values().any(|model| model == name)
    }

    fn model(&mut self, name: &str) -> &mut Model {
        self.models.entry(name.into()).or_default()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use sublet_domain::Bytes;

    use super::*;

    const BUDGET: u64 = 24;
    const SIZES: [(&str, u64); 5] = [("a", 20), ("b", 23), ("c", 3), ("d", 10), ("e", 10)];

    /// A driver whose steps and replies end when they are told to. It keeps its own account of the device.
    struct World {
        policy: Policy,
        most_loaded: usize,
        under_way: Vec<Action>,
        running: Vec<String>,
        waiting: Vec<Ticket>,
        tickets: Ticket,
    }

    fn needs(name: &str) -> Needs {
        let memory = Bytes(SIZES.iter().find(|(known, _)| *known == name).unwrap().1);
        Needs { on_gpu: true, memory, budget: Bytes(BUDGET) }
    }

    impl World {
        fn new(most_loaded: usize) -> Self {
            let policy = Policy::new(most_loaded);
            Self { policy, most_loaded, under_way: Vec::new(), running: Vec::new(), waiting: Vec::new(), tickets: 0 }
        }

        fn arrive(&mut self, model: &str, may_load: bool) {
            self.tickets += 1;
            self.waiting.push(self.tickets);
            self.policy.arrive(self.tickets, model, may_load);
            self.act();
        }

        fn act(&mut self) {
            for action in self.policy.decide() {
                match &action {
                    Action::Admit(ticket, name) => {
                        assert!(self.running.contains(name) && !self.under_way.contains(&Action::Stop(name.clone())));
                        self.waiting.retain(|other| other != ticket);
                    }
                    Action::Refuse(ticket) => self.waiting.retain(|other| other != ticket),
                    Action::Start(name) => {
                        self.running.push(name.clone());
                        assert!(self.running.iter().map(|name| needs(name).memory.0).sum::<u64>() <= BUDGET);
                        assert!(self.running.len() <= self.most_loaded);
                    }
                    Action::Stop(name) => {
                        assert!(
                            !self.under_way.iter().any(|it| matches!(it, Action::Admit(_, model) if model == name))
                        );
                    }
                    Action::Fetch(_) | Action::Plan(_) => {}
                }
                self.under_way.push(action);
            }
        }

        fn finish(&mut self, index: usize) {
            match self.under_way.remove(index) {
                Action::Admit(ticket, _) | Action::Refuse(ticket) => self.policy.leave(ticket),
                Action::Fetch(name) => {
                    self.policy.set_needs(&name, Needs { memory: Bytes(2), ..needs(&name) });
                    self.policy.reach(&name, Phase::Fetched);
                }
                Action::Plan(name) => {
                    self.policy.set_needs(&name, needs(&name));
                    self.policy.reach(&name, Phase::Planned);
                }
                Action::Start(name) => self.policy.reach(&name, Phase::Loaded),
                Action::Stop(name) => {
                    self.policy.reach(&name, Phase::Off);
                    self.running.retain(|other| *other != name);
                }
            }
            self.act();
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_reply_is_cut_and_no_limit_is_passed_and_every_request_gets_its_turn_beside_a_client_that_never_rests(
            most_loaded in 1..4_usize, events in prop::collection::vec((0..12, 0..100_usize), 0..120), eager in 0..5_usize,
        ) {
            let mut world = World::new(most_loaded);
            for (kind, pick) in events {
                match kind {
                    0..3 => world.arrive(SIZES[pick % 5].0, kind > 0),
                    3 => world.policy.dismiss(SIZES[pick % 5].0),
                    4 if !world.waiting.is_empty() => world.policy.leave(world.waiting.remove(pick % world.waiting.len())),
                    _ if !world.under_way.is_empty() => world.finish(pick % world.under_way.len()),
                    _ => {}
                }
                world.act();
            }
            let last = world.tickets;
            for round in 0.. {
                if world.waiting.iter().all(|ticket| *ticket > last) {
                    break;
                }
                prop_assert!(round < 100 && !world.under_way.is_empty());
                // Its next request comes before the last has ended.
                let earlier = world.under_way.len();
                world.arrive(SIZES[eager].0, true);
                (0..earlier).for_each(|_| world.finish(0));
            }
        }
    }

    #[test]
    fn a_client_that_leaves_the_queue_costs_no_model_its_place() {
        let mut world = World::new(1);
        world.arrive("c", true);
        (0..3).for_each(|_| world.finish(0));
        world.arrive("d", true);
        (0..2).for_each(|_| world.finish(1));
        world.arrive("c", true);
        assert_eq!(world.waiting, [2, 3]);
        world.policy.leave(2);
        assert_eq!(world.policy.decide(), [Action::Admit(3, "c".into())]);
    }
}
