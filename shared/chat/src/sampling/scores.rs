//! The log-probabilities that a reply reports.

use sublet_domain::{Error, Token};
use sublet_llama::Candidate;

use super::chooser::{Everything, best, by_rank};
use super::logits::{self, Logits, Shortlist};
use super::nucleus::weight;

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
    if let Some(scores) = from_shortlist(logits, token, count) {
        return Ok(scores);
    }
    let row = logits.all();
    logits::check(row.iter().copied())?;
    let top = row.iter().copied().fold(f32::MIN, f32::max);
    let log_total = f64::from(top) + row.iter().map(|&logit| weight(logit, top)).sum::<f64>().ln();
    let own = row.get(token.0 as usize).copied().unwrap_or(f32::MIN);
    Ok(scores(own, &likeliest((0..).map(Token).zip(row.iter().copied()), count), log_total))
}

fn from_shortlist(logits: &mut dyn Logits, token: Token, count: usize) -> Option<Scores> {
    let log_total = logits.log_total().filter(|total| total.is_finite())?;
    let Shortlist { candidates, floor } = logits.shortlist();
    let &(_, own) = candidates.iter().find(|(listed, _)| *listed == token)?;
    let alternatives = likeliest(candidates.iter().copied().filter(|&(_, logit)| logit > floor), count);
    (alternatives.len() == count).then(|| scores(own, &alternatives, log_total))
}

fn likeliest(logits: impl Iterator<Item = (Token, f32)>, count: usize) -> Vec<Candidate> {
    best(logits.map(|(token, logit)| Candidate { token, logit, probability: 0.0 }), count, &mut Everything)
}

fn scores(own: f32, alternatives: &[Candidate], log_total: f64) -> Scores {
    // JSON has no infinity.
    let logprob = |logit: f32| ((f64::from(logit) - log_total) as f32).clamp(f32::MIN, 0.0);
    (logprob(own), alternatives.iter().map(|candidate| (candidate.token, logprob(candidate.logit))).collect())
}

pub(super) fn of_samplers(survivors: &[Candidate], token: Token, count: usize) -> Scores {
    let possible = survivors.iter().filter(|candidate| candidate.probability > 0.0);
    let mut ranked: Vec<_> = possible.map(|&one| Candidate { logit: one.probability.ln(), ..one }).collect();
    ranked.sort_unstable_by(by_rank);
    let own = ranked.iter().find(|candidate| candidate.token == token).map_or(f32::MIN, |candidate| candidate.logit);
    (own, ranked.iter().take(count).map(|candidate| (candidate.token, candidate.logit)).collect())
}
