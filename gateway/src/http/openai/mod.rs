//! OpenAI's chat completions, completions, embeddings and transcriptions, with llama-server's additions.

mod calls;
mod chat;
mod chunks;
mod completions;
mod embeddings;
mod messages;
mod transcriptions;

use serde::Serialize;
use serde_json::{Value, json};
use sublet_domain::{ChosenToken, Error, Finish, Options, Summary, Timings};

pub use self::chat::{chat, count_tokens};
pub use self::completions::complete;
pub use self::embeddings::{embed, inputs as embedding_inputs};
pub use self::messages::{part as content_part, request as chat_request};
pub use self::transcriptions::transcribe;
use super::field::Field;
use super::native::Scored;
use super::report;
use super::scores::{ScoreList, Scores};

/// What a request says about its reply's form.
#[derive(Clone, Copy)]
struct Form {
    choices: usize,
    stream: bool,
    scores: Scores,
    include_usage: bool,
    timings_per_token: bool,
}

impl Form {
    fn read(body: &Field, options: &Options, prompts: usize) -> Result<Self, Error> {
        Ok(Self {
            choices: super::options::choices(body, prompts)?,
            stream: options.stream,
            scores: Scores::of(options),
            include_usage: body.at("stream_options")?.or_default("include_usage")?,
            timings_per_token: body.or_default("timings_per_token")?,
        })
    }

    fn logprobs<'a>(&self, tokens: &'a [ChosenToken]) -> Option<Logprobs<'a>> {
        self.scores.list(tokens).map(|content| Logprobs { content })
    }
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: ScoreList<'a>,
}

/// What a reply and each of its chunks begin with.
#[derive(Serialize)]
struct Head {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    system_fingerprint: &'static str,
}

impl Head {
    fn new(object: &'static str, model: &str) -> Self {
        let (id, created) = (report::new_id("chatcmpl-"), report::now());
        Self { id, object, created, model: model.to_owned(), system_fingerprint: report::BUILD }
    }

    fn with<'a, C>(&'a self, choices: &'a [C]) -> Envelope<'a, C> {
        Envelope { head: self, choices, usage: None, timings: None, prompt_progress: None, verbose: None }
    }
}

/// A reply or a chunk.
#[derive(Serialize)]
struct Envelope<'a, C> {
    #[serde(flatten)]
    head: &'a Head,
    choices: &'a [C],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_progress: Option<Value>,
    #[serde(rename = "__verbose", skip_serializing_if = "Option::is_none")]
    verbose: Option<Scored<'a>>,
}

/// The counts of all of a request's replies. A prompt counts once, however many choices it has.
#[derive(Default)]
struct Usage {
    prompt: u64,
    cached: u64,
    completion: u64,
    /// The first reply's.
    timings: Timings,
}

impl Usage {
    fn add(&mut self, index: usize, form: &Form, Summary { timings, .. }: &Summary) {
        self.completion += u64::from(timings.generated.0);
        if index.is_multiple_of(form.choices) {
            self.prompt += u64::from((timings.cached + timings.read).0);
            self.cached += u64::from(timings.cached.0);
        }
        if index == 0 {
            self.timings = *timings;
        }
    }

    fn close<'a, C>(&self, envelope: Envelope<'a, C>) -> Envelope<'a, C> {
        let usage = json!({
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": { "cached_tokens": self.cached },
        });
        Envelope { usage: Some(usage), timings: Some(report::timings(&self.timings)), ..envelope }
    }
}

fn finish_reason(finish: &Finish) -> &'static str {
    match finish {
        Finish::EndOfTurn | Finish::Stop(_) => "stop",
        Finish::ToolCalls => "tool_calls",
        Finish::MaxTokens | Finish::ContextFull => "length",
    }
}
