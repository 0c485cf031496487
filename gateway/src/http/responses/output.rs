//! The response object and its output items.

use serde_json::{Map, Value, json};
use sublet_domain::{Finish, Summary};

use crate::http::blocks::{Block, Kind};
use crate::http::field::Field;
use crate::http::report;

/// The request's fields that a response repeats, and that SDKs require in it.
pub fn echoed(body: &Field) -> Map<String, Value> {
    let defaults = [("tools", json!([])), ("tool_choice", json!("auto")), ("parallel_tool_calls", json!(true))];
    let given = |key: &str| body.value.get(key).filter(|value| !value.is_null()).cloned();
    defaults.into_iter().map(|(key, default)| (key.to_owned(), given(key).unwrap_or(default))).collect()
}

/// What is known of a response before it has any output.
pub struct Outline {
    /// The random part of its id and of its items' ids.
    stem: String,
    fields: Map<String, Value>,
}

impl Outline {
    pub fn new(model: &str, mut fields: Map<String, Value>) -> Self {
        let stem = report::new_id("");
        fields.insert("id".into(), format!("resp_{stem}").into());
        fields.insert("object".into(), "response".into());
        fields.insert("created_at".into(), report::now().into());
        fields.insert("model".into(), model.into());
        Self { stem, fields }
    }

    pub fn with_status(&self, status: &str) -> Value {
        let mut response = Value::Object(self.fields.clone());
        response["status"] = status.into();
        response["output"] = json!([]);
        response
    }

    /// Like llama-server's, a reply cut off by its length counts as completed: agents take anything else for a fault
    /// and retry. `incomplete_details` tells of the cut.
    pub fn finished(&self, blocks: &[Block], Summary { finish, timings, .. }: &Summary) -> Value {
        let mut response = self.with_status("completed");
        response["completed_at"] = report::now().into();
        response["incomplete_details"] = match finish {
            Finish::MaxTokens | Finish::ContextFull => json!({ "reason": "max_output_tokens" }),
            _ => Value::Null,
        };
        let items = blocks.iter().enumerate().map(|(index, block)| self.item(index, &block.kind, Some(&block.text)));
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

    pub fn item_id(&self, index: usize, kind: &Kind) -> String {
        let prefix = match kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { .. } => "fc",
        };
        format!("{prefix}_{}{index}", self.stem)
    }

    /// An output item, which is still in progress if it has no text yet.
    pub fn item(&self, index: usize, kind: &Kind, text: Option<&str>) -> Value {
        let content: Vec<_> = text.and_then(|text| part(kind, text)).into_iter().collect();
        let mut item = match kind {
            Kind::Reasoning => json!({ "type": "reasoning", "summary": [], "content": content }),
            Kind::Text => json!({ "type": "message", "role": "assistant", "content": content }),
            Kind::Call { id, name } => {
                json!({ "type": "function_call", "call_id": id, "name": name, "arguments": text.unwrap_or_default() })
            }
        };
        item["id"] = self.item_id(index, kind).into();
        item["status"] = if text.is_some() { "completed" } else { "in_progress" }.into();
        item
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
