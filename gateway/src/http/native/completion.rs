//! `POST /completion` and `POST /infill`.

use std::time::Duration;

use axum::extract::State;
use bytes::Bytes;
use futures::future::try_join_all;
use serde_json::{Value, json};
use sublet_domain::{ChosenToken, Delta, Error, Event, Infill, Input, Options, Request, Timings, TokenCount};

use super::{Echo, Scored};
use crate::backend::{Backend, Reply};
use crate::http::field::Field;
use crate::http::scores::{self, Scores};
use crate::http::sse::{self, Narrator, Sse};
use crate::http::{Answer, Shared, body, options, prompt, report};
use crate::limits;
use crate::pictures::Picture;

/// What a request says about its reply's form.
struct Form {
    choices: usize,
    stream: bool,
    scores: Scores,
    return_tokens: bool,
    timings_per_token: bool,
    /// Paths such as `timings/predicted_n`. If there are any, the result has these alone.
    fields: Vec<String>,
}

type Requests = Vec<Request<Picture>>;

fn read_prompts(body: &Field) -> Result<(Requests, Form), Error> {
    let options = options::options(body)?;
    let requests = prompt::requests(&body.at("prompt")?, &options, limits::REPLIES)?;
    let form = Form::read(body, &options, requests.len())?;
    Ok((requests, form))
}

fn read_gap(body: &Field) -> Result<(Requests, Form), Error> {
    let snippet = |it: Field| Ok((it.get::<Option<&str>>("filename")?.unwrap_or("tmp").to_owned(), it.get("text")?));
    let input = Input::Infill(Infill {
        prefix: body.get("input_prefix")?,
        prompt: body.or_default("prompt")?,
        suffix: body.get("input_suffix")?,
        extra: body.at("input_extra")?.items()?.map(snippet).collect::<Result<_, Error>>()?,
    });
    let options = options::options(body)?;
    let form = Form::read(body, &options, 1)?;
    Ok((vec![Request { input, media: Vec::new(), options }], form))
}

pub async fn complete(State(backend): Shared, body: Bytes) -> Answer {
    respond(&backend, body::read(body, read_prompts).await?).await
}

pub async fn infill(State(backend): Shared, body: Bytes) -> Answer {
    respond(&backend, body::read(body, read_gap).await?).await
}

async fn respond(backend: &Backend, (requests, form): (Requests, Form)) -> Answer {
    let requests = backend.prepare_all(requests).await?;
    let replies = backend.generate(requests.clone(), form.choices).await?;
    // The decoder is already reading the prompts while they are rendered again for the result.
    let echoes = try_join_all(requests.into_iter().map(|request| Echo::of(backend, request))).await?;
    if form.stream {
        let prompt_tokens = replies.prompt_tokens.clone();
        let has_new_line = vec![false; prompt_tokens.len()];
        return Ok(sse::respond(replies, Chunks { form, echoes, prompt_tokens, has_new_line }));
    }

    Ok(scores::respond(replies.whole().await?, move |replies, out| {
        let results = replies.iter().enumerate().map(|(index, reply)| {
            let mut result = echoes[index / form.choices].result(index, reply);
            if form.return_tokens {
                result.fields["tokens"] = ids(&reply.tokens);
            }
            form.select(result)
        });
        match &results.collect::<Vec<_>>()[..] {
            [only] => serde_json::to_writer(out, only),
            several => serde_json::to_writer(out, several),
        }
    }))
}

impl Form {
    fn read(body: &Field, options: &Options, prompts: usize) -> Result<Self, Error> {
        Ok(Self {
            choices: options::choices(body, prompts)?,
            stream: options.stream,
            scores: Scores::of(options),
            return_tokens: body.or_default("return_tokens")?,
            timings_per_token: body.or_default("timings_per_token")?,
            fields: body.or_default("response_fields")?,
        })
    }

    fn select<'a>(&self, result: Scored<'a>) -> Scored<'a> {
        if self.fields.is_empty() {
            return result;
        }
        let fields =
            self.fields.iter().filter_map(|path| Some((path, result.fields.pointer(&format!("/{path}"))?.clone())));
        let wants_scores = self.fields.iter().any(|path| path == "completion_probabilities");
        Scored {
            fields: fields.collect(),
            completion_probabilities: result.completion_probabilities.filter(|_| wants_scores),
        }
    }
}

fn ids(tokens: &[ChosenToken]) -> Value {
    tokens.iter().map(|token| token.chosen.token.0).collect()
}

struct Chunks {
    form: Form,
    echoes: Vec<Echo>,
    prompt_tokens: Vec<TokenCount>,
    has_new_line: Vec<bool>,
}

impl Chunks {
    fn partial<'a>(&self, index: usize, delta: &'a Delta) -> Scored<'a> {
        let mut chunk = json!({
            "index": index,
            "content": delta.content,
            "tokens": ids(&delta.tokens),
            "stop": false,
            "tokens_predicted": delta.timings.generated,
            "tokens_evaluated": self.prompt_tokens[index],
        });
        if self.form.timings_per_token {
            chunk["timings"] = report::timings(&delta.timings);
        }
        Scored { fields: chunk, completion_probabilities: self.form.scores.list(&delta.tokens) }
    }
}

impl Narrator for Chunks {
    fn event(&mut self, index: usize, event: Event, out: &mut Sse) {
        match event {
            Event::Accepted { .. } => {}
            Event::Progress(progress) => {
                let (cached, read) =
                    (progress.cached, TokenCount(progress.processed.0.saturating_sub(progress.cached.0)));
                let prompt_time = if read.0 == 0 { Duration::ZERO } else { progress.elapsed };
                let timings = Timings { cached, read, prompt_time, ..Timings::default() };
                let mut chunk = self.partial(index, &Delta { timings, ..Delta::default() }).fields;
                chunk["prompt_progress"] = report::progress(&progress);
                out.data(&chunk);
            }
            Event::Delta(delta) => {
                self.has_new_line[index] |= delta.content.contains('\n');
                out.data(&self.partial(index, &delta));
            }
            Event::Done(summary) => {
                let reply = Reply::join(Vec::new(), summary);
                let mut result = self.echoes[index / self.form.choices].result(index, &reply);
                result.fields["has_new_line"] = self.has_new_line[index].into();
                out.data(&self.form.select(result));
            }
        }
    }
}
