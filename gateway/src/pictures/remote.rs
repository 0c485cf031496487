//! Pictures behind http(s) URLs, fetched without letting a caller reach the server's own network.

use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use bytes::{Bytes, BytesMut};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::redirect::Policy;
use reqwest::{Client, Url};
use sublet_domain::Error as Refusal;

use super::address::is_public;
use super::too_large;
use crate::{limits, memory};

const PRIVATE: &str = "its address is private or local, which needs a server started with --media-allow-private-urls";

pub struct Web {
    allow_private: bool,
    /// Made on first use: it reads the system's certificates, and most servers never fetch.
    client: OnceLock<Result<Client, String>>,
}

impl Web {
    pub fn new(allow_private: bool) -> Self {
        Self { allow_private, client: OnceLock::new() }
    }

    pub async fn fetch(&self, url: &str, limit: usize) -> Result<Bytes, Refusal> {
        let url = Url::parse(url).map_err(|cause| Refusal::Invalid(format!("the file's URL is not valid: {cause}")))?;
        let failed = |cause: &str| Refusal::Invalid(format!("cannot fetch the file: {cause}"));
        if !self.allow_private && spells_private_address(&url) {
            return Err(failed(PRIVATE));
        }
        let client = self.client.get_or_init(|| client(self.allow_private).map_err(root_cause));
        let request = client.as_ref().map_err(|cause| failed(cause))?.get(url);
        let mut response = request.send().await.map_err(|error| failed(&root_cause(error)))?;
        if !response.status().is_success() {
            return Err(failed(&format!("its server answered {}", response.status())));
        }
        if response.content_length().is_some_and(|length| length > limit as u64) {
            return Err(too_large(limit));
        }
        let mut data = BytesMut::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| failed(&root_cause(error)))? {
            if data.len() + chunk.len() > limit {
                return Err(too_large(limit));
            }
            memory::charge(chunk.len())?;
            data.extend_from_slice(&chunk);
        }
        Ok(data.freeze())
    }
}

fn client(allow_private: bool) -> reqwest::Result<Client> {
    // reqwest panics without a provider. An error only means that one is installed already.
    let _ = crate::net::crypto().install_default();
    let redirects = Policy::custom(move |attempt| {
        if attempt.previous().len() > limits::REDIRECTS {
            attempt.error(format!("it redirects more than {} times", limits::REDIRECTS))
        } else if !allow_private && spells_private_address(attempt.url()) {
            attempt.error(PRIVATE)
        } else {
            attempt.follow()
        }
    });
    let builder = Client::builder()
        .user_agent(concat!("sublet/", env!("CARGO_PKG_VERSION")))
        .timeout(limits::FETCH_TIME)
        .referer(false)
        .redirect(redirects);
    // A proxy would resolve names itself, past the guard.
    if allow_private { builder.build() } else { builder.no_proxy().dns_resolver(Arc::new(PublicOnly)).build() }
}

/// Addresses in a URL never reach the resolver. `Url` has already turned every spelling of one into the usual form.
fn spells_private_address(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host.parse::<IpAddr>().is_ok_and(|address| !is_public(address))
}

/// Checks the very addresses that are then connected to, so a name cannot change between check and use.
struct PublicOnly;

impl Resolve for PublicOnly {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let public: Vec<SocketAddr> = found.filter(|address| is_public(address.ip())).collect();
            if public.is_empty() { Err(PRIVATE.into()) } else { Ok(Box::new(public.into_iter()) as Addrs) }
        })
    }
}

fn root_cause(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return format!("it took more than {} s", limits::FETCH_TIME.as_secs());
    }
    let error = error.without_url();
    std::iter::successors(Some(&error as &dyn Error), |&error| error.source()).last().unwrap_or(&error).to_string()
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;
    use std::net::TcpListener;

    use axum::Router;
    use axum::response::Redirect;

    use super::*;

    /// No public host is at hand, so the guarded client is pointed at loopback, which `fetch` would never do.
    #[tokio::test]
    async fn a_redirect_to_a_local_address_is_not_followed() {
        let inner = TcpListener::bind("127.0.0.1:0").unwrap();
        inner.set_nonblocking(true).unwrap();
        for host in ["127.0.0.1", "localhost", "0x7f.1", "[::ffff:127.0.0.1]"] {
            let target = format!("http://{host}:{}/", inner.local_addr().unwrap().port());
            let outer = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("http://{}/", outer.local_addr().unwrap());
            let site = Router::new().fallback(async move || Redirect::temporary(&target));
            tokio::spawn(axum::serve(outer, site).into_future());

            let refusal = client(false).unwrap().get(url).send().await.unwrap_err();
            assert_eq!(root_cause(refusal), PRIVATE, "{host}");
            assert_eq!(inner.accept().unwrap_err().kind(), ErrorKind::WouldBlock, "{host}");
        }
    }
}
