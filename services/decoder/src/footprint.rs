//! What the decoder would take of its device, measured without loading the weights.

use std::sync::Arc;

use sublet_domain::{Bytes, TokenCount};
use sublet_llama::{Backend, Model};
use sublet_vram::Device;

use crate::contexts::Contexts;
use crate::{Error, ModelConfig, Sizes};

/// cuBLAS handles and workspaces, the kernels that get loaded, and CUDA graphs. No buffer list shows them.
const CUDA_FIXED: Bytes = Bytes::mib(240);

/// CUDA's pool holds a pass's activations once more, quantized and gathered by expert: about this many bytes for each
/// element of a hidden state.
const POOL_PER_ELEMENT: usize = 24;

/// The decoder's memory, by owner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The weights, those of an MTP head included.
    pub weights: Bytes,
    /// The model's keys, values and recurrent states.
    pub cache: Bytes,
    /// The drafter's keys and values.
    pub draft_cache: Bytes,
    /// The model's scratch, which lies in the arena.
    pub scratch: Bytes,
    /// The drafter's scratch, which lies in the arena too.
    pub draft_scratch: Bytes,
    /// An estimate of CUDA's pools, cuBLAS and graphs. The CUDA context is not in it.
    pub pool: Bytes,
}

/// Measures one model at any number of sizes.
pub struct Planner {
    config: ModelConfig,
    model: Arc<Model>,
}

impl Planner {
    /// Reads the model's header.
    pub fn open(config: &ModelConfig) -> Result<Self, Error> {
        let model = Model::unloaded(Backend::init(&config.device)?, &config.weights)?;
        Ok(Self { config: config.clone(), model: Arc::new(model) })
    }

    /// The context that the model was trained for.
    pub fn trained_context(&self) -> TokenCount {
        self.model.trained_context()
    }

    /// Whether an MTP head was asked for and found.
    pub fn has_mtp_head(&self) -> bool {
        self.model.has_mtp_head()
    }

    /// The model's number of layers.
    pub fn layers(&self) -> u32 {
        self.model.layers()
    }

    /// The footprint at `sizes`. llama.cpp allocates recurrent states even here, for the length of the call.
    pub fn measure(&self, sizes: Sizes) -> Result<Footprint, Error> {
        let contexts = Contexts::new(&self.model, &self.config, sizes)?;
        let target = contexts.target.memory_use()?;
        let head = contexts.head.as_ref().map(|head| head.memory_use()).transpose()?;
        let elements = contexts.max_rows * self.model.input_width();
        let slack = self.layout_slack(sizes, contexts.max_rows)?;
        Ok(Footprint {
            weights: target.weights,
            cache: target.cache,
            draft_cache: head.map_or(Bytes(0), |head| head.cache),
            scratch: target.scratch + slack,
            draft_scratch: head.map_or(Bytes(0), |head| head.scratch + slack),
            pool: match self.model.backend().device() {
                Device::Cpu => Bytes(0),
                Device::Cuda => CUDA_FIXED + Bytes::of(elements * POOL_PER_ELEMENT),
            },
        })
    }

    /// llama.cpp measures one graph, and ggml's layout of another can leave more holes between the activations: a third
    /// more has been seen. The attention mask and the rest of what grows with the context lie beside them either way.
    fn layout_slack(&self, sizes: Sizes, rows: usize) -> Result<Bytes, Error> {
        let shortest = Sizes { context: TokenCount::of(rows), slots: 1, draft_depth: 0, ..sizes };
        let activations = Contexts::new(&self.model, &self.config, shortest)?.target.memory_use()?.scratch;
        Ok(Bytes(activations.0 / 2))
    }
}
