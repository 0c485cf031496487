//! Conversations. On the wire a picture lies in its message; in the domain the message points to it.

use bytes::Bytes;
use serde_json::{Map, Value};
use sublet_domain::{
    Chat, Error, MediaFile, Message, Part, Reasoning, ReasoningFormat, Role, Tool, ToolCall, ToolChoice,
};

use crate::request::Place;
use crate::scalar::{each, enumeration, json};
use crate::v1::{self, part};

/// The chat without options, its pictures left empty and their indices added to `placements`.
pub(crate) fn to_wire(chat: Chat, placements: &mut Vec<u32>) -> v1::ChatRequest {
    let (tool_choice, required_tool) = match chat.tool_choice {
        ToolChoice::Auto => (v1::ToolChoice::Auto, None),
        ToolChoice::None => (v1::ToolChoice::None, None),
        ToolChoice::Required => (v1::ToolChoice::Required, None),
        ToolChoice::Named(name) => (v1::ToolChoice::Required, Some(name)),
    };
    v1::ChatRequest {
        messages: chat.messages.into_iter().map(|message| message_to_wire(message, placements)).collect(),
        options: None,
        tools: each(chat.tools),
        tool_choice: tool_choice.into(),
        required_tool,
        allowed_tools: chat.allowed_tools,
        parallel_tool_calls: chat.parallel_tool_calls,
        reasoning: Some(chat.reasoning.into()),
        template_variables_json: Value::Object(chat.template_variables).to_string(),
        add_generation_prompt: chat.add_generation_prompt,
        continue_final_message: chat.continue_final_message,
    }
}

pub(crate) fn from_wire(chat: v1::ChatRequest, place: &mut Place<'_>) -> Result<Chat, Error> {
    let messages = chat.messages.into_iter().enumerate().map(|(at, message)| message_from_wire(message, at, place));
    let tools = chat.tools.into_iter().enumerate().map(|(at, tool)| tool_from_wire(tool, at));
    Ok(Chat {
        messages: messages.collect::<Result<_, _>>()?,
        tools: tools.collect::<Result<_, _>>()?,
        tool_choice: match (enumeration(chat.tool_choice, "tool_choice")?, chat.required_tool) {
            (v1::ToolChoice::None, _) => ToolChoice::None,
            (_, Some(name)) => ToolChoice::Named(name),
            (v1::ToolChoice::Required, None) => ToolChoice::Required,
            (v1::ToolChoice::Auto, None) => ToolChoice::Auto,
        },
        allowed_tools: chat.allowed_tools,
        parallel_tool_calls: chat.parallel_tool_calls,
        template_variables: object(&chat.template_variables_json, "template_variables_json")?,
        reasoning: chat.reasoning.unwrap_or_default().try_into()?,
        add_generation_prompt: chat.add_generation_prompt,
        continue_final_message: chat.continue_final_message,
    })
}

fn object(text: &str, field: &str) -> Result<Map<String, Value>, Error> {
    if text.is_empty() {
        return Ok(Map::new());
    }
    match json(text, field)? {
        Value::Object(object) => Ok(object),
        _ => Err(Error::Invalid(format!("{field} must be a JSON object"))),
    }
}

fn message_to_wire(message: Message, placements: &mut Vec<u32>) -> v1::Message {
    let role = match message.role {
        Role::System => v1::Role::System,
        Role::User => v1::Role::User,
        Role::Assistant => v1::Role::Assistant,
        Role::Tool => v1::Role::Tool,
    };
    v1::Message {
        role: role.into(),
        content: parts_to_wire(message.content, placements),
        reasoning: message.reasoning,
        tool_calls: each(message.tool_calls),
        tool_call_id: message.tool_call_id,
        name: message.name,
    }
}

fn message_from_wire(message: v1::Message, at: usize, place: &mut Place<'_>) -> Result<Message, Error> {
    Ok(Message {
        role: match enumeration(message.role, "a message's role")? {
            v1::Role::System => Role::System,
            v1::Role::User | v1::Role::Unspecified => Role::User,
            v1::Role::Assistant => Role::Assistant,
            v1::Role::Tool => Role::Tool,
        },
        content: parts_from_wire(message.content, &format!("messages[{at}]"), place)?,
        reasoning: message.reasoning,
        tool_calls: each(message.tool_calls),
        tool_call_id: message.tool_call_id,
        name: message.name,
    })
}

pub(crate) fn parts_to_wire(parts: Vec<Part>, placements: &mut Vec<u32>) -> Vec<v1::Part> {
    let kinds = parts.into_iter().map(|part| match part {
        Part::Text(text) => part::Kind::Text(text),
        Part::Media(index) => {
            placements.push(index as u32);
            part::Kind::Image(Bytes::new())
        }
    });
    kinds.map(|kind| v1::Part { kind: Some(kind) }).collect()
}

/// The content of `owner`, which is a path in the request.
pub(crate) fn parts_from_wire(parts: Vec<v1::Part>, owner: &str, place: &mut Place<'_>) -> Result<Vec<Part>, Error> {
    let mut file = |index, data, is_video| {
        place(MediaFile { data, origin: format!("{owner}.content[{index}]"), is_video }).map(Part::Media)
    };
    let content = parts.into_iter().enumerate().map(|(index, part)| match part.kind {
        Some(part::Kind::Text(text)) => Ok(Part::Text(text)),
        Some(part::Kind::Image(data)) => file(index, data, false),
        Some(part::Kind::Video(data)) => file(index, data, true),
        None => Err(Error::Invalid(format!("{owner}.content[{index}] has neither text nor image"))),
    });
    content.collect()
}

impl From<Tool> for v1::Tool {
    fn from(Tool { name, description, parameters, deferred }: Tool) -> Self {
        Self { name, description, parameters_json: parameters.to_string(), deferred }
    }
}

fn tool_from_wire(tool: v1::Tool, at: usize) -> Result<Tool, Error> {
    let parameters = object(&tool.parameters_json, &format!("tools[{at}].parameters_json"))?.into();
    Ok(Tool { name: tool.name, description: tool.description, parameters, deferred: tool.deferred })
}

impl From<ToolCall> for v1::ToolCall {
    fn from(call: ToolCall) -> Self {
        Self { id: call.id, name: call.name, arguments_json: call.arguments }
    }
}

impl From<v1::ToolCall> for ToolCall {
    fn from(call: v1::ToolCall) -> Self {
        Self { id: call.id, name: call.name, arguments: call.arguments_json }
    }
}

impl From<Reasoning> for v1::Reasoning {
    fn from(Reasoning { enabled, effort, budget, format }: Reasoning) -> Self {
        let format = match format {
            None => v1::ReasoningFormat::Unspecified,
            Some(ReasoningFormat::Separate) => v1::ReasoningFormat::Separate,
            Some(ReasoningFormat::Inline) => v1::ReasoningFormat::Inline,
            Some(ReasoningFormat::Legacy) => v1::ReasoningFormat::Legacy,
        };
        Self { enabled, effort, budget, format: format.into() }
    }
}

impl TryFrom<v1::Reasoning> for Reasoning {
    type Error = Error;

    fn try_from(v1::Reasoning { enabled, effort, budget, format }: v1::Reasoning) -> Result<Self, Error> {
        let format = match enumeration(format, "reasoning.format")? {
            v1::ReasoningFormat::Unspecified => None,
            v1::ReasoningFormat::Separate => Some(ReasoningFormat::Separate),
            v1::ReasoningFormat::Inline => Some(ReasoningFormat::Inline),
            v1::ReasoningFormat::Legacy => Some(ReasoningFormat::Legacy),
        };
        Ok(Self { enabled, effort, budget, format })
    }
}
