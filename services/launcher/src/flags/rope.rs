//! The scaling of positions, for contexts longer than a model was trained for.

use clap::{Args, ValueEnum, value_parser};
use sublet_llama::{RopeScaling, RopeSettings};

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "RoPE scaling (by default, as the model's file says)")]
pub struct RopeFlags {
    /// The scaling method
    #[arg(long, env = "LLAMA_ARG_ROPE_SCALING_TYPE", value_name = "KIND")]
    rope_scaling: Option<Kind>,
    /// The factor by which the context grows
    #[arg(long, env = "LLAMA_ARG_ROPE_SCALE", value_name = "N", value_parser = amount, overrides_with = "rope_freq_scale")]
    rope_scale: Option<f32>,
    /// The frequency scale, which is the inverse of that
    #[arg(long, env = "LLAMA_ARG_ROPE_FREQ_SCALE", value_name = "N", value_parser = amount)]
    rope_freq_scale: Option<f32>,
    /// The base frequency
    #[arg(long, env = "LLAMA_ARG_ROPE_FREQ_BASE", value_name = "N", value_parser = amount)]
    rope_freq_base: Option<f32>,
    /// The context before scaling
    #[arg(long, env = "LLAMA_ARG_YARN_ORIG_CTX", value_name = "N", value_parser = value_parser!(u32).range(..=1 << 24))]
    yarn_orig_ctx: Option<u32>,
    /// YaRN's extrapolation mix [default: 1 for yarn, else 0]
    #[arg(long, env = "LLAMA_ARG_YARN_EXT_FACTOR", value_name = "N", value_parser = number, allow_negative_numbers = true)]
    yarn_ext_factor: Option<f32>,
    /// The factor of the rotated values, if --yarn-ext-factor is 0 [default: 1]
    #[arg(long, env = "LLAMA_ARG_YARN_ATTN_FACTOR", value_name = "N", value_parser = number, allow_negative_numbers = true)]
    yarn_attn_factor: Option<f32>,
    /// A frequency with more rotations than this in the original context is left unscaled [default: 32]
    #[arg(long, env = "LLAMA_ARG_YARN_BETA_FAST", value_name = "N", value_parser = number, allow_negative_numbers = true)]
    yarn_beta_fast: Option<f32>,
    /// One with fewer than this is scaled in full [default: 1]
    #[arg(long, env = "LLAMA_ARG_YARN_BETA_SLOW", value_name = "N", value_parser = number, allow_negative_numbers = true)]
    yarn_beta_slow: Option<f32>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Kind {
    None,
    Linear,
    Yarn,
}

impl RopeFlags {
    /// As in llama-server, zero or a negative number leaves a value to the file.
    pub fn settings(&self) -> RopeSettings {
        let positive = |value: Option<f32>| value.filter(|&value| value > 0.0);
        RopeSettings {
            scaling: self.rope_scaling.map(|kind| match kind {
                Kind::None => RopeScaling::None,
                Kind::Linear => RopeScaling::Linear,
                Kind::Yarn => RopeScaling::Yarn,
            }),
            base: positive(self.rope_freq_base),
            scale: positive(self.rope_scale).map(f32::recip).or(positive(self.rope_freq_scale)),
            extrapolation: self.yarn_ext_factor.filter(|&factor| factor >= 0.0),
            attention_factor: positive(self.yarn_attn_factor),
            original_context: self.yarn_orig_ctx.filter(|&tokens| tokens > 0),
            betas: [self.yarn_beta_fast, self.yarn_beta_slow].map(positive),
        }
    }
}

fn number(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|&value: &f32| value == 0.0 || value.is_normal()).ok_or("expected a number")
}

fn amount(text: &str) -> Result<f32, &'static str> {
    number(text).ok().filter(|&value| value >= 0.0).ok_or("expected a number that is not negative")
}
