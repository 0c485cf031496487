//! The public gRPC port: `Inference`, health and reflection.

mod health;
mod inference;
mod size;
mod stall;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use sublet_proto::v1::inference_server::InferenceServer;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::{Code, Status};
use tonic_health::pb::health_server::HealthServer;
use tracing::Instrument;

use crate::backend::Backend;
use crate::http::Budget;
use crate::keys::Keys;
use crate::log::Call;
use crate::origins::Origins;
use crate::{Error, limits};

pub fn routes(backend: &Arc<Backend>, bodies: Budget, shutdown: CancellationToken) -> Result<Router, Error> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(sublet_proto::INFERENCE_DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let inference = InferenceServer::new(inference::Service(Arc::clone(backend)));
    let routes = Routes::new(inference.max_decoding_message_size(limits::BODY_BYTES))
        .add_service(HealthServer::new(health::Service { backend: Arc::clone(backend), shutdown }))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let keys = Keys::new(&backend.config.api_keys);
    let shapes = Arc::new(size::Shapes::of_inference());
    let sized = middleware::from_fn_with_state((bodies, Arc::clone(&shapes)), size::layer);
    Ok(routes
        .into_axum_router()
        .layer(sized)
        .layer(middleware::from_fn(trace))
        .layer(middleware::from_fn_with_state((keys, Origins::new(&backend.config)), admit))
        .layer(middleware::from_fn_with_state(shapes, log)))
}

async fn log(State(shapes): State<Arc<size::Shapes>>, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    if !shapes.has_method(path) {
        return next.run(request).await;
    }
    // What is only looked up is polled.
    let (route, is_lookup) = (format!("gRPC {path}"), path.contains("/Get") || path.contains("/List"));
    let call = (!is_lookup).then(|| Call::begin(&route));
    let response = match &call {
        Some(call) => call.around(next.run(request)).await,
        None => next.run(request).await,
    };
    // A refusal is all in the headers.
    let code = Status::from_header_map(response.headers()).map(|status| status.code()).filter(|code| *code != Code::Ok);
    let call = call.or_else(|| code.filter(|code| *code != Code::Unavailable).map(|_| Call::begin(&route)));
    call.iter().for_each(|call| call.end(code.map(|code| format!("{code:?}"))));
    response
}

async fn admit(State((keys, origins)): State<(Keys, Origins)>, request: Request, next: Next) -> Response {
    // Behind TLS a browser speaks HTTP/2, so a page can post a message here too.
    if !origins.admit(&request) {
        return Status::permission_denied(Origins::REFUSAL).into_http();
    }
    if request.uri().path().starts_with("/grpc.health.v1.Health/") || keys.admit(request.headers()) {
        return next.run(request).await;
    }
    Status::unauthenticated(Keys::REFUSAL).into_http()
}

async fn trace(request: Request, next: Next) -> Response {
    let method = request.uri().path().trim_start_matches('/');
    if !method.starts_with("sublet.v1.Inference/") {
        return next.run(request).await;
    }
    let span = tracing::info_span!("grpc", otel.name = method, otel.kind = "server");
    sublet_telemetry::follow_headers(&span, request.headers());
    let mut response = next.run(request).instrument(span.clone()).await;
    sublet_telemetry::name_trace(&span, response.headers_mut());
    response
}
