//! A streamed chat completion.

use serde::Serialize;
use serde_json::{Value, json};
use sublet_domain::{Delta, Event, ToolCallDelta};

use super::{Envelope, Form, Head, Usage, finish_reason};
use crate::http::report;
use crate::http::sse::{Narrator, Sse};

pub(super) struct ChatChunks {
    head: Head,
    form: Form,
    usage: Usage,
    /// Whether each choice has had its role. That waits for its first token, which clients time.
    begun: Vec<bool>,
}

#[derive(Serialize)]
struct Choice<D> {
    index: usize,
    delta: D,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<Value>,
    finish_reason: Option<&'static str>,
}

/// Borrows its texts, since there is one for nearly every token.
#[derive(Default, Serialize)]
struct Growth<'a> {
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
}

impl<D> Choice<D> {
    fn new(index: usize, delta: D) -> Self {
        Self { index, delta, logprobs: None, finish_reason: None }
    }
}

impl ChatChunks {
    pub fn new(head: Head, form: Form) -> Self {
        Self { head, form, usage: Usage::default(), begun: vec![false; form.choices] }
    }

    fn role(&mut self, index: usize, prompt_progress: Option<Value>, out: &mut Sse) {
        if !std::mem::replace(&mut self.begun[index], true) || prompt_progress.is_some() {
            let choice = Choice::new(index, json!({ "role": "assistant", "content": null }));
            out.data(&Envelope { prompt_progress, ..self.head.with(&[choice]) });
        }
    }

    fn delta(&self, index: usize, delta: &Delta, out: &mut Sse) {
        let tool_calls: Vec<_> = delta.tool_calls.iter().map(tool_call).collect();
        let logprobs = self.form.logprobs(&delta.tokens);
        if delta.reasoning.is_empty() && delta.content.is_empty() && tool_calls.is_empty() && logprobs.is_none() {
            return;
        }
        let growth = Growth { reasoning_content: &delta.reasoning, content: &delta.content, tool_calls };
        let timings = self.form.timings_per_token.then(|| report::timings(&delta.timings));
        out.data(&Envelope { timings, ..self.head.with(&[Choice { logprobs, ..Choice::new(index, growth) }]) });
    }
}

impl Narrator for ChatChunks {
    fn event(&mut self, index: usize, event: Event, out: &mut Sse) {
        match event {
            Event::Accepted { .. } => {}
            Event::Progress(progress) => self.role(index, Some(report::progress(&progress)), out),
            Event::Delta(delta) => {
                self.role(index, None, out);
                self.delta(index, &delta, out);
            }
            Event::Done(summary) => {
                self.role(index, None, out);
                self.usage.add(index, &self.form, &summary);
                let finish_reason = Some(finish_reason(&summary.finish));
                let choice = Choice { finish_reason, ..Choice::new(index, Growth::default()) };
                out.data(&Envelope { timings: Some(report::timings(&summary.timings)), ..self.head.with(&[choice]) });
            }
        }
    }

    fn end(&mut self, out: &mut Sse) {
        if self.form.include_usage {
            out.data(&self.usage.close(self.head.with::<Value>(&[])));
        }
        out.done();
    }
}

fn tool_call(call: &ToolCallDelta) -> Value {
    if call.name.is_empty() {
        return json!({ "index": call.index, "function": { "arguments": call.arguments } });
    }
    let function = json!({ "name": call.name, "arguments": call.arguments });
    json!({ "index": call.index, "id": call.id, "type": "function", "function": function })
}
