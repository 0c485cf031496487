//! Follows a reply to keep its form: where it thinks, for how long, and where a grammar binds it.

use std::collections::VecDeque;

use sublet_domain::{Error, Token};

use super::chooser::Filter;
use super::spelling::Spelling;
use crate::constraint::Matcher;

/// What a stretch of a reply is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Channel {
    /// What the model thinks.
    Thinking,
    /// A tag of the thinking, or a blank beside one.
    Tag,
    /// What it says.
    #[default]
    Content,
    /// Its tool calls.
    Calls,
    /// Another mark of the template's.
    Layout,
}

/// How the reply's text is to be taken apart, after one more token.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// The next stretches that have become certain, each with its length in bytes.
    pub spans: Vec<(Channel, usize)>,
    /// What the text after them is, if the reply ends here.
    pub rest: Channel,
}

/// What may stand in a reply.
#[derive(Default)]
pub struct Form {
    pub thinking: Option<Thinking>,
    /// What may stand before the content, and is no part of it.
    pub prefixes: Vec<String>,
    /// The grammar of the content.
    pub content: Option<Matcher>,
    pub calls: Option<Calls>,
}

/// How thinking is marked, and how long it may last.
pub struct Thinking {
    pub start: String,
    pub end: String,
    /// Whether the vocabulary has a token for `end`. Its letters in several tokens are then mere text.
    pub end_is_token: bool,
    /// Whether `start` counts within the content too.
    pub reopens: bool,
    /// The most tokens that it may take.
    pub budget: Option<u32>,
    /// The tokens that end it, and those that come before them when the budget is spent.
    pub closing: Vec<Token>,
    pub farewell: Vec<Token>,
}

/// How tool calls begin, and their grammar from there on.
pub struct Calls {
    pub matcher: Matcher,
    pub triggers: Vec<String>,
    /// The tokens that begin a call, if the reply must have one.
    pub demanded: Option<Vec<Token>>,
    /// Whether a whole call within the thinking counts.
    pub in_thinking: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Nothing has been said yet.
    Opening {
        has_thought: bool,
    },
    Thinking,
    /// The grammar watches what may be a call within the thinking, and has seen this much. If the text fits to the
    /// end, it was a call. If not, it was a mention.
    Doubt {
        seen: usize,
    },
    Content,
    /// The content has come to a call's tag of this length. Prose after it makes it a mention.
    Tag {
        length: usize,
    },
    /// After a call within the thinking, the thinking's end tag may still come.
    Calls {
        unclosed: bool,
    },
}

/// A text that changes the phase.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cue {
    Start,
    End,
    Prefix,
    Call,
}

/// Keeps one reply to its form.
pub struct Guide {
    spelling: Spelling,
    form: Form,
    phase: Phase,
    /// The text whose channel is not certain yet, and the stretches before it that have not been reported.
    held: Vec<u8>,
    spans: Vec<(Channel, usize)>,
    /// Whether the last token ended the thinking, so that a blank may follow whatever the grammar says.
    just_closed: bool,
    /// The tokens of thinking so far, and its last bytes.
    spent: u32,
    tail: Vec<u8>,
    dictated: VecDeque<Token>,
}

impl Guide {
    /// The guide of a reply that starts in `phase`.
    pub fn new(spelling: Spelling, form: Form, phase: Phase) -> Self {
        let (held, spans, tail, dictated) = Default::default();
        let mut guide = Self { spelling, form, phase, held, spans, just_closed: false, spent: 0, tail, dictated };
        guide.end_thinking_if_spent();
        guide
    }

    /// The next token, if the model has no say in it.
    pub(super) fn dictated(&mut self) -> Option<Token> {
        self.dictated.pop_front()
    }

    /// What comes in place of `refused`. A model that wants to stop too early would ramble on if that were merely
    /// banned, so it is led to the part that is still owed.
    pub(super) fn redirect(&mut self, refused: Token) -> Option<Token> {
        if !self.spelling.vocabulary.is_end_of_generation(refused) {
            return None;
        }
        match (self.phase, &self.form.thinking, self.form.calls.as_ref().and_then(|calls| calls.demanded.as_ref())) {
            (Phase::Thinking | Phase::Doubt { .. }, Some(thinking), _) => {
                self.dictated = thinking.closing.clone().into()
            }
            (Phase::Opening { .. } | Phase::Content, _, Some(demanded)) => {
                self.dictated = demanded.clone().into();
                self.settle(Channel::Content, self.held.len());
                self.phase = Phase::Calls { unclosed: false };
            }
            _ => {}
        }
        self.dictated()
    }

    /// Fails if a grammar has become too costly to follow.
    pub(super) fn check(&self) -> Result<(), Error> {
        self.form.content.iter().chain(self.form.calls.iter().map(|calls| &calls.matcher)).try_for_each(Matcher::check)
    }

    /// Takes `token` as part of the reply.
    pub(super) fn accept(&mut self, token: Token) -> Result<Reading, Error> {
        if self.spelling.vocabulary.is_end_of_generation(token) {
            self.form.content.iter().try_for_each(Matcher::finish)?;
        } else {
            self.read(token)?;
            self.end_thinking_if_spent();
        }
        let rest = match self.phase {
            Phase::Thinking | Phase::Doubt { .. } => Channel::Thinking,
            Phase::Tag { .. } => Channel::Calls,
            _ => Channel::Content,
        };
        Ok(Reading { spans: std::mem::take(&mut self.spans), rest })
    }

    fn read(&mut self, token: Token) -> Result<(), Error> {
        let (is_late_end, is_blank) = (self.is_late_end(token), self.is_blank_after_thinking(token));
        let (before, text) = (self.held.len(), self.spelling.of(token));
        let length = text.len();
        self.held.extend_from_slice(text);
        self.just_closed = false;
        if self.is_thinking() {
            self.spent += 1;
            self.tail.drain(..self.tail.len().saturating_sub(4));
            self.tail.extend_from_slice(text);
        }
        if self.is_thinking() && self.is_end_tag(token) {
            self.settle(Channel::Thinking, before);
            self.close_thinking(length);
        } else if is_late_end || is_blank {
            self.settle(Channel::Tag, length);
            if is_late_end {
                self.phase = Phase::Calls { unclosed: false };
            }
        } else {
            // A grammar may name the token itself, so it is told of it while the text that is held is just that.
            while self.step((before == 0 && self.held.len() == length).then_some(token))? {}
        }
        Ok(())
    }

    /// Works on the text that is held. Returns whether more can be done with it.
    fn step(&mut self, token: Option<Token>) -> Result<bool, Error> {
        let (channel, matcher) = match (self.phase, &mut self.form.content, &mut self.form.calls) {
            (Phase::Opening { .. }, ..) => return Ok(self.open(token)),
            (Phase::Doubt { seen }, ..) => {
                let goes_on = self.watch(seen);
                return self.check().map(|()| goes_on);
            }
            (Phase::Tag { length }, ..) => return Ok(self.after_tag(length)),
            (Phase::Calls { .. }, _, Some(calls)) => (Channel::Calls, &mut calls.matcher),
            (Phase::Content, Some(content), _) => (Channel::Content, content),
            _ => return Ok(self.scan()),
        };
        if (token.is_some() || !self.held.is_empty()) && !matcher.push(token, &self.held) {
            matcher.check()?;
            return Err(Error::Internal("a token has left the grammar".into()));
        }
        self.settle(channel, self.held.len());
        Ok(false)
    }

    /// Tells by its first text what the reply, or its part after the thinking, begins with.
    fn open(&mut self, token: Option<Token>) -> bool {
        let blank = self.held.len() - self.held.trim_ascii_start().len();
        let is_content = self.form.content.as_mut().is_some_and(|content| content.allows(token, &self.held));
        if blank > 0 && !is_content {
            self.settle(Channel::Tag, blank);
            return true;
        }
        let fits = |&(mark, cue): &(&[u8], Cue)| (!is_content || cue == Cue::Call) && agree(mark, &self.held);
        let found = self.cues().find(fits).map(|(mark, cue)| (mark.len(), cue));
        match found {
            _ if self.held.is_empty() && !is_content => return false,
            Some((length, cue)) if length <= self.held.len() => self.follow(cue, length),
            Some(_) if !self.held.is_empty() => return false,
            _ => self.begin_content(token),
        }
        true
    }

    fn begin_content(&mut self, token: Option<Token>) {
        // The token that ended the thinking went on with something that the grammar had no say in.
        if self.form.content.as_mut().is_some_and(|content| !content.allows(token, &self.held)) {
            self.settle(Channel::Layout, self.held.len());
        }
        self.phase = Phase::Content;
    }

    /// Settles free text up to the first place where a cue stands, or may yet come to.
    fn scan(&mut self) -> bool {
        let cue_at = |start: usize| {
            let text = &self.held[start..];
            let (mark, cue) = self.cues().find(|(mark, _)| agree(mark, text))?;
            Some((start, (mark.len() <= text.len()).then_some((cue, mark.len()))))
        };
        let (start, cue) = (0..self.held.len()).find_map(cue_at).unwrap_or((self.held.len(), None));
        self.settle(if self.is_thinking() { Channel::Thinking } else { Channel::Content }, start);
        cue.map(|(cue, length)| self.follow(cue, length)).is_some()
    }

    /// Acts on a cue that the text which is held begins with.
    fn follow(&mut self, cue: Cue, length: usize) {
        match cue {
            Cue::Start => {
                self.settle(Channel::Tag, length);
                self.phase = Phase::Thinking;
            }
            Cue::End => self.close_thinking(length),
            Cue::Prefix => {
                self.settle(Channel::Layout, length);
                self.begin_content(None);
            }
            Cue::Call if self.is_thinking() => self.phase = Phase::Doubt { seen: 0 },
            Cue::Call if self.form.calls.as_mut().is_some_and(|calls| calls.matcher.allows(None, &self.held)) => {
                let is_tag = self.held.len() == length && matches!(self.held.last(), Some(b'>' | b']'));
                self.phase = match &mut self.form.calls {
                    Some(calls) if is_tag && self.phase == Phase::Content => {
                        calls.matcher.push(None, &self.held);
                        Phase::Tag { length }
                    }
                    _ => Phase::Calls { unclosed: false },
                };
            }
            // The token that completed the trigger went on with something else.
            Cue::Call => {
                self.settle(Channel::Content, if self.form.content.is_none() { length } else { 0 });
                self.begin_content(None);
            }
        }
    }

    /// Tells by the text after a call's tag whether that began a call.
    fn after_tag(&mut self, length: usize) -> bool {
        let Some(Calls { matcher, .. }) = self.form.calls.as_mut().filter(|_| self.held.len() > length) else {
            return false;
        };
        if matcher.push(None, &self.held[length..]) {
            self.settle(Channel::Calls, self.held.len());
            self.phase = Phase::Calls { unclosed: false };
            return false;
        }
        matcher.restart();
        self.settle(Channel::Content, length);
        self.phase = Phase::Content;
        true
    }

    fn watch(&mut self, seen: usize) -> bool {
        let Some(Calls { matcher, .. }) = &mut self.form.calls else { return false };
        if seen < self.held.len() && !matcher.push(None, &self.held[seen..]) {
            matcher.restart();
            self.settle(Channel::Thinking, seen.max(1));
            self.phase = Phase::Thinking;
            return true;
        }
        self.phase = Phase::Doubt { seen: self.held.len() };
        if matcher.is_complete() {
            self.settle(Channel::Calls, self.held.len());
            self.phase = Phase::Calls { unclosed: true };
        }
        false
    }

    /// The texts that would change the phase.
    fn cues(&self) -> impl Iterator<Item = (&[u8], Cue)> {
        let is_opening = matches!(self.phase, Phase::Opening { .. });
        let thinking = self.form.thinking.as_ref().and_then(|thinking| match self.phase {
            Phase::Thinking => (!thinking.end_is_token).then_some([Some((&thinking.end, Cue::End)), None]),
            Phase::Opening { has_thought: false } => Some([Some((&thinking.start, Cue::Start)), None]),
            _ => (thinking.reopens && self.form.content.is_none())
                .then_some([Some((&thinking.start, Cue::Start)), Some((&thinking.end, Cue::End))]),
        });
        let prefixes = self.form.prefixes.iter().filter(move |_| is_opening).map(|prefix| (prefix, Cue::Prefix));
        let calls = self.form.calls.iter().filter(|calls| calls.in_thinking || !self.is_thinking());
        let calls = calls.flat_map(|calls| &calls.triggers).map(|trigger| (trigger, Cue::Call));
        thinking.into_iter().flatten().flatten().chain(prefixes).chain(calls).map(|(mark, cue)| (mark.as_bytes(), cue))
    }

    /// Whether a reply whose content has a grammar may begin with `text`, which is no content.
    fn may_open_with(&mut self, text: &[u8]) -> bool {
        let text = text.trim_ascii_start();
        // A single sign says too little about what the model is after, and it would have to go on.
        let fits = |mark: &[u8]| text.len() > self.held.len().max(1) && agree(mark, text);
        let found = self.cues().find(|(mark, _)| fits(mark)).map(|(mark, cue)| (mark.len(), cue));
        match (found, &mut self.form.content, &mut self.form.calls) {
            (Some((_, Cue::Call)), _, Some(calls)) => calls.matcher.allows(None, text),
            (Some((length, Cue::Prefix)), Some(content), _) if length < text.len() => {
                content.allows(None, &text[length..])
            }
            _ => found.is_some(),
        }
    }

    fn may_end(&mut self) -> bool {
        let is_thinking = self.is_thinking();
        match (self.phase, &mut self.form.calls, &mut self.form.content) {
            (Phase::Calls { .. }, Some(calls), _) => calls.matcher.is_complete(),
            (Phase::Tag { .. }, ..) | (_, Some(Calls { demanded: Some(_), .. }), _) => false,
            (_, _, Some(content)) => !is_thinking && self.held.is_empty() && content.is_complete(),
            _ => true,
        }
    }

    fn is_end_tag(&self, token: Token) -> bool {
        self.form.thinking.as_ref().is_some_and(|one| self.spelling.of(token).trim_ascii() == one.end.as_bytes())
    }

    /// Whether `token` closes the thinking after a whole call within it.
    fn is_late_end(&mut self, token: Token) -> bool {
        self.phase == Phase::Calls { unclosed: true } && self.is_end_tag(token) && self.may_end()
    }

    fn is_blank_after_thinking(&self, token: Token) -> bool {
        let text = self.spelling.of(token);
        self.just_closed && self.held.is_empty() && !text.is_empty() && text.trim_ascii().is_empty()
    }

    /// Ends the thinking with a tag of `length` bytes.
    fn close_thinking(&mut self, length: usize) {
        if let (Phase::Doubt { .. }, Some(calls)) = (self.phase, &mut self.form.calls) {
            calls.matcher.restart();
        }
        self.settle(Channel::Tag, length);
        (self.phase, self.just_closed) = (Phase::Opening { has_thought: true }, true);
        self.dictated.clear();
    }

    fn settle(&mut self, channel: Channel, length: usize) {
        self.held.drain(..length);
        self.spans.extend((length > 0).then_some((channel, length)));
    }

    fn end_thinking_if_spent(&mut self) {
        let (Phase::Thinking, Some(thinking)) = (self.phase, &self.form.thinking) else { return };
        let is_cut = |bytes: &[u8]| std::str::from_utf8(bytes).is_err_and(|error| error.error_len().is_none());
        if thinking.budget.is_some_and(|budget| self.spent >= budget)
            && self.dictated.is_empty()
            && !self.tail.utf8_chunks().last().is_some_and(|chunk| is_cut(chunk.invalid()))
        {
            self.dictated = thinking.farewell.iter().chain(&thinking.closing).copied().collect();
        }
    }

    fn is_thinking(&self) -> bool {
        matches!(self.phase, Phase::Thinking | Phase::Doubt { .. })
    }
}

impl Filter for Guide {
    fn allows(&mut self, token: Token) -> bool {
        if self.spelling.vocabulary.is_end_of_generation(token) {
            return self.may_end();
        }
        if self.is_late_end(token) || self.is_blank_after_thinking(token) {
            return true;
        }
        let text = self.spelling.of(token);
        match (self.phase, &mut self.form.content, &mut self.form.calls) {
            (Phase::Calls { .. }, _, Some(calls)) => calls.matcher.allows(Some(token), text),
            (Phase::Tag { .. }, _, Some(calls)) => is_prose(text) || calls.matcher.allows(Some(token), text),
            (Phase::Content, Some(content), _) => content.allows(Some(token), text),
            (Phase::Opening { .. }, Some(content), _) => {
                let joined = [&self.held[..], text].concat();
                content.allows(self.held.is_empty().then_some(token), &joined)
                    || self.just_closed && content.allows(None, joined.trim_ascii_start())
                    || self.may_open_with(&joined)
            }
            _ => true,
        }
    }

    fn contenders(&mut self) -> Option<Vec<Token>> {
        let initials: Vec<_> = self.cues().filter_map(|(mark, _)| mark.first().copied()).collect();
        let mut tokens = match (self.phase, &mut self.form.content, &mut self.form.calls) {
            (Phase::Opening { .. }, Some(content), _) if self.held.is_empty() => {
                content.contenders_after_blanks(initials.into_iter())?
            }
            _ if self.just_closed => return None,
            (Phase::Calls { unclosed: false }, _, Some(calls)) => calls.matcher.contenders()?,
            (Phase::Content, Some(content), _) => content.contenders()?,
            _ => return None,
        };
        tokens.extend(self.spelling.vocabulary.ends_of_generation());
        Some(tokens)
    }
}

/// Whether `text` goes on with a sentence or a quotation. A call in the wrong form begins otherwise, and is put right.
fn is_prose(text: &[u8]) -> bool {
    match text {
        [b' ', next, ..] => next.is_ascii_alphabetic() || !next.is_ascii(),
        [first, ..] => b"`'\",.:;!?)*\\".contains(first) || !first.is_ascii(),
        [] => false,
    }
}

/// Whether one of two texts begins with the other.
fn agree(one: &[u8], other: &[u8]) -> bool {
    one.starts_with(other) || other.starts_with(one)
}
