//! Chooses how deep to draft, from what drafts have yielded and what rounds have cost. It reads no clock.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::Duration;

/// While it does not draft, a drafter with a cache catches up once it is this many cells behind.
pub const MOST_BEHIND: usize = 64;

/// A depth is kept for this many rounds. The fastest of them is its cost: others may have built or recorded a graph.
const STINT: usize = 8;
/// A change of depth must promise this much, since it may cost such slow rounds.
const MARGIN: f64 = 1.03;
/// Until a depth has been timed, each draft is taken to add this share of a plain round. It is low, so that it gets tried.
const HOPED_DRAFT_COST: f64 = 0.12;
/// A reply's first rounds draft whatever the last reply taught, since it may be another kind of text.
const OPENING_ROUNDS: u32 = 2;
/// While nothing is drafted, this share of the time goes to guesses that are scored but not verified.
const PROBE_SHARE: f64 = 0.01;
/// A drafter that has been passed over for this many rounds is timed anew.
const PATIENCE: u32 = 2048;
/// While nothing is drafted, timings are dropped after this many stints. The machine may have been busy then.
const STALE: u32 = PATIENCE / STINT as u32;

/// How often a draft token is right when those before it were, with recent ones counting most.
#[derive(Clone, Copy, Debug)]
pub struct Acceptance {
    right: f64,
    tried: f64,
    rounds: u32,
}

impl Default for Acceptance {
    fn default() -> Self {
        Self { right: 3.0, tried: 4.0, rounds: 0 }
    }
}

impl Acceptance {
    /// What is left of the past after each verified token, and after each probe. Probes are rare, so each says more.
    const MEMORY: (f64, f64) = (0.985, 0.75);

    /// That of a reply for which the drafter has no guess.
    pub const NO_GUESS: Self = Self { right: 0.0, tried: 1.0, rounds: u32::MAX };
    /// That of a drafter that is never wrong.
    pub const FLAWLESS: Self = Self { right: 1.0, ..Self::NO_GUESS };

    /// The starting point for another reply: the same rate, lightly held.
    pub fn handed_on(self) -> Self {
        let fresh = Self::default();
        Self { right: self.rate().mul_add(fresh.tried - 1.0, fresh.rate()), ..fresh }
    }

    fn rate(self) -> f64 {
        self.right / self.tried
    }

    fn note(&mut self, right: bool, memory: f64) {
        self.right = self.right.mul_add(memory, f64::from(right));
        self.tried = self.tried.mul_add(memory, 1.0);
    }

    /// Notes a round. Drafts after the first wrong one say nothing.
    pub fn record(&mut self, drafted: usize, accepted: usize) {
        self.rounds = self.rounds.saturating_add(1);
        (0..drafted.min(accepted + 1)).for_each(|index| self.note(index < accepted, Self::MEMORY.0));
    }

    /// Notes a guess that was scored but not verified.
    pub fn record_probe(&mut self, right: bool) {
        self.note(right, Self::MEMORY.1);
    }

    fn tokens_per_round(self, depth: usize) -> f64 {
        (0..=depth).map(|drafts| self.rate().powi(drafts as i32)).sum()
    }
}

/// What a round does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Round {
    /// Drafts this many tokens for each slot, and verifies them.
    Verify(usize),
    /// Decodes one token plainly, and scores the drafter's guess at it.
    Probe,
}

/// What a round took.
#[derive(Clone, Copy)]
struct Timing {
    seconds: f64,
    /// The stints since.
    age: u32,
}

impl Timing {
    /// An old timing may have been unlucky. It is taken to be up to a tenth too high, so that a close rival gets another try.
    fn hoped_seconds(self) -> f64 {
        self.seconds * f64::from(self.age).mul_add(-0.002, 1.0).max(0.9)
    }
}

/// The depth of all running replies. They share it, because a recurrent model needs equally many rows of each.
pub struct Depth {
    range: RangeInclusive<usize>,
    current: usize,
    slots: usize,
    /// By slots and depth.
    costs: HashMap<(usize, usize), Timing>,
    stint: Vec<f64>,
    stayed: bool,
    /// Seconds that probes may take.
    probe_credit: f64,
    passed_over: u32,
}

impl Depth {
    pub fn new(range: RangeInclusive<usize>) -> Self {
        Self {
            current: *range.end(),
            range,
            slots: 0,
            costs: HashMap::new(),
            stint: Vec::new(),
            stayed: false,
            probe_credit: 0.0,
            passed_over: 0,
        }
    }

    /// The next round for replies with these records.
    pub fn next(&mut self, replies: &[Acceptance]) -> Round {
        let opening = replies.iter().any(|reply| reply.rounds < OPENING_ROUNDS);
        if replies.len() != self.slots
            || self.stint.len() >= STINT
            || !self.range.contains(&self.current)
            || (opening && !self.stint.is_empty() && self.current == 0)
        {
            self.close_stint();
            self.slots = replies.len();
            self.choose(replies);
        }
        match self.current {
            0 if *self.range.end() == 0 => Round::Verify(0),
            0 if opening => Round::Verify(1),
            0 if self.probe_credit > 0.0 => Round::Probe,
            depth => Round::Verify(depth),
        }
    }

    /// Notes what a round took, and how much of that went to the drafter.
    pub fn record(&mut self, round: Round, whole: Duration, drafting: Duration) {
        self.passed_over = 0;
        match round {
            Round::Probe => {
                self.probe_credit -= drafting.as_secs_f64();
                self.stint.push(whole.saturating_sub(drafting).as_secs_f64());
            }
            Round::Verify(depth) if depth == self.current => self.stint.push(whole.as_secs_f64()),
            Round::Verify(_) => {}
        }
        if self.current == 0 {
            self.probe_credit += PROBE_SHARE * whole.as_secs_f64();
        }
    }

    fn is_timed(&self, slots: usize) -> bool {
        self.costs.keys().any(|timed| timed.0 == slots)
    }

    /// The tokens a second that it promises for these replies. One that has not been timed promises everything.
    pub fn promise(&self, replies: &[Acceptance]) -> f64 {
        if !self.is_timed(replies.len()) {
            return f64::INFINITY;
        }
        self.range.clone().map(|depth| self.speed(replies, depth, Timing::hoped_seconds)).fold(0.0, f64::max)
    }

    /// The best depth for these replies and its tokens a second, with no hope in them. None until it has been timed.
    pub fn fastest(&self, replies: &[Acceptance]) -> Option<(usize, f64)> {
        self.is_timed(replies.len()).then(|| self.best(replies, |timing| timing.seconds))
    }

    /// Notes what a round took without any drafting, whoever chose its depth.
    pub fn watch(&mut self, slots: usize, round: Round, verifying: Duration) {
        let depth = if let Round::Verify(depth) = round { depth } else { 0 };
        let is_same = (slots, depth) == (self.slots, self.current);
        if !is_same || self.stint.len() >= STINT {
            self.close_stint();
            (self.slots, self.current, self.stayed) = (slots, depth, is_same);
        }
        self.stint.push(verifying.as_secs_f64());
    }

    /// What it does in a round that another drafter leads.
    pub fn stand_by(&self) -> Round {
        if self.probe_credit > 0.0 { Round::Probe } else { Round::Verify(0) }
    }

    /// As [`Self::record`], for a round of [`Self::stand_by`].
    pub fn record_standing_by(&mut self, round: Round, whole: Duration, drafting: Duration) {
        let probing = if round == Round::Probe { drafting } else { Duration::ZERO };
        self.probe_credit += PROBE_SHARE * whole.as_secs_f64() - probing.as_secs_f64();
        self.passed_over += 1;
        if self.passed_over > PATIENCE {
            *self = Self::new(self.range.clone());
        }
    }

    fn close_stint(&mut self) {
        let times = std::mem::take(&mut self.stint);
        if times.len() < STINT {
            return;
        }
        let seconds = times.into_iter().fold(f64::INFINITY, f64::min);
        let now = Timing { seconds, age: 0 };
        let before = self.costs.get(&(self.slots, self.current)).copied().filter(|_| self.stayed);
        // If the depth is the same, it is the context's length or the machine's load that has changed, for all depths.
        let drift = before.map_or(1.0, |before| (seconds / before.seconds).sqrt());
        for (_, timing) in self.costs.iter_mut().filter(|((slots, _), _)| *slots == self.slots) {
            *timing = Timing { seconds: timing.seconds * drift, age: timing.age.saturating_add(1) };
        }
        let smoothed = before.map_or(now, |before| Timing { seconds: before.seconds * drift, ..now });
        self.costs.insert((self.slots, self.current), smoothed);
        self.costs.retain(|_, timing| self.current > 0 || timing.age < STALE);
    }

    /// What a round takes at `depth`: as timed, or on the line through the two nearest depths that have been.
    fn cost(&self, slots: usize, depth: usize, seconds: fn(Timing) -> f64) -> f64 {
        let hoped = |depth: f64| HOPED_DRAFT_COST.mul_add(depth, 1.0);
        let timed = self.costs.iter().filter(|(timed, _)| timed.0 == slots);
        let mut timed: Vec<_> = timed.map(|(&(_, at), &timing)| (at, seconds(timing))).collect();
        timed.sort_by_key(|&(at, _)| (at.abs_diff(depth), at));
        let mut nearest = timed.into_iter().map(|(at, cost)| (at as f64, cost));
        let depth = depth as f64;
        match (nearest.next(), nearest.next()) {
            (None, _) => hoped(depth),
            (Some((at, cost)), None) if at <= depth => cost * hoped(depth) / hoped(at),
            // The shallowest depth is timed second, so that there is a line, and plain decoding is known.
            (Some(_), None) if depth == *self.range.start() as f64 => f64::MIN_POSITIVE,
            (Some((_, cost)), None) => cost,
            (Some((at, cost)), Some((other, other_cost))) => {
                let slope = ((cost - other_cost) / (at - other)).clamp(0.0, cost / (at + 0.5));
                slope.mul_add(depth - at, cost)
            }
        }
    }

    fn speed(&self, replies: &[Acceptance], depth: usize, seconds: fn(Timing) -> f64) -> f64 {
        let tokens: f64 = replies.iter().map(|reply| reply.tokens_per_round(depth)).sum();
        tokens / self.cost(replies.len(), depth, seconds)
    }

    fn best(&self, replies: &[Acceptance], seconds: fn(Timing) -> f64) -> (usize, f64) {
        let speeds = self.range.clone().map(|depth| (depth, self.speed(replies, depth, seconds)));
        let favoured = |&(depth, speed): &(usize, f64)| speed * if depth == self.current { MARGIN } else { 1.0 };
        speeds.max_by(|a, b| favoured(a).total_cmp(&favoured(b))).unwrap_or((self.current, 0.0))
    }

    fn choose(&mut self, replies: &[Acceptance]) {
        let (best, _) = self.best(replies, Timing::hoped_seconds);
        self.stayed = best == self.current;
        self.current = best;
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// A machine on which a plain round takes 1 ms and each draft adds `draft_cost` of that.
    struct Machine {
        depth: Depth,
        reply: Acceptance,
        draft_cost: f64,
        rng: StdRng,
    }

    impl Machine {
        fn new(draft_cost: f64) -> Self {
            Self { depth: Depth::new(0..=4), reply: Acceptance::default(), draft_cost, rng: StdRng::seed_from_u64(1) }
        }

        /// The speed of `tokens` more tokens, where plain decoding is 1.
        fn speed(&mut self, acceptance: f64, tokens: usize) -> f64 {
            let (mut made, mut time) = (0, 0.0);
            while made < tokens {
                let round = self.depth.next(&[self.reply]);
                let drafts = if let Round::Verify(depth) = round { depth } else { 1 };
                let right = (0..drafts).take_while(|_| self.rng.random_bool(acceptance)).count();
                if round == Round::Probe {
                    self.reply.record_probe(right == 1);
                    made += 1;
                } else {
                    self.reply.record(drafts, right);
                    made += 1 + right;
                }
                let drafting = self.draft_cost * drafts as f64;
                self.depth.record(
                    round,
                    Duration::from_secs_f64((1.0 + drafting) / 1e3),
                    Duration::from_secs_f64(drafting / 1e3),
                );
                time += 1.0 + drafting;
            }
            made as f64 / time
        }
    }

    #[test]
    fn the_speed_stays_near_that_of_the_best_fixed_depth() {
        for draft_cost in [0.1, 0.25, 0.6, 1.2] {
            for acceptance in [0.0, 0.2, 0.5, 0.8, 1.0_f64] {
                let fixed = |depth: i32| {
                    (0..=depth).map(|n| acceptance.powi(n)).sum::<f64>() / (1.0 + draft_cost * f64::from(depth))
                };
                let best = (0..=4).map(fixed).fold(0.0, f64::max);
                let speed = Machine::new(draft_cost).speed(acceptance, 4000);
                assert!(
                    speed > 0.97 && speed > 0.92 * best,
                    "{speed} of {best} at cost {draft_cost}, acceptance {acceptance}"
                );
            }
        }
    }

    #[test]
    fn drafting_comes_back_when_the_text_becomes_easy() {
        let mut machine = Machine::new(0.15);
        machine.speed(0.0, 500);
        assert_eq!(machine.depth.current, 0);
        machine.speed(1.0, 200);
        assert!(machine.speed(1.0, 200) > 2.9);
    }

    #[test]
    fn drafting_comes_back_after_it_was_timed_on_a_busy_machine() {
        let mut machine = Machine::new(5.0);
        machine.speed(1.0, 200);
        assert_eq!(machine.depth.current, 0);
        machine.draft_cost = 0.15;
        machine.speed(1.0, 2200);
        assert!(machine.speed(1.0, 200) > 2.9);
    }

    #[test]
    fn a_floor_holds_however_bad_the_drafts_are() {
        let mut machine = Machine { depth: Depth::new(2..=4), ..Machine::new(0.5) };
        machine.speed(0.0, 200);
        assert_eq!(machine.depth.next(&[machine.reply]), Round::Verify(2));
    }
}
