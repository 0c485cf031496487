//! Gives each request a span, inside the caller's trace if it names one.

use axum::extract::{MatchedPath, Request};
use axum::middleware::Next;
use axum::response::Response;
use http::Method;
use tracing::Instrument;
use tracing::field::Empty;

pub async fn layer(request: Request, next: Next) -> Response {
    // Health and status are polled, and would bury the traces that matter.
    let route = request.extensions().get::<MatchedPath>().filter(|_| request.method() == Method::POST).cloned();
    let Some(route) = route else { return next.run(request).await };
    let route = route.as_str();
    let span = tracing::info_span!(
        "http",
        otel.name = format!("POST {route}"),
        otel.kind = "server",
        otel.status_code = Empty,
        http.request.method = "POST",
        http.route = route,
        http.response.status_code = Empty,
    );
    sublet_telemetry::follow_headers(&span, request.headers());
    let mut response = next.run(request).instrument(span.clone()).await;
    sublet_telemetry::name_trace(&span, response.headers_mut());
    span.record("http.response.status_code", i64::from(response.status().as_u16()));
    if response.status().is_server_error() {
        span.record("otel.status_code", "error");
    }
    response
}
