//! Several models behind one server.

use std::path::PathBuf;

use clap::Args;

use super::values::Switch;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Router mode (without --model or --hf-repo, a request's `model` chooses)")]
pub struct ModelsFlags {
    /// Offer each GGUF file and each subfolder of this folder, besides the models that -hf has downloaded
    #[arg(long, env = "LLAMA_ARG_MODELS_DIR", value_name = "FOLDER")]
    pub models_dir: Option<PathBuf>,
    /// An INI file with a section of flags for each model
    #[arg(long, env = "LLAMA_ARG_MODELS_PRESET", value_name = "FILE")]
    pub models_preset: Option<PathBuf>,
    /// Maximum loaded models; 0 is as many as fit
    #[arg(long, env = "LLAMA_ARG_MODELS_MAX", value_name = "N", default_value = "4")]
    pub models_max: usize,
    /// Load a model when a request names it
    #[arg(long, env = "LLAMA_ARG_MODELS_AUTOLOAD", switch("on"))]
    pub models_autoload: bool,
}

impl ModelsFlags {
    pub fn names_a_source(&self) -> bool {
        self.models_dir.is_some() || self.models_preset.is_some()
    }
}
