//! What a drafter offers for a round, and the part that it gets.

use std::time::Duration;

use sublet_domain::DrafterKind;

use super::depth::Round;

/// For each reply, if the drafter has a guess: the length of the n-gram match behind it, or zero if it is computed.
pub type Matches = Vec<Option<usize>>;

/// One drafter's part in a round.
#[derive(Clone, Debug)]
pub struct Turn {
    pub kind: DrafterKind,
    pub round: Round,
    /// Whether its guesses are the ones to verify. Other drafters keep up, and are scored now and then.
    pub leads: bool,
    /// What it took to guess.
    pub drafting: Duration,
    pub(super) matches: Matches,
    pub(super) ceiling: usize,
    /// If a look-up has taken the round from a computed drafter: the most tokens a second that the latter could have made.
    pub(super) to_beat: Option<f64>,
    /// The drafter that would have drafted in its place.
    pub(super) displaced: Option<DrafterKind>,
}
