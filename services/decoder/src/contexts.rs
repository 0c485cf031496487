//! The decoder's llama.cpp contexts, made the same way to be measured and to serve.

use sublet_llama::{Context, ContextSettings};

use crate::config::{ModelConfig, Sizes};
use crate::error::Error;
use crate::models::Models;

pub(crate) struct Contexts {
    /// None if Sublet's own runner has the model.
    pub target: Option<Context>,
    pub head: Option<Context>,
    pub draft_model: Option<Context>,
    /// Whether anything may draft: there is room for drafts, and the model can take rejected ones back.
    pub drafts: bool,
}

impl Contexts {
    pub fn new(models: &Models, config: &ModelConfig, sizes: Sizes) -> Result<Self, Error> {
        let settings = settings(config, sizes);
        let target = models.own.is_none().then(|| Context::new(models.text.clone(), &settings)).transpose()?;
        let drafts = sizes.draft_depth > 0 && target.as_ref().is_none_or(Context::rolls_back);
        let for_drafter = for_drafter(config, sizes);
        let head = models.head.clone().zip(target.as_ref()).filter(|_| drafts);
        let head = head.map(|(head, target)| match head.is_assistant() {
            true => Context::assistant(head, target, &settings),
            false => Context::mtp_head(head, &for_drafter),
        });
        let draft_model = models.draft_model.clone().filter(|_| drafts).map(|model| Context::new(model, &for_drafter));
        Ok(Self { head: head.transpose()?, draft_model: draft_model.transpose()?, target, drafts })
    }
}

pub(crate) fn settings(config: &ModelConfig, sizes: Sizes) -> ContextSettings {
    ContextSettings {
        cells: sizes.context,
        max_rows: sizes.rows() as u32,
        sequences: sizes.slots,
        draft_depth: sizes.draft_depth,
        embeddings: config.embeddings,
        scores: config.reranks,
        cache: config.cache,
        rope: config.weights.rope,
        flash_attention: config.flash_attention,
        threads: config.threads,
        prompt_threads: config.prompt_threads,
    }
}

pub(crate) fn for_drafter(config: &ModelConfig, sizes: Sizes) -> ContextSettings {
    ContextSettings {
        cache: config.draft_cache,
        draft_depth: 0,
        embeddings: false,
        scores: false,
        ..settings(config, sizes)
    }
}
