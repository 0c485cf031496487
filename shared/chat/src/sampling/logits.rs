//! One row of logits, of which the host usually needs only the best.

use sublet_domain::{Error, Token};

/// The model's logits for one place in a reply.
pub trait Logits {
    /// The best of them: at least `count`, or all that have left the device. Fewer are quicker to find.
    fn shortlist(&mut self, count: usize) -> Shortlist<'_>;

    /// The logarithm of the sum of their exponentials, to a millionth or so, if the device has found it.
    fn log_total(&mut self) -> Option<f64> {
        None
    }

    /// All of them, by token. This may copy the row from the device.
    fn all(&mut self) -> &[f32];
}

/// The best logits of a row.
#[derive(Clone, Copy, Debug)]
pub struct Shortlist<'a> {
    /// Distinct tokens with their logits, in any order.
    pub candidates: &'a [(Token, f32)],
    /// No other token has a higher logit.
    pub floor: f32,
}

/// Fails unless each logit is a number, or minus infinity.
pub(super) fn check(logits: impl Iterator<Item = f32>) -> Result<(), Error> {
    // With no early exit the loop is vectorised.
    if logits.fold(true, |sound, logit| sound & (logit < f32::INFINITY)) {
        return Ok(());
    }
    Err(Error::Internal("the model computed logits that are not numbers".into()))
}
