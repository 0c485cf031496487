//! The sizes of the context and its caches, and the budget that they must fit.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};
use sublet_domain::Bytes;
use sublet_llama::{CacheType, CacheTypes};

use super::values::{Auto, count, limit, on_off};

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Context and memory (`sublet plan` shows what auto becomes)")]
pub struct MemoryFlags {
    /// The context in tokens, which all slots share; auto is the largest that fits
    #[arg(short, long, env = "LLAMA_ARG_CTX_SIZE", value_name = "N", default_value = "auto", value_parser = count::<{ 1 << 24 }>)]
    pub ctx_size: Auto<u32>,
    /// Slots: how many replies run at once; auto is 4, 2 or 1
    #[arg(long, env = "LLAMA_ARG_N_PARALLEL", value_name = "N", default_value = "auto", value_parser = count::<256>)]
    pub parallel: Auto<u32>,
    /// The micro-batch, in tokens; auto is 2048, 1024 or 512 on a GPU, and 512 on the CPU
    #[arg(long, env = "LLAMA_ARG_UBATCH", value_name = "N", default_value = "auto", value_parser = count::<{ 1 << 20 }>)]
    pub ubatch_size: Auto<u32>,
    /// A ceiling for --ubatch-size, and the tokens around an infill's gap [default for those: 2048]
    #[arg(short, long, env = "LLAMA_ARG_BATCH", value_name = "N", value_parser = count::<{ 1 << 24 }>)]
    pub batch_size: Option<Auto<u32>>,
    /// The KV cache type for K
    #[arg(long, env = "LLAMA_ARG_CACHE_TYPE_K", value_name = "TYPE", default_value = "f16", value_parser = cache_type())]
    cache_type_k: CacheType,
    /// The KV cache type for V
    #[arg(long, env = "LLAMA_ARG_CACHE_TYPE_V", value_name = "TYPE", default_value = "f16", value_parser = cache_type())]
    cache_type_v: CacheType,
    /// With off, the context is not cut to fit and nothing is refused
    #[arg(long, env = "LLAMA_ARG_FIT", value_name = "on|off", default_value = "on", value_parser = on_off)]
    #[arg(action = clap::ArgAction::Set, num_args = 0..=1, default_missing_value = "on")]
    pub fit: bool,
    /// Memory that the plan leaves spare
    #[arg(long, env = "LLAMA_ARG_FIT_TARGET", value_name = "MiB", default_value = "256")]
    pub fit_target: u32,
    /// The smallest context that the plan may choose
    #[arg(long, env = "LLAMA_ARG_FIT_CTX", value_name = "N", default_value = "4096", value_parser = value_parser!(u32).range(256..))]
    pub fit_ctx: u32,
    /// Plan as if no more than this were free on the device
    #[arg(long, env = "SUBLET_MEMORY_LIMIT", value_name = "MiB")]
    pub memory_limit: Option<u32>,
    /// RAM for the prefix cache of conversations without a slot, or whose model sleeps; -1 is no limit
    #[arg(long, env = "LLAMA_ARG_CACHE_RAM", value_name = "MiB", default_value = "8192", value_parser = limit)]
    pub cache_ram: Auto<u32>,
    /// The folder of the disk cache, which survives restarts. It holds your conversations, unencrypted
    #[arg(long, env = "LLAMA_ARG_SLOT_SAVE_PATH", value_name = "DIR")]
    pub slot_save_path: Option<PathBuf>,
    /// The size of the disk cache; -1 is no limit
    #[arg(long, env = "SUBLET_CACHE_DISK", value_name = "MiB", default_value = "32768", value_parser = limit)]
    pub cache_disk: Auto<u32>,
    /// Maximum checkpoints of a recurrent state, for each conversation
    #[arg(long, alias = "swa-checkpoints", env = "LLAMA_ARG_CTX_CHECKPOINTS", value_name = "N", default_value = "32")]
    pub ctx_checkpoints: usize,
}

impl MemoryFlags {
    pub fn within_limit(&self, free: Bytes) -> Bytes {
        self.memory_limit.map_or(free, |mib| free.min(Bytes::mib(mib.into())))
    }

    pub fn cache(&self) -> CacheTypes {
        CacheTypes { keys: self.cache_type_k, values: self.cache_type_v }
    }
}

pub(super) fn cache_type() -> impl TypedValueParser<Value = CacheType> {
    PossibleValuesParser::new(CacheType::NAMES.map(|(name, _)| name)).try_map(|name| {
        CacheType::NAMES.into_iter().find(|(known, _)| *known == name).map(|(_, kind)| kind).ok_or("no such type")
    })
}
