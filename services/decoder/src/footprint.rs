//! What the decoder would take of its device, measured without loading the weights.

use std::sync::Arc;

use sublet_domain::{Bytes, DrafterKind, TokenCount};
use sublet_llama::{Context, ContextSettings};
use sublet_qwen::{Forms, PAGE};

use crate::config::{ModelConfig, Sizes};
use crate::contexts::{self, Contexts};
use crate::error::Error;
use crate::models::{Models, Purpose};

/// cuBLAS handles and workspaces, the kernels that get loaded, and CUDA graphs. No buffer list shows them.
const CUDA_FIXED: Bytes = Bytes::mib(240);

/// CUDA's pool holds a pass's activations once more, quantized and gathered by expert: about this many bytes for each
/// element of a hidden state.
const POOL_PER_ELEMENT: usize = 24;

/// The decoder's memory, by owner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The weights, those of drafters and adapters included.
    pub weights: Bytes,
    /// The model's keys, values and recurrent states.
    pub cache: Bytes,
    /// The drafters' keys and values.
    pub draft_cache: Bytes,
    /// The part of both caches that is a pool of pages behind the scratch, which a lease may take in.
    pub pool_in_arena: Bytes,
    /// The model's scratch, which lies in the arena.
    pub scratch: Bytes,
    /// The largest scratch of a drafter, which lies in the arena too.
    pub draft_scratch: Bytes,
    /// An estimate of CUDA's pools, cuBLAS and graphs. The CUDA context is not in it.
    pub pool: Bytes,
}

/// Measures one model at any number of sizes.
pub struct Planner {
    config: ModelConfig,
    models: Models,
}

impl Planner {
    /// Reads the model's header, and runs the self-check unless `config` has its result.
    pub fn open(config: &ModelConfig) -> Result<Self, Error> {
        Ok(Self { config: config.clone(), models: Models::open(config, Purpose::Measure)? })
    }

    /// The form that each operation will have.
    pub fn forms(&self) -> Forms {
        self.models.forms()
    }

    /// The context that the model was trained for.
    pub fn trained_context(&self) -> TokenCount {
        self.models.trained_context
    }

    /// The model's layers that may have experts.
    pub fn expert_layers(&self) -> u32 {
        self.models.text.expert_layers()
    }

    /// The drafters that were asked for and found.
    pub fn drafters(&self) -> Vec<DrafterKind> {
        self.models.drafters(&self.config)
    }

    /// What a token's keys and values take of host memory, if they can lie there.
    pub fn far_token_bytes(&self, sizes: Sizes) -> Option<Bytes> {
        let own = self.models.own.as_ref()?;
        own.model.far_page_bytes(&own.settings(&self.config, sizes)).map(|page| Bytes::of(page.get() / PAGE))
    }

    /// The footprint at `sizes`. llama.cpp allocates recurrent states even here, for the length of the call.
    pub fn measure(&self, sizes: Sizes) -> Result<Footprint, Error> {
        let (model, contexts) = (&self.models.text, Contexts::new(&self.models, &self.config, sizes)?);
        let mut footprint = Footprint::default();
        if let Some(own) = &self.models.own {
            let needs = own.model.measure(&own.settings(&self.config, sizes))?;
            (footprint.weights, footprint.scratch, footprint.pool_in_arena) =
                (needs.weights, needs.scratch, needs.pool);
            footprint.cache = needs.pool.saturating_sub(needs.head_share) + needs.states;
            footprint.draft_cache = needs.head_share;
        }
        if let Some(target) = &contexts.target {
            let (used, slack) = (target.memory_use()?, layout_slack(target, contexts::settings(&self.config, sizes))?);
            (footprint.weights, footprint.cache, footprint.scratch) = (used.weights, used.cache, used.scratch + slack);
            contexts.head.iter().try_for_each(|head| self.add_drafter(&mut footprint, head, slack))?;
        }
        if let Some(drafter) = &contexts.draft_model {
            self.add_drafter(
                &mut footprint,
                drafter,
                layout_slack(drafter, contexts::for_drafter(&self.config, sizes))?,
            )?;
        }
        if model.backend().is_gpu() {
            footprint.pool = CUDA_FIXED + Bytes::of(sizes.rows() * model.input_width() * POOL_PER_ELEMENT);
        }
        Ok(footprint)
    }

    fn add_drafter(&self, footprint: &mut Footprint, drafter: &Context, slack: Bytes) -> Result<(), Error> {
        let used = drafter.memory_use()?;
        if !Arc::ptr_eq(drafter.model(), &self.models.text) {
            footprint.weights += used.weights;
        }
        footprint.draft_cache += used.cache;
        footprint.draft_scratch = footprint.draft_scratch.max(used.scratch + slack);
        Ok(())
    }
}

/// llama.cpp measures one graph, and ggml's layout of another can leave more holes between the activations: a third
/// more has been seen. The attention mask and the rest of what grows with the context lie beside them either way.
fn layout_slack(context: &Context, settings: ContextSettings) -> Result<Bytes, Error> {
    let shortest = ContextSettings { cells: TokenCount(settings.max_rows), sequences: 1, draft_depth: 0, ..settings };
    Ok(Bytes(Context::new(Arc::clone(context.model()), &shortest)?.memory_use()?.scratch.0 / 2))
}
