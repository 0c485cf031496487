//! `top_p` as the first stage that compares tokens: the fewest of the best whose probabilities reach a share of all.

use std::ops::RangeInclusive;

use sublet_llama::Candidate;

use super::rank::sort;
use super::row;

/// The nucleus is sought among the tokens that have these shares of the row's weight, in turn. Most are small.
const RUNGS: [f64; 6] = [2e-4, 4e-5, 8e-6, 1.6e-6, 1e-7, 0.0];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Nucleus {
    pub share: f32,
    /// It has at least so many tokens, if there are as many.
    pub least: usize,
    /// The next stage drops what is further than this from the best, so it ends with the first such token.
    pub reach: f32,
}

/// A token's probability, as a multiple of that of the logit `top`.
pub(super) fn weight(logit: f32, top: f32) -> f64 {
    (logit - top).exp().into()
}

impl Nucleus {
    /// How many of `ranked` it has, if they are enough. `total` is the weight of all tokens, by the first of them.
    fn size(self, ranked: &[Candidate], total: f64) -> Option<usize> {
        let (top, mut sum) = (ranked.first()?.logit, 0.0);
        let last = ranked.iter().enumerate().position(|(index, candidate)| {
            sum += weight(candidate.logit, top);
            sum >= f64::from(self.share) * total && index + 1 >= self.least || top - candidate.logit > self.reach
        });
        last.map(|last| last + 1)
    }

    /// The same, if it is the same for all `totals`.
    pub fn sure_size(self, ranked: &[Candidate], totals: &RangeInclusive<f64>) -> Option<usize> {
        self.size(ranked, *totals.end()).filter(|&most| self.size(ranked, *totals.start()) == Some(most))
    }

    /// Fills `ranked` with the nucleus of a row whose best logit is `top`. The row is summed only if `totals` do not do.
    pub fn cut(self, row: &[f32], top: f32, totals: Option<RangeInclusive<f64>>, ranked: &mut Vec<Candidate>) {
        let most = totals.as_ref().map_or_else(|| row::weight(row, top), |totals| *totals.end());
        let mut size = RUNGS.iter().find_map(|rung| {
            row::gather(row, top + (rung * most).ln() as f32, ranked);
            // Sorting is dear, and those that are too light together need none.
            let is_short = || ranked.iter().map(|it| weight(it.logit, top)).sum::<f64>() < f64::from(self.share) * most;
            if *rung > 0.0 && self.reach == f32::INFINITY && is_short() {
                return None;
            }
            sort(ranked);
            self.size(ranked, most)
        });
        if totals.is_some_and(|totals| self.size(ranked, *totals.start()) != size) {
            size = self.size(ranked, row::weight(row, top));
        }
        ranked.truncate(size.unwrap_or(usize::MAX));
    }
}
