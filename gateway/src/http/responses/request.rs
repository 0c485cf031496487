//! The body of a Responses request.

use serde_json::{Map, Value};
use sublet_domain::{Error, Message, Part, Request, Role, TokenCount, Tool, ToolCall};

use crate::http::conversation::{self, Conversation};
use crate::http::field::Field;
use crate::http::options;
use crate::http::tools::{self, Callee, Callees, Style};
use crate::pictures::Picture;

const NOT_STORED: &str = "send the whole conversation as input, or name a previous_response_id";
const SEARCH: &str = "tool_search";

/// The request of `body`, whose input follows the `earlier` items.
pub fn read(body: &Field, earlier: &Value) -> Result<(Request<Picture>, Callees), Error> {
    refuse_the_unsupported(body)?;
    let mut conversation = Conversation::new(body)?;
    offer(&mut conversation, &body.at("tools")?, None, false)?;
    configure(&mut conversation, body)?;
    if body.at("prompt_cache_options")?.or_default("prewarm")? {
        conversation.options.max_tokens = Some(TokenCount(0));
    }
    let instructions: String = body.or_default("instructions")?;
    if !instructions.is_empty() {
        conversation.say(Role::System, vec![Part::Text(instructions)]);
    }
    let earlier = Field { value: earlier, path: "the previous response's items".into() };
    earlier.items()?.try_for_each(|field| item(&mut conversation, &field))?;
    let input = body.at("input")?;
    match input.value {
        Value::String(text) => conversation.say(Role::User, vec![Part::Text(text.clone())]),
        Value::Array(_) => input.items()?.try_for_each(|field| item(&mut conversation, &field))?,
        _ => return Err(input.expected("a string or an array")),
    }
    conversation.chat.tool_choice = conversation.tools.choice(&body.at("tool_choice")?)?;
    Ok(conversation.finish())
}

fn refuse_the_unsupported(body: &Field) -> Result<(), Error> {
    for key in ["conversation", "prompt"] {
        body.refuse(key, NOT_STORED)?;
    }
    body.refuse("background", "wait for the response")?;
    body.refuse("moderation", "this server has no moderation model")?;
    let elsewhere = "/v1/chat/completions gives logprobs";
    body.refuse("top_logprobs", elsewhere)?;
    match body.at("include")?.items()?.find(|extra| extra.value == "message.output_text.logprobs") {
        Some(extra) => Err(extra.refusal(format_args!("is not supported: {elsewhere}"))),
        None => Ok(()),
    }
}

/// The settings that a request has, and that a `configuration_update` changes.
fn configure(conversation: &mut Conversation, settings: &Field) -> Result<(), Error> {
    let (chat, effort) = (&mut conversation.chat, settings.at("reasoning")?.at("effort")?);
    if !effort.is_missing() {
        // An earlier effort of `none` has turned the thinking off.
        chat.reasoning.enabled = chat.template_variables.get("enable_thinking").and_then(Value::as_bool);
    }
    options::set_effort(&mut chat.reasoning, &effort)?;
    let format = settings.at("text")?.at("format")?;
    conversation.options.constraint = options::format(&format)?.or(conversation.options.constraint.take());
    Ok(())
}

/// Offers a list of tools, and returns the places of those that the model can call.
fn offer(
    conversation: &mut Conversation,
    list: &Field,
    namespace: Option<&Field>,
    deferred: bool,
) -> Result<Vec<usize>, Error> {
    let mut places = Vec::new();
    for field in list.items()? {
        let kind = field.at("type")?;
        let (style, mut tool) = match kind.read()? {
            "function" => (Style::Function, tools::function(&field, "parameters")?),
            "custom" => (Style::Custom, tools::custom(&field)?),
            SEARCH if field.value["execution"] == "client" => {
                let parameters = field.or_default::<Map<_, _>>("parameters")?.into();
                let description = field.or_default("description")?;
                (Style::Search, Tool { name: SEARCH.into(), description, parameters, deferred })
            }
            "namespace" if namespace.is_none() => {
                places.extend(offer(conversation, &field.at("tools")?, Some(&field), deferred)?);
                continue;
            }
            "namespace" => return Err(kind.expected("function or custom")),
            "shell" if field.value["environment"]["type"].as_str().is_some_and(|it| it.starts_with("container")) => {
                conversation.tools.leave_out("shell");
                continue;
            }
            "shell" | "local_shell" | "apply_patch" | "computer" | "computer_use_preview" => {
                return Err(tools::built_in(&kind));
            }
            _ if field.value["execution"] == "client" => return Err(tools::built_in(&kind)),
            other => {
                conversation.tools.leave_out(other);
                continue;
            }
        };
        let name: Option<&str> = namespace.map(|namespace| namespace.get("name")).transpose()?;
        let about: Option<&str> = namespace.map(|namespace| namespace.or_default("description")).transpose()?;
        // A namespace's description can be long, so only its first tool carries it.
        if let (Some(name), Some(about), []) = (name, about.filter(|about| !about.is_empty()), &places[..]) {
            tool.description += &format!("\n\nAbout all of the {name} tools: {about}");
        }
        tool.deferred |= deferred;
        places.push(conversation.tools.add(name.filter(|name| !name.is_empty()), style, tool));
    }
    Ok(places)
}

/// Offers the tools that `item` brings into the conversation, and returns their definitions.
fn definitions(conversation: &mut Conversation, item: &Field) -> Result<Vec<Part>, Error> {
    let places = offer(conversation, &item.at("tools")?, None, true)?;
    Ok(places.into_iter().map(|place| Part::Text(conversation.tools.definition(place))).collect())
}

fn item(conversation: &mut Conversation, item: &Field) -> Result<(), Error> {
    let kind = item.at("type")?;
    let id = || item.first_of(&["call_id", "id"])?.read::<Option<String>>().map(Option::unwrap_or_default);
    let call = |conversation: &mut Conversation, callee: Callee, arguments| {
        let call = ToolCall { id: id()?, name: conversation.tools.name(&callee), arguments };
        assistant(conversation, |turn| turn.tool_calls.push(call));
        Ok::<_, Error>(())
    };
    let is_bare_id = item.value["role"].is_null() && !item.value["id"].is_null();
    match kind.read::<Option<&str>>()?.unwrap_or(if is_bare_id { "item_reference" } else { "message" }) {
        "message" => {
            let content = conversation.content(&item.at("content")?, part)?;
            match conversation::role(item)? {
                Role::Assistant => assistant(conversation, |turn| add_message(turn, content)),
                role => conversation.say(role, content),
            }
        }
        "reasoning" => {
            let (full, summary): (Vec<Field>, _) = (item.or_default("content")?, item.or_default("summary")?);
            let pieces = if full.is_empty() { summary } else { full };
            for piece in pieces {
                let text = piece.get("text")?;
                assistant(conversation, |turn| conversation::append(&mut turn.reasoning, text));
            }
        }
        "function_call" => call(conversation, Callee::of(item)?, conversation::arguments(&item.at("arguments")?))?,
        "custom_tool_call" => call(conversation, Callee::of(item)?, tools::custom_arguments(item)?)?,
        "function_call_output" | "custom_tool_call_output" => {
            let content = conversation.content(&item.at("output")?, part)?;
            conversation.answer(id()?, content);
        }
        "tool_search_output" => {
            let found = definitions(conversation, item)?;
            conversation
                .answer(id()?, if found.is_empty() { vec![Part::Text("No tools found.".into())] } else { found });
        }
        "additional_tools" => {
            // Before the first turn they void no cache, and join the template's own list.
            if conversation.chat.messages.iter().all(|message| message.role == Role::System) {
                offer(conversation, &item.at("tools")?, None, false)?;
            } else {
                let added = definitions(conversation, item)?;
                conversation.say(Role::System, added);
            }
        }
        "configuration_update" => {
            item.refuse("tools", "send the tools in `tools` or in an additional_tools item")?;
            if !item.at("text")?.at("format")?.is_missing() {
                conversation.options.constraint = None;
            }
            configure(conversation, item)?;
        }
        "item_reference" => return Err(kind.refusal(format_args!("item_reference is not supported: {NOT_STORED}"))),
        "compaction_trigger" => {
            return Err(kind.refusal("compaction_trigger is not supported: shorten the history in the client"));
        }
        "compaction" => {
            let note = conversation.unshowable("the summary of the earlier turns is encrypted for OpenAI", item);
            conversation.say(Role::System, vec![note]);
        }
        kind if kind.ends_with("_call_output") => {
            let output = built_in_result(conversation, item)?;
            conversation.answer(id()?, vec![output]);
        }
        // The call of a built-in tool. One that OpenAI's servers ran holds its result too.
        kind if kind.ends_with("_call") => {
            let name = item.get::<Option<_>>("name")?.unwrap_or(kind.trim_end_matches("_call"));
            let arguments = conversation::arguments(&item.first_of(&["arguments", "action", "operation"])?);
            call(conversation, Callee::plain(name), arguments)?;
            if item.value["call_id"].is_null() && name != SEARCH {
                let output = built_in_result(conversation, item)?;
                conversation.answer(id()?, vec![output]);
            }
        }
        _ => conversation.say(Role::System, vec![Part::Text(conversation::record(item.value).to_string())]),
    }
    Ok(())
}

fn built_in_result(conversation: &mut Conversation, item: &Field) -> Result<Part, Error> {
    let (output, picture) = (item.at("output")?, item.value["result"].as_str());
    Ok(match (item.get("type")?, output.value, picture) {
        ("computer_call_output", ..) => conversation.linked(&output.at("image_url")?, &output)?,
        ("image_generation_call", _, Some(picture)) => conversation.picture(picture, item),
        (_, Value::String(text), _) if item.value["status"] != "failed" => Part::Text(text.clone()),
        _ => Part::Text(conversation::record(item.value).to_string()),
    })
}

/// Adds to the assistant's turn: its thinking, text and calls come as separate items.
fn assistant(conversation: &mut Conversation, add: impl FnOnce(&mut Message)) {
    let messages = &mut conversation.chat.messages;
    let open = messages.pop_if(|last| last.role == Role::Assistant);
    let mut turn = open.unwrap_or(Message { role: Role::Assistant, ..Message::default() });
    add(&mut turn);
    messages.push(turn);
}

/// Keeps the texts of two messages of one turn from running into each other.
fn add_message(turn: &mut Message, content: Vec<Part>) {
    let mut content = content.into_iter();
    let seam = conversation::joined(turn.content.pop().into_iter().chain(content.next()));
    turn.content.extend(seam.into_iter().chain(content));
}

fn part(conversation: &mut Conversation, part: &Field) -> Result<Part, Error> {
    match part.get("type")? {
        "input_text" | "output_text" | "text" => part.get("text").map(Part::Text),
        "refusal" => part.get("refusal").map(Part::Text),
        "input_image" => conversation.linked(&part.at("image_url")?, part),
        "input_audio" => conversation.sound(part),
        "input_video" | "video_url" => conversation.video(part),
        "input_file" => conversation.file(part, part),
        _ => conversation.unknown(part),
    }
}
