//! `POST /tokenize`, `/detokenize` and `/apply-template`.

use axum::Json;
use axum::extract::State;
use bytes::Bytes;
use serde_json::{Value, json};
use sublet_domain::Error;
use sublet_proto::v1;

use crate::http::field::Field;
use crate::http::{Answer, Shared, body, openai};

fn read_text(body: &Field) -> Result<v1::TokenizeRequest, Error> {
    Ok(v1::TokenizeRequest {
        text: body.or_default("content")?,
        add_special: body.or_default("add_special")?,
        parse_special: body.get::<Option<_>>("parse_special")?.unwrap_or(true),
        with_pieces: body.or_default("with_pieces")?,
    })
}

pub async fn tokenize(State(backend): Shared, body: Bytes) -> Answer<Json<Value>> {
    let request = body::read(body, read_text).await?;
    let with_pieces = request.with_pieces;
    let v1::TokenizeResponse { tokens, pieces } = backend.tokenize(request).await?;
    if !with_pieces {
        return Ok(Json(json!({ "tokens": tokens })));
    }
    // A piece that is part of a character is given as its bytes.
    let tokens = tokens.iter().zip(&pieces).map(|(id, piece)| match str::from_utf8(piece) {
        Ok(text) => json!({ "id": id, "piece": text }),
        Err(_) => json!({ "id": id, "piece": piece[..] }),
    });
    Ok(Json(json!({ "tokens": Value::from_iter(tokens) })))
}

pub async fn detokenize(State(backend): Shared, body: Bytes) -> Answer<Json<Value>> {
    let tokens = body::read(body, |body| body.or_default("tokens")).await?;
    Ok(Json(json!({ "content": backend.detokenize(v1::DetokenizeRequest { tokens }).await?.text })))
}

pub async fn apply_template(State(backend): Shared, body: Bytes) -> Answer<Json<Value>> {
    let request = backend.prepare(body::read(body, openai::chat_request).await?).await?;
    Ok(Json(json!({ "prompt": backend.render(request).await?.text })))
}
