//! What replies say about themselves in several dialects: ids, timings, progress and probabilities.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Value, json};
use sublet_domain::{ChosenToken, Options, Progress, ScoredToken, Timings};

/// Names this build, as `system_fingerprint` and `build_info`, in llama-server's form `bBUILD-SOURCE`.
pub const BUILD: &str = concat!("b", env!("CARGO_PKG_VERSION"), "-sublet");

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{}", Alphanumeric.sample_string(&mut rand::rng(), 32))
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}

/// llama-server's `timings`, with the cost of pictures if any was encoded.
pub fn timings(timings: &Timings) -> Value {
    let ratio = |above: f64, below: f64| if below > 0.0 { above / below } else { 0.0 };
    let (read, prompt_ms) = (f64::from(timings.read.0), milliseconds(timings.prompt_time));
    // The first token comes out of reading the prompt, and its time is counted there.
    let (steps, predicted_ms) =
        (f64::from(timings.generated.0.saturating_sub(1)), milliseconds(timings.generation_time));
    let mut all = json!({
        "cache_n": timings.cached,
        "prompt_n": timings.read,
        "prompt_ms": prompt_ms,
        "prompt_per_token_ms": ratio(prompt_ms, read),
        "prompt_per_second": ratio(1e3 * read, prompt_ms),
        "predicted_n": timings.generated,
        "predicted_ms": predicted_ms,
        "predicted_per_token_ms": ratio(predicted_ms, steps),
        "predicted_per_second": ratio(1e3 * steps, predicted_ms),
    });
    if timings.drafted.0 > 0 {
        all["draft_n"] = json!(timings.drafted);
        all["draft_n_accepted"] = json!(timings.drafts_accepted);
    }
    if let Some(cost) = timings.encode {
        all["encode_ms"] = milliseconds(cost.encode).into();
        all["lease_wait_ms"] = milliseconds(cost.lease_wait).into();
        all["lease_in_ms"] = milliseconds(cost.lease_in).into();
        all["lease_out_ms"] = milliseconds(cost.lease_out).into();
    }
    all
}

/// llama-server's `prompt_progress`.
pub fn progress(progress: &Progress) -> Value {
    let time_ms = progress.elapsed.as_millis() as u64;
    json!({ "total": progress.total, "cache": progress.cached, "processed": progress.processed, "time_ms": time_ms })
}

/// How a request wants its tokens scored.
#[derive(Clone, Copy, Debug)]
pub enum Scores {
    Off,
    Logprobs,
    /// Plain probabilities, as llama-server gives with `post_sampling_probs`.
    Probabilities,
}

impl Scores {
    pub fn of(options: &Options) -> Self {
        match options.logprobs {
            None => Self::Off,
            Some(_) if options.post_sampling_probs => Self::Probabilities,
            Some(_) => Self::Logprobs,
        }
    }

    /// One entry for each token, if they were asked for and there are any.
    pub fn list(self, tokens: &[ChosenToken]) -> Option<Value> {
        let (score, top, scale): (_, _, fn(f32) -> f32) = match self {
            Self::Off => return None,
            // JSON has no minus infinity.
            Self::Logprobs => ("logprob", "top_logprobs", |logprob| logprob.max(f32::MIN)),
            Self::Probabilities => ("prob", "top_probs", f32::exp),
        };
        let scored = |token: &ScoredToken| {
            let text = String::from_utf8_lossy(&token.bytes);
            json!({ "id": token.token, "token": text, "bytes": token.bytes, score: scale(token.logprob) })
        };
        let entries = tokens.iter().map(|token| {
            let mut entry = scored(&token.chosen);
            entry[top] = token.alternatives.iter().map(scored).collect();
            entry
        });
        (!tokens.is_empty()).then(|| entries.collect())
    }
}
