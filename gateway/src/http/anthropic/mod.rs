//! Anthropic's Messages API.

mod reply;
mod request;

use axum::Json;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use serde_json::{Value, json};

use super::error::ApiError;
use super::{Answer, Shared, body, sse};

pub async fn create(State(backend): Shared, body: Bytes) -> Answer {
    let request = body::read(body, request::read).await?;
    let (model, stream) = (backend.name().await?, request.options.stream);
    let replies = backend.reply(request).await?;
    if stream {
        let events = reply::Events::new(model, replies.prompt_tokens[0]);
        return Ok(sse::respond(replies, events));
    }
    Ok(Json(reply::whole(model, replies.single().await?)).into_response())
}

pub async fn count_tokens(State(backend): Shared, body: Bytes) -> Answer<Json<Value>> {
    let request = backend.prepare(body::read(body, request::read).await?).await?;
    Ok(Json(json!({ "input_tokens": backend.render(request).await?.tokens })))
}

/// Respells the errors of these routes, those of other layers included.
pub async fn error_layer(request: Request, next: Next) -> Response {
    let ours = request.uri().path().starts_with("/v1/messages");
    let mut response = next.run(request).await;
    if ours && let Some(refusal) = response.extensions_mut().remove::<ApiError>() {
        response.headers_mut().remove(CONTENT_LENGTH);
        *response.body_mut() = Body::from(error(refusal).to_string());
    }
    response
}

/// llama-server's error object, with Anthropic's envelope and types.
fn error(error: ApiError) -> Value {
    let kind = match error.code {
        400 => "invalid_request_error",
        413 => "request_too_large",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => error.kind,
    };
    json!({ "type": "error", "error": ApiError { kind, ..error } })
}
