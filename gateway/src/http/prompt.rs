//! Raw prompts in llama-server's forms: text, token ids, a mix, text with pictures, or a list of those.

use serde_json::Value;
use sublet_domain::{Error, Input, MEDIA_MARKER, Options, Part, RawPart, Request, Token};

use super::conversation::Conversation;
use super::field::Field;
use super::openai;
use crate::pictures::{Kind, Picture, Source};

/// One request for each prompt in `field`, of which there may be `limit`.
pub fn requests(field: &Field, options: &Options, limit: usize) -> Result<Vec<Request<Picture>>, Error> {
    match field.value {
        Value::Array(items) if items.is_empty() => Err(field.refusal("must not be empty")),
        // A number makes the array one prompt of tokens and texts.
        Value::Array(items) if !items.iter().any(Value::is_number) => match items.len() {
            count if count > limit => Err(field.refusal(format!("has {count} entries, and the limit is {limit}"))),
            _ => field.items()?.map(|prompt| request(&prompt, options)).collect(),
        },
        _ => Ok(vec![request(field, options)?]),
    }
}

fn request(prompt: &Field, options: &Options) -> Result<Request<Picture>, Error> {
    let (parts, media) = match prompt.value {
        Value::Object(members) if members.contains_key("content") => from_content(&prompt.at("content")?)?,
        Value::Object(_) => with_pictures(prompt)?,
        _ => (parts(prompt)?, Vec::new()),
    };
    Ok(Request { input: Input::Raw(parts), media, options: options.clone() })
}

/// A text, or an array of texts and token ids.
fn parts(prompt: &Field) -> Result<Vec<RawPart>, Error> {
    match prompt.value {
        Value::String(text) => return Ok(vec![RawPart::Text(text.clone())]),
        Value::Array(_) => {}
        _ => return Err(prompt.expected("a string or an array")),
    }
    let mut parts = Vec::new();
    for item in prompt.items()? {
        match (item.value, parts.last_mut()) {
            (Value::String(text), _) => parts.push(RawPart::Text(text.clone())),
            (_, Some(RawPart::Tokens(tokens))) => tokens.push(Token(item.read()?)),
            _ => parts.push(RawPart::Tokens(vec![Token(item.read()?)])),
        }
    }
    Ok(parts)
}

/// The parts of a chat message, with no template around them.
fn from_content(content: &Field) -> Result<(Vec<RawPart>, Vec<Picture>), Error> {
    let (mut conversation, mut parts) = (Conversation::default(), Vec::new());
    for item in content.read::<Vec<Field>>()? {
        match (openai::content_part(&mut conversation, &item)?, parts.last_mut()) {
            (Part::Text(text), Some(RawPart::Text(before))) => *before += &text,
            (Part::Text(text), _) => parts.push(RawPart::Text(text)),
            (Part::Media(index), _) => parts.push(RawPart::Media(index)),
        }
    }
    Ok((parts, conversation.finish().0.media))
}

fn with_pictures(prompt: &Field) -> Result<(Vec<RawPart>, Vec<Picture>), Error> {
    let text: &str = prompt.get("prompt_string")?;
    let data = prompt.at("multimodal_data")?;
    let picture =
        |item: Field| Ok(Picture { source: Source::from_url(item.read()?), origin: item.path, kind: Kind::Visual });
    let media: Vec<_> = data.items()?.map(picture).collect::<Result<_, Error>>()?;
    let markers = text.matches(MEDIA_MARKER).count();
    if markers != media.len() {
        let count = media.len();
        return Err(data.refusal(format!("has {count} pictures, but prompt_string has {MEDIA_MARKER} {markers} times")));
    }
    let parts = text.split(MEDIA_MARKER).enumerate().flat_map(|(index, text)| {
        index.checked_sub(1).map(RawPart::Media).into_iter().chain([RawPart::Text(text.to_owned())])
    });
    Ok((parts.collect(), media))
}
