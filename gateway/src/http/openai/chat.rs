//! `POST /v1/chat/completions`.

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use bytes::Bytes;
use serde_json::{Value, json};
use sublet_domain::{Error, Request, ToolCall};

use super::chunks::ChatChunks;
use super::{Envelope, Form, Head, Usage, finish_reason, messages};
use crate::backend::Reply;
use crate::http::field::Field;
use crate::http::{Answer, Shared, body, native, sse};
use crate::pictures::Picture;

fn read(body: &Field) -> Result<(Request<Picture>, Form, bool), Error> {
    let request = messages::request(body)?;
    let form = Form::read(body, &request.options, 1)?;
    Ok((request, form, body.or_default("verbose")?))
}

pub async fn chat(State(backend): Shared, body: Bytes) -> Answer {
    let (request, form, verbose) = body::read(body, read).await?;
    let model = backend.name().await?;
    let request = backend.prepare(request).await?;
    let echo = if verbose && !form.stream { Some(native::Echo::of(&backend, request.clone()).await?) } else { None };
    let replies = backend.generate(vec![request], form.choices).await?;
    if form.stream {
        let chunks = ChatChunks::new(Head::new("chat.completion.chunk", model), form);
        return Ok(sse::respond(replies, chunks));
    }

    let replies = replies.whole().await?;
    let mut usage = Usage::default();
    replies.iter().enumerate().for_each(|(index, reply)| usage.add(index, &form, &reply.summary));
    let choices: Vec<_> = replies.iter().enumerate().map(|(index, reply)| choice(index, reply, &form)).collect();
    let verbose = echo.zip(replies.first()).map(|(echo, reply)| echo.result(0, reply));
    Ok(Json(Envelope { verbose, ..usage.close(Head::new("chat.completion", model).with(&choices)) }).into_response())
}

pub async fn count_tokens(State(backend): Shared, body: Bytes) -> Answer<Json<Value>> {
    let request = backend.prepare(body::read(body, messages::request).await?).await?;
    Ok(Json(json!({ "input_tokens": backend.render(request).await?.tokens })))
}

fn choice(index: usize, reply: &Reply, form: &Form) -> Value {
    let mut message = json!({ "role": "assistant", "content": reply.content });
    if !reply.reasoning.is_empty() {
        message["reasoning_content"] = json!(reply.reasoning);
    }
    if !reply.tool_calls.is_empty() {
        message["tool_calls"] = reply.tool_calls.iter().map(tool_call).collect();
    }
    let (logprobs, finish_reason) = (form.logprobs(&reply.tokens), finish_reason(&reply.summary.finish));
    json!({ "index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason })
}

fn tool_call(call: &ToolCall) -> Value {
    json!({ "id": call.id, "type": "function", "function": { "name": call.name, "arguments": call.arguments } })
}
