//! The body of a Responses request.

use serde_json::Value;
use sublet_domain::{Error, Message, Part, Request, Role, ToolCall};

use crate::http::conversation::{self, Conversation};
use crate::http::field::Field;
use crate::http::options;
use crate::pictures::Picture;

pub fn read(body: &Field) -> Result<Request<Picture>, Error> {
    let stored = body.first_of(&["previous_response_id", "conversation"])?;
    if !stored.is_missing() && stored.value != "" {
        return Err(stored.refusal("is not supported: nothing is stored, so send the whole conversation as input"));
    }
    let mut conversation = Conversation::new(body)?;
    let instructions: String = body.or_default("instructions")?;
    if !instructions.is_empty() {
        conversation.say(Role::System, vec![Part::Text(instructions)]);
    }
    let input = body.at("input")?;
    match input.value {
        Value::String(text) => conversation.say(Role::User, vec![Part::Text(text.clone())]),
        Value::Array(_) => input.items()?.try_for_each(|field| item(&mut conversation, &field))?,
        _ => return Err(input.expected("a string or an array")),
    }
    for tool in body.at("tools")?.items()? {
        // Agents also offer tools that OpenAI's own servers would run, such as web search.
        if tool.get::<&str>("type")? == "function" {
            conversation.offer(&tool, "parameters")?;
        }
    }
    conversation.chat.tool_choice = conversation::tool_choice(&body.at("tool_choice")?)?;
    options::set_effort(&mut conversation.chat.reasoning, &body.at("reasoning")?.at("effort")?)?;
    let format = options::format(&body.at("text")?.at("format")?)?;
    conversation.options.constraint = format.or(conversation.options.constraint.take());
    Ok(conversation.into_request())
}

fn item(conversation: &mut Conversation, item: &Field) -> Result<(), Error> {
    let kind = item.at("type")?;
    match kind.read()? {
        None | Some("message") => {
            let content = conversation.content(&item.at("content")?, part)?;
            match conversation::role(item)? {
                Role::Assistant => assistant(conversation, |turn| turn.content.extend(content)),
                role => conversation.say(role, content),
            }
        }
        Some("reasoning") => {
            let (full, summary): (Vec<Field>, _) = (item.or_default("content")?, item.or_default("summary")?);
            let pieces = if full.is_empty() { summary } else { full };
            let text: String = pieces.iter().map(|piece| piece.get::<&str>("text")).collect::<Result<_, _>>()?;
            assistant(conversation, |turn| turn.reasoning += &text);
        }
        Some("function_call") => {
            let arguments = conversation::arguments(&item.at("arguments")?)?;
            let call = ToolCall { id: item.get("call_id")?, name: item.get("name")?, arguments };
            assistant(conversation, |turn| turn.tool_calls.push(call));
        }
        Some("function_call_output") => {
            let (tool_call_id, content) = (item.get("call_id")?, conversation.content(&item.at("output")?, part)?);
            conversation.chat.messages.push(Message { role: Role::Tool, content, tool_call_id, ..Message::default() });
        }
        Some(_) => return Err(kind.expected("message, reasoning, function_call or function_call_output")),
    }
    Ok(())
}

/// Adds to the assistant's turn: its thinking, text and calls come as separate items.
fn assistant(conversation: &mut Conversation, add: impl FnOnce(&mut Message)) {
    let messages = &mut conversation.chat.messages;
    let open = messages.pop_if(|last| last.role == Role::Assistant);
    let mut turn = open.unwrap_or(Message { role: Role::Assistant, ..Message::default() });
    add(&mut turn);
    messages.push(turn);
}

fn part(conversation: &mut Conversation, part: &Field) -> Result<Part, Error> {
    let kind = part.at("type")?;
    match kind.read()? {
        "input_text" | "output_text" | "text" => part.get("text").map(Part::Text),
        "refusal" => part.get("refusal").map(Part::Text),
        "input_image" => conversation.picture(part.get("image_url")?, part),
        "input_audio" => conversation.sound(part),
        _ => Err(kind.expected("input_text, output_text, input_image or input_audio")),
    }
}
