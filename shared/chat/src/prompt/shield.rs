//! Keeps what people type from becoming control tokens.
//!
//! A template returns one string, in which its own control tokens look like typed ones. So before it runs, each typed
//! one is broken by a secret word, which is taken out again once the real ones have been found. Pictures are marked
//! with a secret word too.

use std::collections::HashSet;

use aho_corasick::AhoCorasick;
use rand::Rng;
use serde_json::Value;
use sublet_domain::{Error, Token};
use sublet_llama::Vocabulary;

/// What stands for a picture in a prompt that is shown to a caller.
pub const SHOWN_MARKER: &str = "<__media__>";

/// Finds a set of spellings, and breaks them with a word.
pub struct Breaker {
    spellings: AhoCorasick,
    /// Their beginnings, which the next text could complete.
    beginnings: HashSet<String>,
    longest: usize,
    word: String,
}

impl Breaker {
    pub fn new<'a>(spellings: impl Iterator<Item = &'a str>) -> Result<Self, Error> {
        let spellings: Vec<_> = spellings.filter(|text| text.chars().count() > 1).collect();
        let beginnings =
            spellings.iter().flat_map(|text| text.char_indices().skip(1).map(|(end, _)| text[..end].into()));
        Ok(Self {
            beginnings: beginnings.collect(),
            longest: spellings.iter().map(|text| text.len()).max().unwrap_or(0),
            spellings: AhoCorasick::new(spellings).map_err(|error| Error::Internal(error.to_string()))?,
            word: secret_word(),
        })
    }

    /// `text` with no spelling left whole, whatever is put after it.
    pub fn apply(&self, text: &str) -> String {
        let mut places: Vec<_> =
            self.spellings.find_overlapping_iter(text).map(|found| text.floor_char_boundary(found.end() - 1)).collect();
        // Templates trim their texts before they join them.
        for end in [text.trim_end().len(), text.len()] {
            let mut starts = (end.saturating_sub(self.longest)..end).filter(|&start| text.is_char_boundary(start));
            places.extend(starts.any(|start| self.beginnings.contains(&text[start..end])).then_some(end));
        }
        places.sort_unstable();
        places.dedup();
        let (starts, ends) =
            ([0].into_iter().chain(places.iter().copied()), places.iter().copied().chain([text.len()]));
        starts.zip(ends).map(|(start, end)| &text[start..end]).collect::<Vec<_>>().join(&self.word)
    }
}

/// Letters alone, which no template escapes or trims.
fn secret_word() -> String {
    let mut random = rand::rng();
    (0..24).map(|_| random.random_range('a'..='z')).collect()
}

/// A piece of a rendered prompt.
pub enum Piece<'a> {
    Text(&'a str),
    Media(usize),
}

pub struct Shield {
    control: Breaker,
    /// The added tokens that the template itself writes, such as `</tool_response>`. People type those on purpose, to
    /// show a model its own formats, so they are broken only in what tools return.
    tags: Breaker,
    marker: String,
}

impl Shield {
    pub fn new(vocabulary: &Vocabulary, template: &str) -> Result<Self, Error> {
        let special = vocabulary.special_tokens().iter();
        let tags = special.clone().filter(|token| !token.control).map(|token| token.text.as_str());
        Ok(Self {
            control: Breaker::new(special.filter(|token| token.control).map(|token| token.text.as_str()))?,
            tags: Breaker::new(tags.filter(|text| text.starts_with(['<', '[']) && template.contains(text)))?,
            marker: secret_word(),
        })
    }

    /// Any text of a request, as the template may see it.
    pub fn text(&self, text: &str) -> String {
        self.control.apply(text)
    }

    /// What a tool returned, as the template may see it.
    pub fn tool_result(&self, text: &str) -> String {
        self.without_tags(&self.text(text))
    }

    /// What a tool returned, where it goes on as a user's text.
    pub fn without_tags(&self, text: &str) -> String {
        self.tags.apply(text)
    }

    /// `value` with each of its keys and strings shielded.
    pub fn json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Value::Object(fields) => fields.iter().map(|(key, item)| (self.text(key), self.json(item))).collect(),
            _ => value.clone(),
        }
    }

    /// The text that stands for the medium at `index`.
    pub fn marker(&self, index: usize) -> String {
        format!("{0}{index}{0}", self.marker)
    }

    /// Cuts a rendered prompt at its markers.
    pub fn pieces<'a>(&'a self, prompt: &'a str) -> impl Iterator<Item = Piece<'a>> {
        prompt.split(&self.marker).enumerate().map(|(place, text)| match text.parse() {
            Ok(index) if place % 2 == 1 => Piece::Media(index),
            _ => Piece::Text(text),
        })
    }

    /// Rendered text as it was typed.
    pub fn reveal(&self, text: &str) -> String {
        let shown = |piece| if let Piece::Text(text) = piece { text } else { SHOWN_MARKER };
        self.pieces(text).map(shown).collect::<String>().replace(&self.tags.word, "").replace(&self.control.word, "")
    }

    /// The tokens of rendered text between markers.
    pub fn tokenize(&self, vocabulary: &Vocabulary, text: &str) -> Result<Vec<Token>, sublet_llama::Error> {
        let mut tokens = Vec::new();
        vocabulary.tokenize_with(text, true, &mut tokens, |plain, tokens| {
            // llama.cpp always finds an added token, so a broken one goes to it in two halves.
            let mut halves = plain.split(&self.tags.word).map(|half| half.replace(&self.control.word, ""));
            halves.try_for_each(|half| vocabulary.tokenize_plain(&half, tokens))
        })?;
        Ok(tokens)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::Breaker;

    const SPELLINGS: [&str; 4] = ["<|a|>", "<s>", "<s><s>", "<｜é｜"];

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 2000, ..Config::default() })]

        #[test]
        fn no_spelling_survives_and_no_text_is_lost(
            parts in proptest::collection::vec("(<|\\||a|>|s| |<s>|<\\||a\\|>|<｜|é｜){0,5}", 1..4),
            trim: bool,
        ) {
            let breaker = Breaker::new(SPELLINGS.into_iter()).unwrap();
            let join = |parts: Vec<String>| parts.iter().map(|part| if trim { part.trim() } else { part }).collect::<String>();
            let joined = join(parts.iter().map(|part| breaker.apply(part)).collect());
            prop_assert!(!SPELLINGS.iter().any(|spelling| joined.contains(spelling)), "{}", joined);
            prop_assert_eq!(joined.replace(&breaker.word, ""), join(parts));
        }
    }
}
