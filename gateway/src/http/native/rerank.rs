//! `POST /v1/rerank`, in Jina's form, or in TEI's if the documents are called `texts`.

use axum::Json;
use axum::extract::State;
use bytes::Bytes;
use serde_json::{Value, json};
use sublet_domain::{Error, Part, Passage};

use crate::backend::Search;
use crate::http::field::Field;
use crate::http::{Answer, Shared, body, options};
use crate::pictures::{Kind, Picture, Source};

/// The search, whether the reply is TEI's, and the texts that it is to repeat.
fn read(body: &Field) -> Result<(Search<Picture>, bool, Vec<String>), Error> {
    let documents: Vec<Field> = body.first_of(&["texts", "documents"])?.read()?;
    let search = Search {
        query: passage(&body.at("query")?)?,
        documents: documents.iter().map(passage).collect::<Result<_, _>>()?,
        top_n: body.get("top_n")?,
        options: options::adapters(body)?,
    };
    let is_tei = !body.at("texts")?.is_missing();
    let repeated = if is_tei && body.or_default("return_text")? { &documents[..] } else { &[] };
    Ok((search, is_tei, repeated.iter().map(text).collect::<Result<_, _>>()?))
}

/// A string, or an object with any number of texts and pictures.
fn passage(field: &Field) -> Result<Passage<Picture>, Error> {
    let (text, mut media) = (text(field)?, Vec::new());
    if field.value.is_object() {
        field.refuse("video", "a passage holds text and pictures")?;
        for url in one_or_more(field.at("image")?)? {
            media.push(Picture { source: Source::from_url(url.read()?), origin: url.path, kind: Kind::Unstated });
        }
    }
    Ok(Passage { content: [Part::Text(text)].into_iter().chain((0..media.len()).map(Part::Media)).collect(), media })
}

fn text(passage: &Field) -> Result<String, Error> {
    match passage.value {
        Value::String(text) => Ok(text.clone()),
        Value::Object(_) => one_or_more(passage.at("text")?)?.iter().map(Field::read::<&str>).collect(),
        _ => Err(passage.expected("a string, or an object with a text or an image")),
    }
}

fn one_or_more(field: Field) -> Result<Vec<Field>, Error> {
    if field.value.is_string() { Ok(vec![field]) } else { Ok(field.items()?.collect()) }
}

pub async fn rerank(State(backend): Shared, body: Bytes) -> Answer<Json<Value>> {
    let (search, is_tei, mut texts) = body::read(body, read).await?;
    let ranking = backend.rerank(search).await?;
    let results = ranking.results.iter().map(|rank| {
        let mut result = json!({ "index": rank.index });
        result[if is_tei { "score" } else { "relevance_score" }] = rank.score.into();
        if let Some(text) = texts.get_mut(rank.index as usize) {
            result["text"] = std::mem::take(text).into();
        }
        result
    });
    let results: Value = results.collect();
    if is_tei {
        return Ok(Json(results));
    }
    let usage = json!({ "prompt_tokens": ranking.tokens, "total_tokens": ranking.tokens });
    Ok(Json(json!({ "object": "list", "model": backend.name().await?, "usage": usage, "results": results })))
}
