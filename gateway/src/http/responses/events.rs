//! A streamed response.

use serde_json::{Value, json};
use sublet_domain::Event;

use super::output::{Outline, part};
use crate::http::blocks::{Block, Blocks, Kind, Listener};
use crate::http::error::ApiError;
use crate::http::report;
use crate::http::sse::{Narrator, Sse};

pub struct Events {
    outline: Outline,
    blocks: Blocks,
    sent: u64,
    timings_per_token: bool,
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
    pub fn new(outline: Outline, timings_per_token: bool) -> Self {
        Self { outline, blocks: Blocks::default(), sent: 0, timings_per_token }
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
                let response = writer.outline.finished(&blocks.finish(&mut writer), &summary);
                writer.send("completed", json!({ "response": response, "timings": report::timings(&summary.timings) }));
            }
        }
    }

    /// Agents look into the response, and the SDK raises on a member named `error`.
    fn fail(&mut self, error: ApiError, out: &mut Sse) {
        let mut response = self.outline.with_status("failed");
        response["error"] = json!({ "code": "server_error", "message": error.message });
        self.split(out).1.send("failed", json!({ "response": response, "error": error }));
    }
}

impl Writer<'_> {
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
            Kind::Call { .. } => ("function_call_arguments.delta", json!({ "delta": text })),
        };
        if let Some(timings) = &self.timings {
            event["timings"] = timings.clone();
        }
        self.send_within(name, index, kind, event);
    }

    fn closed(&mut self, index: usize, Block { kind, text }: &Block) {
        let (name, event) = match kind {
            Kind::Reasoning => ("reasoning_text.done", json!({ "text": text })),
            Kind::Text => ("output_text.done", json!({ "text": text, "logprobs": [] })),
            Kind::Call { name, .. } => ("function_call_arguments.done", json!({ "name": name, "arguments": text })),
        };
        self.send_within(name, index, kind, event);
        if *kind == Kind::Text {
            self.send_within("content_part.done", index, kind, json!({ "part": part(kind, text) }));
        }
        let item = self.outline.item(index, kind, Some(text));
        self.send("output_item.done", json!({ "output_index": index, "item": item }));
    }
}
