//! What the head takes for one draft token. A round that is one graph does not show it, so now and then a step runs alone.

use std::time::Duration;

/// A program is built in its first run, and recorded in its second.
const FIRST_TIMINGS: usize = 3;
/// The rounds between two later timings, which follow the context's length.
const PERIOD: usize = 256;

#[derive(Default)]
pub struct StepTime {
    rounds: usize,
    /// The last two. Either may have been held up.
    timings: [Option<Duration>; 2],
}

impl StepTime {
    /// Whether a step should be timed before the next round.
    pub fn is_due(&self) -> bool {
        self.rounds < FIRST_TIMINGS || self.rounds.is_multiple_of(PERIOD)
    }

    pub fn record(&mut self, step: Duration) {
        self.timings = [self.timings[1], Some(step)];
    }

    /// Counts a round, and gives the time of its drafts.
    pub fn of_round(&mut self, depth: usize) -> Duration {
        self.rounds += 1;
        let step = self.timings.into_iter().flatten().min().filter(|_| self.rounds >= FIRST_TIMINGS);
        step.unwrap_or_default() * depth as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_rounds_time_a_step_and_neither_the_first_runs_nor_one_slow_run_count() {
        let (mut time, mut timings) =
            (StepTime::default(), [900, 500, 10, 700, 12, 13].map(Duration::from_micros).into_iter());
        let mut round = |_| {
            if time.is_due() {
                time.record(timings.next().unwrap());
            }
            time.of_round(2).as_micros()
        };
        let mut drafting: Vec<_> = (0..1000).map(&mut round).collect();
        drafting.dedup();
        assert_eq!((drafting, timings.len()), (vec![0, 20, 24], 0));
    }
}
