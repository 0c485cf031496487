//! Decides from a service's answers when it must be killed. It counts probes, not the clock, so a machine that was
//! suspended does not wake up to a verdict.

/// Mapping a large file can stall a whole process, so one that loads gets this many times the patience.
const WHILE_LOADING: u32 = 10;
/// How many answers in a row must say that a service is stuck.
const STUCK_ANSWERS: u32 = 2;

/// What came of one probe, which takes about a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Serving,
    NotServing,
    Silence,
}

/// The watch over one process.
#[derive(Debug)]
pub(super) struct Vigil {
    patience: u32,
    /// Whether ceasing to serve means that it is stuck. An encoder also stops serving while it has no decoder.
    reports_stuck: bool,
    has_served: bool,
    last: Answer,
    repeats: u32,
}

impl Vigil {
    pub fn new(patience: u32, reports_stuck: bool) -> Self {
        Self { patience, reports_stuck, has_served: false, last: Answer::Silence, repeats: 0 }
    }

    /// The reason to kill the process, if `answer` gives one.
    pub fn hear(&mut self, answer: Answer) -> Option<&'static str> {
        self.repeats = if answer == self.last { self.repeats.saturating_add(1) } else { 1 };
        self.last = answer;
        self.has_served |= answer == Answer::Serving;
        let patience = if self.has_served { self.patience } else { self.patience * WHILE_LOADING };
        match answer {
            Answer::Silence if self.repeats >= patience => Some("has stopped answering"),
            Answer::NotServing if self.has_served && self.reports_stuck && self.repeats >= STUCK_ANSWERS => {
                Some("reports that it is stuck")
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Answer::*;
    use super::*;

    /// After how many of the answers it is killed.
    fn killed_after(mut vigil: Vigil, answers: &[(Answer, usize)]) -> Option<usize> {
        let mut answers = answers.iter().flat_map(|(answer, times)| std::iter::repeat_n(*answer, *times));
        answers.position(|answer| vigil.hear(answer).is_some()).map(|index| index + 1)
    }

    #[test]
    fn only_unbroken_silence_kills() {
        assert_eq!(
            killed_after(Vigil::new(3, true), &[(Serving, 1), (Silence, 2), (Serving, 1), (Silence, 9)]),
            Some(7)
        );
    }

    #[test]
    fn loading_may_take_any_time_but_not_in_silence() {
        assert_eq!(killed_after(Vigil::new(3, true), &[(NotServing, 10_000), (Silence, 99)]), Some(10_030));
    }

    #[test]
    fn ceasing_to_serve_kills_only_a_service_that_means_stuck_by_it() {
        let answers = [(Serving, 1), (NotServing, 100)];
        assert_eq!(killed_after(Vigil::new(30, true), &answers), Some(3));
        assert_eq!(killed_after(Vigil::new(30, false), &answers), None);
    }
}
