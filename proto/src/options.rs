//! How a request wants its reply made.

use std::time::Duration;

use serde_json::Value;
use sublet_domain::{
    AdapterScale, BiasTarget, Constraint, DrafterKind, Error, LogitBias, Options, SamplerKind, SamplingChanges, Token,
    TokenCount,
};

use crate::scalar::{each, json};
use crate::v1::{self, logit_bias, options};

/// `stream` is not among the options on the wire: the method decides it.
impl From<Options> for v1::Options {
    fn from(options: Options) -> Self {
        Self {
            max_tokens: options.max_tokens.map(|count| count.0),
            sampling: Some(options.sampling.into()),
            time_limit_ms: options.time_limit.map(|limit| u32::try_from(limit.as_millis()).unwrap_or(u32::MAX)),
            least_indent: options.least_indent,
            stop: options.stop,
            constraint: options.constraint.map(|constraint| match constraint {
                Constraint::JsonSchema(schema) => options::Constraint::JsonSchema(schema.to_string()),
                Constraint::Grammar(grammar) => options::Constraint::Grammar(grammar),
            }),
            logprobs: options.logprobs,
            post_sampling_probs: options.post_sampling_probs,
            cache_prompt: options.cache_prompt,
            slot: options.slot,
            report_progress: options.report_progress,
            max_draft: options.max_draft,
            video_fps: options.video_fps,
            video_max_tokens: options.video_max_tokens.map(|count| count.0),
            drafters: options
                .drafters
                .map(|kinds| v1::Strings { items: kinds.iter().map(|kind| kind.name().into()).collect() }),
            adapters: options
                .adapters
                .into_iter()
                .map(|AdapterScale { id, scale }| v1::AdapterScale { id, scale })
                .collect(),
            model: options.model,
        }
    }
}

impl TryFrom<v1::Options> for Options {
    type Error = Error;

    fn try_from(options: v1::Options) -> Result<Self, Error> {
        let adapter = |v1::AdapterScale { id, scale }| AdapterScale { id, scale };
        Ok(Self {
            sampling: options.sampling.unwrap_or_default().try_into()?,
            max_tokens: options.max_tokens.map(TokenCount),
            time_limit: options.time_limit_ms.map(|ms| Duration::from_millis(ms.into())),
            least_indent: options.least_indent,
            stop: options.stop,
            constraint: match options.constraint {
                Some(options::Constraint::JsonSchema(schema)) => {
                    Some(Constraint::JsonSchema(json(&schema, "options.json_schema")?))
                }
                Some(options::Constraint::Grammar(grammar)) => Some(Constraint::Grammar(grammar)),
                None => None,
            },
            logprobs: options.logprobs,
            post_sampling_probs: options.post_sampling_probs,
            cache_prompt: options.cache_prompt,
            slot: options.slot,
            stream: false,
            video_fps: options.video_fps,
            video_max_tokens: options.video_max_tokens.map(TokenCount),
            report_progress: options.report_progress,
            max_draft: options.max_draft,
            drafters: options
                .drafters
                .map(|names| DrafterKind::list(names.items.iter().map(String::as_str)))
                .transpose()?,
            adapters: options.adapters.into_iter().map(adapter).collect(),
            model: options.model,
        })
    }
}

/// Both conversions, from one list of the fields that have the same type on either side.
macro_rules! sampling {
    (whole: $($whole:ident)*; real: $($real:ident)*;) => {
        impl From<SamplingChanges> for v1::Sampling {
            fn from(changes: SamplingChanges) -> Self {
                Self {
                    $($whole: changes.$whole,)*
                    $($real: changes.$real,)*
                    dry_sequence_breakers: changes.dry_sequence_breakers.map(|items| v1::Strings { items }),
                    samplers: changes.samplers.map(|kinds| v1::Strings { items: kinds.iter().map(name_of).collect() }),
                    logit_bias: changes.logit_bias.map(|biases| v1::LogitBiases { items: each(biases) }),
                }
            }
        }

        impl TryFrom<v1::Sampling> for SamplingChanges {
            type Error = Error;

            fn try_from(wire: v1::Sampling) -> Result<Self, Error> {
                let samplers = wire.samplers.map(|names| names.items.into_iter().map(sampler_named).collect());
                let biases = wire.logit_bias.map(|biases| biases.items.into_iter().map(LogitBias::try_from).collect());
                Ok(Self {
                    $($whole: wire.$whole,)*
                    $($real: wire.$real.map(|value| finite(value, stringify!($real))).transpose()?,)*
                    dry_sequence_breakers: wire.dry_sequence_breakers.map(|breakers| breakers.items),
                    samplers: samplers.transpose()?,
                    logit_bias: biases.transpose()?,
                })
            }
        }
    };
}

sampling! {
    whole: seed top_k min_keep repeat_last_n dry_allowed_length dry_penalty_last_n mirostat ignore_eos;
    real: temperature dynatemp_range dynatemp_exponent top_p min_p top_n_sigma typical_p xtc_probability xtc_threshold
        repeat_penalty presence_penalty frequency_penalty dry_multiplier dry_base mirostat_tau mirostat_eta
        adaptive_target adaptive_decay;
}

fn finite(value: f32, field: &str) -> Result<f32, Error> {
    if value.is_finite() { Ok(value) } else { Err(Error::Invalid(format!("{field} must be a finite number"))) }
}

fn name_of(kind: &SamplerKind) -> String {
    serde_json::json!(kind).as_str().unwrap_or_default().to_owned()
}

fn sampler_named(name: String) -> Result<SamplerKind, Error> {
    serde_json::from_value(Value::String(name)).map_err(|error| Error::Invalid(format!("samplers: {error}")))
}

impl From<LogitBias> for v1::LogitBias {
    fn from(bias: LogitBias) -> Self {
        let target = match bias.target {
            BiasTarget::Token(token) => logit_bias::Target::Token(token.0),
            BiasTarget::Text(text) => logit_bias::Target::Text(text),
        };
        Self { target: Some(target), bias: bias.bias }
    }
}

impl TryFrom<v1::LogitBias> for LogitBias {
    type Error = Error;

    fn try_from(bias: v1::LogitBias) -> Result<Self, Error> {
        let target = match bias.target {
            Some(logit_bias::Target::Token(token)) => BiasTarget::Token(Token(token)),
            Some(logit_bias::Target::Text(text)) => BiasTarget::Text(text),
            None => return Err(Error::Invalid("each logit_bias needs a token or a text".into())),
        };
        Ok(Self { target, bias: finite(bias.bias.clamp(f32::MIN, f32::MAX), "logit_bias")? })
    }
}
