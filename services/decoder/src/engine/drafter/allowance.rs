//! Bounds what look-ups can lose against a head or a draft model, whatever the text.
//!
//! A text that a look-up gets right is easy for a head too, and what the head would have made of a round that it did not
//! lead is never known. So each round of a look-up is held against the most that the head could have made in that time.

/// Look-ups may lose this share of the tokens that other rounds make. Their index takes some more of the 1% that they have.
const SHARE: f64 = 0.003;
/// The tokens that they may lose at the start, and the most that they may owe. A stalled process is not their fault.
const ADVANCE: f64 = 16.0;
/// Old gains cover no more than this many lost tokens.
const MOST_SAVED: f64 = 32.0;
/// A drafter with a cache of its own takes one more pass to catch up when it leads again. That is about so many tokens.
const HANDOVER: f64 = 0.5;

/// The tokens that look-ups may still lose.
pub struct Allowance {
    tokens: f64,
    leads: bool,
}

impl Allowance {
    pub fn new() -> Self {
        Self { tokens: ADVANCE, leads: false }
    }

    pub fn is_spent(&self) -> bool {
        self.tokens < 0.0
    }

    /// Notes a round that `made` so many tokens. If a look-up led it, `forgone` is what its rival could have made.
    pub fn record(&mut self, made: usize, forgone: Option<f64>) {
        let handover = if std::mem::replace(&mut self.leads, forgone.is_some()) { 0.0 } else { HANDOVER };
        let gain = forgone.map_or(SHARE * made as f64, |forgone| made as f64 - forgone - handover);
        self.tokens = (self.tokens + gain).clamp(-ADVANCE, MOST_SAVED);
    }
}
