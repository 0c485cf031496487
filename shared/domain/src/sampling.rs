//! How the next token is chosen. The fields have llama-server's names and meanings.

use serde::{Deserialize, Serialize};

use crate::Token;

macro_rules! sampling {
    ($($(#[$doc:meta])* $name:ident: $kind:ty = $default:expr,)*) => {
        /// Every sampling setting, with a value.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub struct Sampling {
            $($(#[$doc])* pub $name: $kind,)*
        }

        /// The settings that a request, a flag or a model file changes.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        pub struct SamplingChanges {
            $($(#[$doc])* pub $name: Option<$kind>,)*
        }

        impl Default for Sampling {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl From<Sampling> for SamplingChanges {
            fn from(all: Sampling) -> Self {
                Self { $($name: Some(all.$name),)* }
            }
        }

        impl Sampling {
            /// These settings with `changes` laid over them.
            #[must_use]
            pub fn with(&self, changes: &SamplingChanges) -> Self {
                Self { $($name: changes.$name.as_ref().unwrap_or(&self.$name).to_owned(),)* }
            }
        }
    };
}

sampling! {
    /// Makes a reply repeatable. A negative seed picks one at random.
    seed: i64 = -1,
    /// Zero or less takes the likeliest token.
    temperature: f32 = 0.8,
    /// How far the temperature may follow the entropy, each way.
    dynatemp_range: f32 = 0.0,
    /// How it follows the entropy.
    dynatemp_exponent: f32 = 1.0,
    /// Keeps this many tokens. Zero or less keeps all.
    top_k: i32 = 40,
    /// Keeps this much probability.
    top_p: f32 = 0.95,
    /// Keeps tokens with this share of the best one's probability.
    min_p: f32 = 0.05,
    /// Keeps tokens within this many standard deviations of the best. Negative is off.
    top_n_sigma: f32 = -1.0,
    /// Locally typical sampling. One is off.
    typical_p: f32 = 1.0,
    /// The chance of dropping the likeliest tokens.
    xtc_probability: f32 = 0.0,
    /// The probability from which a token may be dropped.
    xtc_threshold: f32 = 0.1,
    /// The fewest tokens that a sampler leaves.
    min_keep: u32 = 0,
    /// How many tokens the penalties look back. Minus one is the whole context.
    repeat_last_n: i32 = 64,
    /// Divides the logit of a repeated token.
    repeat_penalty: f32 = 1.0,
    /// Taken once from the logit of a repeated token.
    presence_penalty: f32 = 0.0,
    /// Taken from the logit for each repetition.
    frequency_penalty: f32 = 0.0,
    /// The strength of the penalty on repeated phrases. Zero is off.
    dry_multiplier: f32 = 0.0,
    /// How fast that penalty grows with the phrase.
    dry_base: f32 = 1.75,
    /// The longest phrase that may repeat freely.
    dry_allowed_length: i32 = 2,
    /// How many tokens it looks back. Minus one is the whole context.
    dry_penalty_last_n: i32 = 64,
    /// Texts that end a phrase.
    dry_sequence_breakers: Vec<String> = ["\n", ":", "\"", "*"].map(String::from).into(),
    /// The version of Mirostat, or zero for none.
    mirostat: u32 = 0,
    /// Mirostat's target entropy.
    mirostat_tau: f32 = 5.0,
    /// Mirostat's learning rate.
    mirostat_eta: f32 = 0.1,
    /// The probability that `adaptive_p` aims for. Negative is off.
    adaptive_target: f32 = -1.0,
    /// How slowly `adaptive_p` forgets.
    adaptive_decay: f32 = 0.9,
    /// The samplers, in the order that they run.
    samplers: Vec<SamplerKind> = SamplerKind::DEFAULT_ORDER.into(),
    /// Never end the reply by an end-of-generation token.
    ignore_eos: bool = false,
    /// Added to logits before all else.
    logit_bias: Vec<LogitBias> = Vec::new(),
}

/// One stage of sampling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum SamplerKind {
    Penalties,
    Dry,
    TopNSigma,
    TopK,
    TypP,
    TopP,
    MinP,
    Xtc,
    Temperature,
    AdaptiveP,
    Infill,
}

impl SamplerKind {
    const DEFAULT_ORDER: [Self; 9] = [
        Self::Penalties,
        Self::Dry,
        Self::TopNSigma,
        Self::TopK,
        Self::TypP,
        Self::TopP,
        Self::MinP,
        Self::Xtc,
        Self::Temperature,
    ];
}

/// A push for or against tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogitBias {
    /// The tokens.
    pub target: BiasTarget,
    /// Added to their logits. `f32::MIN` bans them.
    pub bias: f32,
}

/// The tokens that a bias applies to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum BiasTarget {
    /// One token.
    Token(Token),
    /// Every token of a text.
    Text(String),
}
