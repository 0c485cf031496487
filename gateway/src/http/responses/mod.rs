//! OpenAI's Responses API, without stored state.

mod events;
mod output;
mod request;

use axum::Json;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::ACCEPT;
use serde_json::{Map, Value};
use sublet_domain::Error;

use self::events::Events;
use self::output::Outline;
use super::error::ApiError;
use super::field::Field;
use super::tools::Callees;
use super::{Answer, Shared, blocks, body, count, sse};

pub async fn create(State(backend): Shared, body: Bytes) -> Answer {
    let read = |body: &Field| Ok((request::read(body)?, output::echoed(body), body.or_default("timings_per_token")?));
    let ((request, callees), echoed, timings_per_token) = body::read(body, read).await?;
    let outline = Outline::new(backend.name().await?, echoed, callees);
    let replies = match (request.options.stream, backend.reply(request).await) {
        (true, Ok(replies)) => return Ok(sse::respond(replies, Events::new(outline, timings_per_token))),
        // Codex knows a full context only as an event.
        (true, Err(full @ (Error::ContextExceeded { .. } | Error::TooLarge(_)))) => {
            return Ok(sse::refuse(full.into(), Events::new(outline, timings_per_token)));
        }
        (_, replies) => replies?,
    };
    let reply = replies.single().await?;
    let summary = reply.summary.clone();
    Ok(Json(outline.finished(&blocks::of(reply), &summary)).into_response())
}

pub async fn count_tokens(State(backend): Shared, body: Bytes) -> Answer<Json<Value>> {
    let (request, verbose) = body::read(body, |body| Ok((request::read(body)?.0, body.or_default("verbose")?))).await?;
    let mut count = count::tokens(&backend, request, verbose).await?;
    count["object"] = "response.input_tokens".into();
    Ok(Json(count))
}

/// Turns the refusal of a body that is too large to read into an event, if the caller's header asks for events.
pub async fn error_layer(request: Request, next: Next) -> Response {
    let wants_events = request.uri().path().ends_with("/responses")
        && request.headers().get(ACCEPT).is_some_and(|types| types == "text/event-stream");
    let response = next.run(request).await;
    match response.extensions().get::<ApiError>().filter(|error| wants_events && error.is_too_long()) {
        Some(error) => sse::refuse(error.clone(), Events::new(Outline::new("", Map::new(), Callees::default()), false)),
        None => response,
    }
}
