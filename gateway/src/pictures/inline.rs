//! Pictures written into the request: data URLs and bare base64.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use data_url::{DataUrl, forgiving_base64};

/// The bytes, whatever media type the URL claims.
pub fn decode(text: &str) -> Result<Vec<u8>, &'static str> {
    // Nearly every client sends the strict spelling, which decodes a word at a time instead of a byte.
    let strict = match text.split_once(',') {
        Some((head, body)) if head.starts_with("data:") && head.ends_with(";base64") && !head.contains('#') => body,
        _ => text,
    };
    if let Ok(bytes) = STANDARD.decode(strict) {
        return Ok(bytes);
    }
    match DataUrl::process(text) {
        Ok(url) => url.decode_to_vec().map(|(bytes, _)| bytes).map_err(|_| "the file's data is not valid base64"),
        Err(_) => forgiving_base64::decode_to_vec(text.as_bytes())
            .map_err(|_| "the file is neither base64 nor a data:, http://, https:// or file:// URL"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_spelling_gives_the_same_bytes(bytes in prop::collection::vec(any::<u8>(), 0..200)) {
            let strict = STANDARD.encode(&bytes);
            let lines: Vec<_> = strict.as_bytes().chunks(76).map(String::from_utf8_lossy).collect();
            let escaped = strict.replace('+', "%2B").replace('=', "%3D");
            let percent: String = bytes.iter().map(|byte| format!("%{byte:02x}")).collect();
            for text in [
                format!("data:image/png;base64,{strict}"),
                format!("data:;base64,{}", strict.trim_end_matches('=')),
                format!("DATA:image/jpeg;charset=utf-8; BASE64,{}", lines.join("\r\n")),
                format!("data:application/octet-stream;base64,{escaped}"),
                format!("data:image/png,{percent}"),
                lines.join("\n"),
                strict.clone(),
            ] {
                prop_assert_eq!(decode(&text), Ok(bytes.clone()), "{}", text);
            }
        }

        #[test]
        fn text_that_is_not_base64_is_refused(head in "(data:image/png;base64,)?", body in "[a-z]{0,9}[!é龘][a-z]{0,9}") {
            prop_assert!(decode(&(head + &body)).is_err());
        }
    }
}
