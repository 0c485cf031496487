//! The body of a chat completion.

use sublet_domain::{Error, Message, Part, Request, Role, ToolCall};

use crate::http::conversation::{self, Conversation};
use crate::http::field::Field;
use crate::http::tools::{self, Callees, Style};
use crate::pictures::Picture;

/// What llama-server gives when `top_logprobs` is left out.
const DEFAULT_ALTERNATIVES: u32 = 20;

pub fn request(body: &Field) -> Result<Request<Picture>, Error> {
    Ok(read(body)?.0)
}

pub fn read(body: &Field) -> Result<(Request<Picture>, Callees), Error> {
    body.refuse("moderation", "this server has no moderation model")?;
    if let Some(modality) = body.at("modalities")?.items()?.find(|modality| modality.value != "text") {
        return Err(modality.expected("text"));
    }
    let mut conversation = Conversation::new(body)?;
    offer_tools(&mut conversation, body)?;
    for field in body.get::<Vec<Field>>("messages")? {
        let message = message(&mut conversation, &field)?;
        conversation.push(message);
    }

    let alternatives = body.at("top_logprobs")?;
    match (body.or_default("logprobs")?, alternatives.read()?) {
        (true, count) => conversation.options.logprobs = Some(count.unwrap_or(DEFAULT_ALTERNATIVES)),
        (false, None | Some(0)) => {}
        (false, Some(_)) => return Err(alternatives.refusal("needs logprobs to be true")),
    }
    Ok(conversation.finish())
}

/// Whether the request offers `functions`, the form that came before `tools`. Its reply then has one `function_call`.
pub fn offers_functions(body: &Field) -> Result<bool, Error> {
    Ok(body.at("functions")?.items()?.next().is_some() && body.at("tools")?.items()?.next().is_none())
}

fn offer_tools(conversation: &mut Conversation, body: &Field) -> Result<(), Error> {
    for wrapper in body.at("tools")?.items()? {
        let (style, field) = unwrapped(&wrapper)?;
        let mut tool =
            if style == Style::Custom { tools::custom(&field) } else { tools::function(&field, "parameters") }?;
        tool.deferred |= wrapper.or_default::<bool>("defer_loading")?;
        conversation.tools.add(None, style, tool);
    }
    for function in body.at("functions")?.items()? {
        conversation.tools.add(None, Style::Function, tools::function(&function, "parameters")?);
    }
    if offers_functions(body)? {
        conversation.chat.parallel_tool_calls = Some(false);
    }
    if !body.at("web_search_options")?.is_missing() {
        conversation.tools.leave_out("web_search_options");
    }
    conversation.chat.tool_choice = conversation.tools.choice(&body.first_of(&["function_call", "tool_choice"])?)?;
    Ok(())
}

fn message(conversation: &mut Conversation, message: &Field) -> Result<Message, Error> {
    let (role, field) = (conversation::role(message)?, message.at("content")?);
    if role != Role::Assistant && message.value.get("content").is_none() {
        return Err(field.expected("a string or an array"));
    }
    let mut content = conversation.content(&field, part)?;
    content.extend(message.get::<Option<String>>("refusal")?.filter(|text| !text.is_empty()).map(Part::Text));
    let (audio, function_call) = (message.at("audio")?, message.at("function_call")?);
    if !audio.is_missing() {
        content.push(conversation.unshowable("a spoken reply is stored on OpenAI's servers", &audio));
    }
    let calls = message.at("tool_calls")?.items()?.map(|call| {
        let (style, field) = unwrapped(&call)?;
        tool_call(call.or_default("id")?, style, &field)
    });
    let older = (!function_call.is_missing()).then(|| tool_call(String::new(), Style::Function, &function_call));
    Ok(Message {
        role,
        content,
        reasoning: reasoning(message)?.to_owned(),
        tool_calls: calls.chain(older).collect::<Result<_, _>>()?,
        tool_call_id: message.or_default("tool_call_id")?,
        name: message.or_default("name")?,
    })
}

/// vLLM and OpenRouter call it `reasoning`, a name under which others keep what is no text.
fn reasoning<'a>(message: &Field<'a>) -> Result<&'a str, Error> {
    let text: Option<&str> = message.get("reasoning_content")?;
    Ok(text.or(message.value["reasoning"].as_str()).unwrap_or_default())
}

pub fn part(conversation: &mut Conversation, part: &Field) -> Result<Part, Error> {
    match part.get("type")? {
        key @ ("text" | "refusal") => part.get(key).map(Part::Text),
        "tool_reference" => Ok(Part::Text(conversation.tools.reference(part.get("name")?))),
        "image_url" => {
            let image = part.at("image_url")?;
            conversation.linked(&if image.value.is_string() { image } else { image.at("url")? }, part)
        }
        "input_audio" => conversation.sound(part),
        "input_video" | "video_url" => conversation.video(part),
        "file" => conversation.file(&part.at("file")?, part),
        _ => conversation.unknown(part),
    }
}

fn tool_call(id: String, style: Style, call: &Field) -> Result<ToolCall, Error> {
    let arguments = match style {
        Style::Custom => tools::custom_arguments(call)?,
        _ => conversation::arguments(&call.at("arguments")?),
    };
    Ok(ToolCall { id, name: call.get("name")?, arguments })
}

/// The `function` or the `custom` of a tool or a call.
fn unwrapped<'a>(wrapper: &Field<'a>) -> Result<(Style, Field<'a>), Error> {
    let kind = wrapper.at("type")?;
    match kind.read()? {
        None | Some("function") => Ok((Style::Function, wrapper.at("function")?)),
        Some("custom") => Ok((Style::Custom, wrapper.at("custom")?)),
        Some(_) => Err(kind.expected("function or custom")),
    }
}
