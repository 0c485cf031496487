//! Requests, as callers send them and as the gateway passes them on.

use bytes::Bytes;
use sublet_domain::{Error, Infill, Input, Media, MediaFile, Options, Passage, RawPart, Request};

use crate::chat;
use crate::scalar::each;
use crate::v1::{self, prepared_request, prompt_part};

/// Given the file of an `image` or a `video` part, tells its index among the request's media.
pub(crate) type Place<'a> = dyn FnMut(MediaFile) -> Result<usize, Error> + 'a;

impl From<Request<Media>> for v1::PreparedRequest {
    fn from(request: Request<Media>) -> Self {
        let stream = request.options.stream;
        let options = Some(request.options.into());
        let mut placements = Vec::new();
        let input = match request.input {
            Input::Chat(chat) => {
                prepared_request::Input::Chat(v1::ChatRequest { options, ..chat::to_wire(chat, &mut placements) })
            }
            Input::Raw(parts) => {
                let prompt = parts.into_iter().map(|part| part_to_wire(part, &mut placements)).collect();
                prepared_request::Input::Completion(v1::CompletionRequest { prompt, options })
            }
            Input::Infill(Infill { prefix, prompt, suffix, extra }) => {
                let extra = extra.into_iter().map(|(filename, text)| v1::Snippet { filename, text }).collect();
                prepared_request::Input::Infill(v1::InfillRequest { prefix, prompt, suffix, extra, options })
            }
            Input::Pair(pair) => {
                let [query, document] =
                    pair.map(|parts| Some(v1::Passage { content: chat::parts_to_wire(parts, &mut placements) }));
                prepared_request::Input::Pair(v1::Pair { query, document, options })
            }
        };
        Self { input: Some(input), media: each(request.media), placements, stream, follows: false }
    }
}

impl TryFrom<v1::PreparedRequest> for Request<Media> {
    type Error = Error;

    /// Every index in the result points into `media`.
    fn try_from(request: v1::PreparedRequest) -> Result<Self, Error> {
        let media = crate::media::from_wire(request.media)?;
        let mut placements = request.placements.into_iter().map(|index| index as usize);
        let input = request.input.ok_or_else(|| Error::Invalid("the request has no input".into()))?;
        let (input, options) = input_from_wire(input, &mut |MediaFile { origin, .. }| {
            let index = placements.next().filter(|&index| index < media.len());
            index.ok_or_else(|| Error::Invalid(format!("{origin} points to no picture")))
        })?;
        Ok(Self { input, media, options: Options { stream: request.stream, ..options } })
    }
}

impl TryFrom<v1::ChatRequest> for Request {
    type Error = Error;

    fn try_from(request: v1::ChatRequest) -> Result<Self, Error> {
        with_files(prepared_request::Input::Chat(request))
    }
}

impl TryFrom<v1::CompletionRequest> for Request {
    type Error = Error;

    fn try_from(request: v1::CompletionRequest) -> Result<Self, Error> {
        with_files(prepared_request::Input::Completion(request))
    }
}

impl TryFrom<v1::InfillRequest> for Request {
    type Error = Error;

    fn try_from(request: v1::InfillRequest) -> Result<Self, Error> {
        with_files(prepared_request::Input::Infill(request))
    }
}

impl v1::Passage {
    /// The passage, which the request holds at the path `owner`.
    pub fn read(self, owner: &str) -> Result<Passage, Error> {
        let mut media = Vec::new();
        let content = chat::parts_from_wire(self.content, owner, &mut |file| {
            media.push(file);
            Ok(media.len() - 1)
        })?;
        Ok(Passage { content, media })
    }
}

impl TryFrom<v1::EmbedRequest> for Request {
    type Error = Error;

    fn try_from(request: v1::EmbedRequest) -> Result<Self, Error> {
        v1::CompletionRequest { prompt: request.prompt, options: None }.try_into()
    }
}

fn with_files(input: prepared_request::Input) -> Result<Request, Error> {
    let mut media = Vec::new();
    let (input, options) = input_from_wire(input, &mut |file| {
        media.push(file);
        Ok(media.len() - 1)
    })?;
    Ok(Request { input, media, options })
}

fn input_from_wire(input: prepared_request::Input, place: &mut Place<'_>) -> Result<(Input, Options), Error> {
    let (options, input) = match input {
        prepared_request::Input::Chat(mut chat) => (chat.options.take(), Input::Chat(chat::from_wire(chat, place)?)),
        prepared_request::Input::Completion(completion) => {
            let parts = completion.prompt.into_iter().enumerate().map(|(at, part)| part_from_wire(part, at, place));
            (completion.options, Input::Raw(parts.collect::<Result<_, _>>()?))
        }
        prepared_request::Input::Infill(v1::InfillRequest { prefix, prompt, suffix, extra, options }) => {
            let extra = extra.into_iter().map(|snippet| (snippet.filename, snippet.text)).collect();
            (options, Input::Infill(Infill { prefix, prompt, suffix, extra }))
        }
        prepared_request::Input::Pair(v1::Pair { query, document, options }) => {
            let query = chat::parts_from_wire(query.unwrap_or_default().content, "query", place)?;
            let document = chat::parts_from_wire(document.unwrap_or_default().content, "document", place)?;
            (options, Input::Pair([query, document]))
        }
    };
    Ok((input, options.unwrap_or_default().try_into()?))
}

fn part_to_wire(part: RawPart, placements: &mut Vec<u32>) -> v1::PromptPart {
    let kind = match part {
        RawPart::Text(text) => prompt_part::Kind::Text(text),
        RawPart::Tokens(tokens) => prompt_part::Kind::Tokens(tokens.into()),
        RawPart::Media(index) => {
            placements.push(index as u32);
            prompt_part::Kind::Image(Bytes::new())
        }
    };
    v1::PromptPart { kind: Some(kind) }
}

fn part_from_wire(part: v1::PromptPart, at: usize, place: &mut Place<'_>) -> Result<RawPart, Error> {
    let mut file = |data, is_video| place(MediaFile { data, origin: format!("prompt[{at}]"), is_video });
    match part.kind {
        Some(prompt_part::Kind::Text(text)) => Ok(RawPart::Text(text)),
        Some(prompt_part::Kind::Tokens(tokens)) => Ok(RawPart::Tokens(tokens.into())),
        Some(prompt_part::Kind::Image(data)) => file(data, false).map(RawPart::Media),
        Some(prompt_part::Kind::Video(data)) => file(data, true).map(RawPart::Media),
        None => Err(Error::Invalid(format!("prompt[{at}] has no text, image or tokens"))),
    }
}
