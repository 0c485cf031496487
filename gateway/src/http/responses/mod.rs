//! OpenAI's Responses API.

mod call;
mod events;
mod output;
mod request;
mod store;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bytes::Bytes;
use http::HeaderMap;
use http::header::ACCEPT;
use serde_json::{Map, Value};
use sublet_domain::Error;

use self::call::Call;
use self::events::Events;
use self::output::Outline;
pub use self::store::Store;
use super::error::ApiError;
use super::tools::Callees;
use super::{Answer, Shared, blocks, count, sse};

pub async fn create(
    State(backend): Shared,
    Extension(store): Extension<Store>,
    headers: HeaderMap,
    body: Bytes,
) -> Answer {
    let Call { request, callees, echoed, keeper, timings_per_token, .. } =
        Call::read(&backend, store, &headers, body).await?;
    let outline = Outline::new(backend.name().await?, echoed, callees);
    let replies = match (request.options.stream, backend.reply(request).await) {
        (true, Ok(replies)) => return Ok(sse::respond(replies, Events::new(outline, timings_per_token, keeper))),
        // Codex knows a full context only as an event.
        (true, Err(full @ (Error::ContextExceeded { .. } | Error::TooLarge(_)))) => {
            return Ok(sse::refuse(full.into(), Events::new(outline, timings_per_token, None)));
        }
        (_, replies) => replies?,
    };
    let reply = replies.single().await?;
    let summary = reply.summary.clone();
    let response = outline.finished(&blocks::of(reply), &summary);
    keeper.into_iter().for_each(|keeper| keeper.keep(&response));
    Ok(Json(response).into_response())
}

pub async fn count_tokens(
    State(backend): Shared,
    Extension(store): Extension<Store>,
    headers: HeaderMap,
    body: Bytes,
) -> Answer<Json<Value>> {
    let Call { request, verbose, .. } = Call::read(&backend, store, &headers, body).await?;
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
        Some(error) => {
            sse::refuse(error.clone(), Events::new(Outline::new("", Map::new(), Callees::default()), false, None))
        }
        None => response,
    }
}
