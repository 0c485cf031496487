//! Parts of a chat that cannot be shown to the model.
//!
//! An agent resends its history and cannot repair it, so a refusal would repeat for ever. Only the message that the user
//! has just written is refused. Anywhere else a note takes the part's place.

use std::collections::HashSet;
use std::mem::take;

use sublet_domain::{Error, Input, Media, Message, Part, RawPart, Role};

use crate::limits;
use crate::pictures::{Picture, Source};

/// Past the limit, the oldest pictures go this many at a time, since each step voids the prompt cache.
const DROPPED_AT_ONCE: usize = 64;
/// The most omissions that one line of the log names.
const LOGGED: usize = 5;

/// A piece of what the model is shown in a file's place.
pub enum Piece {
    Text(String),
    Medium(Media),
}

impl Piece {
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Medium(medium) => medium.own_bytes(),
        }
    }
}

/// What has become of each of a request's media so far.
pub struct Omissions {
    /// The indices of those that may be left out.
    optional: HashSet<usize>,
    origins: Vec<String>,
    outcomes: Vec<Result<Vec<Piece>, String>>,
}

impl Omissions {
    /// Also brings the number of pictures within the limit.
    pub fn new(input: &Input, pictures: &mut [Picture]) -> Result<Self, Error> {
        let optional = match input {
            Input::Chat(chat) => optional(&chat.messages),
            Input::Raw(_) | Input::Infill(_) | Input::Pair(_) => HashSet::new(),
        };
        let origins = pictures.iter().map(|picture| picture.origin.clone()).collect();
        let real = pictures.iter_mut().enumerate().filter(|(_, it)| !matches!(it.source, Source::Unshowable(_)));
        let (older, needed): (Vec<_>, Vec<_>) = real.partition(|(index, _)| optional.contains(index));
        let (count, limit) = (older.len() + needed.len(), limits::PICTURES);
        if needed.len() > limit {
            return Err(Error::Invalid(format!("the request has {count} pictures, and the limit is {limit}")));
        }
        for (_, picture) in older.into_iter().take(count.saturating_sub(limit).next_multiple_of(DROPPED_AT_ONCE)) {
            picture.source = Source::Unshowable(format!("the conversation has more than {limit} pictures and sounds"));
        }
        Ok(Self { optional, origins, outcomes: Vec::new() })
    }

    /// For each medium, whether a note may take its place.
    pub fn may_omit(&self) -> Vec<bool> {
        (0..self.origins.len()).map(|index| self.optional.contains(&index)).collect()
    }

    /// Takes the outcome of the next medium, and fails if the request must.
    pub fn record(&mut self, outcome: Result<Vec<Piece>, Error>) -> Result<(), Error> {
        let index = self.outcomes.len();
        self.outcomes.push(match outcome {
            Err(Error::Invalid(cause) | Error::Unsupported(cause)) if self.optional.contains(&index) => Err(cause),
            outcome => Ok(outcome?),
        });
        Ok(())
    }

    /// Puts each file's pieces or its note into `input`, and returns the media that it then points to.
    pub fn apply(self, input: &mut Input) -> Vec<Media> {
        let causes: Vec<_> = self.outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
        if !causes.is_empty() {
            let (count, first) = (causes.len(), &causes[..causes.len().min(LOGGED)]);
            tracing::warn!("a note to the model replaces {count} of the request's parts: {first:?}");
        }
        let (mut media, mut parts) = (Vec::new(), Vec::new());
        for (outcome, origin) in self.outcomes.into_iter().zip(self.origins) {
            let pieces = outcome.unwrap_or_else(|cause| {
                // The note leaves out the part's place, which moves when a client trims its history.
                let cause = cause.strip_prefix(&format!("{origin}: ")).unwrap_or(&cause);
                vec![Piece::Text(format!("[An attachment is left out here: {cause}]"))]
            });
            parts.push(Vec::from_iter(pieces.into_iter().map(|piece| match piece {
                Piece::Text(text) => Part::Text(text),
                Piece::Medium(medium) => {
                    media.push(medium);
                    Part::Media(media.len() - 1)
                }
            })));
        }
        let show = |content: &mut Vec<Part>| {
            let shown = |part| if let Part::Media(index) = part { parts[index].clone() } else { vec![part] };
            *content = take(content).into_iter().flat_map(shown).collect();
        };
        match input {
            Input::Chat(chat) => chat.messages.iter_mut().for_each(|message| show(&mut message.content)),
            Input::Pair(pair) => pair.iter_mut().for_each(show),
            Input::Infill(_) => {}
            Input::Raw(prompt) => {
                let raw = |part: &Part| if let Part::Media(index) = part { Some(RawPart::Media(*index)) } else { None };
                let shown = |part| match part {
                    RawPart::Media(index) => parts[index].iter().filter_map(raw).collect(),
                    other => vec![other],
                };
                *prompt = take(prompt).into_iter().flat_map(shown).collect();
            }
        }
        media
    }
}

/// The media outside the message that the user has just written.
fn optional(messages: &[Message]) -> HashSet<usize> {
    let mut turns = messages.iter().enumerate().rev().filter(|(_, message)| message.role != Role::System).peekable();
    // The start of the reply.
    turns.next_if(|(_, message)| message.role == Role::Assistant && message.tool_calls.is_empty());
    let newest = turns.next().filter(|(_, message)| message.role == Role::User).map(|(place, _)| place);
    // Where a tool's result cannot hold a file, agents send the file in a user's message after it.
    let newest = newest.filter(|_| turns.next().is_none_or(|(_, before)| before.role != Role::Tool));
    let others = messages.iter().enumerate().filter(|(place, _)| Some(*place) != newest);
    let parts = others.flat_map(|(_, message)| &message.content);
    parts.filter_map(|part| if let Part::Media(index) = part { Some(*index) } else { None }).collect()
}
