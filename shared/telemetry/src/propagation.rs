//! Carries a trace from one service to the next, as W3C `traceparent`.

use http::{HeaderMap, HeaderName, HeaderValue};
use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
use opentelemetry::trace::TraceContextExt;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tonic::metadata::MetadataMap;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// The header in which a reply names its trace.
pub const TRACE_ID_HEADER: &str = "x-trace-id";

/// Puts the id of `span`'s trace into a reply's `headers`, if that trace is exported.
pub fn name_trace(span: &Span, headers: &mut HeaderMap) {
    let context = span.context().span().span_context().clone();
    if context.is_sampled() {
        Outgoing(headers).set(TRACE_ID_HEADER, context.trace_id().to_string());
    }
}

/// A gRPC request whose handler can continue the current span's trace.
pub fn traced<T>(message: T) -> tonic::Request<T> {
    let mut headers = HeaderMap::new();
    TraceContextPropagator::new().inject_context(&Span::current().context(), &mut Outgoing(&mut headers));
    tonic::Request::from_parts(MetadataMap::from_headers(headers), http::Extensions::new(), message)
}

/// Makes `span` a child of the span that sent `headers`. Call it before `span` is first entered.
pub fn follow_headers(span: &Span, headers: &HeaderMap) {
    if !span.is_disabled() {
        let parent = TraceContextPropagator::new().extract(&Incoming(headers));
        if let Err(error) = span.set_parent(parent) {
            tracing::debug!("a span did not join its caller's trace: {error}");
        }
    }
}

/// For tonic's `Server::trace_fn`: runs each handler in a span named after its method, inside the caller's trace.
///
/// Calls that are part of no trace, such as health checks, get no span.
pub fn server_span(request: &http::Request<()>) -> Span {
    if !request.headers().contains_key("traceparent") {
        return Span::none();
    }
    let method = request.uri().path().trim_start_matches('/');
    let span = tracing::info_span!("grpc", otel.name = method, otel.kind = "server");
    follow_headers(&span, request.headers());
    span
}

struct Incoming<'a>(&'a HeaderMap);

impl Extractor for Incoming<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(HeaderName::as_str).collect()
    }
}

struct Outgoing<'a>(&'a mut HeaderMap);

impl Injector for Outgoing<'_> {
    fn set(&mut self, key: &str, value: String) {
        if let (Ok(key), Ok(value)) = (HeaderName::try_from(key), HeaderValue::try_from(value)) {
            self.0.insert(key, value);
        }
    }
}
