//! OpenAI's Responses API, without stored state.

mod events;
mod output;
mod request;

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use bytes::Bytes;
use serde_json::{Value, json};

use self::output::Outline;
use super::field::Field;
use super::{Answer, Shared, blocks, body, sse};

pub async fn create(State(backend): Shared, body: Bytes) -> Answer {
    let read = |body: &Field| Ok((request::read(body)?, output::echoed(body), body.or_default("timings_per_token")?));
    let (request, echoed, timings_per_token) = body::read(body, read).await?;
    let (outline, stream) = (Outline::new(backend.name().await?, echoed), request.options.stream);
    let replies = backend.reply(request).await?;
    if stream {
        return Ok(sse::respond(replies, events::Events::new(outline, timings_per_token)));
    }
    let reply = replies.single().await?;
    let summary = reply.summary.clone();
    Ok(Json(outline.finished(&blocks::of(reply), &summary)).into_response())
}

pub async fn count_tokens(State(backend): Shared, body: Bytes) -> Answer<Json<Value>> {
    let request = backend.prepare(body::read(body, request::read).await?).await?;
    Ok(Json(json!({ "object": "response.input_tokens", "input_tokens": backend.render(request).await?.tokens })))
}
