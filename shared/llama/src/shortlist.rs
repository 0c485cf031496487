//! Picks the best of a row of logits without sorting it: the k best lie in the k blocks with the highest maxima.

use sublet_domain::Token;

const MOST_BLOCKS: usize = 1024;
const LANES: usize = 8;

/// The greatest logit. A NaN counts as infinite, so that its block is kept and the sampler gets to report it.
fn maximum(logits: &[f32]) -> f32 {
    // Separate lanes, and no branch, let the compiler use vector instructions. A NaN shows in the sum.
    let (mut most, mut sums) = ([f32::NEG_INFINITY; LANES], [0.0; LANES]);
    let (groups, rest) = logits.as_chunks::<LANES>();
    for group in groups {
        for lane in 0..LANES {
            most[lane] = if group[lane] > most[lane] { group[lane] } else { most[lane] };
            sums[lane] += group[lane];
        }
    }
    if sums.iter().chain(rest).sum::<f32>().is_nan() {
        return f32::INFINITY;
    }
    most.iter().chain(rest).fold(f32::NEG_INFINITY, |most, &logit| if logit > most { logit } else { most })
}

/// Fills `best` with at least the `count` best logits, unsorted, and returns a bound on all others.
pub(crate) fn shortlist(logits: &[f32], count: usize, best: &mut Vec<(Token, f32)>) -> f32 {
    let size = logits.len().div_ceil(MOST_BLOCKS).next_power_of_two();
    let mut blocks: Vec<_> = logits.chunks(size).map(maximum).zip((0..).step_by(size)).collect();
    let last = count.clamp(1, blocks.len()) - 1;
    let floor = blocks.select_nth_unstable_by(last, |a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))).1.0;
    best.clear();
    for &(_, first) in &blocks[..=last] {
        let block = (first..).zip(&logits[first..]).take(size);
        let kept = block.filter(|&(_, &logit)| logit >= floor || logit.is_nan());
        best.extend(kept.map(|(token, &logit)| (Token(token as i32), logit)));
    }
    floor
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Distinct logits in no order.
    fn logits(size: usize) -> Vec<f32> {
        (0..size).map(|token| (token * 7919 % size) as f32 - 1e6).collect()
    }

    #[test]
    fn a_shortlist_holds_the_best_and_bounds_the_rest() {
        for (size, count) in [(5, 5), (1000, 1), (1025, 80), (50_257, 80), (262_144, 1)] {
            let (logits, mut best) = (logits(size), Vec::new());
            let floor = shortlist(&logits, count, &mut best);
            best.sort_by_key(|(token, _)| token.0);
            let above = (0..).map(Token).zip(logits).filter(|&(_, logit)| logit >= floor);
            assert_eq!(best, above.collect::<Vec<_>>());
            assert!(best.len() >= count);
        }
    }

    #[test]
    fn a_nan_is_passed_on() {
        let (mut logits, mut best) = (logits(50_257), Vec::new());
        logits[12_345] = -f32::NAN;
        shortlist(&logits, 1, &mut best);
        assert!(best.iter().any(|&(token, logit)| token == Token(12_345) && logit.is_nan()));
    }
}
