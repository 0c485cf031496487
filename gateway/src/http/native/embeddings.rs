//! `POST /embeddings`: OpenAI's route with llama-server's own reply.

use axum::Json;
use axum::extract::State;
use bytes::Bytes;
use serde_json::{Value, json};

use crate::http::{Answer, Shared, body, openai};

/// Each entry holds a list of vectors, which has one because the states are pooled.
pub async fn embed(State(backend): Shared, body: Bytes) -> Answer<Json<Value>> {
    let embeddings = backend.embed_each(body::read(body, openai::embedding_inputs).await?).await?;
    let entries = embeddings.iter().enumerate().map(|(index, it)| json!({ "index": index, "embedding": [it.values] }));
    Ok(Json(entries.collect()))
}
