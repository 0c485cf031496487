//! The response object and its output items.

use serde_json::{Map, Value, json};
use sublet_domain::{Finish, Summary};

use crate::http::blocks::{Block, Kind};
use crate::http::field::Field;
use crate::http::report;
use crate::http::tools::{self, Callees, Style};

/// The request's fields that a response repeats, and that SDKs require in it.
pub fn echoed(body: &Field) -> Map<String, Value> {
    let defaults = [("tools", json!([])), ("tool_choice", json!("auto")), ("parallel_tool_calls", json!(true))];
    let defaults = defaults.into_iter().chain([("previous_response_id", Value::Null), ("store", json!(true))]);
    let given = |key: &str| body.value.get(key).filter(|value| !value.is_null()).cloned();
    defaults.map(|(key, default)| (key.to_owned(), given(key).unwrap_or(default))).collect()
}

/// Whether a limit ended the reply.
fn is_cut(summary: &Summary) -> bool {
    matches!(summary.finish, Finish::MaxTokens | Finish::ContextFull)
}

/// What is known of a response before it has any output.
pub struct Outline {
    /// The random part of its id and of its items' ids.
    stem: String,
    fields: Map<String, Value>,
    callees: Callees,
}

impl Outline {
    pub fn new(model: &str, mut fields: Map<String, Value>, callees: Callees) -> Self {
        let stem = report::new_id("");
        fields.insert("id".into(), format!("resp_{stem}").into());
        fields.insert("object".into(), "response".into());
        fields.insert("created_at".into(), report::now().into());
        fields.insert("model".into(), model.into());
        Self { stem, fields, callees }
    }

    pub fn with_status(&self, status: &str) -> Value {
        let mut response = Value::Object(self.fields.clone());
        response["status"] = status.into();
        response["output"] = json!([]);
        response
    }

    pub fn finished(&self, blocks: &[Block], summary @ Summary { timings, .. }: &Summary) -> Value {
        let mut response = self.with_status(if is_cut(summary) { "incomplete" } else { "completed" });
        response["completed_at"] = report::now().into();
        response["incomplete_details"] = is_cut(summary).then(|| json!({ "reason": "max_output_tokens" })).into();
        let items = blocks.iter().enumerate().map(|(index, block)| self.item(index, &block.kind, Some(block)));
        response["output"] = items.collect();
        let input = timings.cached + timings.read;
        response["usage"] = json!({
            "input_tokens": input,
            "input_tokens_details": { "cached_tokens": timings.cached },
            "output_tokens": timings.generated,
            "total_tokens": input + timings.generated,
        });
        response
    }

    /// How the client wants the block, if it is a call.
    pub fn style(&self, kind: &Kind) -> Option<Style> {
        if let Kind::Call { name, .. } = kind { Some(self.callees.get(name).1) } else { None }
    }

    pub fn item_id(&self, index: usize, kind: &Kind) -> String {
        let prefix = match (kind, self.style(kind)) {
            (Kind::Reasoning, _) => "rs",
            (_, None) => "msg",
            (_, Some(Style::Function)) => "fc",
            (_, Some(Style::Custom)) => "ctc",
            (_, Some(Style::Search)) => "tsc",
        };
        format!("{prefix}_{}{index}", self.stem)
    }

    /// An output item, which is in progress until its block is closed.
    pub fn item(&self, index: usize, kind: &Kind, closed: Option<&Block>) -> Value {
        let text = closed.map(|block| block.text.as_str());
        let content: Vec<_> = text.and_then(|text| part(kind, text)).into_iter().collect();
        let mut item = match kind {
            Kind::Reasoning => json!({ "type": "reasoning", "summary": [], "content": content }),
            Kind::Text => json!({ "type": "message", "role": "assistant", "content": content }),
            Kind::Call { id, name } => self.call(id, name, text.unwrap_or_default()),
        };
        item["id"] = self.item_id(index, kind).into();
        item["status"] = match closed {
            None => "in_progress",
            Some(block) if block.is_cut_call() => "incomplete",
            Some(_) => "completed",
        }
        .into();
        item
    }

    fn call(&self, id: &str, name: &str, arguments: &str) -> Value {
        let (callee, style) = self.callees.get(name);
        let mut call = match style {
            Style::Function => json!({ "type": "function_call", "name": callee.name, "arguments": arguments }),
            Style::Custom => {
                json!({ "type": "custom_tool_call", "name": callee.name, "input": tools::custom_input(arguments) })
            }
            Style::Search => {
                let arguments: Map<_, _> = serde_json::from_str(arguments).unwrap_or_default();
                json!({ "type": "tool_search_call", "execution": "client", "arguments": arguments })
            }
        };
        call["call_id"] = id.into();
        if let Some(namespace) = callee.namespace {
            call["namespace"] = namespace.into();
        }
        call
    }
}

/// An item's one content part. A call has none.
pub fn part(kind: &Kind, text: &str) -> Option<Value> {
    match kind {
        Kind::Reasoning => Some(json!({ "type": "reasoning_text", "text": text })),
        Kind::Text => Some(json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": [] })),
        Kind::Call { .. } => None,
    }
}
