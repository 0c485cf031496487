//! The events of a reply, and the other answers about a prompt.

use sublet_domain::{
    ChosenToken, Delta, Error, Event, Finish, Progress, PromptEmbedding, RenderedPrompt, ScoredToken, Summary, Timings,
    Token, TokenCount, ToolCallDelta,
};

use crate::scalar::{duration, each, milliseconds};
use crate::v1::{self, event};

impl From<Event> for v1::Event {
    fn from(event: Event) -> Self {
        let kind = match event {
            Event::Accepted { prompt_tokens } => event::Kind::Accepted(v1::Accepted { prompt_tokens: prompt_tokens.0 }),
            Event::Progress(progress) => event::Kind::Progress(v1::Progress {
                total: progress.total.0,
                cached: progress.cached.0,
                processed: progress.processed.0,
                elapsed_ms: milliseconds(progress.elapsed),
            }),
            Event::Delta(delta) => event::Kind::Delta(v1::Delta {
                content: delta.content,
                reasoning: delta.reasoning,
                tool_calls: each(delta.tool_calls),
                tokens: each(delta.tokens),
                timings: Some(delta.timings.into()),
            }),
            Event::Done(summary) => event::Kind::Done(summary.into()),
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<v1::Event> for Event {
    type Error = Error;

    fn try_from(event: v1::Event) -> Result<Self, Error> {
        Ok(match event.kind.ok_or_else(|| Error::Internal("the decoder sent an empty event".into()))? {
            event::Kind::Accepted(accepted) => Self::Accepted { prompt_tokens: TokenCount(accepted.prompt_tokens) },
            event::Kind::Progress(progress) => Self::Progress(Progress {
                total: TokenCount(progress.total),
                cached: TokenCount(progress.cached),
                processed: TokenCount(progress.processed),
                elapsed: duration(progress.elapsed_ms),
            }),
            event::Kind::Delta(delta) => Self::Delta(Delta {
                content: delta.content,
                reasoning: delta.reasoning,
                tool_calls: each(delta.tool_calls),
                tokens: each(delta.tokens),
                timings: delta.timings.unwrap_or_default().into(),
            }),
            event::Kind::Done(summary) => Self::Done(summary.try_into()?),
        })
    }
}

impl From<ToolCallDelta> for v1::ToolCallDelta {
    fn from(call: ToolCallDelta) -> Self {
        Self { index: call.index, id: call.id, name: call.name, arguments_json: call.arguments }
    }
}

impl From<v1::ToolCallDelta> for ToolCallDelta {
    fn from(call: v1::ToolCallDelta) -> Self {
        Self { index: call.index, id: call.id, name: call.name, arguments: call.arguments_json }
    }
}

impl From<ChosenToken> for v1::ChosenToken {
    fn from(token: ChosenToken) -> Self {
        Self { chosen: Some(token.chosen.into()), alternatives: each(token.alternatives) }
    }
}

impl From<v1::ChosenToken> for ChosenToken {
    fn from(token: v1::ChosenToken) -> Self {
        Self { chosen: token.chosen.unwrap_or_default().into(), alternatives: each(token.alternatives) }
    }
}

impl From<ScoredToken> for v1::ScoredToken {
    fn from(scored: ScoredToken) -> Self {
        Self { id: scored.token.0, piece: scored.bytes.into(), logprob: scored.logprob }
    }
}

impl From<v1::ScoredToken> for ScoredToken {
    fn from(scored: v1::ScoredToken) -> Self {
        Self { token: Token(scored.id), bytes: scored.piece.to_vec(), logprob: scored.logprob }
    }
}

impl From<Summary> for v1::Summary {
    fn from(summary: Summary) -> Self {
        let (finish, stop) = match summary.finish {
            Finish::EndOfTurn => (v1::Finish::EndOfTurn, String::new()),
            Finish::ToolCalls => (v1::Finish::ToolCalls, String::new()),
            Finish::Stop(stop) => (v1::Finish::Stop, stop),
            Finish::MaxTokens => (v1::Finish::MaxTokens, String::new()),
            Finish::ContextFull => (v1::Finish::ContextFull, String::new()),
        };
        Self { finish: finish.into(), stop, slot: summary.slot, timings: Some(summary.timings.into()) }
    }
}

impl TryFrom<v1::Summary> for Summary {
    type Error = Error;

    fn try_from(summary: v1::Summary) -> Result<Self, Error> {
        let finish = match summary.finish() {
            v1::Finish::EndOfTurn => Finish::EndOfTurn,
            v1::Finish::ToolCalls => Finish::ToolCalls,
            v1::Finish::Stop => Finish::Stop(summary.stop),
            v1::Finish::MaxTokens => Finish::MaxTokens,
            v1::Finish::ContextFull => Finish::ContextFull,
            v1::Finish::Unspecified => return Err(Error::Internal("the decoder gave no reason for ending".into())),
        };
        Ok(Self { finish, slot: summary.slot, timings: summary.timings.unwrap_or_default().into() })
    }
}

impl From<Timings> for v1::Timings {
    fn from(timings: Timings) -> Self {
        Self {
            cached_tokens: timings.cached.0,
            read_tokens: timings.read.0,
            prompt_ms: milliseconds(timings.prompt_time),
            generated_tokens: timings.generated.0,
            generation_ms: milliseconds(timings.generation_time),
            drafted_tokens: timings.drafted.0,
            accepted_draft_tokens: timings.drafts_accepted.0,
            encode: timings.encode.map(Into::into),
        }
    }
}

impl From<v1::Timings> for Timings {
    fn from(timings: v1::Timings) -> Self {
        Self {
            cached: TokenCount(timings.cached_tokens),
            read: TokenCount(timings.read_tokens),
            prompt_time: duration(timings.prompt_ms),
            generated: TokenCount(timings.generated_tokens),
            generation_time: duration(timings.generation_ms),
            drafted: TokenCount(timings.drafted_tokens),
            drafts_accepted: TokenCount(timings.accepted_draft_tokens),
            encode: timings.encode.map(Into::into),
        }
    }
}

impl From<RenderedPrompt> for v1::RenderedPrompt {
    fn from(prompt: RenderedPrompt) -> Self {
        Self { text: prompt.text, tokens: prompt.tokens.0 }
    }
}

impl From<v1::RenderedPrompt> for RenderedPrompt {
    fn from(prompt: v1::RenderedPrompt) -> Self {
        Self { text: prompt.text, tokens: TokenCount(prompt.tokens) }
    }
}

impl From<PromptEmbedding> for v1::Embedding {
    fn from(embedding: PromptEmbedding) -> Self {
        Self { values: embedding.values, tokens: embedding.tokens.0 }
    }
}

impl From<v1::Embedding> for PromptEmbedding {
    fn from(embedding: v1::Embedding) -> Self {
        Self { values: embedding.values, tokens: TokenCount(embedding.tokens) }
    }
}
