//! llama.cpp's chat templates, and the parsers that it derives from them.
//!
//! These calls recurse over their input. Run them on a stack that is large enough for it.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::ptr::NonNull;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sublet_llama_sys as sys;

use crate::{Error, Model, Result};

/// A compiled chat template.
pub struct ChatTemplate(NonNull<sys::sublet_template>);

/// Reads the replies to one rendered chat.
pub struct ChatParser(NonNull<sys::sublet_parser>);

// SAFETY: both are only read once made. llama-server shares them between its threads in the same way.
unsafe impl Send for ChatTemplate {}
// SAFETY: as above.
unsafe impl Sync for ChatTemplate {}
// SAFETY: as above.
unsafe impl Send for ChatParser {}
// SAFETY: as above.
unsafe impl Sync for ChatParser {}

/// What llama.cpp knows of a template.
#[derive(Clone, Debug, Deserialize)]
pub struct TemplateFacts {
    /// Its source.
    pub source: String,
    /// What it can do.
    pub capabilities: BTreeMap<String, bool>,
}

/// What a template renders.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ChatInputs<'a> {
    /// The messages, as OpenAI's API has them. A picture is a part of type `media_marker` with a `text`.
    pub messages: &'a [Value],
    /// Objects with `name`, `description` and `parameters`.
    pub tools: &'a [Value],
    /// `auto`, `required` or `none`.
    pub tool_choice: &'a str,
    /// Whether a reply may hold several calls.
    pub parallel_tool_calls: bool,
    /// The JSON schema of the content.
    pub schema: Option<&'a Value>,
    /// Extra variables.
    pub variables: &'a Map<String, Value>,
    /// Whether to run it as Jinja.
    pub jinja: bool,
    /// Whether to open the assistant's turn.
    pub add_generation_prompt: bool,
    /// Whether the reply goes on from the last message.
    pub continue_final_message: bool,
    /// Whether the model thinks.
    pub enable_thinking: bool,
    /// Whether the parser keeps the thinking out of the content.
    pub separate_reasoning: bool,
}

/// A rendered chat, and the form of its reply.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct RenderedChat {
    /// The prompt.
    pub prompt: String,
    /// The end of the prompt that already belongs to the reply.
    pub generation_prompt: String,
    /// The GBNF of the reply, or nothing.
    pub grammar: String,
    /// Whether the grammar waits for a trigger.
    pub grammar_lazy: bool,
    /// The triggers that are plain text.
    pub trigger_words: Vec<String>,
    /// The triggers that are regular expressions.
    pub trigger_patterns: Vec<String>,
    /// Whether the template knows thinking.
    pub supports_thinking: bool,
    /// The tag that begins it.
    pub thinking_start: String,
    /// The tags that end it, the usual one first.
    pub thinking_ends: Vec<String>,
    /// The texts of the control tokens that the parser must see.
    pub preserved_tokens: Vec<String>,
    /// More texts that end a reply.
    pub stops: Vec<String>,
    /// The parser's rules, as JSON text.
    pub parser: String,
    format: i32,
}

/// A reply, or the start of one, taken apart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct ParsedReply {
    /// The thinking.
    pub reasoning: String,
    /// The content.
    pub content: String,
    /// The tool calls.
    pub calls: Vec<ParsedCall>,
}

/// A tool call, or the start of one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct ParsedCall {
    /// The id, if the model gave one.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// JSON text.
    pub arguments: String,
}

impl ChatTemplate {
    /// Compiles `source`, or else the model's own template.
    pub fn new(model: &Model, source: Option<&str>) -> Result<Self> {
        const STEP: &str = "the chat template cannot be read";
        let source = c_string(STEP, source.unwrap_or_default())?;
        // SAFETY: the model and the string outlive the call, and the template keeps neither.
        let template = unsafe { sys::sublet_template_new(model.as_ptr().cast(), source.as_ptr()) };
        NonNull::new(template).map(Self).ok_or_else(|| Error::shim(STEP))
    }

    /// Its source and abilities.
    pub fn facts(&self) -> Result<TemplateFacts> {
        // SAFETY: the template is alive, and the result is the shim's JSON.
        unsafe { take_json("the chat template cannot be described", sys::sublet_template_describe(self.0.as_ptr())) }
    }

    /// Renders a chat.
    pub fn apply(&self, inputs: &ChatInputs<'_>) -> Result<RenderedChat> {
        const STEP: &str = "the chat template failed";
        let inputs = c_string(STEP, serde_json::to_vec(inputs).map_err(|error| Error::new(STEP, error))?)?;
        // SAFETY: the template is alive, the string outlives the call, and the result is the shim's JSON.
        unsafe { take_json(STEP, sys::sublet_template_apply(self.0.as_ptr(), inputs.as_ptr())) }
    }
}

impl ChatParser {
    /// The parser of replies to `chat`, if they have any structure.
    pub fn new(chat: &RenderedChat) -> Result<Option<Self>> {
        const STEP: &str = "the template's parser cannot be made";
        if chat.parser.is_empty() {
            return Ok(None);
        }
        let (parser, start) = (c_string(STEP, chat.parser.as_str())?, &chat.generation_prompt);
        // SAFETY: the strings outlive the call, and the format is one that llama.cpp gave.
        let parser =
            unsafe { sys::sublet_parser_new(chat.format, parser.as_ptr(), start.as_ptr().cast(), start.len()) };
        NonNull::new(parser).map(|parser| Some(Self(parser))).ok_or_else(|| Error::shim(STEP))
    }

    /// Takes apart the generation prompt and `text` after it. With `partial`, more may follow.
    pub fn parse(&self, text: &str, partial: bool) -> Result<ParsedReply> {
        // SAFETY: the parser is alive, the text has the stated length, and the result is the shim's JSON.
        unsafe {
            let json = sys::sublet_parser_parse(self.0.as_ptr(), text.as_ptr().cast(), text.len(), partial);
            take_json("the reply cannot be parsed", json)
        }
    }
}

/// The GBNF of the JSON texts that match `schema`.
pub fn schema_grammar(schema: &Value) -> Result<String> {
    const STEP: &str = "the schema has no grammar";
    let schema = c_string(STEP, schema.to_string())?;
    // SAFETY: the string outlives the call, and the result is the shim's JSON.
    unsafe { take_json(STEP, sys::sublet_schema_grammar(schema.as_ptr())) }
}

fn c_string(step: &str, text: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(text).map_err(|error| Error::new(step, error))
}

/// # Safety
///
/// `json` is null, or a text that the shim has just returned.
unsafe fn take_json<T: DeserializeOwned>(step: &str, json: *mut c_char) -> Result<T> {
    if json.is_null() {
        return Err(Error::shim(step));
    }
    // SAFETY: the text is terminated, and is freed once, after its last use.
    unsafe {
        let value = serde_json::from_slice(CStr::from_ptr(json).to_bytes());
        sys::sublet_json_free(json);
        value.map_err(|error| Error::new(step, error))
    }
}

impl Drop for ChatTemplate {
    fn drop(&mut self) {
        // SAFETY: the template is ours, and is not used again.
        unsafe { sys::sublet_template_free(self.0.as_ptr()) }
    }
}

impl Drop for ChatParser {
    fn drop(&mut self) {
        // SAFETY: the parser is ours, and is not used again.
        unsafe { sys::sublet_parser_free(self.0.as_ptr()) }
    }
}
