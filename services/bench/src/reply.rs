//! What a streamed reply showed: when its tokens came, and the server's counts.

use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

const LONGEST_REASON: usize = 400;

/// Why a measure has no figure.
#[derive(Clone, Debug, PartialEq, Serialize, thiserror::Error)]
#[serde(tag = "status", content = "reason", rename_all = "lowercase")]
pub enum Miss {
    /// The server said no, in these words.
    #[error("refused: {0}")]
    Refused(String),
    /// The connection broke, or the reply cannot be timed.
    #[error("failed: {0}")]
    Failed(String),
}

impl Miss {
    pub fn failed(reason: &str) -> Self {
        Self::Failed(reason.to_owned())
    }
}

/// Token counts from `usage` and `timings`, of one request or summed over several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Counts {
    pub prompt_tokens: u64,
    pub cached_tokens: Option<u64>,
    pub completion_tokens: u64,
    pub drafted_tokens: Option<u64>,
    pub accepted_tokens: Option<u64>,
}

impl Counts {
    pub fn plus(self, other: Self) -> Self {
        let add = |a: Option<u64>, b: Option<u64>| a.into_iter().chain(b).reduce(u64::saturating_add);
        Self {
            prompt_tokens: self.prompt_tokens.saturating_add(other.prompt_tokens),
            cached_tokens: add(self.cached_tokens, other.cached_tokens),
            completion_tokens: self.completion_tokens.saturating_add(other.completion_tokens),
            drafted_tokens: add(self.drafted_tokens, other.drafted_tokens),
            accepted_tokens: add(self.accepted_tokens, other.accepted_tokens),
        }
    }

    /// The share of drafted tokens that were kept.
    pub fn acceptance(self) -> Option<f64> {
        let drafted = self.drafted_tokens.filter(|&drafted| drafted > 0)?;
        Some(self.accepted_tokens? as f64 / drafted as f64)
    }
}

/// Times count from the sending of the request.
#[derive(Debug, Default)]
pub struct Reply {
    /// When each chunk with output came.
    pub arrivals: Vec<Duration>,
    pub finished: Option<Duration>,
    pub counts: Counts,
}

impl Reply {
    /// Takes in one event's data.
    pub fn record(&mut self, data: &[u8], at: Duration) -> Result<(), Miss> {
        if matches!(data.trim_ascii(), b"" | b"[DONE]") {
            return Ok(());
        }
        let chunk: Value = serde_json::from_slice(data)
            .map_err(|cause| Miss::Failed(format!("the server sent an event that is not JSON: {cause}")))?;
        if !chunk["error"].is_null() {
            return Err(Miss::Refused(reason(data)));
        }
        let choice = &chunk["choices"][0];
        if has_output(&choice["delta"]) {
            self.arrivals.push(at);
        }
        if choice["finish_reason"].is_string() {
            self.finished.get_or_insert(at);
        }
        let (usage, timings, counts) = (&chunk["usage"], &chunk["timings"], &mut self.counts);
        counts.prompt_tokens = usage["prompt_tokens"].as_u64().unwrap_or(counts.prompt_tokens);
        counts.completion_tokens = usage["completion_tokens"].as_u64().unwrap_or(counts.completion_tokens);
        let cached = usage["prompt_tokens_details"]["cached_tokens"].as_u64().or(timings["cache_n"].as_u64());
        counts.cached_tokens = cached.or(counts.cached_tokens);
        counts.drafted_tokens = timings["draft_n"].as_u64().or(counts.drafted_tokens);
        counts.accepted_tokens = timings["draft_n_accepted"].as_u64().or(counts.accepted_tokens);
        Ok(())
    }

    /// The wait for the first token. A lone token may have no text, and then the finish stands for it.
    pub fn first_token(&self) -> Option<Duration> {
        self.arrivals.first().copied().or(self.finished)
    }

    /// The tokens after the first, and the time that they took. None if all came at once.
    pub fn decoding(&self) -> Option<(u64, Duration)> {
        let span = *self.arrivals.last()? - *self.arrivals.first()?;
        (!span.is_zero()).then(|| (self.counts.completion_tokens.saturating_sub(1), span))
    }

    /// The longest wait between chunks, from the one with this index on.
    pub fn longest_gap(&self, from: usize) -> Option<Duration> {
        self.arrivals.get(from..)?.windows(2).map(|pair| pair[1] - pair[0]).max()
    }
}

/// The opening chunk, with only the role, may be sent before the prompt is read.
fn has_output(delta: &Value) -> bool {
    let has_text = |field: &&str| delta[field].as_str().is_some_and(|text| !text.is_empty());
    ["content", "reasoning_content", "reasoning"].iter().any(has_text) || delta["tool_calls"][0].is_object()
}

/// The message in an error body, as one short line that is safe on a terminal.
pub fn reason(body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let places = [&json["error"]["message"], &json["error"], &json["message"], &json["detail"]];
    let text = places.into_iter().find_map(Value::as_str).map_or_else(|| String::from_utf8_lossy(body), Into::into);
    text.trim().chars().map(|each| if each.is_control() { ' ' } else { each }).take(LONGEST_REASON).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn reply<const N: usize>(chunks: [(u32, Value); N]) -> Result<Reply, Miss> {
        let mut reply = Reply::default();
        chunks.into_iter().try_for_each(|(at, chunk)| reply.record(chunk.to_string().as_bytes(), at * MS))?;
        Ok(reply)
    }

    fn delta(delta: Value) -> Value {
        json!({"choices": [{"delta": delta, "finish_reason": null}]})
    }

    fn finish() -> Value {
        json!({"choices": [{"delta": {}, "finish_reason": "length"}]})
    }

    #[test]
    fn only_chunks_with_output_are_timed_and_usage_counts_the_tokens() {
        let usage = json!({"prompt_tokens": 20, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 3}});
        let reply = reply([
            (1, delta(json!({"role": "assistant", "content": ""}))),
            (50, delta(json!({"reasoning_content": "a"}))),
            (80, delta(json!({"content": "b c d"}))),
            (90, delta(json!({"tool_calls": [{"index": 0}]}))),
            (200, finish()),
            (300, json!({"choices": [], "usage": usage, "timings": {"draft_n": 8, "draft_n_accepted": 6}})),
        ])
        .unwrap();
        assert_eq!(reply.first_token(), Some(50 * MS));
        assert_eq!(reply.decoding(), Some((8, 40 * MS)));
        assert_eq!([0, 1, 2].map(|from| reply.longest_gap(from)), [Some(30 * MS), Some(10 * MS), None]);
        assert_eq!((reply.counts.prompt_tokens, reply.counts.cached_tokens), (20, Some(3)));
        assert_eq!(reply.counts.plus(Counts::default()).acceptance(), Some(0.75));
    }

    #[test]
    fn a_token_without_text_has_a_wait_but_no_rate() {
        let reply = reply([(7, finish())]).unwrap();
        assert_eq!((reply.first_token(), reply.decoding(), reply.counts.acceptance()), (Some(7 * MS), None, None));
    }

    #[test]
    fn an_error_in_the_stream_is_a_refusal_without_control_characters() {
        let refusal = reply([(1, json!({"error": {"message": "context\nfull\u{1b}[2J"}}))]).unwrap_err();
        assert_eq!(refusal, Miss::Refused("context full [2J".into()));
    }
}
