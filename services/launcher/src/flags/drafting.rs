//! Speculative decoding.

use clap::{Args, value_parser};
use sublet_llama::{CacheType, CacheTypes};

use super::memory::cache_type;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Drafting")]
pub struct DraftingFlags {
    /// What drafts: `draft-mtp` or `none` [default: the model's MTP head, if it has one]
    #[arg(long, env = "LLAMA_ARG_SPEC_TYPE", value_name = "KIND", value_delimiter = ',', value_parser = kind)]
    spec_type: Vec<Kind>,
    /// The longest draft [default: 4, 3 or 2, as memory allows]
    #[arg(long, aliases = ["draft", "draft-n", "draft-max"], env = "LLAMA_ARG_SPEC_DRAFT_N_MAX", value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(..=16))]
    pub spec_draft_n_max: Option<u32>,
    /// The shortest draft; above it, the length follows what drafts yield and cost
    #[arg(long, aliases = ["draft-min", "draft-n-min"], env = "LLAMA_ARG_SPEC_DRAFT_N_MIN", value_name = "N", default_value = "0")]
    pub spec_draft_n_min: u32,
    /// The format of the drafter's keys [default: --cache-type-k]
    #[arg(long, alias = "spec-draft-type-k", env = "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K", value_name = "TYPE")]
    #[arg(value_parser = cache_type(), hide_possible_values = true)]
    cache_type_k_draft: Option<CacheType>,
    /// The format of the drafter's values [default: --cache-type-v]
    #[arg(long, alias = "spec-draft-type-v", env = "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V", value_name = "TYPE")]
    #[arg(value_parser = cache_type(), hide_possible_values = true)]
    cache_type_v_draft: Option<CacheType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    None,
    Mtp,
}

impl DraftingFlags {
    /// Whether an MTP head drafts, if the model has one.
    pub fn allows_mtp(&self) -> bool {
        self.spec_type.last() != Some(&Kind::None) && self.spec_draft_n_max != Some(0)
    }

    /// Whether a model without one is an error.
    pub fn demands_mtp(&self) -> bool {
        self.allows_mtp() && !self.spec_type.is_empty()
    }

    pub fn cache(&self, target: CacheTypes) -> CacheTypes {
        CacheTypes {
            keys: self.cache_type_k_draft.unwrap_or(target.keys),
            values: self.cache_type_v_draft.unwrap_or(target.values),
        }
    }
}

fn kind(text: &str) -> Result<Kind, &'static str> {
    match text.trim() {
        "none" => Ok(Kind::None),
        "draft-mtp" | "mtp" => Ok(Kind::Mtp),
        _ => Err("Sublet does not have this drafter; it has draft-mtp and none"),
    }
}
