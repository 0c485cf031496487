//! Which web pages may call the server.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS,
    ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_REQUEST_HEADERS, HOST, ORIGIN, VARY,
};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use sublet_telemetry::TRACE_ID_HEADER;

use crate::http::error::ApiError;

/// The entries of `--cors-origins`. `*` is any origin, and `localhost` matches none.
#[derive(Clone)]
pub struct Origins(pub Arc<[String]>);

pub async fn layer(State(origins): State<Origins>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let listed = headers.get(ORIGIN).filter(|origin| origins.list(origin)).cloned();
    let mut response = if request.method() == Method::OPTIONS {
        // A browser takes `*` literally when it sends credentials, so it is given the headers that it asks for.
        let asked = headers.get(ACCESS_CONTROL_REQUEST_HEADERS).cloned().unwrap_or(HeaderValue::from_static("*"));
        let methods = HeaderValue::from_static("GET, POST, DELETE, OPTIONS");
        [(ACCESS_CONTROL_ALLOW_METHODS, methods), (ACCESS_CONTROL_ALLOW_HEADERS, asked)].into_response()
    } else if listed.is_some() || origins.any() || origins.is_own(headers) {
        next.run(request).await
    } else {
        // Leaving out the header would only hide the reply: the page could still make the server work.
        let message = "requests from this origin are not allowed; see --cors-origins";
        super::refuse(ApiError::new(StatusCode::FORBIDDEN, message), request.into_body())
    };
    response.headers_mut().append(VARY, HeaderValue::from_static("origin"));
    if let Some(origin) = listed {
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
        response.headers_mut().insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(TRACE_ID_HEADER));
    }
    response
}

impl Origins {
    fn any(&self) -> bool {
        self.0.iter().any(|entry| entry == "*")
    }

    fn list(&self, origin: &HeaderValue) -> bool {
        self.any() || self.0.iter().any(|entry| entry.contains("://") && origin == entry.trim_end_matches('/'))
    }

    /// Whether the request comes from no page at all, or from one that this server's own address serves.
    fn is_own(&self, headers: &HeaderMap) -> bool {
        let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let host = text(HOST.as_str()).unwrap_or_default();
        let same_origin = match (text(ORIGIN.as_str()), text("sec-fetch-site")) {
            (Some(origin), _) => origin.split_once("://").is_some_and(|(_, from)| from.eq_ignore_ascii_case(host)),
            (None, site) => matches!(site, None | Some("none" | "same-origin")),
        };
        same_origin && self.knows_host(host)
    }

    /// A page can point its own name at this server and then counts as same-origin, so names must be known ones.
    fn knows_host(&self, host: &str) -> bool {
        let name_in = |authority: &str| Some(authority.parse::<Authority>().ok()?.host().to_ascii_lowercase());
        let Some(name) = name_in(host) else { return host.is_empty() };
        let mut listed = self.0.iter().filter_map(|entry| name_in(entry.split_once("://")?.1.trim_end_matches('/')));
        name == "localhost" || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || listed.any(|it| it == name)
    }
}
