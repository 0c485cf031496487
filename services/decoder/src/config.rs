//! The decoder's settings.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sublet_domain::{Adapter, Bytes, DrafterKind, MemoryUse, TokenCount};
use sublet_llama::{CacheTypes, DeviceChoice, ModelSettings};
use sublet_qwen::Forms;
use sublet_sockets::Sockets;

use crate::prompt::TextConfig;

/// Everything that the decoder needs to start.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where the services meet.
    pub sockets: Sockets,
    /// The model, and how it computes.
    pub model: ModelConfig,
    /// The LoRA adapters of the model's settings, with their scales.
    pub adapters: Vec<Adapter>,
    /// Whether the mmproj takes pictures.
    pub vision: bool,
    /// Whether it takes sounds.
    pub audio: bool,
    /// What the memory plan chose.
    pub sizes: Sizes,
    /// The size of the arena's shared part: at least `scratch`, and what the encoder needs under a lease.
    pub arena: Bytes,
    /// The start of the arena that is kept for the decoder's scratch. A pool of pages follows it.
    pub scratch: Bytes,
    /// The whole plan, for the metrics.
    pub memory: MemoryUse,
    /// How requests are queued, cached and drafted for.
    pub engine: EngineConfig,
    /// Where conversations outlive the process.
    pub storage: StorageConfig,
    /// How long the encoder may wait for the arena, and hold it.
    pub lease: sublet_lease::Limits,
    /// Templates and defaults.
    pub text: TextConfig,
}

impl Config {
    /// The longest draft of one drafter.
    pub(crate) fn longest_draft(&self, kind: DrafterKind) -> usize {
        let EngineConfig { max_computed_draft, max_looked_up_draft, .. } = self.engine;
        self.sizes.draft_depth.min(if kind == DrafterKind::Ngram { max_looked_up_draft } else { max_computed_draft })
            as usize
    }

    /// Where the decoder's scratch ends in the arena. With no pages behind it, it may use the whole.
    pub(crate) fn scratch_end(&self, has_pages: bool) -> Bytes {
        /// ggml's alignment of a tensor, on any device.
        const ALIGNMENT: u64 = 256;
        if has_pages { Bytes(self.scratch.0.next_multiple_of(ALIGNMENT)) } else { self.arena }
    }
}

/// The settings that decide, with the [`Sizes`], how much memory the decoder takes.
#[derive(Clone, Debug)]
pub struct ModelConfig {
    /// Where to compute.
    pub device: DeviceChoice,
    /// The file, and how it is loaded. With `mtp` set, its head drafts if it has one.
    pub weights: ModelSettings,
    /// A second file that drafts: an assistant, a smaller model, or with `mtp` set a file that has an MTP head.
    pub draft_weights: Option<ModelSettings>,
    /// If look-ups in the conversation draft: the fewest tokens that they match, at least one.
    pub ngram: Option<usize>,
    /// Whether it answers requests for embeddings.
    pub embeddings: bool,
    /// Whether those are the scores of a reranker.
    pub reranks: bool,
    /// The formats of the model's cache.
    pub cache: CacheTypes,
    /// The formats of the drafters' caches.
    pub draft_cache: CacheTypes,
    /// Whether to use flash attention. By default, if the device can.
    pub flash_attention: Option<bool>,
    /// What the self-check has found, if it has run. Otherwise opening the model runs it.
    pub forms: Option<Forms>,
    /// Threads for generating.
    pub threads: u32,
    /// Threads for reading prompts.
    pub prompt_threads: u32,
}

/// The sizes that trade against memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sizes {
    /// The cache that all slots share, and so the longest conversation.
    pub context: TokenCount,
    /// How much of it has its keys and values in pinned host memory.
    pub host_context: TokenCount,
    /// The most tokens in one pass. It is raised to hold one round of every slot.
    pub micro_batch: u32,
    /// How many replies run at once.
    pub slots: u32,
    /// The longest draft. Zero turns drafting off.
    pub draft_depth: u32,
    /// Whether the MTP head may have a copy of its output matrix in two bits, with which it drafts faster.
    pub screens: bool,
}

impl Sizes {
    /// The most rows of a pass.
    pub(crate) fn rows(self) -> usize {
        // A head's first draft also catches up on the round before, and llama.cpp wants a row to spare.
        let one_round = self.slots * 2 * (self.draft_depth + 1);
        self.micro_batch.max(one_round).min(self.context.0) as usize
    }
}

/// How requests are queued, cached and drafted for.
#[derive(Clone, Debug)]
pub struct EngineConfig {
    /// The most requests that wait for a slot.
    pub queue: usize,
    /// Host memory for conversations that have lost their slot.
    pub cache_ram: Bytes,
    /// The most checkpoints of a recurrent state or sliding window, for each conversation.
    pub checkpoints: usize,
    /// The shortest draft. Above it the depth follows what drafts yield and cost.
    pub min_draft_depth: u32,
    /// The longest draft of a head or a draft model, within that of the [`Sizes`].
    pub max_computed_draft: u32,
    /// The same for a look-up.
    pub max_looked_up_draft: u32,
    /// A step that takes longer than this makes the decoder report itself as stuck.
    pub step_limit: Duration,
}

/// Where conversations outlive the process.
#[derive(Clone, Debug)]
pub struct StorageConfig {
    /// The folder of the cache on disk. Without it nothing of a conversation is written.
    pub folder: Option<PathBuf>,
    /// What that cache may take.
    pub limit: Bytes,
    /// A memfd that the launcher keeps while the model sleeps.
    pub memory: Option<Arc<File>>,
    /// Every file whose weights bear on the cache, in a fixed order, each with the flag that names it and a hash of
    /// samples of it.
    pub files: Vec<(&'static str, PathBuf, String)>,
    /// The launcher's stamps of those files. They differ if a file does, for as long as the launcher runs.
    pub stamps: String,
    /// The encoder's settings that bear on a picture's embeddings.
    pub vision: String,
}
