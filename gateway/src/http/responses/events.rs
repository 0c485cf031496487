//! A streamed response.

use serde_json::{Value, json};
use sublet_domain::{Error, Event, Finish, Summary};

use super::call::Keeper;
use super::output::{Outline, part};
use crate::http::blocks::{Block, Blocks, Kind, Listener};
use crate::http::error::ApiError;
use crate::http::report;
use crate::http::sse::{Narrator, Sse};
use crate::http::tools::Style;

pub struct Events {
    outline: Outline,
    blocks: Blocks,
    sent: u64,
    timings_per_token: bool,
    keeper: Option<Keeper>,
}

/// Numbers and writes events.
struct Writer<'a> {
    outline: &'a Outline,
    sent: &'a mut u64,
    out: &'a mut Sse,
    /// Added to each event that carries more text.
    timings: Option<Value>,
}

impl Events {
    pub fn new(outline: Outline, timings_per_token: bool, keeper: Option<Keeper>) -> Self {
        Self { outline, blocks: Blocks::default(), sent: 0, timings_per_token, keeper }
    }

    fn split<'a>(&'a mut self, out: &'a mut Sse) -> (&'a mut Blocks, Writer<'a>) {
        (&mut self.blocks, Writer { outline: &self.outline, sent: &mut self.sent, out, timings: None })
    }
}

impl Narrator for Events {
    fn begin(&mut self, out: &mut Sse) {
        let (_, mut writer) = self.split(out);
        for name in ["created", "in_progress"] {
            writer.send(name, json!({ "response": writer.outline.with_status("in_progress") }));
        }
    }

    fn event(&mut self, _: usize, event: Event, out: &mut Sse) {
        let timings_per_token = self.timings_per_token;
        let keeper = self.keeper.take_if(|_| matches!(event, Event::Done(_)));
        let (blocks, mut writer) = self.split(out);
        match event {
            Event::Accepted { .. } => {}
            Event::Progress(progress) => {
                let (response, progress) = (writer.outline.with_status("in_progress"), report::progress(&progress));
                writer.send("in_progress", json!({ "response": response, "prompt_progress": progress }));
            }
            Event::Delta(delta) => {
                writer.timings = timings_per_token.then(|| report::timings(&delta.timings));
                blocks.add(delta, &mut writer);
            }
            Event::Done(summary) => {
                let blocks = blocks.finish(&mut writer);
                writer.end(&blocks, &summary, keeper);
            }
        }
    }

    fn keep_alive(&mut self, out: &mut Sse) {
        let (_, mut writer) = self.split(out);
        writer.send("in_progress", json!({ "response": writer.outline.with_status("in_progress") }));
    }

    fn fail(&mut self, error: ApiError, out: &mut Sse) {
        self.split(out).1.fail(&error);
    }
}

impl Writer<'_> {
    /// Codex fails its turn on `response.incomplete`, so a reply that a limit cut off ends in `response.completed` too,
    /// as llama-server's does. The response's `status` tells of the cut.
    fn end(&mut self, blocks: &[Block], summary @ Summary { finish, timings, .. }: &Summary, keeper: Option<Keeper>) {
        let mut response = self.outline.finished(blocks, summary);
        if *finish == Finish::ContextFull {
            if blocks.is_empty() {
                let context = timings.cached + timings.read + timings.generated;
                return self.fail(&Error::ContextExceeded { prompt: context, context }.into());
            }
            // This makes Codex compact and go on, where it would take half an answer for the end of its work.
            response["end_turn"] = false.into();
        }
        keeper.into_iter().for_each(|keeper| keeper.keep(&response));
        self.send("completed", json!({ "response": response, "timings": report::timings(timings) }));
    }

    /// Agents look into the response, and the SDK raises on a member named `error`.
    fn fail(&mut self, error: &ApiError) {
        let mut response = self.outline.with_status("failed");
        let code = if error.is_too_long() { "context_length_exceeded" } else { "server_error" };
        response["error"] = json!({ "code": code, "message": error.message });
        self.send("failed", json!({ "response": response, "error": error }));
    }

    fn send(&mut self, name: &str, mut event: Value) {
        event["type"] = format!("response.{name}").into();
        event["sequence_number"] = (*self.sent).into();
        *self.sent += 1;
        self.out.named(&event);
    }

    /// An event about the inside of an item.
    fn send_within(&mut self, name: &str, index: usize, kind: &Kind, mut event: Value) {
        event["item_id"] = self.outline.item_id(index, kind).into();
        event["output_index"] = index.into();
        if !matches!(kind, Kind::Call { .. }) {
            event["content_index"] = 0.into();
        }
        self.send(name, event);
    }
}

impl Listener for Writer<'_> {
    fn opened(&mut self, index: usize, kind: &Kind) {
        self.send("output_item.added", json!({ "output_index": index, "item": self.outline.item(index, kind, None) }));
        if *kind == Kind::Text {
            self.send_within("content_part.added", index, kind, json!({ "part": part(kind, "") }));
        }
    }

    fn grew(&mut self, index: usize, kind: &Kind, text: &str) {
        let (name, mut event) = match kind {
            Kind::Reasoning => ("reasoning_text.delta", json!({ "delta": text })),
            Kind::Text => ("output_text.delta", json!({ "delta": text, "logprobs": [] })),
            // What the other styles make of the arguments is known only at their end.
            Kind::Call { .. } if self.outline.style(kind) != Some(Style::Function) => return,
            Kind::Call { .. } => ("function_call_arguments.delta", json!({ "delta": text })),
        };
        if let Some(timings) = &self.timings {
            event["timings"] = timings.clone();
        }
        self.send_within(name, index, kind, event);
    }

    fn closed(&mut self, index: usize, block @ Block { kind, text }: &Block) {
        let item = self.outline.item(index, kind, Some(block));
        let mut send = |name, event| self.send_within(name, index, kind, event);
        match item["type"].as_str() {
            Some("reasoning") => send("reasoning_text.done", json!({ "text": text })),
            Some("message") => {
                send("output_text.done", json!({ "text": text, "logprobs": [] }));
                send("content_part.done", json!({ "part": part(kind, text) }));
            }
            // A call that was cut off ends as an incomplete item. Codex tells the model so, and goes on.
            _ if block.is_cut_call() => {}
            Some("function_call") => {
                send("function_call_arguments.done", json!({ "name": item["name"], "arguments": text }));
            }
            Some("custom_tool_call") => {
                send("custom_tool_call_input.delta", json!({ "delta": item["input"] }));
                send("custom_tool_call_input.done", json!({ "input": item["input"] }));
            }
            _ => {}
        }
        self.send("output_item.done", json!({ "output_index": index, "item": item }));
    }
}
