//! `POST /tokenize`, `/detokenize` and `/apply-template`.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use serde::Serialize;
use serde_json::{Value, json};
use sublet_domain::Error;
use sublet_proto::v1;

use crate::http::field::Field;
use crate::http::{Answer, Shared, body, openai};

const TOKENS_AT_ONCE: usize = 4096;

/// A piece that is part of a character is given as its bytes.
#[derive(Serialize)]
#[serde(untagged)]
enum Token<'a> {
    Id(i32),
    Text { id: i32, piece: &'a str },
    Bytes { id: i32, piece: &'a [u8] },
}

fn read_text(body: &Field) -> Result<v1::TokenizeRequest, Error> {
    Ok(v1::TokenizeRequest {
        text: body.or_default("content")?,
        add_special: body.or_default("add_special")?,
        parse_special: body.get::<Option<_>>("parse_special")?.unwrap_or(true),
        with_pieces: body.or_default("with_pieces")?,
        ..Default::default()
    })
}

pub async fn tokenize(State(backend): Shared, body: Bytes) -> Answer {
    let request = body::read(body, read_text).await?;
    let with_pieces = request.with_pieces;
    let v1::TokenizeResponse { tokens, pieces } = backend.tokenize(request).await?;
    // A long text has millions of tokens, so their JSON is written as the client takes it.
    let last = tokens.len().saturating_sub(1) / TOKENS_AT_ONCE;
    let write = move |part: usize| {
        let mut out = Vec::from(if part == 0 { r#"{"tokens":["# } else { "" });
        for (index, &id) in tokens.iter().enumerate().skip(part * TOKENS_AT_ONCE).take(TOKENS_AT_ONCE) {
            out.extend((index > 0).then_some(b','));
            let token = match pieces.get(index).filter(|_| with_pieces) {
                None => Token::Id(id),
                Some(piece) => {
                    str::from_utf8(piece).map_or(Token::Bytes { id, piece }, |piece| Token::Text { id, piece })
                }
            };
            serde_json::to_writer(&mut out, &token)?;
        }
        out.extend(if part == last { &b"]}"[..] } else { b"" });
        Ok::<_, serde_json::Error>(out)
    };
    let json = match last {
        0 => Body::from(write(0).map_err(|cause| Error::Internal(cause.to_string()))?),
        _ => Body::from_stream(stream::iter(0..=last).map(write)),
    };
    Ok(([(CONTENT_TYPE, "application/json")], json).into_response())
}

pub async fn detokenize(State(backend): Shared, body: Bytes) -> Answer<Json<Value>> {
    let tokens = body::read(body, |body| body.or_default("tokens")).await?;
    Ok(Json(
        json!({ "content": backend.detokenize(v1::DetokenizeRequest { tokens, ..Default::default() }).await?.text }),
    ))
}

pub async fn apply_template(State(backend): Shared, body: Bytes) -> Answer<Json<Value>> {
    let request = backend.prepare(body::read(body, openai::chat_request).await?).await?;
    Ok(Json(json!({ "prompt": backend.render(request).await?.text })))
}
