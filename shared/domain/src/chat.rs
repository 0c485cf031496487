//! A conversation, in no dialect.

use serde_json::{Map, Value};

/// What the model's chat template renders.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chat {
    /// The turns, oldest first.
    pub messages: Vec<Message>,
    /// The tools on offer.
    pub tools: Vec<Tool>,
    /// Whether the reply may or must call one.
    pub tool_choice: ToolChoice,
    /// The names of the only tools that it may call, unless there are none. The prompt lists the others too.
    pub allowed_tools: Vec<String>,
    /// Whether one reply may hold several calls. By default, if the template can.
    pub parallel_tool_calls: Option<bool>,
    /// Extra variables for the template, such as `enable_thinking`.
    pub template_variables: Map<String, Value>,
    /// How the model thinks.
    pub reasoning: Reasoning,
    /// Whether to open the assistant's turn. By default, yes.
    pub add_generation_prompt: Option<bool>,
    /// Whether the reply goes on from the last message. By default, if that is the assistant's.
    pub continue_final_message: Option<bool>,
}

/// One turn.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// Text and media, in order.
    pub content: Vec<Part>,
    /// The assistant's thinking.
    pub reasoning: String,
    /// The assistant's calls.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool message answers.
    pub tool_call_id: String,
    /// The name of the tool or the speaker.
    pub name: String,
}

/// Who speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// The operator, whom some dialects call `developer`.
    System,
    /// The person.
    #[default]
    User,
    /// The model.
    Assistant,
    /// A tool's result.
    Tool,
}

/// A piece of a message.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    /// Text, which stays text whatever it spells.
    Text(String),
    /// An index into the request's media.
    Media(usize),
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    /// Its name.
    pub name: String,
    /// What it does.
    pub description: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
    /// Whether it can be called, but stays out of the prompt's list of tools. A message defines it instead.
    pub deferred: bool,
}

/// Whether the reply calls a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls none.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one.
    Named(String),
}

/// A call that the model made.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    /// Links it to its result.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// JSON text. In a history it may be empty or cut off.
    pub arguments: String,
}

/// How the model thinks. What is not set follows the server's flags.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reasoning {
    /// Whether it thinks at all.
    pub enabled: Option<bool>,
    /// The template's `reasoning_effort`.
    pub effort: Option<String>,
    /// The most tokens that it may think. A negative number sets no limit.
    pub budget: Option<i32>,
    /// Where the thinking goes in the reply.
    pub format: Option<ReasoningFormat>,
}

/// Where thinking goes in a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReasoningFormat {
    /// Apart from the content.
    #[default]
    Separate,
    /// In the content, with its tags.
    Inline,
    /// Inline when streamed and separate otherwise, as `deepseek-legacy` has it.
    Legacy,
}
