//! The body of a Messages request.

use serde_json::Value;
use sublet_domain::{Error, Message, Part, Request, Role, ToolCall, ToolChoice};

use crate::http::conversation::{self, Conversation};
use crate::http::field::Field;
use crate::http::options;
use crate::pictures::Picture;

pub fn read(body: &Field) -> Result<Request<Picture>, Error> {
    let mut conversation = Conversation::new(body)?;
    let system = conversation.content(&body.at("system")?, part)?;
    if !system.is_empty() {
        conversation.say(Role::System, joined(system.into_iter().map(without_checksum)));
    }
    for message in body.get::<Vec<Field>>("messages")? {
        turn(&mut conversation, &message)?;
    }
    tools(&mut conversation, body)?;
    thinking(&mut conversation, &body.at("thinking")?)?;

    let output = body.at("output_config")?;
    options::set_effort(&mut conversation.chat.reasoning, &output.at("effort")?)?;
    for format in [body.at("output_format")?, output.at("format")?] {
        conversation.options.constraint = options::format(&format)?.or(conversation.options.constraint.take());
    }
    Ok(conversation.into_request())
}

/// One of Anthropic's messages may hold tool results, each of which is a message of its own to a template.
fn turn(conversation: &mut Conversation, field: &Field) -> Result<(), Error> {
    let mut message = Message { role: conversation::role(field)?, ..Message::default() };
    let content = field.at("content")?;
    if message.role != Role::Assistant && field.value.get("content").is_none() {
        return Err(content.expected("a string or an array"));
    }
    if !content.value.is_array() {
        let content = conversation.content(&content, part)?;
        conversation.say(message.role, content);
        return Ok(());
    }
    let mut had_results = false;
    for block in content.items()? {
        match block.get("type")? {
            "thinking" => message.reasoning += block.or_default("thinking")?,
            "redacted_thinking" => {}
            "tool_use" => message.tool_calls.push(ToolCall {
                id: block.get("id")?,
                name: block.get("name")?,
                arguments: conversation::arguments(&block.at("input")?)?,
            }),
            "tool_result" => {
                let content = joined(conversation.content(&block.at("content")?, part)?);
                let result = Message { role: Role::Tool, content, ..Message::default() };
                conversation.chat.messages.push(Message { tool_call_id: block.get("tool_use_id")?, ..result });
                had_results = true;
            }
            _ => message.content.push(part(conversation, &block)?),
        }
    }
    if !had_results || message != (Message { role: message.role, ..Message::default() }) {
        conversation.chat.messages.push(message);
    }
    Ok(())
}

fn part(conversation: &mut Conversation, block: &Field) -> Result<Part, Error> {
    let (kind, source) = (block.at("type")?, block.at("source")?);
    match (kind.read()?, source.or_default("type")?) {
        ("text", _) => block.get("text").map(Part::Text),
        ("tool_reference", _) => block.get("tool_name").map(Part::Text),
        ("image", "base64") => conversation.picture(source.get("data")?, block),
        ("image", "url") => conversation.picture(source.get("url")?, block),
        ("image", _) => Err(source.at("type")?.expected("base64 or url")),
        ("document", "text") => source.get("data").map(Part::Text),
        ("document", _) => Err(source.at("type")?.expected("text")),
        _ => Err(kind.expected("text, image, document, thinking, tool_use or tool_result")),
    }
}

/// Runs neighbouring texts together, as llama-server does in the system prompt and in tool results.
fn joined(parts: impl IntoIterator<Item = Part>) -> Vec<Part> {
    let mut joined = Vec::new();
    for part in parts {
        match (joined.last_mut(), part) {
            (Some(Part::Text(before)), Part::Text(text)) => *before += &text,
            (_, part) => joined.push(part),
        }
    }
    joined
}

/// Claude Code opens its system prompt with a checksum that differs in each request, and would void the prompt cache.
fn without_checksum(part: Part) -> Part {
    if let Part::Text(text) = &part
        && text.starts_with("x-anthropic-billing-header:")
        && let Some((before, rest)) = text.split_once("cch=")
        && let Some((checksum, after)) = rest.split_once(';')
        && checksum.bytes().all(|byte| byte.is_ascii_alphanumeric())
    {
        return Part::Text(format!("{before}cch=fffff;{after}"));
    }
    part
}

fn tools(conversation: &mut Conversation, body: &Field) -> Result<(), Error> {
    for tool in body.at("tools")?.items()? {
        // A tool with another type and no schema is one that Anthropic's own servers would run.
        if matches!(tool.get("type")?, None | Some("custom")) || tool.value["input_schema"] != Value::Null {
            conversation.offer(&tool, "input_schema")?;
        }
    }
    let choice = body.at("tool_choice")?;
    let kind = choice.at("type")?;
    conversation.chat.tool_choice = match kind.read()? {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(choice.get("name")?),
        Some(_) => return Err(kind.expected("auto, none, any or tool")),
    };
    if choice.or_default("disable_parallel_tool_use")? {
        conversation.chat.parallel_tool_calls = Some(false);
    }
    Ok(())
}

fn thinking(conversation: &mut Conversation, thinking: &Field) -> Result<(), Error> {
    let (kind, reasoning) = (thinking.at("type")?, &mut conversation.chat.reasoning);
    match kind.read()? {
        None | Some("adaptive") => {}
        Some("disabled") => reasoning.enabled = Some(false),
        Some("enabled") => (reasoning.enabled, reasoning.budget) = (Some(true), thinking.get("budget_tokens")?),
        Some(_) => return Err(kind.expected("enabled, disabled or adaptive")),
    }
    Ok(())
}
