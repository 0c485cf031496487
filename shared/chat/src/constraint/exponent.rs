//! The numbers within bounds that are written with an exponent, such as `2.5e-4`.
//!
//! llguidance's ranges have no exponents, so a model that wrote that number would be left with `2.5`.

use std::ops::RangeInclusive;

use super::shape::{Bound, Number};

/// Within this exponent and its negative, every number is a normal double.
const HIGHEST: i32 = 307;
const MANTISSA: &str = r"/[1-9](\.[0-9]{1,17})?/";

/// A positive bound in scientific notation.
struct Edge {
    digits: String,
    exponent: i32,
    exclusive: bool,
}

/// The Lark expression of those in `number`, if there are any. `name` turns an expression into a terminal.
///
/// With `plain_start` the mantissa has to be in `number` too. A model that does not know the bounds would otherwise
/// write a number beyond them, and then owe an exponent.
pub fn within(number: &Number, plain_start: bool, mut name: impl FnMut(String) -> String) -> Option<String> {
    let negated = |bound: Option<Bound>| bound.map(|bound| Bound { at: -bound.at, ..bound });
    let sides = [("", number.least, number.most), (r#""-" "#, negated(number.most), negated(number.least))];
    let mut alternatives = Vec::new();
    for (sign, least, most) in sides.into_iter().filter(|(_, _, most)| most.is_none_or(|most| most.at > 0.0)) {
        let (least, most) = (least.filter(|least| least.at > 0.0).and_then(Edge::of), most.and_then(Edge::of));
        let high = most.as_ref().map_or(HIGHEST, |most| most.exponent);
        let low = least.as_ref().map_or(high.min(-HIGHEST), |least| least.exponent);
        if plain_start && !(low..=high).contains(&0) {
            continue;
        }
        let bounds_at = |exponent: i32| {
            let least = least.iter().filter(|_| exponent == low).map(|it| format!(" & {}", it.above(!it.exclusive)));
            let most = most.iter().filter(|_| exponent == high).map(|it| format!(" & ~{}", it.above(it.exclusive)));
            least.chain(most).collect::<String>()
        };
        let plain = if plain_start { bounds_at(0) } else { String::new() };
        for range in [low..=low, low + 1..=high - 1, high..=high].into_iter().filter(|range| !range.is_empty()) {
            let bounds = bounds_at(*range.start());
            alternatives.push(format!("{sign}({MANTISSA}{bounds}{plain}) {}", name(exponents(&range))));
        }
    }
    (!alternatives.is_empty()).then(|| name(alternatives.join(" | ")))
}

impl Edge {
    fn of(Bound { at, exclusive }: Bound) -> Option<Self> {
        let text = format!("{at:e}");
        let (mantissa, exponent) = text.split_once('e')?;
        Some(Self { digits: mantissa.replace('.', ""), exponent: exponent.parse().ok()?, exclusive })
    }

    /// The expression of the mantissas that are larger than its own, `or_equal` to it.
    fn above(&self, or_equal: bool) -> String {
        let mut rest = if or_equal { ".*" } else { "0*[1-9].*" }.to_owned();
        for (place, digit) in self.digits.bytes().map(|digit| digit - b'0').enumerate().rev() {
            let larger = if digit < 9 { format!("[{}-9].*|", digit + 1) } else { String::new() };
            rest = format!("({larger}{digit}{}{rest})", if place == 0 { r"\.?" } else { "" });
        }
        format!("/{rest}/")
    }
}

fn exponents(range: &RangeInclusive<i32>) -> String {
    let (&low, &high) = (range.start(), range.end());
    let mut alternatives = Vec::new();
    for (sign, from, to) in [(r"\+?", low.max(0), high), ("-", (-high).max(1), -low)] {
        for tens in (from / 10..=to / 10).filter(|_| from <= to) {
            let lead = if tens == 0 { String::new() } else { tens.to_string() };
            let (first, last) = ((from - 10 * tens).max(0), (to - 10 * tens).min(9));
            alternatives.push(format!("{sign}0{{0,2}}{lead}[{first}-{last}]"));
        }
    }
    format!("/[eE]({})/", alternatives.join("|"))
}
