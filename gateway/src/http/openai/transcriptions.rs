//! `POST /v1/audio/transcriptions`, whose body is a form.

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use bytes::Bytes;
use http::HeaderMap;
use serde_json::{Value, json};
use sublet_domain::{Error, Event, Timings};

use crate::backend::Transcription;
use crate::http::field::Field;
use crate::http::form::Form;
use crate::http::sse::{self, Narrator, Sse};
use crate::http::{Answer, Shared, options};

/// The transcript so far.
#[derive(Default)]
struct Transcript(String);

pub async fn transcribe(State(backend): Shared, headers: HeaderMap, body: Bytes) -> Answer {
    let form = Form::read(&headers, body).await?;
    let Form { file, mut fields } =
        form.ok_or_else(|| Error::Invalid("the body must be multipart/form-data".into()))?;
    let file = file.ok_or_else(|| Error::Invalid("file is required, and must be a sound".into()))?;
    // To the generation fields, this name means a schema.
    let format = json!({ "response_format": fields.remove("response_format") });
    let format = Field::root(&format)?.at("response_format")?;
    let is_plain = match format.read()? {
        None | Some("json") => false,
        Some("text") => true,
        Some(_) => return Err(format.expected("json or text").into()),
    };
    let fields = Value::Object(fields);
    let fields = Field::root(&fields)?;
    let (prompt, language) = (fields.or_default("prompt")?, fields.or_default("language")?);
    let options = options::options(&fields)?;
    let is_streamed = options.stream;
    let replies = backend.transcribe(Transcription { file, prompt, language, options }).await?;
    if is_streamed {
        return Ok(sse::respond(replies, Transcript::default()));
    }
    let reply = replies.single().await?;
    Ok(if is_plain {
        reply.content.into_response()
    } else {
        Json(done(&reply.content, &reply.summary.timings)).into_response()
    })
}

fn done(text: &str, timings: &Timings) -> Value {
    let (input, output) = (timings.cached + timings.read, timings.generated);
    let usage = json!({
        "type": "tokens",
        "input_tokens": input,
        "output_tokens": output,
        "total_tokens": input + output,
        "input_tokens_details": { "cached_tokens": timings.cached },
    });
    json!({ "type": "transcript.text.done", "text": text, "usage": usage })
}

impl Narrator for Transcript {
    fn event(&mut self, _: usize, event: Event, out: &mut Sse) {
        match event {
            Event::Delta(delta) if !delta.content.is_empty() => {
                self.0 += &delta.content;
                out.data(&json!({ "type": "transcript.text.delta", "delta": delta.content }));
            }
            Event::Done(summary) => out.data(&done(&self.0, &summary.timings)),
            _ => {}
        }
    }

    fn end(&mut self, out: &mut Sse) {
        out.done();
    }
}
