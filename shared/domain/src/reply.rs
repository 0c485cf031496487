//! A reply, as a stream of events.

use std::time::Duration;

use crate::{EncodeCost, Token, TokenCount};

/// One step of a reply: `Accepted`, then any number of `Progress` and `Delta`, then `Done`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request is valid and queued. Every refusal comes before this, so a stream may start.
    Accepted {
        /// The prompt's length, pictures included.
        prompt_tokens: TokenCount,
    },
    /// More of the prompt has been read.
    Progress(Progress),
    /// More of the reply.
    Delta(Delta),
    /// The end.
    Done(Summary),
}

/// How far the prompt has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The prompt's length.
    pub total: TokenCount,
    /// What was found in the cache.
    pub cached: TokenCount,
    /// What is behind us, the cached part included.
    pub processed: TokenCount,
    /// The time since reading began.
    pub elapsed: Duration,
}

/// More of a reply. Its texts are whole characters.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delta {
    /// More thinking.
    pub reasoning: String,
    /// More content.
    pub content: String,
    /// More of the tool calls.
    pub tool_calls: Vec<ToolCallDelta>,
    /// The tokens chosen since the last delta.
    pub tokens: Vec<ChosenToken>,
    /// The reply's counts and times up to here.
    pub timings: Timings,
}

/// More of one tool call. `id` and `name` are set in its first delta alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCallDelta {
    /// Which call of the reply, from zero.
    pub index: u32,
    /// The call's id.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// More JSON text.
    pub arguments: String,
}

/// A token of the reply.
#[derive(Clone, Debug, PartialEq)]
pub struct ChosenToken {
    /// The token. Its log-probability is zero unless the request asked for it.
    pub chosen: ScoredToken,
    /// The likeliest tokens at its place, best first.
    pub alternatives: Vec<ScoredToken>,
}

/// A token with its log-probability.
#[derive(Clone, Debug, PartialEq)]
pub struct ScoredToken {
    /// The token.
    pub token: Token,
    /// Its bytes, which may be part of a character.
    pub bytes: Vec<u8>,
    /// The natural logarithm of its probability.
    pub logprob: f32,
}

/// How a reply ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    /// Why.
    pub finish: Finish,
    /// The slot that it ran in.
    pub slot: u32,
    /// Its counts and times.
    pub timings: Timings,
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model ended its turn.
    EndOfTurn,
    /// The model ended its turn with tool calls.
    ToolCalls,
    /// The content reached this stop string.
    Stop(String),
    /// The reply reached `max_tokens`.
    MaxTokens,
    /// The reply reached the end of the context.
    ContextFull,
}

/// A reply's counts and times. The prompt's length is `cached + read`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timings {
    /// Prompt tokens found in the cache.
    pub cached: TokenCount,
    /// Prompt tokens that were read.
    pub read: TokenCount,
    /// From getting a slot to the first token.
    pub prompt_time: Duration,
    /// Tokens of the reply.
    pub generated: TokenCount,
    /// From the first token to the last.
    pub generation_time: Duration,
    /// Tokens that a drafter proposed.
    pub drafted: TokenCount,
    /// Those of them that the model confirmed.
    pub drafts_accepted: TokenCount,
    /// What the pictures cost, if any was encoded.
    pub encode: Option<EncodeCost>,
}

/// What the model would read, for a caller who only wants to look.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RenderedPrompt {
    /// The prompt, with [`MEDIA_MARKER`] in each picture's place.
    pub text: String,
    /// Its length, pictures included.
    pub tokens: TokenCount,
}

/// Stands for a picture in a prompt that is shown to a caller, or that a caller has rendered.
pub const MEDIA_MARKER: &str = "<__media__>";

/// A prompt's pooled hidden state.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PromptEmbedding {
    /// The vector.
    pub values: Vec<f32>,
    /// The prompt's length.
    pub tokens: TokenCount,
}
