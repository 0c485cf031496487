//! Builds a chat request. The parts that the chat dialects have in common are read here.

use serde_json::Value;
use sublet_domain::{Chat, Error, Input, Message, Options, Part, Request, Role};

use super::field::Field;
use super::tools::{Callees, Toolbox};
use super::{options, surrogates};
use crate::pictures::{Kind, Picture, Source, as_text, is_pdf};

/// Claude Code opens its system prompt with this, and with values that differ between requests.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// A chat request being read.
#[derive(Default)]
pub struct Conversation {
    pub chat: Chat,
    pub options: Options,
    pub tools: Toolbox,
    pictures: Vec<Picture>,
}

impl Conversation {
    /// Starts from llama-server's fields in `body`.
    pub fn new(body: &Field) -> Result<Self, Error> {
        Ok(Self { chat: options::chat_settings(body)?, options: options::options(body)?, ..Self::default() })
    }

    pub fn say(&mut self, role: Role, content: Vec<Part>) {
        self.push(Message { role, content, ..Message::default() });
    }

    /// Adds the result of the call `id`.
    pub fn answer(&mut self, id: String, content: Vec<Part>) {
        self.push(Message { role: Role::Tool, content, tool_call_id: id, ..Message::default() });
    }

    pub fn push(&mut self, mut message: Message) {
        if let (Role::System, [Part::Text(first), rest @ ..]) = (message.role, &mut message.content[..])
            && let Some(prompt) = after_billing_header(first)
        {
            if prompt.is_empty() && rest.is_empty() {
                return;
            }
            *first = prompt.to_owned();
        }
        if matches!(message.role, Role::System | Role::Tool) {
            message.content = joined(message.content);
        }
        self.chat.messages.push(message);
    }

    /// Takes the picture at `url`, which `part` holds.
    pub fn picture(&mut self, url: &str, part: &Field) -> Part {
        self.medium(Source::from_url(url), Kind::Visual, part)
    }

    /// Takes OpenAI's `input_audio` part. Its file travels as a picture's does, and its bytes decide its format.
    pub fn sound(&mut self, part: &Field) -> Result<Part, Error> {
        let url = match part.value.get("input_audio") {
            Some(_) => part.at("input_audio")?.first_of(&["data", "url"])?,
            None => part.at("audio_url")?,
        };
        self.linked_as(Kind::Unstated, &url, part)
    }

    /// Takes llama-server's `input_video` part, or vLLM's `video_url`.
    pub fn video(&mut self, part: &Field) -> Result<Part, Error> {
        let video = part.first_of(&["video_url", part.get("type")?])?;
        let url = if video.value.is_string() { video } else { video.first_of(&["data", "url"])? };
        Ok(self.medium(Source::from_url(url.read()?), Kind::Video, part))
    }

    /// Takes the picture at `url`, for which `part` may have a file's id instead.
    pub fn linked(&mut self, url: &Field, part: &Field) -> Result<Part, Error> {
        self.linked_as(Kind::Visual, url, part)
    }

    fn linked_as(&mut self, kind: Kind, url: &Field, part: &Field) -> Result<Part, Error> {
        if url.is_missing() && !part.at("file_id")?.is_missing() {
            return Ok(self.stored_file(part));
        }
        Ok(self.medium(Source::from_url(url.read()?), kind, part))
    }

    /// Takes OpenAI's description of a file, which `part` holds.
    pub fn file(&mut self, file: &Field, part: &Field) -> Result<Part, Error> {
        let Some(url) = file.first_of(&["file_data", "file_url"])?.read::<Option<&str>>()? else {
            return Ok(self.stored_file(part));
        };
        let name = file.get::<Option<&str>>("filename")?;
        let claims_pdf = url.starts_with("data:application/pdf") || name.is_some_and(|name| name.ends_with(".pdf"));
        Ok(self.document(url, name.map(|name| format!("File: {name}\n")).unwrap_or_default(), claims_pdf, part))
    }

    /// Takes the file at `url`, to be shown below `heading`. A text file is shown as text.
    pub fn document(&mut self, url: &str, heading: String, claims_pdf: bool, part: &Field) -> Part {
        let source = Source::from_url(url);
        if let Source::Inline(data) = &source {
            let fault = match as_text(data, &heading) {
                _ if claims_pdf && data.is_empty() => Some("the PDF is empty"),
                Some(text) => return Part::Text(text),
                None => (claims_pdf && !is_pdf(data)).then_some("the file is no PDF: it does not begin with %PDF-"),
            };
            if let Some(fault) = fault {
                return self.medium(Source::Unshowable(fault.into()), Kind::Document { heading }, part);
            }
        }
        self.medium(source, Kind::Document { heading }, part)
    }

    pub fn stored_file(&mut self, part: &Field) -> Part {
        self.unshowable("a file_id cannot be read, since this server stores no files; send the file's content", part)
    }

    /// Takes a part of a type that is not known here.
    pub fn unknown(&mut self, part: &Field) -> Result<Part, Error> {
        // The cause may be logged.
        let kind: String = part.get::<&str>("type")?.chars().take(60).collect();
        Ok(self.unshowable(&format!("a part of the type {kind:?} cannot be shown to this model"), part))
    }

    /// Takes a part that the model cannot be shown. Its place decides whether that is a refusal or a note.
    pub fn unshowable(&mut self, cause: &str, part: &Field) -> Part {
        self.medium(Source::Unshowable(cause.to_owned()), Kind::Unstated, part)
    }

    fn medium(&mut self, source: Source, kind: Kind, part: &Field) -> Part {
        self.pictures.push(Picture { source, origin: part.path.clone(), kind });
        Part::Media(self.pictures.len() - 1)
    }

    /// Reads content that is missing, a string, or an array of what `part` reads. Its empty forms all give no parts.
    pub fn content(
        &mut self,
        content: &Field,
        part: fn(&mut Self, &Field) -> Result<Part, Error>,
    ) -> Result<Vec<Part>, Error> {
        match content.value {
            Value::String(text) if text.is_empty() => Ok(Vec::new()),
            Value::String(text) => Ok(vec![Part::Text(text.clone())]),
            Value::Null | Value::Array(_) => content.items()?.map(|item| part(self, &item)).collect(),
            _ => Err(content.expected("a string or an array")),
        }
    }

    pub fn finish(mut self) -> (Request<Picture>, Callees) {
        let callees = self.tools.close(&mut self.chat);
        (Request { input: Input::Chat(self.chat), media: self.pictures, options: self.options }, callees)
    }
}

pub fn role(message: &Field) -> Result<Role, Error> {
    let role = message.at("role")?;
    match role.read()? {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" => Ok(Role::Tool),
        _ => Err(role.expected("system, developer, user, assistant or tool")),
    }
}

/// A past call's arguments as JSON text. Clients send text, perhaps cut off, or the value itself.
pub fn arguments(field: &Field) -> String {
    match field.value {
        Value::Null => String::new(),
        Value::String(text) => surrogates::mend(text).into_owned(),
        value => value.to_string(),
    }
}

/// Runs neighbouring texts together. A line break keeps apart those that would touch, such as the items of a list.
pub fn joined(parts: impl IntoIterator<Item = Part>) -> Vec<Part> {
    let mut joined = Vec::new();
    for part in parts {
        match (joined.last_mut(), part) {
            (Some(Part::Text(before)), Part::Text(text)) => append(before, &text),
            (_, part) => joined.push(part),
        }
    }
    joined
}

/// Adds `more` to `text`, on a new line if they would touch.
pub fn append(text: &mut String, more: &str) {
    let is_ink = |character: char| !character.is_whitespace();
    if text.ends_with(is_ink) && more.starts_with(is_ink) {
        text.push('\n');
    }
    *text += more;
}

/// A record that the vendor's servers made, as JSON without what no model can read: ciphertext and base64 files.
pub fn record(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(record).collect(),
        Value::Object(members) => {
            let is_opaque = |key: &str| key.starts_with("encrypted_") || key == "data" && value["type"] == "base64";
            members.iter().filter(|(key, _)| !is_opaque(key)).map(|(key, member)| (key, record(member))).collect()
        }
        _ => value.clone(),
    }
}

/// What follows the header and its `key=value;` pairs. Proxies join it to the prompt with or without a line break.
fn after_billing_header(text: &str) -> Option<&str> {
    let mut rest = text.strip_prefix(BILLING_HEADER)?;
    loop {
        let pair = rest.trim_start_matches(' ');
        let (word, after) = pair.split_at(pair.find(|it: char| it == ';' || it.is_whitespace()).unwrap_or(pair.len()));
        if !word.contains('=') {
            return Some(rest.trim_start());
        }
        rest = after.strip_prefix(';').unwrap_or(after);
    }
}
