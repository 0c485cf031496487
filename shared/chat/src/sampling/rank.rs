//! The order of candidates: best first. Ties go by token, so that the order of arrival never matters.

use sublet_domain::Token;
use sublet_llama::Candidate;

/// Lower is better. One integer compares much faster than a float and a token.
fn rank(candidate: &Candidate) -> u64 {
    // Adding zero makes a negative zero positive.
    let bits = (candidate.logit + 0.0).to_bits();
    let falling = if bits >> 31 == 0 { bits ^ (u32::MAX >> 1) } else { bits };
    u64::from(falling) << 32 | u64::from(candidate.token.0.cast_unsigned())
}

pub(super) fn sort(candidates: &mut [Candidate]) {
    candidates.sort_unstable_by_key(rank);
}

/// The best `count` candidates that are possible and allowed, by rank. `allows` is asked only about contenders.
pub(super) fn best(
    candidates: impl Iterator<Item = Candidate>,
    count: usize,
    mut allows: impl FnMut(Token) -> bool,
) -> Vec<Candidate> {
    let mut kept = Vec::new();
    if count == 0 {
        return kept;
    }
    let mut bar = Candidate { token: Token(i32::MAX), logit: f32::MIN, probability: 0.0 };
    for candidate in candidates {
        if candidate.logit >= bar.logit && rank(&candidate) < rank(&bar) && allows(candidate.token) {
            kept.push(candidate);
            if kept.len() / 2 >= count {
                bar = *kept.select_nth_unstable_by_key(count - 1, rank).1;
                kept.truncate(count);
            }
        }
    }
    sort(&mut kept);
    kept.truncate(count);
    kept
}
