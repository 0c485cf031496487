//! How often each drafter has been right about one reply.

use sublet_domain::{DrafterKind, Token};

use super::depth::{Acceptance, Round};
use super::turn::Turn;

/// An n-gram match of a few tokens is mostly chance, and a long one a copy. Each class has a record, from these lengths on.
const MATCH_CLASSES: [usize; 2] = [8, 20];

/// By kind of drafter, and by the class of the match that its guess rests on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Records([[Acceptance; MATCH_CLASSES.len() + 1]; DrafterKind::ALL.len()]);

fn class(matched: usize) -> usize {
    MATCH_CLASSES.partition_point(|&least| least <= matched)
}

impl Records {
    /// The starting point for another reply.
    pub fn handed_on(self) -> Self {
        Self(self.0.map(|classes| classes.map(Acceptance::handed_on)))
    }

    pub(super) fn of(&self, kind: DrafterKind, matched: Option<usize>) -> Acceptance {
        matched.map_or(Acceptance::NO_GUESS, |matched| self.0[kind as usize][class(matched)])
    }

    /// Holds a guess against the `tokens` that its round has made, whether it was verified or not.
    pub fn score(&mut self, turn: &Turn, reply: usize, guess: &[Token], tokens: &[Token]) {
        let record = &mut self.0[turn.kind as usize][class(turn.matches[reply].unwrap_or(0))];
        let right = guess.iter().zip(tokens).take_while(|(guessed, made)| guessed == made).count();
        let known = guess.len().min(tokens.len());
        match turn.round {
            Round::Probe if known > 0 => record.record_probe(right > 0),
            Round::Verify(_) if known > 0 || turn.leads => record.record(known, right),
            _ => {}
        }
        // A rival that lost its easiest rounds from its record would draft less in all others.
        if let Some(rival) = turn.displaced.filter(|_| known > 0) {
            self.0[rival as usize][0].record(known, right);
        }
    }
}
