//! Gives each round to the drafter with the best measured yield. It reads no clock.

use std::collections::HashMap;
use std::ops::{Index, IndexMut, RangeInclusive};
use std::time::Duration;

use sublet_domain::DrafterKind;

use super::depth::{Acceptance, Depth, Round};

/// How often each kind of drafter has been right about one reply.
#[derive(Clone, Copy, Debug, Default)]
pub struct Records([Acceptance; DrafterKind::ALL.len()]);

impl Records {
    /// The starting point for another reply.
    pub fn handed_on(self) -> Self {
        Self(self.0.map(Acceptance::handed_on))
    }
}

impl Index<DrafterKind> for Records {
    type Output = Acceptance;
    fn index(&self, kind: DrafterKind) -> &Acceptance {
        &self.0[kind as usize]
    }
}

impl IndexMut<DrafterKind> for Records {
    fn index_mut(&mut self, kind: DrafterKind) -> &mut Acceptance {
        &mut self.0[kind as usize]
    }
}

/// One drafter's part in a round.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub kind: DrafterKind,
    pub round: Round,
    /// Whether its guesses are the ones to verify. Other drafters keep up, and are scored now and then.
    pub leads: bool,
    /// What it took to guess.
    pub drafting: Duration,
    ceiling: usize,
}

/// The depths of all drafters.
pub struct Chooser {
    ranges: HashMap<DrafterKind, RangeInclusive<usize>>,
    /// By the ceiling that the requests have asked for, too.
    depths: HashMap<(DrafterKind, usize), Depth>,
}

impl Chooser {
    pub fn new(ranges: impl IntoIterator<Item = (DrafterKind, RangeInclusive<usize>)>) -> Self {
        Self { ranges: ranges.into_iter().collect(), depths: HashMap::new() }
    }

    fn depth(&mut self, kind: DrafterKind, ceiling: usize) -> &mut Depth {
        let range = &self.ranges[&kind];
        let most = ceiling.min(*range.end());
        self.depths.entry((kind, most)).or_insert_with(|| Depth::new(most.min(*range.start())..=most))
    }

    /// A turn for each of `offers`: a drafter, and its record with each reply for which it has a guess.
    pub fn next(&mut self, ceiling: usize, offers: &[(DrafterKind, Vec<Option<Acceptance>>)]) -> Vec<Turn> {
        let records = |replies: &[Option<Acceptance>]| -> Vec<_> {
            replies.iter().map(|record| record.unwrap_or(Acceptance::NO_GUESS)).collect()
        };
        let offers: Vec<_> = offers.iter().filter(|(_, replies)| replies.iter().any(Option::is_some)).collect();
        let mut promise = |(kind, replies): &(DrafterKind, Vec<_>)| match offers.len() {
            1 => 0.0,
            _ => self.depth(*kind, ceiling).promise(&records(replies)),
        };
        let leader = offers.iter().map(|offer| (promise(offer), offer.0)).max_by(|a, b| a.0.total_cmp(&b.0));
        let turn = |&&(kind, ref replies): &&(DrafterKind, Vec<_>)| {
            let (leads, depth) = (leader.is_some_and(|leader| leader.1 == kind), self.depth(kind, ceiling));
            let round = if leads { depth.next(&records(replies)) } else { depth.stand_by() };
            Turn { kind, round, leads, drafting: Duration::ZERO, ceiling }
        };
        offers.iter().map(turn).collect()
    }

    /// Notes what the round of these turns took.
    pub fn record(&mut self, turns: &[Turn], whole: Duration) {
        let others: Duration = turns.iter().filter(|turn| !turn.leads).map(|turn| turn.drafting).sum();
        for turn in turns {
            let depth = self.depth(turn.kind, turn.ceiling);
            if turn.leads {
                depth.record(turn.round, whole.saturating_sub(others), turn.drafting);
            } else {
                depth.record_standing_by(turn.round, whole, turn.drafting);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    const KINDS: [DrafterKind; 2] = [DrafterKind::Head, DrafterKind::Ngram];

    /// A plain round takes 1 ms, and a verified token a tenth more. The head's guess takes a fifth; a look-up nothing.
    struct Machine {
        chooser: Chooser,
        records: Records,
        rng: StdRng,
    }

    impl Machine {
        fn new() -> Self {
            let chooser = Chooser::new(KINDS.into_iter().zip([0..=4, 0..=16]));
            Self { chooser, records: Records::default(), rng: StdRng::seed_from_u64(1) }
        }

        /// The speed of `tokens` more tokens, where plain decoding is 1, if each drafter is right this often.
        fn speed(&mut self, rates: [f64; 2], tokens: usize) -> f64 {
            let (mut made, mut time) = (0, 0.0);
            while made < tokens {
                let mut turns = self.chooser.next(16, &KINDS.map(|kind| (kind, vec![Some(self.records[kind])])));
                let mut whole = 1.0;
                made += 1;
                for ((turn, rate), cost) in turns.iter_mut().zip(rates).zip([0.2, 0.0]) {
                    let guesses = if let Round::Verify(depth) = turn.round { depth } else { 1 };
                    let right = (0..guesses).take_while(|_| self.rng.random_bool(rate)).count();
                    turn.drafting = Duration::from_secs_f64(cost * guesses as f64 / 1e3);
                    whole += cost * guesses as f64;
                    if turn.round == Round::Probe {
                        self.records[turn.kind].record_probe(right == 1);
                    } else if turn.leads {
                        self.records[turn.kind].record(guesses, right);
                        (made, whole) = (made + right, whole + 0.1 * guesses as f64);
                    }
                }
                self.chooser.record(&turns, Duration::from_secs_f64(whole / 1e3));
                time += whole;
            }
            made as f64 / time
        }
    }

    /// The speed of one drafter at its best fixed depth.
    fn best(rate: f64, cost: f64, deepest: i32) -> f64 {
        let speed = |depth: i32| (0..=depth).map(|n| rate.powi(n)).sum::<f64>() / (1.0 + cost * f64::from(depth));
        (0..=deepest).map(speed).fold(0.0, f64::max)
    }

    #[test]
    fn the_speed_follows_the_better_drafter_as_the_text_changes() {
        let mut machine = Machine::new();
        for rates in [[0.85, 0.05], [0.85, 0.98], [0.9, 0.0], [0.0, 0.0], [0.1, 0.8]] {
            let wanted = best(rates[0], 0.3, 4).max(best(rates[1], 0.1, 16));
            let speed = machine.speed(rates, 4000);
            assert!(speed > 0.97 && speed > 0.88 * wanted, "{speed} of {wanted} at {rates:?}");
        }
    }

    #[test]
    fn a_drafter_without_a_guess_gets_no_turn() {
        let offers = [(KINDS[0], vec![Some(Acceptance::default())]), (KINDS[1], vec![None])];
        let turns = Machine::new().chooser.next(16, &offers);
        assert!(matches!(turns[..], [Turn { kind: DrafterKind::Head, leads: true, .. }]));
    }
}
