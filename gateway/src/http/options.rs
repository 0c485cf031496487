//! llama-server's generation fields, which every dialect takes beside its own.

use std::time::Duration;

use serde_json::{Map, Value, json};
use sublet_domain::{
    AdapterScale, BiasTarget, Chat, Constraint, DrafterKind, Error, LogitBias, Options, Reasoning, ReasoningFormat,
    SamplerKind, SamplingChanges, Token, TokenCount,
};

use super::field::Field;
use crate::limits;

/// All but `logprobs`, whose meaning differs between dialects.
pub fn options(body: &Field) -> Result<Options, Error> {
    let length = body.first_of(&["n_predict", "max_completion_tokens", "max_output_tokens", "max_tokens"])?;
    let stop = body.first_of(&["stop", "stop_sequences"])?;
    let stream = body.or_default("stream")?;
    let (sampling, constraint) = (sampling(body)?, constraint(body)?);
    if sampling.ignore_eos == Some(true) && constraint.is_some() {
        return Err(Error::Invalid("ignore_eos cannot be used with a grammar or a schema, which must end".into()));
    }
    let time_limit = body.get::<Option<i64>>("t_max_predict_ms")?.filter(|&ms| ms > 0);
    Ok(Options {
        sampling,
        time_limit: time_limit.map(|ms| Duration::from_millis(ms.unsigned_abs().min(u32::MAX.into()))),
        least_indent: body.or_default::<i32>("n_indent")?.max(0).unsigned_abs(),
        max_tokens: unless_minus_one(&length)?.map(TokenCount),
        stop: match stop.value {
            Value::Null => Vec::new(),
            Value::String(one) => vec![one.clone()],
            Value::Array(_) => stop.read()?,
            _ => return Err(stop.expected("a string or an array of strings")),
        },
        constraint,
        logprobs: body.get::<Option<u32>>("n_probs")?.filter(|&alternatives| alternatives > 0),
        post_sampling_probs: body.or_default("post_sampling_probs")?,
        cache_prompt: body.get("cache_prompt")?,
        slot: unless_minus_one(&body.at("id_slot")?)?,
        stream,
        report_progress: body.or_default::<bool>("return_progress")? && stream,
        max_draft: body.get("speculative.n_max")?,
        drafters: drafters(&body.at("speculative.type")?)?,
        video_fps: video_fps(body)?,
        video_max_tokens: body.get::<Option<u32>>("video_max_tokens")?.map(TokenCount),
        ..adapters(body)?
    })
}

/// The fields that choose LoRA adapters, and no other.
pub fn adapters(body: &Field) -> Result<Options, Error> {
    let adapter = |item: Field| Ok(AdapterScale { id: item.get("id")?, scale: item.or_default("scale")? });
    Ok(Options {
        adapters: body.at("lora")?.items()?.map(adapter).collect::<Result<_, Error>>()?,
        model: body.or_default("model")?,
        ..Options::default()
    })
}

/// Qwen's model cards give it under vLLM's name.
fn video_fps(body: &Field) -> Result<Option<f64>, Error> {
    let own = body.at("video_fps")?;
    let field = if own.is_missing() { body.at("mm_processor_kwargs")?.at("fps")? } else { own };
    field.read::<Option<f32>>().map(|_| field.value.as_f64())
}

fn drafters(field: &Field) -> Result<Option<Vec<DrafterKind>>, Error> {
    let names = match field.value {
        Value::Null => return Ok(None),
        Value::String(names) => names.split(',').collect(),
        Value::Array(_) => field.read::<Vec<&str>>()?,
        _ => return Err(field.expected("a string or an array of strings")),
    };
    DrafterKind::list(names).map(Some).map_err(|error| field.refusal(format_args!("is wrong: {error}")))
}

/// How many replies each of `prompts` prompts gets.
pub fn choices(body: &Field, prompts: usize) -> Result<usize, Error> {
    let field = body.first_of(&["n_cmpl", "n"])?;
    match field.read::<Option<u32>>()?.unwrap_or(1) as usize {
        0 => Err(field.expected("at least 1")),
        choices if choices * prompts <= limits::REPLIES => Ok(choices),
        choices => {
            let (replies, limit) = (choices * prompts, limits::REPLIES);
            Err(Error::Invalid(format!("the request asks for {replies} replies, and the limit is {limit}")))
        }
    }
}

/// A chat with the template's settings, and no messages or tools yet.
pub fn chat_settings(body: &Field) -> Result<Chat, Error> {
    let variables = body.at("chat_template_kwargs")?;
    let format = body.at("reasoning_format")?;
    let continuation = body.at("continue_final_message")?;
    let mut reasoning = Reasoning {
        enabled: variables.get("enable_thinking")?,
        effort: None,
        // Minus one leaves the budget to the server's flag.
        budget: body
            .first_of(&["reasoning_budget_tokens", "thinking_budget_tokens"])?
            .read::<Option<_>>()?
            .filter(|&n| n != -1),
        format: match format.read()? {
            None => None,
            Some("auto" | "deepseek") => Some(ReasoningFormat::Separate),
            Some("none") => Some(ReasoningFormat::Inline),
            Some("deepseek-legacy") => Some(ReasoningFormat::Legacy),
            Some(_) => return Err(format.expected("auto, none, deepseek or deepseek-legacy")),
        },
    };
    set_effort(&mut reasoning, &body.at("reasoning_effort")?)?;
    Ok(Chat {
        template_variables: variables.read::<Option<_>>()?.unwrap_or_default(),
        reasoning,
        parallel_tool_calls: body.get("parallel_tool_calls")?,
        add_generation_prompt: body.get("add_generation_prompt")?,
        continue_final_message: match continuation.value.as_str() {
            Some("content" | "reasoning_content") => Some(true),
            _ => continuation.read()?,
        },
        ..Chat::default()
    })
}

pub fn set_effort(reasoning: &mut Reasoning, effort: &Field) -> Result<(), Error> {
    match effort.read()? {
        None | Some("") => {}
        Some("none") => reasoning.enabled = Some(false),
        Some(level) => reasoning.effort = Some(level.to_owned()),
    }
    Ok(())
}

/// OpenAI's `response_format`, or the same object with its `json_schema` flattened into it.
pub fn format(format: &Field) -> Result<Option<Constraint>, Error> {
    let kind = format.at("type")?;
    let wrapper = format.at("json_schema")?;
    match kind.read()? {
        None | Some("text") => Ok(None),
        Some("json_schema") if !wrapper.is_missing() => schema(&wrapper.at("schema")?).map(Some),
        Some("json_schema" | "json_object") => schema(&format.at("schema")?).map(Some),
        Some(_) => Err(kind.expected("text, json_object or json_schema")),
    }
}

/// No schema, or an empty one, means any object.
fn schema(field: &Field) -> Result<Constraint, Error> {
    let schema = field.read::<Option<Map<_, _>>>()?.filter(|schema| !schema.is_empty());
    Ok(Constraint::JsonSchema(schema.map_or_else(|| json!({ "type": "object" }), Value::Object)))
}

fn constraint(body: &Field) -> Result<Option<Constraint>, Error> {
    let (bare, wrapped) = (body.at("json_schema")?, body.at("response_format")?);
    let names_schema = !wrapped.first_of(&["json_schema", "schema"])?.is_missing();
    let json = match format(&wrapped)? {
        Some(constraint) if names_schema || bare.is_missing() => Some(constraint),
        _ if bare.is_missing() => None,
        _ => Some(schema(&bare)?),
    };
    match (json, body.or_default("grammar")?) {
        (json, "") => Ok(json),
        (None, grammar) => Ok(Some(Constraint::Grammar(grammar.to_owned()))),
        (Some(_), _) => {
            Err(Error::Invalid("grammar cannot be used together with json_schema or response_format".into()))
        }
    }
}

fn unless_minus_one(field: &Field) -> Result<Option<u32>, Error> {
    match field.read::<Option<i64>>()? {
        None | Some(-1) => Ok(None),
        Some(count @ 0..) => Ok(Some(u32::try_from(count).unwrap_or(u32::MAX))),
        Some(_) => Err(field.expected("-1 or more")),
    }
}

fn sampling(body: &Field) -> Result<SamplingChanges, Error> {
    macro_rules! by_name {
        ($($name:ident)*) => {
            SamplingChanges {
                $($name: body.get(stringify!($name))?,)*
                samplers: samplers(&body.at("samplers")?)?,
                logit_bias: logit_bias(&body.at("logit_bias")?)?,
            }
        };
    }
    Ok(by_name!(
        seed temperature dynatemp_range dynatemp_exponent top_k top_p min_p top_n_sigma typical_p xtc_probability
        xtc_threshold min_keep repeat_last_n repeat_penalty presence_penalty frequency_penalty dry_multiplier dry_base
        dry_allowed_length dry_penalty_last_n dry_sequence_breakers mirostat mirostat_tau mirostat_eta adaptive_target
        adaptive_decay ignore_eos
    ))
}

/// Each sampler's letter and names, in lower case without `_` and `-`.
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

/// Unknown samplers are left out, as in llama-server: front ends still list ones that llama.cpp has dropped.
fn samplers(field: &Field) -> Result<Option<Vec<SamplerKind>>, Error> {
    let by_letter = |letter| SAMPLERS.iter().find(|known| known.1 == letter).map(|known| known.0);
    let by_name = |name: &str| {
        let name = name.to_ascii_lowercase().replace(['_', '-'], "");
        SAMPLERS.iter().find(|known| known.2.contains(&name.as_str())).map(|known| known.0)
    };
    Ok(match field.value {
        Value::String(letters) => Some(letters.chars().filter_map(by_letter).collect()),
        _ => field.read::<Option<Vec<&str>>>()?.map(|names| names.into_iter().filter_map(by_name).collect()),
    })
}

/// OpenAI's map from ids to biases, or llama-server's list of pairs. Either may name a text instead of an id.
fn logit_bias(field: &Field) -> Result<Option<Vec<LogitBias>>, Error> {
    let entry = |target, bias: &Field| {
        let bias = if *bias.value == false { f32::MIN } else { bias.read()? };
        Ok(LogitBias { target, bias })
    };
    let member = |key: &String| {
        let target = key.parse().map_or_else(|_| BiasTarget::Text(key.clone()), |id| BiasTarget::Token(Token(id)));
        entry(target, &field.at(key)?)
    };
    let pair = |pair: Field| match &pair.read::<Vec<Field>>()?[..] {
        [text, bias] if text.value.is_string() => entry(BiasTarget::Text(text.read()?), bias),
        [id, bias] => entry(BiasTarget::Token(Token(id.read()?)), bias),
        _ => Err(pair.refusal("must be a pair of a token and a bias")),
    };
    match field.value {
        Value::Null => Ok(None),
        Value::Object(members) => members.keys().map(member).collect::<Result<_, _>>().map(Some),
        Value::Array(_) => field.items()?.map(pair).collect::<Result<_, _>>().map(Some),
        _ => Err(field.expected("an object or an array of pairs")),
    }
}
