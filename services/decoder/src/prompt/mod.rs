//! From a request to the engine's job.

mod adapters;
mod config;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use sublet_chat::{Prepared, Prompter, Reader};
use sublet_domain::{Error, Input, Media, ModelInfo, Request, Role, TokenCount};
use sublet_llama::Model;

pub use self::config::{Embeddings, TextConfig};
use crate::engine::{Job, Pooling};

/// Turns requests into jobs. Its methods block, for a time linear in the request.
pub(crate) struct Jobs {
    pub prompter: Prompter,
    config: TextConfig,
    /// What the model's file asks for.
    pooling: Option<Pooling>,
}

impl Jobs {
    pub fn new(model: Arc<Model>, config: TextConfig, info: ModelInfo) -> Result<Self, Error> {
        let pooling = Pooling::of(&model);
        Ok(Self { prompter: Prompter::new(model, config.chat.clone(), info)?, config, pooling })
    }

    /// The job that answers `request`, and the reader of its tokens.
    pub fn reply(
        &self,
        request: &Request<Media>,
        has_left: &AtomicBool,
        span: tracing::Span,
    ) -> Result<(Job, Reader), Error> {
        let options = &request.options;
        let Prepared { prompt, sampler, reader } = self.prompter.prepare(request, has_left)?;
        let job = Job {
            prompt,
            ends_with_user: matches!(&request.input, Input::Chat(chat) if chat.messages.last().is_some_and(|last| last.role == Role::User)),
            sampler,
            max_tokens: options.max_tokens.or(self.config.max_tokens),
            time_limit: options.time_limit,
            cache_prompt: options.cache_prompt.unwrap_or(self.config.cache_prompt),
            slot: options.slot.map(|slot| slot as usize),
            max_draft: options.max_draft.map(|tokens| tokens as usize),
            drafters: options.drafters.clone(),
            adapters: adapters::scales(&self.prompter.info().adapters, options)?,
            pooling: None,
            span,
        };
        Ok((job, reader))
    }

    /// The job that makes the vector of `request`'s prompt, or the score of its pair.
    pub fn embedding(&self, request: &Request<Media>, span: tracing::Span) -> Result<Job, Error> {
        let unsupported = |advice: &str| Err(Error::Unsupported(advice.into()));
        let (reranks, is_pair) = (self.config.embeddings.are_scores(), matches!(request.input, Input::Pair(_)));
        let pooling = match self.config.embeddings {
            _ if is_pair && !reranks => return unsupported("start the server with --reranking for this"),
            _ if reranks && !is_pair => return unsupported("a server with --reranking makes no embeddings"),
            Embeddings::Off => return unsupported("start the server with --embeddings for this"),
            Embeddings::AsInFile => self.pooling,
            Embeddings::Pooled(pooling) => Some(pooling),
            Embeddings::Unpooled => None,
        };
        let advice =
            "the pooling is none, which gives no single vector: start the server with --pooling mean, cls or last";
        let pooling = Some(pooling.ok_or_else(|| Error::Invalid(advice.into()))?);
        let (prompt, sampler) = self.prompter.prepare_embedding(request)?;
        Ok(Job {
            prompt,
            ends_with_user: false,
            sampler,
            max_tokens: Some(TokenCount(0)),
            time_limit: None,
            cache_prompt: false,
            slot: None,
            max_draft: None,
            drafters: None,
            adapters: adapters::scales(&self.prompter.info().adapters, &request.options)?,
            pooling,
            span,
        })
    }
}
