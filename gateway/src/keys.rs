//! API keys, for HTTP and gRPC alike.

use http::HeaderMap;
use http::header::AUTHORIZATION;

/// The keys that callers may present, as hashes: blake3 compares those in constant time, whatever a key's length.
#[derive(Clone)]
pub struct Keys(Vec<blake3::Hash>);

impl Keys {
    pub const REFUSAL: &str = "Invalid API Key: send one as `Authorization: Bearer KEY` or `X-Api-Key: KEY`";

    pub fn new(keys: &[String]) -> Self {
        Self(keys.iter().map(|key| blake3::hash(key.as_bytes())).collect())
    }

    pub fn admit(&self, headers: &HeaderMap) -> bool {
        let mut offered = headers.get(AUTHORIZATION).into_iter().chain(headers.get("x-api-key"));
        self.0.is_empty() || offered.any(|value| self.knows(without_scheme(value.as_bytes())))
    }

    fn knows(&self, key: &[u8]) -> bool {
        let offered = blake3::hash(key);
        !key.is_empty() && self.0.iter().fold(false, |known, hash| known | (*hash == offered))
    }
}

fn without_scheme(value: &[u8]) -> &[u8] {
    match value.split_at_checked("bearer ".len()) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"bearer ") => key.trim_ascii(),
        _ => value,
    }
}
