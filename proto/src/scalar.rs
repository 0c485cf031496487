//! Values that protobuf has no type for.

use std::time::Duration;

use serde_json::Value;
use sublet_domain::{Error, Token};

use crate::v1;

pub(crate) fn milliseconds(duration: Duration) -> f64 {
    duration.as_nanos() as f64 / 1e6
}

/// The cast saturates, so no number is out of range.
pub(crate) fn duration(milliseconds: f64) -> Duration {
    Duration::from_nanos((milliseconds * 1e6).round() as u64)
}

pub(crate) fn json(text: &str, field: &str) -> Result<Value, Error> {
    serde_json::from_str(text).map_err(|error| Error::Invalid(format!("{field} is not JSON: {error}")))
}

pub(crate) fn enumeration<E: TryFrom<i32>>(number: i32, field: &str) -> Result<E, Error> {
    E::try_from(number).map_err(|_| Error::Invalid(format!("{field} has the unknown value {number}")))
}

impl From<Vec<Token>> for v1::Tokens {
    fn from(tokens: Vec<Token>) -> Self {
        Self { ids: tokens.into_iter().map(|token| token.0).collect() }
    }
}

impl From<v1::Tokens> for Vec<Token> {
    fn from(tokens: v1::Tokens) -> Self {
        tokens.ids.into_iter().map(Token).collect()
    }
}

/// Converts every item of a list.
pub(crate) fn each<A, B: From<A>>(items: Vec<A>) -> Vec<B> {
    items.into_iter().map(B::from).collect()
}
