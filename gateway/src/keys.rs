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
        self.0.is_empty() || self.presented(headers).is_some()
    }

    /// The first key in `headers` that is one of these.
    pub fn presented(&self, headers: &HeaderMap) -> Option<blake3::Hash> {
        let values = headers.get(AUTHORIZATION).into_iter().chain(headers.get("x-api-key"));
        let offered = values.map(|value| without_scheme(value.as_bytes())).filter(|key| !key.is_empty());
        offered.map(blake3::hash).find(|offered| self.0.iter().fold(false, |known, hash| known | (hash == offered)))
    }
}

fn without_scheme(value: &[u8]) -> &[u8] {
    match value.split_at_checked("bearer ".len()) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"bearer ") => key.trim_ascii(),
        _ => value,
    }
}
