//! Gives each round to the drafter with the best measured yield. It reads no clock.
//!
//! Beside a head or a draft model, a look-up needs no trial rounds. Its guesses are free, so they are scored against what
//! the other's rounds make, and those rounds show what it takes to verify a draft.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use sublet_domain::DrafterKind::{self, Ngram};

use super::allowance::Allowance;
use super::depth::{Acceptance, Depth, Round};
use super::records::Records;
use super::turn::{Matches, Turn};

/// A look-up must promise this much of its rival's speed, lest doubtful matches spend the allowance that copies need.
const EDGE: f64 = 1.05;

/// The depths of all drafters.
pub struct Chooser {
    ranges: HashMap<DrafterKind, RangeInclusive<usize>>,
    /// By the ceiling that the requests have asked for, too.
    depths: HashMap<(DrafterKind, usize), Depth>,
    allowance: Allowance,
}

fn acceptances(turn: &Turn, replies: &[Records]) -> Vec<Acceptance> {
    replies.iter().zip(&turn.matches).map(|(reply, &matched)| reply.of(turn.kind, matched)).collect()
}

impl Chooser {
    pub fn new(ranges: impl IntoIterator<Item = (DrafterKind, RangeInclusive<usize>)>) -> Self {
        Self { ranges: ranges.into_iter().collect(), depths: HashMap::new(), allowance: Allowance::new() }
    }

    fn depth(&mut self, kind: DrafterKind, ceiling: usize) -> &mut Depth {
        let range = &self.ranges[&kind];
        let most = ceiling.min(*range.end());
        self.depths.entry((kind, most)).or_insert_with(|| Depth::new(most.min(*range.start())..=most))
    }

    /// A turn for each of `offers` that has a guess for any of `replies`. A look-up's offer comes last.
    pub fn next(&mut self, ceiling: usize, offers: Vec<(DrafterKind, Matches)>, replies: &[Records]) -> Vec<Turn> {
        let offers = offers.into_iter().filter(|(_, matches)| matches.iter().any(Option::is_some));
        let (round, drafting) = (Round::Verify(0), Duration::ZERO);
        let turn = |(kind, matches)| Turn {
            kind,
            round,
            leads: false,
            drafting,
            matches,
            ceiling,
            to_beat: None,
            displaced: None,
        };
        let mut turns: Vec<_> = offers.map(turn).collect();
        let (rivals, look_up) = match &mut turns[..] {
            [] => return turns,
            [alone] => {
                // It keeps a depth through matches of all lengths, so it needs one record of all.
                alone.matches.iter_mut().flatten().for_each(|matched| *matched = 0);
                (std::slice::from_mut(alone), None)
            }
            [rivals @ .., last] if last.kind == Ngram => (rivals, Some(last)),
            all => (all, None),
        };
        let mut promise = |turn: &Turn| match rivals.len() {
            1 => 0.0,
            _ => self.depth(turn.kind, ceiling).promise(&acceptances(turn, replies)),
        };
        let promises = rivals.iter().map(&mut promise).enumerate();
        let mut leader = promises.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index);
        if let Some((look_up, rival)) = look_up.zip(leader) {
            look_up.round = Round::Verify(ceiling);
            self.challenge(look_up, &rivals[rival], replies);
            leader = leader.filter(|_| !look_up.leads);
        }
        for (index, turn) in rivals.iter_mut().enumerate() {
            let depth = self.depth(turn.kind, ceiling);
            turn.leads = leader == Some(index);
            turn.round = if turn.leads { depth.next(&acceptances(turn, replies)) } else { depth.stand_by() };
        }
        turns
    }

    /// Lets the look-up lead if it promises to beat a rival that is always right where there is a match, or plain decoding
    /// if the rival is too poor to draft at all.
    fn challenge(&mut self, look_up: &mut Turn, rival: &Turn, replies: &[Records]) {
        let own = self.depth(Ngram, look_up.ceiling).fastest(&acceptances(look_up, replies));
        let Some((depth @ 1.., speed)) = own.filter(|_| !self.allowance.is_spent()) else { return };
        let (depths, mut records) = (self.depth(rival.kind, rival.ceiling), acceptances(rival, replies));
        let displaced = depths.fastest(&records).filter(|&(depth, _)| depth > 0).map(|_| rival.kind);
        if displaced.is_some() {
            let matched = records.iter_mut().zip(&look_up.matches).filter(|(_, matched)| matched.is_some());
            matched.for_each(|(record, _)| *record = Acceptance::FLAWLESS);
        }
        if let Some((_, to_beat)) = depths.fastest(&records).filter(|(_, to_beat)| speed > EDGE * to_beat) {
            (look_up.leads, look_up.round) = (true, Round::Verify(depth));
            (look_up.to_beat, look_up.displaced) = (Some(to_beat), displaced);
        }
    }

    /// Notes what the round of these turns took, and how many tokens it `made`.
    pub fn record(&mut self, turns: &[Turn], whole: Duration, made: usize) {
        let Some(leader) = turns.iter().find(|turn| turn.leads) else { return };
        let others: Duration = turns.iter().filter(|turn| !turn.leads).map(|turn| turn.drafting).sum();
        let mut computed = turns.iter().filter(|turn| turn.kind != Ngram).peekable();
        if computed.peek().is_none() {
            return self.depth(Ngram, leader.ceiling).record(leader.round, whole, leader.drafting);
        }
        for turn in computed {
            let depth = self.depth(turn.kind, turn.ceiling);
            if turn.leads {
                depth.record(turn.round, whole.saturating_sub(others), turn.drafting);
            } else {
                depth.record_standing_by(turn.round, whole, turn.drafting);
            }
        }
        if self.ranges.contains_key(&Ngram) {
            // The drafts' time may be an estimate, from a moment when the machine was busy.
            let verifying = whole.saturating_sub(others + leader.drafting).max(whole / 8);
            self.depth(Ngram, leader.ceiling).watch(leader.matches.len(), leader.round, verifying);
            self.allowance.record(made, leader.to_beat.map(|speed| speed * whole.as_secs_f64()));
        }
    }
}

#[cfg(test)]
mod tests;
