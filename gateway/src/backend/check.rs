//! The checks on a request that every dialect shares.

use std::collections::HashSet;
use std::fmt::Display;
use std::ops::RangeInclusive;

use sublet_domain::{Chat, Error, Input, Request, SamplingChanges, ToolChoice, VideoSampling};

use crate::limits;

/// Refuses what no model could answer, and brings sampling settings into range as llama-server does.
pub fn check<M>(request: &mut Request<M>) -> Result<(), Error> {
    if let Input::Chat(chat) = &request.input {
        check_chat(chat)?;
    }
    within(request.options.logprobs, 0..=limits::ALTERNATIVES, "the number of top logprobs")?;
    within(request.options.video_fps, 0.0..=limits::VIDEO_FPS, "video_fps")?;
    within(request.options.video_max_tokens.map(|count| count.0), 1..=VideoSampling::MOST_TOKENS, "video_max_tokens")?;
    for adapter in &request.options.adapters {
        within(Some(adapter.scale), -limits::ADAPTER_SCALE..=limits::ADAPTER_SCALE, "an adapter's scale")?;
    }
    request.options.stop.retain(|stop| !stop.is_empty());
    check_sampling(&mut request.options.sampling)
}

fn check_chat(chat: &Chat) -> Result<(), Error> {
    let names: HashSet<_> = chat.tools.iter().map(|tool| &tool.name).collect();
    if let Some(name) = chat.allowed_tools.iter().find(|name| !names.contains(name)) {
        return Err(Error::Invalid(format!("allowed_tools names {name:?}, which is not among the tools")));
    }
    let refusal = match &chat.tool_choice {
        _ if chat.messages.is_empty() => "messages must not be empty".to_owned(),
        _ if chat.add_generation_prompt == Some(true) && chat.continue_final_message == Some(true) => {
            "add_generation_prompt and continue_final_message cannot both be true".to_owned()
        }
        ToolChoice::Required if chat.tools.is_empty() => {
            "tool_choice requires a call, but there are no tools".to_owned()
        }
        ToolChoice::Named(name) if chat.tools.iter().all(|tool| tool.name != *name) => {
            format!("tool_choice names {name:?}, which is not among the tools")
        }
        _ => match chat.tools.iter().position(|tool| tool.name.is_empty()) {
            Some(index) => format!("tools[{index}] has no name"),
            None => return Ok(()),
        },
    };
    Err(Error::Invalid(refusal))
}

fn check_sampling(sampling: &mut SamplingChanges) -> Result<(), Error> {
    within(sampling.repeat_last_n, -1..=i32::MAX, "repeat_last_n")?;
    within(sampling.dry_penalty_last_n, -1..=i32::MAX, "dry_penalty_last_n")?;
    within(sampling.dry_allowed_length, 0..=i32::MAX, "dry_allowed_length")?;
    within(sampling.adaptive_decay, 0.0..=0.99, "adaptive_decay")?;
    within(sampling.mirostat, 0..=2, "mirostat")?;
    let shares = [&mut sampling.top_p, &mut sampling.min_p, &mut sampling.xtc_probability, &mut sampling.xtc_threshold];
    for share in shares.into_iter().flatten() {
        *share = share.clamp(0.0, 1.0);
    }
    sampling.adaptive_target = sampling.adaptive_target.map(|target| target.min(1.0));
    sampling.dry_base = sampling.dry_base.filter(|&base| base >= 1.0);
    // llama.cpp's seed is unsigned, and its clients send this for "random".
    sampling.seed = sampling.seed.map(|seed| if seed == i64::from(u32::MAX) { -1 } else { seed });
    Ok(())
}

fn within<T: PartialOrd + Display>(value: Option<T>, range: RangeInclusive<T>, name: &str) -> Result<(), Error> {
    match value {
        Some(value) if !range.contains(&value) => {
            Err(Error::Invalid(format!("{name} must be from {} to {}, not {value}", range.start(), range.end())))
        }
        _ => Ok(()),
    }
}
