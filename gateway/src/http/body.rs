//! From a body's bytes to a dialect's request.

use bytes::Bytes;
use serde_json::Value;
use sublet_domain::Error;

use super::field::Field;
use super::{arguments, surrogates};
use crate::limits;

/// A larger body is parsed off the runtime's threads, where it would hold up other callers' tokens.
const PARSED_IN_PLACE_BYTES: usize = 64 << 10;

/// Parses `body` as a JSON object, whatever its `Content-Type` says, and hands it to `translate`.
pub async fn read<T: Send + 'static>(body: Bytes, translate: fn(&Field) -> Result<T, Error>) -> Result<T, Error> {
    work_on(body.len(), move || translate(&Field::root(&parse(&body)?)?)).await
}

/// Does `work` on so many `bytes` of JSON.
pub async fn work_on<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    if bytes <= PARSED_IN_PLACE_BYTES {
        return work();
    }
    tokio::task::spawn_blocking(work).await.map_err(|_| Error::Internal("reading the body failed".into()))?
}

pub fn parse(body: &[u8]) -> Result<Value, Error> {
    // The Encoding Standard's decode, which honours the byte order marks that Windows tools write.
    let (text, _, malformed) = encoding_rs::UTF_8.decode(body);
    if malformed {
        return Err(Error::Invalid("the body is not valid JSON: it is not UTF-8 text".into()));
    }
    check_size(&text)?;
    let text = surrogates::mend(&text);
    let invalid = |cause: serde_json::Error| Error::Invalid(format!("the body is not valid JSON: {cause}"));
    let mut value = serde_json::from_str(&text).map_err(invalid)?;
    arguments::keep_as_written(&text, &mut value).map_err(invalid)?;
    Ok(value)
}

/// Counts before anything is built.
fn check_size(text: &str) -> Result<(), Error> {
    let (mut values, mut depth) = (0, 0_usize);
    let mut rest = text;
    while let Some(at) = rest.find(['"', ',', '[', '{', ']', '}']) {
        let mark = rest.as_bytes()[at];
        rest = &rest[at + 1..];
        match mark {
            b'"' => rest = after_string(rest),
            b',' => values += 1,
            b'[' | b'{' => (values, depth) = (values + 1, depth + 1),
            _ => depth = depth.saturating_sub(1),
        }
        if depth > limits::JSON_DEPTH {
            return Err(Error::Invalid(format!("the body's JSON is nested past the limit of {}", limits::JSON_DEPTH)));
        }
        if values > limits::JSON_VALUES {
            let millions = limits::JSON_VALUES / 1_000_000;
            return Err(Error::TooLarge(format!("the body has more than {millions} million JSON values")));
        }
    }
    Ok(())
}

fn after_string(mut text: &str) -> &str {
    while let Some((inside, rest)) = text.split_once('"') {
        if inside.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 0 {
            return rest;
        }
        text = rest;
    }
    ""
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_real_nesting_counts_towards_the_depth(text in r#"[\[\]{}"\\,é]{0,300}"#, depth in 95..105_usize) {
            let value = (0..depth).fold(json!(text), |inner, _| json!([text, inner]));
            let parsed = parse(value.to_string().as_bytes()).ok();
            prop_assert_eq!(parsed, (depth <= limits::JSON_DEPTH).then_some(value));
        }
    }
}
