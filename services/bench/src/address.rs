//! A server's address as people type it, and the chat endpoint that it stands for.

use std::fmt;
use std::str::FromStr;

use reqwest::Url;

/// The URL of a chat completions endpoint.
#[derive(Clone, Debug)]
pub struct Address(Url);

impl Address {
    pub fn url(&self) -> &Url {
        &self.0
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let typed = typed.trim();
        let advice = "write host:port or http://host:port/v1";
        // A bare port would parse as an IPv4 address.
        if typed.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(format!("the host is missing; {advice}"));
        }
        let whole = if typed.contains("://") { typed.to_owned() } else { format!("http://{typed}") };
        let mut url = Url::parse(&whole).map_err(|cause| format!("{cause}; {advice}"))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(format!("only http and https are spoken; {advice}"));
        }
        let base = url.path().trim_end_matches('/');
        let path = match base {
            _ if base.ends_with("/chat/completions") => base.to_owned(),
            _ if base.split('/').any(is_version) => format!("{base}/chat/completions"),
            _ => format!("{base}/v1/chat/completions"),
        };
        url.set_path(&path);
        Ok(Self(url))
    }
}

fn is_version(segment: &str) -> bool {
    segment.strip_prefix('v').is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
}

/// Leaves out the user, the password and the query, which may hold keys.
impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", self.0.origin().ascii_serialization(), self.0.path())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(typed: &str) -> String {
        typed.parse::<Address>().unwrap().to_string()
    }

    #[test]
    fn every_spelling_of_a_server_gives_the_same_endpoint() {
        for scheme in ["", "http://", "HTTP://"] {
            for path in ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1/chat/completions/"] {
                assert_eq!(
                    shown(&format!("{scheme}localhost:8080{path}")),
                    "http://localhost:8080/v1/chat/completions"
                );
            }
        }
    }

    #[test]
    fn a_path_prefix_is_kept_and_secrets_are_not_shown() {
        assert_eq!(shown("https://me:pw@a.test/llm?key=k"), "https://a.test/llm/v1/chat/completions");
        assert_eq!(shown("[::1]:80/v2/openai"), "http://[::1]/v2/openai/chat/completions");
    }

    #[test]
    fn what_is_no_http_address_is_refused() {
        for typed in ["", "8080", ":8080", "ftp://a.test", "a.test:port"] {
            assert!(typed.parse::<Address>().unwrap_err().contains("write host:port"), "{typed}");
        }
    }
}
