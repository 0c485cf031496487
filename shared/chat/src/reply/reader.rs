//! From a reply's tokens to the deltas that a caller sees.

use std::any::Any;

use sublet_domain::{ChosenToken, Delta, Finish, ScoredToken, Timings, Token};

use super::calls::CallReader;
use super::characters::Characters;
use super::stops::Stops;
use crate::sampling::{Channel, Sampled, Spelling};
use crate::shared::Shared;

/// Where a reply's thinking goes.
pub enum Layout {
    /// Apart from the content, and without the blank at its start unless it `continues` one.
    Separate { continues: bool },
    /// Into the content, with its tags, of which the prompt has written this much.
    Inline(String),
}

/// Reads one reply, in time linear in its length.
pub struct Reader {
    spelling: Spelling,
    calls: Option<CallReader>,
    stops: Shared<Vec<String>, Stops>,
    is_inline: bool,
    has_thought: bool,
    /// The text whose channel is not certain yet, and where it goes if the reply ends here.
    held: Vec<u8>,
    rest: Channel,
    /// The channel of the character that is being put together.
    channel: Channel,
    characters: Characters,
    /// What has not been sent yet.
    reasoning: String,
    content: String,
    tokens: Vec<ChosenToken>,
    /// The fewest blanks that a line may begin with, and how many the current one still lacks.
    least_indent: usize,
    lacking_indent: usize,
    /// What ended the content.
    stop: Option<Finish>,
    timings: Timings,
    /// What the request's other choices may yet want to share.
    kept: Option<Box<dyn Any + Send + Sync>>,
}

impl Reader {
    pub(crate) fn new(
        spelling: Spelling,
        layout: Layout,
        calls: Option<CallReader>,
        stops: Shared<Vec<String>, Stops>,
    ) -> Self {
        Self {
            spelling,
            calls,
            stops,
            is_inline: matches!(layout, Layout::Inline(_)),
            has_thought: matches!(layout, Layout::Separate { continues: true }),
            held: Vec::new(),
            rest: Channel::Content,
            channel: Channel::Content,
            characters: Characters::default(),
            reasoning: String::new(),
            content: if let Layout::Inline(opening) = layout { opening } else { String::new() },
            tokens: Vec::new(),
            least_indent: 0,
            lacking_indent: 0,
            stop: None,
            timings: Timings::default(),
            kept: None,
        }
    }

    /// Keeps `value` alive until the reply ends.
    pub(crate) fn keep(&mut self, value: impl Any + Send + Sync) {
        self.kept = Some(Box::new(value));
    }

    /// Ends the content at the first new line that begins with fewer `blanks`.
    pub(crate) fn demand_indent(&mut self, blanks: usize) {
        self.least_indent = blanks;
    }

    /// Adds a token.
    pub fn push(&mut self, sampled: Sampled, timings: Timings) {
        let Sampled { token, logprob, alternatives, reading } = sampled;
        let scored =
            |(token, logprob): (Token, f32)| ScoredToken { token, bytes: self.spelling.of(token).into(), logprob };
        let alternatives = alternatives.into_iter().map(scored).collect();
        self.tokens.push(ChosenToken { chosen: scored((token, logprob)), alternatives });
        (self.timings, self.rest) = (timings, reading.rest);
        if !self.spelling.vocabulary.is_end_of_generation(token) {
            self.held.extend_from_slice(self.spelling.of(token));
        }
        reading.spans.into_iter().for_each(|(channel, length)| self.settle(channel, length));
    }

    /// Reads what was held back for tokens that will not come.
    pub fn finish(&mut self) {
        if !self.held.is_empty() {
            self.settle(self.rest, self.held.len());
        }
        self.end_character();
        self.calls.iter_mut().for_each(CallReader::finish);
    }

    /// Why the content has ended, if a stop string or a line's indent has ended it.
    pub fn stop(&self) -> Option<&Finish> {
        self.stop.as_ref()
    }

    /// Whether a tool call has begun.
    pub fn has_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(CallReader::has_calls)
    }

    /// The counts and times up to the last token.
    pub fn timings(&self) -> Timings {
        self.timings
    }

    /// What is new since the last delta. Before the `last`, that is nothing unless there is text.
    pub fn delta(&mut self, last: bool) -> Option<Delta> {
        let safe = if last || self.has_calls() { self.content.len() } else { self.stops.safe_length(&self.content) };
        let delta = Delta {
            reasoning: std::mem::take(&mut self.reasoning),
            content: self.content.drain(..safe).collect(),
            tool_calls: self.calls.as_mut().map(CallReader::take).unwrap_or_default(),
            timings: self.timings,
            ..Delta::default()
        };
        let has_text = !(delta.reasoning.is_empty() && delta.content.is_empty() && delta.tool_calls.is_empty());
        (has_text || last && !self.tokens.is_empty())
            .then(|| Delta { tokens: std::mem::take(&mut self.tokens), ..delta })
    }

    /// Moves the first `length` bytes that are held to `channel`.
    fn settle(&mut self, channel: Channel, length: usize) {
        if channel != self.channel {
            self.end_character();
            self.channel = channel;
        }
        let text = self.characters.push(self.held.drain(..length).as_slice());
        self.write(&text);
    }

    fn end_character(&mut self) {
        let text = self.characters.finish();
        self.write(&text);
    }

    fn write(&mut self, text: &str) {
        match self.channel {
            _ if self.stop.is_some() || text.is_empty() => {}
            Channel::Content => self.write_content(text),
            Channel::Thinking | Channel::Tag if self.is_inline && !self.has_calls() => self.write_content(text),
            Channel::Thinking => {
                let text = if self.has_thought { text } else { text.trim_start() };
                self.has_thought |= !text.is_empty();
                self.reasoning += text;
            }
            Channel::Calls => self.calls.iter_mut().for_each(|calls| calls.push(text)),
            Channel::Tag | Channel::Layout => {}
        }
    }

    fn write_content(&mut self, text: &str) {
        let from = self.content.len();
        let dedent = text.bytes().position(|byte| {
            let is_dedent = self.lacking_indent > 0 && !matches!(byte, b' ' | b'\t');
            self.lacking_indent = if byte == b'\n' { self.least_indent } else { self.lacking_indent.saturating_sub(1) };
            is_dedent
        });
        self.content += &text[..dedent.unwrap_or(text.len())];
        self.stop = dedent.map(|_| Finish::MaxTokens);
        if let Some((start, stop)) = self.stops.find(&self.content, from) {
            self.stop = Some(Finish::Stop(stop.to_owned()));
            self.content.truncate(start);
        }
    }
}
