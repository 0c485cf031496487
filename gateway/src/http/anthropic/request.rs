//! The body of a Messages request.

use std::mem::take;

use sublet_domain::{Error, Message, Part, Request, Role, ToolCall, ToolChoice};

use crate::http::conversation::{self, Conversation};
use crate::http::field::Field;
use crate::http::options;
use crate::http::tools::{self, Style};
use crate::pictures::Picture;

/// How the types begin of the tools that a client runs, and whose definitions are built into Anthropic's models.
const BUILT_IN: [&str; 6] = ["bash_2", "text_editor_", "memory_", "computer_", "browser_", "wait_"];

/// The request, and whether it says anything about thinking.
pub fn read(body: &Field) -> Result<(Request<Picture>, bool), Error> {
    body.refuse("compaction", "this server does not compact; shorten the history in the client")?;
    body.at("thread")?.refuse("previous_message_id", "nothing is stored, so send the whole conversation")?;
    let mut conversation = Conversation::new(body)?;
    offer_tools(&mut conversation, body)?;
    let mentions_thinking = thinking(&mut conversation, &body.at("thinking")?)?;
    let output = body.at("output_config")?;
    options::set_effort(&mut conversation.chat.reasoning, &output.at("effort")?)?;
    for format in [body.at("output_format")?, output.at("format")?] {
        conversation.options.constraint = options::format(&format)?.or(conversation.options.constraint.take());
    }

    let system = conversation.content(&body.at("system")?, part)?;
    if !system.is_empty() {
        conversation.say(Role::System, system);
    }
    let messages = body.get::<Vec<Field>>("messages")?;
    let newest = messages.iter().rposition(|message| message.value["role"] == "user");
    for (place, message) in messages.iter().enumerate() {
        options::set_effort(&mut conversation.chat.reasoning, &message.at("output_config")?.at("effort")?)?;
        if message.value["clear_at"] != "next_user_message" || Some(place) > newest {
            turn(&mut conversation, message)?;
        }
    }
    Ok((conversation.finish().0, mentions_thinking))
}

/// One of Anthropic's messages may hold tool results, each of which is a message of its own to a template.
fn turn(conversation: &mut Conversation, field: &Field) -> Result<(), Error> {
    let (role, content) = (conversation::role(field)?, field.at("content")?);
    if role == Role::User && field.value.get("content").is_none() {
        return Err(content.expected("a string or an array"));
    }
    let (mut message, mut had_results) = (Message::default(), false);
    if content.value.is_array() {
        for block in content.items()? {
            match block.get("type")? {
                "thinking" => conversation::append(&mut message.reasoning, block.or_default("thinking")?),
                "redacted_thinking" | "fallback" => {}
                "tool_use" | "server_tool_use" | "mcp_tool_use" => message.tool_calls.push(ToolCall {
                    id: block.get("id")?,
                    name: block.get("name")?,
                    arguments: conversation::arguments(&block.at("input")?),
                }),
                kind if kind.ends_with("tool_result") => {
                    // A tool that Anthropic ran has its result inside the assistant's message, after its call.
                    if !message.tool_calls.is_empty() {
                        conversation.push(Message { role, ..take(&mut message) });
                    }
                    result(conversation, &block)?;
                    had_results = true;
                }
                _ => message.content.push(part(conversation, &block)?),
            }
        }
    } else {
        message.content = conversation.content(&content, part)?;
    }
    if message != Message::default() || !had_results && role != Role::System {
        conversation.push(Message { role, ..message });
    }
    Ok(())
}

fn result(conversation: &mut Conversation, block: &Field) -> Result<(), Error> {
    let content = block.at("content")?;
    let mut parts = match block.get("type")? {
        "tool_result" | "mcp_tool_result" => conversation.content(&content, part)?,
        _ => vec![Part::Text(conversation::record(content.value).to_string())],
    };
    match (block.or_default("is_error")?, block.or_default("status")?) {
        (true, _) | (_, "failed") => parts.insert(0, Part::Text("[The call failed.]\n".into())),
        (_, "running") => parts.insert(0, Part::Text("[The call is still running.]\n".into())),
        _ => {}
    }
    conversation.answer(block.get("tool_use_id")?, parts);
    Ok(())
}

fn part(conversation: &mut Conversation, block: &Field) -> Result<Part, Error> {
    Ok(match block.get("type")? {
        "text" => Part::Text(block.get("text")?),
        "image" => {
            let source = block.at("source")?;
            match source.get("type")? {
                "base64" => conversation.picture(source.get("data")?, block),
                "url" => conversation.picture(source.get("url")?, block),
                "file" => conversation.stored_file(block),
                _ => return Err(source.at("type")?.expected("base64, url or file")),
            }
        }
        "document" => document(conversation, block)?,
        "search_result" => titled(block, &["title", "source"], &block.at("content")?)?,
        "tool_reference" => Part::Text(conversation.tools.reference(block.get("tool_name")?)),
        "tool_addition" => Part::Text(addition(conversation, &block.at("tool")?)?),
        "tool_removal" => {
            let name: &str = block.at("tool")?.first_of(&["name", "server_name"])?.read()?;
            Part::Text(format!("The tool {name} is no longer available.\n"))
        }
        "compaction" => Part::Text(block.or_default("content")?),
        "browser_state" | "mcp_tool_listing" => Part::Text(conversation::record(block.value).to_string()),
        "container_upload" => conversation.stored_file(block),
        _ => conversation.unknown(block)?,
    })
}

fn document(conversation: &mut Conversation, block: &Field) -> Result<Part, Error> {
    let source = block.at("source")?;
    let content = source.first_of(&["content", "data"])?;
    match source.get("type")? {
        "base64" | "url" => {
            let url = source.first_of(&["url", "data"])?.read()?;
            Ok(conversation.document(url, heading(block, &["title", "context"])?, true, block))
        }
        "file" => Ok(conversation.stored_file(block)),
        "content" if content.value.as_array().is_some_and(|all| all.iter().any(|it| it["type"] != "text")) => {
            Ok(conversation.unshowable("a document that holds pictures cannot be shown; send them beside it", block))
        }
        "text" | "content" => titled(block, &["title", "context"], &content),
        _ => Err(source.at("type")?.expected("text, content, base64, url or file")),
    }
}

/// A line for each of the members `keys` that `block` has.
fn heading(block: &Field, keys: &[&str]) -> Result<String, Error> {
    let mut text = String::new();
    for key in keys {
        text.extend(block.get::<Option<&str>>(key)?.map(|value| format!("{key}: {value}\n")));
    }
    Ok(text)
}

/// A text or a list of text blocks, below the members `headings` of its `block`.
fn titled(block: &Field, headings: &[&str], content: &Field) -> Result<Part, Error> {
    let mut text = heading(block, headings)?;
    match content.value.as_str() {
        Some(whole) => text += whole,
        None => {
            for piece in content.read::<Vec<Field>>()? {
                conversation::append(&mut text, piece.get("text")?);
            }
        }
    }
    Ok(Part::Text(text + "\n"))
}

/// The text that brings a tool into the conversation.
fn addition(conversation: &mut Conversation, tool: &Field) -> Result<String, Error> {
    let place = match tool.get("type")? {
        "tool_reference" => return Ok(conversation.tools.reference(tool.get("name")?)),
        "tool_definition" => offer(conversation, &tool.at("definition")?, true)?,
        kind => {
            conversation.tools.leave_out(kind);
            None
        }
    };
    Ok(place.map(|place| conversation.tools.definition(place)).unwrap_or_default())
}

/// Returns the tool's place, unless only Anthropic's servers could run it.
fn offer(conversation: &mut Conversation, field: &Field, deferred: bool) -> Result<Option<usize>, Error> {
    let kind = field.at("type")?;
    match kind.read::<Option<&str>>()?.filter(|&kind| kind != "custom" && field.value["input_schema"].is_null()) {
        Some(name) if BUILT_IN.iter().any(|start| name.starts_with(start)) => Err(tools::built_in(&kind)),
        Some(name) => {
            conversation.tools.leave_out(name);
            Ok(None)
        }
        None => {
            let mut tool = tools::function(field, "input_schema")?;
            for example in field.at("input_examples")?.items()? {
                tool.description += &format!("\nExample of its arguments: {}", example.value);
            }
            tool.deferred |= deferred;
            Ok(Some(conversation.tools.add(None, Style::Function, tool)))
        }
    }
}

fn offer_tools(conversation: &mut Conversation, body: &Field) -> Result<(), Error> {
    for tool in body.at("tools")?.items()? {
        offer(conversation, &tool, false)?;
    }
    if body.at("mcp_servers")?.items()?.next().is_some() {
        conversation.tools.leave_out("mcp_servers");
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

/// Returns whether the request says anything about thinking, here or in llama-server's fields.
fn thinking(conversation: &mut Conversation, thinking: &Field) -> Result<bool, Error> {
    let (kind, reasoning) = (thinking.at("type")?, &mut conversation.chat.reasoning);
    match kind.read()? {
        None => return Ok(reasoning.enabled.is_some() || reasoning.effort.is_some() || reasoning.budget.is_some()),
        Some("adaptive") => {}
        // A template thinks at the start of a reply, or not at all.
        Some("disabled" | "between_tools") => reasoning.enabled = Some(false),
        Some("enabled") => (reasoning.enabled, reasoning.budget) = (Some(true), thinking.get("budget_tokens")?),
        Some(_) => return Err(kind.expected("enabled, disabled, adaptive or between_tools")),
    }
    Ok(true)
}
