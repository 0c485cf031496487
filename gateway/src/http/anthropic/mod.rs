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
use sublet_domain::{self as domain, Error, Input};

use super::error::ApiError;
use super::{Answer, Shared, body, count, sse};
use crate::backend::Backend;
use crate::pictures::{Kind, Picture};

/// The request, and its `verbose`.
async fn read(backend: &Backend, body: Bytes) -> Answer<(domain::Request<Picture>, bool)> {
    let ((mut request, mentions_thinking), verbose) =
        body::read(body, |body| Ok((request::read(body)?, body.or_default("verbose")?))).await?;
    // As on Anthropic's API the model thinks only when asked to, unless the flags say otherwise.
    if let (Input::Chat(chat), false) = (&mut request.input, mentions_thinking || backend.config.thinking) {
        chat.reasoning.enabled = Some(false);
    }
    Ok((request, verbose))
}

pub async fn create(State(backend): Shared, body: Bytes) -> Answer {
    let (request, _) = read(&backend, body).await?;
    let (model, stream) = (backend.name().await?, request.options.stream);
    let is_document = |file: &Picture| matches!(file.kind, Kind::Document { .. });
    let files: Vec<_> = request.media.iter().map(|file| (file.origin.clone(), is_document(file))).collect();
    let replies = backend.reply(request).await.map_err(|error| about_file(error, &files))?;
    if stream {
        let events = reply::Events::new(model, replies.prompt_tokens[0]);
        return Ok(sse::respond(replies, events));
    }
    Ok(Json(reply::whole(model, replies.single().await?)).into_response())
}

pub async fn count_tokens(State(backend): Shared, body: Bytes) -> Answer<Json<Value>> {
    let (request, verbose) = read(&backend, body).await?;
    Ok(Json(count::tokens(&backend, request, verbose).await?))
}

/// The refusal of a file, with Anthropic's words and path. On those Claude Code takes the file out of its history.
/// Otherwise it joins the user's next message to the refused one, and is refused for ever.
fn about_file(error: Error, files: &[(String, bool)]) -> Error {
    let Error::Invalid(message) = &error else { return error };
    let respelled = files.iter().find_map(|(origin, is_document)| {
        let cause = message.strip_prefix(origin.as_str())?.strip_prefix(": ")?;
        let (block, name) = if *is_document { ("document", "PDF") } else { ("image", "image") };
        Some(format!("{origin}.{block}: Could not process {name}: {cause}"))
    });
    respelled.map_or(error, Error::Invalid)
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
fn error(mut error: ApiError) -> Value {
    // Claude Code compacts on these very words. A prompt that just fills the context is one token too long.
    if let (Some(prompt), Some(context)) = (error.n_prompt_tokens, error.n_ctx) {
        let maximum = context.0.min(prompt.0.saturating_sub(1));
        error.message = format!("prompt is too long: {prompt} tokens > {maximum} maximum");
    } else if error.is_too_long() {
        error.message = format!("prompt is too long: {}", error.message);
    }
    let kind = match error.code {
        400 => "invalid_request_error",
        413 => "request_too_large",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => error.kind,
    };
    json!({ "type": "error", "error": ApiError { kind, ..error } })
}
