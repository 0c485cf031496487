//! The log-probabilities that a reply reports.

use sublet_domain::{Error, Token};
use sublet_llama::Candidate;

use super::logits::{self, Logits, Shortlist};
use super::rank::{best, sort};
use super::row;

/// Whose probabilities are reported, and with how many alternatives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    /// The model's own, over the whole vocabulary.
    Model(usize),
    /// Those that the samplers left.
    Samplers(usize),
}

/// A token's log-probability, and the likeliest tokens with theirs.
type Scores = (f32, Vec<(Token, f32)>);

pub(super) fn of_model(logits: &mut dyn Logits, token: Token, count: usize) -> Result<Scores, Error> {
    let log_total = logits.log_total().filter(|total| total.is_finite());
    let listed = |length| from_shortlist(logits.shortlist(length), token, count, log_total?);
    if let Some(scores) = log_total.and_then(|_| [count + 1, usize::MAX].into_iter().find_map(listed)) {
        return Ok(scores);
    }
    let row = logits.all();
    logits::check(row.iter().copied())?;
    let log_total = log_total.unwrap_or_else(|| {
        let top = row::top(row);
        f64::from(top) + row::weight(row, top).ln()
    });
    let own = row.get(token.0 as usize).copied().unwrap_or(f32::MIN);
    Ok(scores(own, &likeliest((0..).map(Token).zip(row.iter().copied()), count), log_total))
}

fn from_shortlist(shortlist: Shortlist<'_>, token: Token, count: usize, log_total: f64) -> Option<Scores> {
    let Shortlist { candidates, floor } = shortlist;
    let &(_, own) = candidates.iter().find(|(listed, _)| *listed == token)?;
    let alternatives = likeliest(candidates.iter().copied().filter(|&(_, logit)| logit > floor), count);
    (alternatives.len() == count).then(|| scores(own, &alternatives, log_total))
}

fn likeliest(logits: impl Iterator<Item = (Token, f32)>, count: usize) -> Vec<Candidate> {
    best(logits.map(|(token, logit)| Candidate { token, logit, probability: 0.0 }), count, |_| true)
}

fn scores(own: f32, alternatives: &[Candidate], log_total: f64) -> Scores {
    // JSON has no infinity.
    let logprob = |logit: f32| ((f64::from(logit) - log_total) as f32).clamp(f32::MIN, 0.0);
    (logprob(own), alternatives.iter().map(|candidate| (candidate.token, logprob(candidate.logit))).collect())
}

pub(super) fn of_samplers(survivors: &[Candidate], token: Token, count: usize) -> Scores {
    let possible = survivors.iter().filter(|candidate| candidate.probability > 0.0);
    let mut ranked: Vec<_> = possible.map(|&one| Candidate { logit: one.probability.ln(), ..one }).collect();
    sort(&mut ranked);
    let own = ranked.iter().find(|candidate| candidate.token == token).map_or(f32::MIN, |candidate| candidate.logit);
    (own, ranked.iter().take(count).map(|candidate| (candidate.token, candidate.logit)).collect())
}
