//! The body of a chat completion.

use sublet_domain::{Error, Message, Part, Request, Role, ToolCall};

use crate::http::conversation::{self, Conversation};
use crate::http::field::Field;
use crate::pictures::Picture;

/// What llama-server gives when `top_logprobs` is left out.
const DEFAULT_ALTERNATIVES: u32 = 20;

pub fn request(body: &Field) -> Result<Request<Picture>, Error> {
    let mut conversation = Conversation::new(body)?;
    for field in body.get::<Vec<Field>>("messages")? {
        let message = message(&mut conversation, &field)?;
        conversation.chat.messages.push(message);
    }
    for tool in body.at("tools")?.items()? {
        conversation.offer(&function_of(&tool)?, "parameters")?;
    }
    conversation.chat.tool_choice = conversation::tool_choice(&body.at("tool_choice")?)?;

    let alternatives = body.at("top_logprobs")?;
    match (body.or_default("logprobs")?, alternatives.read()?) {
        (true, count) => conversation.options.logprobs = Some(count.unwrap_or(DEFAULT_ALTERNATIVES)),
        (false, None | Some(0)) => {}
        (false, Some(_)) => return Err(alternatives.refusal("needs logprobs to be true")),
    }
    Ok(conversation.into_request())
}

fn message(conversation: &mut Conversation, message: &Field) -> Result<Message, Error> {
    let role = conversation::role(message)?;
    let content = message.at("content")?;
    if role != Role::Assistant && message.value.get("content").is_none() {
        return Err(content.expected("a string or an array"));
    }
    Ok(Message {
        role,
        content: conversation.content(&content, part)?,
        reasoning: message.first_of(&["reasoning_content", "reasoning"])?.read::<Option<_>>()?.unwrap_or_default(),
        tool_calls: message.at("tool_calls")?.items()?.map(|call| tool_call(&call)).collect::<Result<_, _>>()?,
        tool_call_id: message.or_default("tool_call_id")?,
        name: message.or_default("name")?,
    })
}

pub fn part(conversation: &mut Conversation, part: &Field) -> Result<Part, Error> {
    let kind = part.at("type")?;
    match kind.read()? {
        key @ ("text" | "refusal") => part.get(key).map(Part::Text),
        "tool_reference" => part.get("name").map(Part::Text),
        "image_url" => {
            let image = part.at("image_url")?;
            let url = if image.value.is_string() { image.read()? } else { image.get("url")? };
            conversation.picture(url, part)
        }
        "input_audio" => conversation.sound(part),
        _ => Err(kind.expected("text, image_url or input_audio")),
    }
}

fn tool_call(call: &Field) -> Result<ToolCall, Error> {
    let function = function_of(call)?;
    let arguments = conversation::arguments(&function.at("arguments")?)?;
    Ok(ToolCall { id: call.or_default("id")?, name: function.get("name")?, arguments })
}

/// The `function` of a tool or a call.
fn function_of<'a>(wrapper: &Field<'a>) -> Result<Field<'a>, Error> {
    let kind = wrapper.at("type")?;
    match kind.read()? {
        None | Some("function") => wrapper.at("function"),
        Some(_) => Err(kind.expected("function")),
    }
}
