//! `top_p` as the first stage that compares tokens: the fewest of the best whose probabilities reach a share of all.

use sublet_llama::Candidate;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Nucleus {
    pub share: f32,
    /// It has at least so many tokens, if there are as many.
    pub least: usize,
}

/// A token's probability, as a multiple of that of the logit `top`.
pub(super) fn weight(logit: f32, top: f32) -> f64 {
    (logit - top).exp().into()
}

impl Nucleus {
    /// How many of `ranked` it has, if they are enough. `total` is the weight of all tokens, by the first of them.
    pub fn size(self, ranked: &[Candidate], total: f64) -> Option<usize> {
        let (top, mut sum) = (ranked.first()?.logit, 0.0);
        let last = ranked.iter().enumerate().position(|(index, candidate)| {
            sum += weight(candidate.logit, top);
            sum >= f64::from(self.share) * total && index + 1 >= self.least
        });
        last.map(|last| last + 1)
    }

    /// The weight of all `candidates` by the best, and a number that is no less than the nucleus's size.
    pub fn survey(self, candidates: &[Candidate]) -> (f64, usize) {
        let top = candidates.iter().map(|candidate| candidate.logit).fold(f32::MIN, f32::max);
        let total: f64 = candidates.iter().map(|candidate| weight(candidate.logit, top)).sum();
        // All tokens that are lighter than this weigh less together than what it leaves out.
        let lightest = ((1.0 - f64::from(self.share)) * total / candidates.len() as f64 / 2.0).ln().min(0.0) as f32;
        (total, candidates.iter().filter(|candidate| candidate.logit - top >= lightest).count().max(self.least))
    }
}
