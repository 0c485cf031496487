//! Passes over a whole row of logits, written in lanes so that the compiler uses vector instructions.

use std::f32::consts::LOG2_E;

use sublet_domain::Token;
use sublet_llama::Candidate;

const LANES: usize = 16;

/// Shows `visit` the row in groups, each with its first token. The last is filled up with minus infinity.
fn in_groups(row: &[f32], mut visit: impl FnMut(usize, &[f32; LANES])) {
    let ((groups, rest), mut last) = (row.as_chunks::<LANES>(), [f32::NEG_INFINITY; LANES]);
    last[..rest.len()].copy_from_slice(rest);
    for index in 0..=groups.len() {
        visit(index * LANES, groups.get(index).unwrap_or(&last));
    }
}

fn greater(one: f32, other: f32) -> f32 {
    if one > other { one } else { other }
}

/// The highest logit, and no less than the lowest number.
pub(super) fn top(row: &[f32]) -> f32 {
    let mut tops = [f32::MIN; LANES];
    in_groups(row, |_, group| tops.iter_mut().zip(group).for_each(|(top, &logit)| *top = greater(*top, logit)));
    tops.into_iter().fold(f32::MIN, greater)
}

/// Fills `into` with the tokens whose logits are at least `floor`, in their order. Minus infinity is never among them.
pub(super) fn gather(row: &[f32], floor: f32, into: &mut Vec<Candidate>) {
    let floor = floor.max(f32::MIN);
    into.clear();
    in_groups(row, |first, group| {
        if group.iter().fold(false, |any, &logit| any | (logit >= floor)) {
            let kept = (first as i32..).zip(group).filter(|&(_, &logit)| logit >= floor);
            into.extend(kept.map(|(id, &logit)| Candidate { token: Token(id), logit, probability: 0.0 }));
        }
    });
}

/// The sum of all probabilities, as a multiple of that of the highest logit, `top`. It is right to two ten-millionths.
pub(super) fn weight(row: &[f32], top: f32) -> f64 {
    // Two loops, since one would take as few powers at once as it does doubles.
    let (mut sums, mut weights) = ([0.0; LANES], [0.0; 64 * LANES]);
    for part in row.chunks(weights.len()) {
        weights.iter_mut().zip(part).for_each(|(weight, logit)| *weight = exp(logit - top));
        weights[part.len()..].fill(0.0);
        for group in weights.as_chunks::<LANES>().0 {
            sums.iter_mut().zip(group).for_each(|(sum, &weight)| *sum += f64::from(weight));
        }
    }
    sums.iter().sum()
}

/// For powers up to zero. The C library's takes one at a time.
#[inline(always)]
fn exp(power: f32) -> f32 {
    /// Adding it rounds a number to a whole one, which is left in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// The logarithm of two, as a part whose multiples are exact, and the rest.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    const SERIES: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    // A whole row of these is lost in any sum's rounding.
    let power = greater(power, -80.0);
    let rounded = power * LOG2_E + ROUNDER;
    let doublings = rounded - ROUNDER;
    let rest = power - doublings * LN_2.0 - doublings * LN_2.1;
    let series = SERIES.iter().fold(1.0 / 5040.0, |sum, factor| sum * rest + factor);
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_weight_is_right_to_two_ten_millionths() {
        for power in (0..60_000).map(|step| step as f32 * -0.001_3) {
            assert!((f64::from(exp(power)) / f64::from(power).exp() - 1.0).abs() < 2e-7, "{power}");
        }
        assert!((weight(&[3.0, f32::NEG_INFINITY, f32::MIN, 3.0], 3.0) - 2.0).abs() < 1e-15);
    }
}
