//! The measures: their names, units and order.

use std::fmt;

use serde::Serialize;

use crate::Error;
use crate::args::{Args, LARGEST_PICTURE};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sampling {
    Greedy,
    Sampled,
}

/// Measures run in this order. The deep ones are neighbours so that nothing evicts the prefix they share, and last
/// so that it burdens no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Measure {
    Decode(Sampling),
    Clients,
    Prompt,
    Picture(usize),
    SeenPicture,
    GapPrompt,
    GapPictures,
    Deep(Sampling),
}

/// Which way a figure improves.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Better {
    Higher,
    Lower,
}

impl Measure {
    /// Whether it times the writing of replies, as opposed to a wait.
    pub fn is_rate(self) -> bool {
        matches!(self, Self::Decode(_) | Self::Deep(_) | Self::Clients)
    }

    pub fn unit(self) -> &'static str {
        if self.is_rate() { "tok/s" } else { "ms" }
    }

    pub fn better(self) -> Better {
        if self.is_rate() { Better::Higher } else { Better::Lower }
    }
}

impl fmt::Display for Measure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Decode(Sampling::Greedy) => "decode-greedy",
            Self::Decode(Sampling::Sampled) => "decode-sampled",
            Self::Clients => "clients",
            Self::Prompt => "prompt",
            Self::Picture(side) => return write!(out, "picture-{side}"),
            Self::SeenPicture => "seen-picture",
            Self::GapPrompt => "gap-prompt",
            Self::GapPictures => "gap-pictures",
            Self::Deep(Sampling::Greedy) => "deep-greedy",
            Self::Deep(Sampling::Sampled) => "deep-sampled",
        })
    }
}

/// The measures that the flags ask for, in running order.
pub fn select(args: &Args) -> Result<Vec<Measure>, Error> {
    use Measure::*;
    let mut all = vec![Decode(Sampling::Greedy), Decode(Sampling::Sampled), Clients, Prompt];
    all.extend(args.picture_sizes.iter().copied().map(Picture));
    all.extend([SeenPicture, GapPrompt, GapPictures, Deep(Sampling::Greedy), Deep(Sampling::Sampled)]);

    let mut chosen = Vec::new();
    for name in args.only.iter().map(|name| name.trim()).filter(|name| !name.is_empty()) {
        chosen.extend(named(name, &all)?);
    }
    if chosen.is_empty() {
        chosen.extend(all.iter().filter(|measure| measure.is_rate() || !args.compare_drafts));
    }
    // The second of two turns on one server would find the prompt or the picture in its cache.
    if let Some(wait) = chosen.iter().find(|measure| args.compare_drafts && !measure.is_rate()) {
        return Err(Error::Flags(format!("--compare-drafts takes the decode, deep and clients measures, not {wait}")));
    }
    chosen.sort();
    chosen.dedup();
    Ok(chosen)
}

fn named(name: &str, all: &[Measure]) -> Result<Vec<Measure>, Error> {
    if let Some(side @ 1..=LARGEST_PICTURE) = name.strip_prefix("picture-").and_then(|side| side.parse().ok()) {
        return Ok(vec![Measure::Picture(side)]);
    }
    let names: Vec<_> = all.iter().map(Measure::to_string).collect();
    let matches = |full: &str| full == name || full.split('-').next() == Some(name);
    let found: Vec<_> = all.iter().zip(&names).filter(|(_, full)| matches(full)).map(|(each, _)| *each).collect();
    if found.is_empty() {
        return Err(Error::Flags(format!("--only: there is no measure {name:?}; choose from {}", names.join(", "))));
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(flags: &str) -> Result<String, String> {
        let measures = select(&Args::of(&format!("localhost:1 {flags}"))).map_err(|error| error.to_string())?;
        Ok(measures.iter().map(Measure::to_string).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn groups_and_names_give_each_measure_once_in_running_order() {
        assert_eq!(
            selected("--only deep,picture,prompt,deep-greedy,picture-96, --picture-sizes 128").unwrap(),
            "prompt picture-96 picture-128 deep-greedy deep-sampled"
        );
    }

    #[test]
    fn an_unknown_measure_is_refused_with_the_known_ones() {
        assert!(selected("--only picture-0").unwrap_err().contains("picture-64, picture-1024, picture-2048"));
    }

    #[test]
    fn drafts_are_compared_on_rates_alone() {
        assert_eq!(
            selected("--compare-drafts").unwrap(),
            "decode-greedy decode-sampled clients deep-greedy deep-sampled"
        );
        assert!(selected("--compare-drafts --only prompt").unwrap_err().ends_with("not prompt"));
    }
}
