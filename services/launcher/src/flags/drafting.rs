//! Speculative decoding.

use std::path::PathBuf;

use clap::builder::TypedValueParser;
use clap::{Args, value_parser};
use sublet_domain::DrafterKind;
use sublet_llama::{CacheType, CacheTypes};

use super::memory::cache_type;
use super::values::Switch;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Speculative decoding")]
pub struct DraftingFlags {
    /// The drafters, with commas between: draft-mtp, draft-simple, ngram-simple (as is any other ngram- kind), or none
    /// [default: the model's MTP head, if it has one, and --model-draft; beside either, ngram-simple within their draft length]
    #[arg(long, env = "LLAMA_ARG_SPEC_TYPE", value_name = "KIND", value_delimiter = ',', value_parser = word)]
    spec_type: Vec<String>,
    /// Add ngram-simple to the drafters, with memory for its longer drafts
    #[arg(long, switch("off"))]
    spec_default: bool,
    /// The draft model: a smaller model with the same vocabulary, an MTP head, or Gemma's assistant
    #[arg(long, alias = "spec-draft-model", env = "LLAMA_ARG_SPEC_DRAFT_MODEL", value_name = "FILE")]
    model_draft: Option<PathBuf>,
    /// Maximum draft length of an MTP head or draft model, capped at 16; 0 switches every drafter off [default: 4, 3 or 2, as memory allows]
    #[arg(long, aliases = ["draft", "draft-n", "draft-max"], env = "LLAMA_ARG_SPEC_DRAFT_N_MAX", value_name = "N")]
    #[arg(value_parser = value_parser!(u32).map(|length| length.min(LONGEST_COMPUTED)))]
    pub spec_draft_n_max: Option<u32>,
    /// Minimum draft length; above it, the length adapts to acceptance and cost
    #[arg(long, aliases = ["draft-min", "draft-n-min"], env = "LLAMA_ARG_SPEC_DRAFT_N_MIN", value_name = "N", default_value = "0")]
    pub spec_draft_n_min: u32,
    /// Minimum length of an n-gram match
    #[arg(long, value_name = "N", default_value = "3", value_parser = value_parser!(u32).range(1..=1024))]
    #[arg(aliases = ["spec-ngram-mod-n-match", "spec-ngram-map-k-size-n", "spec-ngram-map-k4v-size-n", "spec-ngram-size-n"])]
    spec_ngram_simple_size_n: u32,
    /// Maximum length of an n-gram draft, as memory allows
    // Our delta net kernels keep 16 states, one for each token of a round.
    #[arg(long, value_name = "N", default_value = "15", value_parser = value_parser!(u32).range(1..=1024))]
    #[arg(aliases = ["spec-ngram-mod-n-max", "spec-ngram-map-k-size-m", "spec-ngram-map-k4v-size-m", "spec-ngram-size-m"])]
    spec_ngram_simple_size_m: u32,
    /// The drafter's KV cache type for K [default: --cache-type-k]
    #[arg(long, alias = "spec-draft-type-k", env = "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K", value_name = "TYPE")]
    #[arg(value_parser = cache_type(), hide_possible_values = true)]
    cache_type_k_draft: Option<CacheType>,
    /// The drafter's KV cache type for V [default: --cache-type-v]
    #[arg(long, alias = "spec-draft-type-v", env = "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V", value_name = "TYPE")]
    #[arg(value_parser = cache_type(), hide_possible_values = true)]
    cache_type_v_draft: Option<CacheType>,
}

/// The ceilings that the plan tries for a head or a draft model.
const COMPUTED_DEPTHS: [u32; 3] = [2, 3, 4];
/// Command lines for n-gram drafters give the flag far more.
const LONGEST_COMPUTED: u32 = 16;
/// A longer look-up is cut to this. Each length is a graph of its own, and a copy of any recurrent state.
const LONGEST_LOOK_UP: u32 = 64;

impl DraftingFlags {
    fn named(&self) -> Vec<DrafterKind> {
        let added = self.spec_default.then_some(DrafterKind::Ngram.name());
        DrafterKind::list(self.spec_type.iter().map(String::as_str).chain(added)).expect("each word was checked")
    }

    fn is_off(&self) -> bool {
        (!self.spec_type.is_empty() && self.named().is_empty()) || self.spec_draft_n_max == Some(0)
    }

    /// Whether the user has asked for this drafter by name.
    pub fn names(&self, kind: DrafterKind) -> bool {
        !self.is_off() && self.named().contains(&kind)
    }

    /// Whether an MTP head drafts, if a file has one.
    pub fn allows_mtp(&self) -> bool {
        self.names(DrafterKind::Head) || (self.spec_type.is_empty() && !self.is_off())
    }

    pub fn draft_file(&self) -> Option<&PathBuf> {
        self.model_draft.as_ref().filter(|_| !self.is_off())
    }

    /// Whether an MTP head that comes with a download may draft.
    pub fn wants_head_file(&self) -> bool {
        self.allows_mtp() && self.model_draft.is_none()
    }

    /// The fewest tokens that a look-up matches, if look-ups draft. Unless they are named, they only use the room that the
    /// plan has made for other drafts. A pinned length promises the same bits each time, which a timed choice would break.
    pub fn ngram(&self) -> Option<usize> {
        let by_default = self.spec_type.is_empty() && self.spec_draft_n_min < self.longest_computed();
        (by_default || self.names(DrafterKind::Ngram)).then_some(self.spec_ngram_simple_size_n as usize)
    }

    pub fn longest_computed(&self) -> u32 {
        self.spec_draft_n_max.unwrap_or(COMPUTED_DEPTHS[2])
    }

    pub fn longest_look_up(&self) -> u32 {
        self.spec_ngram_simple_size_m.min(LONGEST_LOOK_UP)
    }

    /// The ceilings on all drafts that the plan may choose from for `drafters`, the lowest first.
    pub fn depths(&self, drafters: &[DrafterKind]) -> Vec<u32> {
        let mut depths = match self.spec_draft_n_max {
            _ if drafters.iter().all(|kind| *kind == DrafterKind::Ngram) => Vec::new(),
            Some(given) => vec![given],
            None => COMPUTED_DEPTHS.to_vec(),
        };
        if self.names(DrafterKind::Ngram) {
            let (computed, longest) = (depths.last().copied().unwrap_or(0), self.longest_look_up());
            let shorter = [2, 4, 8, 16, 32].into_iter().filter(|depth| *depth < longest);
            depths.extend(shorter.chain([longest]).filter(|depth| *depth > computed));
        }
        if depths.is_empty() { vec![0] } else { depths }
    }

    pub fn cache(&self, target: CacheTypes) -> CacheTypes {
        CacheTypes {
            keys: self.cache_type_k_draft.unwrap_or(target.keys),
            values: self.cache_type_v_draft.unwrap_or(target.values),
        }
    }
}

fn word(text: &str) -> Result<String, sublet_domain::Error> {
    DrafterKind::list([text]).map(|_| text.into())
}
