//! Where the model comes from.

use std::path::PathBuf;

use clap::Args;

use super::values::Switch;
use crate::hub::Reference;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Model")]
pub struct SourceFlags {
    /// The model's GGUF file, or the first of a split model
    #[arg(short, long, env = "LLAMA_ARG_MODEL", value_name = "FILE", overrides_with = "hf_repo")]
    pub model: Option<PathBuf>,
    /// More GGUF files of the model's tensors, such as Qwen4's n-gram table; --ple is the same
    #[arg(long, alias = "ple", env = "LLAMA_ARG_SHARD", value_name = "FILE,...", value_delimiter = ',')]
    pub shard: Vec<PathBuf>,
    /// The vision or audio encoder's GGUF file
    #[arg(long, env = "LLAMA_ARG_MMPROJ", value_name = "FILE")]
    pub mmproj: Option<PathBuf>,
    /// Download the model and the files that belong with it from Hugging Face; the default QUANT is Q4_K_M
    #[arg(long, env = "LLAMA_ARG_HF_REPO", value_name = "USER/REPO[:QUANT]")]
    pub hf_repo: Option<Reference>,
    /// The model's file in that repository, in place of QUANT
    #[arg(long, env = "LLAMA_ARG_HF_FILE", value_name = "FILE")]
    pub hf_file: Option<String>,
    /// An access token [default: the one saved by `hf auth login`]
    #[arg(long, env = "HF_TOKEN", value_name = "TOKEN")]
    pub hf_token: Option<String>,
    /// Use a vision encoder, if there is one; --no-mmproj is short for off
    #[arg(long, env = "LLAMA_ARG_MMPROJ_AUTO", switch("on"))]
    pub mmproj_auto: bool,
    /// Use only what is already downloaded, as with HF_HUB_OFFLINE=1
    #[arg(long, env = "LLAMA_ARG_OFFLINE", switch("off"))]
    pub offline: bool,
}

impl SourceFlags {
    pub fn names_a_model(&self) -> bool {
        self.model.is_some() || self.hf_repo.is_some()
    }
}
