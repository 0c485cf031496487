//! Text and pictures that no cache has seen.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder, ImageError};
use rand::seq::SliceRandom;
use serde_json::{Value, json};

/// Text is these words, shuffled again and again. Each round costs a tokenizer the same, so one round is enough to
/// calibrate a text of any length.
#[rustfmt::skip]
const WORDS: [&str; 48] = [
    "river", "stone", "window", "garden", "letter", "winter", "market", "bridge", "forest", "engine", "paper", "island",
    "doctor", "music", "castle", "morning", "horse", "station", "mirror", "village", "storm", "kitchen", "clock", "ship",
    "teacher", "mountain", "bread", "shadow", "road", "silver", "child", "tower", "ocean", "fire", "journey", "door",
    "farmer", "cloud", "song", "desert", "king", "lamp", "field", "secret", "train", "bird", "summer", "map",
];
pub const ROUND: usize = WORDS.len();

/// So many words, each with a space before it.
pub fn words(count: usize) -> String {
    let round = || {
        let mut round = WORDS;
        round.shuffle(&mut rand::rng());
        round
    };
    std::iter::repeat_with(round).flatten().take(count).flat_map(|word| [" ", word]).collect()
}

/// A content part with a square PNG. Each row has one random colour, which keeps the upload small.
pub fn picture(side: usize) -> Result<Value, ImageError> {
    let pixels = (0..side).map(|_| rand::random::<[u8; 3]>().repeat(side)).collect::<Vec<_>>().concat();
    let mut png = Vec::new();
    PngEncoder::new(&mut png).write_image(&pixels, side as u32, side as u32, ExtendedColorType::Rgb8)?;
    let url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png));
    Ok(json!({"type": "image_url", "image_url": {"url": url}}))
}

/// What text costs on one server.
#[derive(Clone, Copy, Debug)]
pub struct Calibration {
    /// The tokens of a prompt without any of the words: the template and the instruction.
    pub overhead: u64,
    pub tokens_per_word: f64,
}

impl Calibration {
    /// From the prompt tokens of a request with no words, and of one with a round of them.
    pub fn new(bare: u64, with_round: u64) -> Option<Self> {
        let round = with_round.checked_sub(bare).filter(|&round| round > 0)?;
        Some(Self { overhead: bare, tokens_per_word: round as f64 / ROUND as f64 })
    }

    /// The words that make a prompt this long. There are always a few, to make it unlike any other.
    pub fn words_for(self, tokens: usize) -> usize {
        let room = (tokens as u64).saturating_sub(self.overhead);
        ((room as f64 / self.tokens_per_word) as usize).max(4)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn no_two_inputs_are_alike() {
        assert_ne!(words(ROUND), words(ROUND));
        assert_ne!(picture(8).unwrap(), picture(8).unwrap());
    }

    #[test]
    fn a_picture_has_the_size_asked_for() {
        let part = picture(33).unwrap();
        let (_, data) = part["image_url"]["url"].as_str().unwrap().split_once(',').unwrap();
        let picture = image::load_from_memory(&BASE64_STANDARD.decode(data).unwrap()).unwrap();
        assert_eq!((picture.width(), picture.height()), (33, 33));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_error_in_length_does_not_grow_with_the_text(wanted in 200..100_000usize, overhead in 0..100u64) {
            let tokenizers: [fn(&str) -> usize; 2] = [str::len, |text| text.split_whitespace().count()];
            for count in tokenizers {
                let tokens = |length| overhead + count(&words(length)) as u64;
                let calibration = Calibration::new(tokens(0), tokens(ROUND)).unwrap();
                prop_assert!(tokens(calibration.words_for(wanted)).abs_diff(wanted as u64) <= 32);
            }
        }
    }
}
