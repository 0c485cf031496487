//! The sampling of a request that does not set its own.

use clap::Args;
use sublet_domain::{BiasTarget, LogitBias, SamplerKind, SamplingChanges, Token};

use super::values::finite;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Sampling (the model file's own values replace these defaults; a request's replace all)")]
pub struct SamplingFlags {
    /// Makes replies repeatable; -1 picks one at random [default: -1]
    #[arg(short, long, value_name = "N")]
    seed: Option<i64>,
    /// 0 always takes the likeliest token [default: 0.8]
    #[arg(long, visible_alias = "temperature", env = "LLAMA_ARG_TEMPERATURE", value_name = "X", value_parser = finite)]
    temp: Option<f32>,
    /// Keep this many tokens; 0 keeps all [default: 40]
    #[arg(long, env = "LLAMA_ARG_TOP_K", value_name = "N")]
    top_k: Option<i32>,
    /// Keep this much probability [default: 0.95]
    #[arg(long, env = "LLAMA_ARG_TOP_P", value_name = "X", value_parser = finite)]
    top_p: Option<f32>,
    /// Keep tokens with this share of the best one's probability [default: 0.05]
    #[arg(long, env = "LLAMA_ARG_MIN_P", value_name = "X", value_parser = finite)]
    min_p: Option<f32>,
    /// Keep tokens within this many standard deviations of the best [default: off]
    #[arg(long, alias = "top-nsigma", value_name = "X", value_parser = finite)]
    top_n_sigma: Option<f32>,
    /// Locally typical sampling [default: 1, off]
    #[arg(long, alias = "typical", value_name = "X", value_parser = finite)]
    typical_p: Option<f32>,
    /// The chance of dropping the likeliest tokens [default: 0]
    #[arg(long, value_name = "X", value_parser = finite)]
    xtc_probability: Option<f32>,
    /// The probability from which a token may be dropped [default: 0.1]
    #[arg(long, value_name = "X", value_parser = finite)]
    xtc_threshold: Option<f32>,
    /// How many tokens the penalties look back; -1 is all [default: 64]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(-1..))]
    repeat_last_n: Option<i32>,
    /// Divides the logit of a repeated token [default: 1]
    #[arg(long, env = "LLAMA_ARG_REPEAT_PENALTY", value_name = "X", value_parser = finite)]
    repeat_penalty: Option<f32>,
    /// Taken once from the logit of a repeated token [default: 0]
    #[arg(long, env = "LLAMA_ARG_PRESENCE_PENALTY", value_name = "X", value_parser = finite)]
    presence_penalty: Option<f32>,
    /// Taken from the logit for each repetition [default: 0]
    #[arg(long, env = "LLAMA_ARG_FREQUENCY_PENALTY", value_name = "X", value_parser = finite)]
    frequency_penalty: Option<f32>,
    /// The strength of the penalty on repeated phrases [default: 0]
    #[arg(long, value_name = "X", value_parser = finite)]
    dry_multiplier: Option<f32>,
    /// How fast that penalty grows with the phrase [default: 1.75]
    #[arg(long, value_name = "X", value_parser = finite)]
    dry_base: Option<f32>,
    /// The longest phrase that may repeat freely [default: 2]
    #[arg(long, value_name = "N")]
    dry_allowed_length: Option<i32>,
    /// How many tokens it looks back; -1 is all [default: 64]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(-1..))]
    dry_penalty_last_n: Option<i32>,
    /// A text that ends a phrase, or `none`; may be repeated
    #[arg(long, value_name = "TEXT")]
    dry_sequence_breaker: Option<Vec<String>>,
    /// How far the temperature may follow the entropy [default: 0]
    #[arg(long, value_name = "X", value_parser = finite)]
    dynatemp_range: Option<f32>,
    /// How it follows the entropy [default: 1]
    #[arg(long, value_name = "X", value_parser = finite)]
    dynatemp_exp: Option<f32>,
    /// The version of Mirostat, 1 or 2 [default: 0, off]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=2))]
    mirostat: Option<u32>,
    /// Mirostat's learning rate [default: 0.1]
    #[arg(long, value_name = "X", value_parser = finite)]
    mirostat_lr: Option<f32>,
    /// Mirostat's target entropy [default: 5]
    #[arg(long, value_name = "X", value_parser = finite)]
    mirostat_ent: Option<f32>,
    /// The probability that adaptive_p aims for [default: off]
    #[arg(long, value_name = "X", value_parser = finite)]
    adaptive_target: Option<f32>,
    /// How slowly adaptive_p forgets [default: 0.9]
    #[arg(long, value_name = "X", value_parser = finite)]
    adaptive_decay: Option<f32>,
    /// The samplers in order, such as "top_k;temperature"
    #[arg(long, value_name = "NAMES", value_parser = by_names, overrides_with = "sampler_seq")]
    samplers: Option<Order>,
    /// The same by letter, such as "kt"
    #[arg(long, alias = "sampling-seq", value_name = "LETTERS", value_parser = by_letters)]
    sampler_seq: Option<Order>,
    /// Never end a reply by an end-of-generation token
    #[arg(long)]
    ignore_eos: bool,
    /// Push a token up or down, such as 15043+1 or 15043-inf; may be repeated
    #[arg(short, long, value_name = "ID+X", value_parser = bias)]
    logit_bias: Option<Vec<LogitBias>>,
}

impl SamplingFlags {
    pub fn changes(&self) -> SamplingChanges {
        let after_none = |all: &Vec<String>| all.rsplit(|text| text == "none").next().unwrap_or_default().to_vec();
        SamplingChanges {
            seed: self.seed,
            temperature: self.temp,
            dynatemp_range: self.dynatemp_range,
            dynatemp_exponent: self.dynatemp_exp,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            top_n_sigma: self.top_n_sigma,
            typical_p: self.typical_p,
            xtc_probability: self.xtc_probability,
            xtc_threshold: self.xtc_threshold,
            min_keep: None,
            repeat_last_n: self.repeat_last_n,
            repeat_penalty: self.repeat_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            dry_multiplier: self.dry_multiplier,
            dry_base: self.dry_base,
            dry_allowed_length: self.dry_allowed_length,
            dry_penalty_last_n: self.dry_penalty_last_n,
            dry_sequence_breakers: self.dry_sequence_breaker.as_ref().map(after_none),
            mirostat: self.mirostat,
            mirostat_tau: self.mirostat_ent,
            mirostat_eta: self.mirostat_lr,
            adaptive_target: self.adaptive_target,
            adaptive_decay: self.adaptive_decay,
            samplers: self.samplers.as_ref().or(self.sampler_seq.as_ref()).map(|order| order.0.clone()),
            ignore_eos: self.ignore_eos.then_some(true),
            logit_bias: self.logit_bias.clone(),
        }
    }
}

#[derive(Clone, Debug)]
struct Order(Vec<SamplerKind>);

/// Each sampler's letter and names, the names without `_` or `-`.
const SAMPLERS: [(SamplerKind, char, &[&str]); 11] = [
    (SamplerKind::Penalties, 'e', &["penalties"]),
    (SamplerKind::Dry, 'd', &["dry"]),
    (SamplerKind::TopNSigma, 's', &["topnsigma"]),
    (SamplerKind::TopK, 'k', &["topk"]),
    (SamplerKind::TypP, 'y', &["typp", "typ", "typical", "typicalp"]),
    (SamplerKind::TopP, 'p', &["topp", "nucleus"]),
    (SamplerKind::MinP, 'm', &["minp"]),
    (SamplerKind::Xtc, 'x', &["xtc"]),
    (SamplerKind::Temperature, 't', &["temperature", "temp"]),
    (SamplerKind::AdaptiveP, 'a', &["adaptivep"]),
    (SamplerKind::Infill, 'i', &["infill"]),
];

fn by_names(text: &str) -> Result<Order, String> {
    let kind = |name: &str| {
        let plain = name.to_ascii_lowercase().replace(['_', '-'], "");
        let found = SAMPLERS.iter().find(|(_, _, names)| names.contains(&plain.as_str()));
        found.map(|(kind, ..)| *kind).ok_or_else(|| format!("no sampler is called {name:?}"))
    };
    text.split(';').map(str::trim).filter(|name| !name.is_empty()).map(kind).collect::<Result<_, _>>().map(Order)
}

fn by_letters(text: &str) -> Result<Order, String> {
    let kind = |letter| {
        let found = SAMPLERS.iter().find(|(_, known, _)| *known == letter);
        found.map(|(kind, ..)| *kind).ok_or_else(|| format!("no sampler has the letter {letter:?}"))
    };
    text.chars().map(kind).collect::<Result<_, _>>().map(Order)
}

fn bias(text: &str) -> Result<LogitBias, String> {
    let parsed = text.find(['+', '-']).and_then(|sign| {
        let (token, bias) = (text[..sign].parse().ok()?, text[sign..].parse::<f32>().ok()?);
        (!bias.is_nan())
            .then(|| LogitBias { target: BiasTarget::Token(Token(token)), bias: bias.clamp(f32::MIN, f32::MAX) })
    });
    parsed.ok_or_else(|| "expected a token id, a sign and a number".to_owned())
}
