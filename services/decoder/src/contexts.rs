//! The decoder's llama.cpp contexts, made the same way to be measured and to serve.

use std::sync::Arc;

use sublet_llama::{Context, ContextSettings, Model};

use crate::{Error, ModelConfig, Sizes};

/// The model's context, and its MTP head's if that drafts.
pub(crate) struct Contexts {
    pub target: Context,
    pub head: Option<Context>,
    /// The most rows of a pass.
    pub max_rows: usize,
}

impl Contexts {
    pub fn new(model: &Arc<Model>, config: &ModelConfig, sizes: Sizes) -> Result<Self, Error> {
        let draft_depth = if model.has_mtp_head() { sizes.draft_depth } else { 0 };
        // A head's first draft also catches up on the round before, and llama.cpp wants a row to spare.
        let one_round = sizes.slots * 2 * (draft_depth + 1);
        let settings = ContextSettings {
            cells: sizes.context,
            max_rows: sizes.micro_batch.max(one_round).min(sizes.context.0),
            sequences: sizes.slots,
            draft_depth,
            cache: config.cache,
            flash_attention: config.flash_attention,
            threads: config.threads,
            prompt_threads: config.prompt_threads,
        };
        let target = Context::new(model.clone(), &settings)?;
        let head = (draft_depth > 0 && target.rolls_back())
            .then(|| Context::mtp_head(model.clone(), &ContextSettings { cache: config.draft_cache, ..settings }))
            .transpose()?;
        Ok(Self { target, head, max_rows: settings.max_rows as usize })
    }
}
