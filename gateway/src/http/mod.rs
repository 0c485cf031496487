//! The HTTP port: its routes, and the layers in front of them.
//!
//! Each dialect is a thin translation: its body to a domain request, and domain events to its replies.

mod anthropic;
mod arguments;
mod blocks;
mod body;
mod conversation;
mod count;
mod error;
mod field;
mod form;
mod layers;
mod markdown;
mod metrics;
mod native;
mod openai;
mod options;
mod page;
mod prompt;
mod report;
mod responses;
mod router;
mod scores;
mod sse;
mod status;
mod surrogates;
mod tools;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Router};
use http::{Method, StatusCode, Uri};
use tower::ServiceBuilder;

use self::error::ApiError;
pub use self::layers::buffer::Budget;
pub use self::layers::discard;
use self::layers::{buffer, cors, key, log, trace};
use crate::Config;
use crate::backend::Backend;
use crate::keys::Keys;
use crate::limits;
use crate::origins::Origins;

type Shared = State<Arc<Backend>>;
type Answer<T = Response> = Result<T, ApiError>;

pub fn routes(backend: &Arc<Backend>, bodies: Budget) -> Router {
    let config = &backend.config;
    let layers = ServiceBuilder::new()
        .layer(from_fn(trace::layer))
        .layer(from_fn(anthropic::error_layer))
        .layer(from_fn(log::layer))
        .layer(from_fn_with_state(Origins::new(config), cors::layer))
        .layer(from_fn_with_state(Keys::new(&config.api_keys), key::layer))
        .layer(from_fn(responses::error_layer))
        .layer(from_fn_with_state(bodies, buffer::layer))
        .layer(Extension(responses::Store::new(limits::STORED_BYTES)))
        .layer(DefaultBodyLimit::disable());
    let models = match &config.switchboard {
        None => of_a_model(config).route("/models", get(status::models)).route("/v1/models", get(status::models)),
        Some(switchboard) => of_a_model(config)
            .route_layer(from_fn_with_state(switchboard.clone(), router::layer))
            .merge(router::routes(switchboard)),
    };
    models
        .route("/health", get(status::health))
        .route("/v1/health", get(status::health))
        .route("/metrics", get(metrics::scrape).layer(Extension(metrics::LastScrape::default())))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(layers)
        .with_state(Arc::clone(backend))
}

fn of_a_model(config: &Config) -> Router<Arc<Backend>> {
    let with_or_without_v1 = Router::new()
        .route("/chat/completions", post(openai::chat))
        .route("/chat/completions/input_tokens", post(openai::count_tokens))
        .route("/responses", post(responses::create))
        .route("/responses/input_tokens", post(responses::count_tokens))
        .route("/audio/transcriptions", post(openai::transcribe))
        .route("/rerank", post(native::rerank))
        .route("/reranking", post(native::rerank));
    Router::new()
        .nest("/v1", with_or_without_v1.clone())
        .merge(with_or_without_v1)
        .route("/v1/completions", post(openai::complete))
        .route("/v1/embeddings", post(openai::embed))
        .route("/v1/messages", post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/completion", post(native::complete))
        .route("/completions", post(native::complete))
        .route("/infill", post(native::infill))
        .route("/embedding", post(native::embed))
        .route("/embeddings", post(native::embed))
        .route("/tokenize", post(native::tokenize))
        .route("/detokenize", post(native::detokenize))
        .route("/apply-template", post(native::apply_template))
        .route("/props", get(status::props))
        .route("/lora-adapters", get(status::adapters).post(status::set_adapters))
        .route("/slots", get(status::slots))
        .route("/slots/{id}", post(native::manage_slot))
        .merge(if config.page { page::routes() } else { Router::new() })
}

async fn no_route(uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
