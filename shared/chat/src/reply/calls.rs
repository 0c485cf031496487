//! Reads tool calls as they grow. A grammar has made sure of their form.

use std::sync::Arc;

use rand::distr::{Alphanumeric, SampleString};
use serde_json::Value;
use sublet_domain::ToolCallDelta;

use super::values::{Transcoder, escaped};
use crate::constraint::{Callable, Kind, Object, Shape};
use crate::format::{CallSyntax, Fit, Frame, Tagged};

pub struct CallReader {
    syntax: Arc<CallSyntax>,
    callable: Callable,
    /// What has not been read yet.
    text: String,
    has_ended: bool,
    state: State,
    /// The shape of the latest call's arguments, and how many of those it has had.
    shape: Shape,
    arguments: usize,
    /// The arguments that wait for the call's end, because the others decide on their types.
    undecided: Vec<(String, Written)>,
    count: u32,
    deltas: Vec<ToolCallDelta>,
}

enum State {
    /// Before the first call's arguments.
    Head,
    Json(Transcoder),
    /// Before an argument or the call's end.
    Between,
    /// Within an argument that has no quotes. It has been searched for its end up to `searched`.
    Text {
        key: String,
        searched: usize,
        /// The first end that was passed over, since the argument may be JSON that has it in a string.
        passed: Option<usize>,
    },
    /// Within one that is known to be a string, and is sent as it comes.
    String,
    Value {
        key: String,
        transcoder: Transcoder,
        json: String,
    },
    /// After a value.
    Wrapper(Frame),
    /// After the JSON of the arguments.
    Close,
    /// After a call.
    Next,
}

enum Written {
    /// A string, or the spelling of another value.
    Untyped(String),
    Json(String),
}

impl CallReader {
    pub fn new(syntax: Arc<CallSyntax>, callable: Callable) -> Self {
        let (text, undecided, deltas) = Default::default();
        Self {
            syntax,
            callable,
            text,
            has_ended: false,
            state: State::Head,
            shape: Shape::ANY,
            arguments: 0,
            undecided,
            count: 0,
            deltas,
        }
    }

    pub fn push(&mut self, text: &str) {
        self.text += text;
        let syntax = Arc::clone(&self.syntax);
        while self.step(&syntax).is_some() {}
    }

    /// Reads what waited for more text.
    pub fn finish(&mut self) {
        self.has_ended = true;
        self.push("");
    }

    /// Whether a call has begun.
    pub fn has_calls(&self) -> bool {
        self.count > 0
    }

    /// What is new since this was last asked.
    pub fn take(&mut self) -> Vec<ToolCallDelta> {
        std::mem::take(&mut self.deltas)
    }

    /// Goes on to the next state, unless that needs more text.
    fn step(&mut self, syntax: &CallSyntax) -> Option<()> {
        let tagged = syntax.tagged.as_ref();
        self.state = match &mut self.state {
            State::Head => self.begin(&syntax.heads, tagged.is_some())?,
            State::Next => {
                self.text.drain(..self.text.len() - self.text.trim_start().len());
                self.begin(syntax.next.as_slice(), tagged.is_some())?
            }
            State::Json(transcoder) => {
                let mut json = String::new();
                self.text.drain(..transcoder.read(&self.text, None, &mut json));
                let is_done = transcoder.is_done();
                self.send(&json);
                is_done.then_some(State::Close)?
            }
            State::Close => self.skip(&syntax.close).map(|()| State::Next)?,
            State::Between => self.between(&syntax.close, tagged?)?,
            State::Text { key, searched, passed } => {
                let (key, from, passed) = (key.clone(), std::mem::replace(searched, self.text.len()), *passed);
                self.text_argument(key, from, passed, tagged?)?
            }
            State::String => {
                let wrapper = tagged?.string.as_ref()?;
                let end = self.text.find(&wrapper.end);
                let text: String = self.text.drain(..end.unwrap_or(before_any(&self.text, &wrapper.end))).collect();
                self.send(&escaped(&text));
                end?;
                self.send("\"");
                State::Wrapper(Frame(format!("{}{}", wrapper.end, wrapper.close.0)))
            }
            State::Value { key, transcoder, json } => {
                self.text.drain(..transcoder.read(&self.text, tagged?.quote.as_deref(), json));
                let argument = transcoder.is_done().then(|| (std::mem::take(key), std::mem::take(json)))?;
                self.add(argument.0, Written::Json(argument.1));
                State::Wrapper(Frame(format!("{}{}", tagged?.value.end, tagged?.value.close.0)))
            }
            State::Wrapper(frame) => {
                let frame = frame.clone();
                self.skip(&frame).map(|()| State::Between)?
            }
        };
        Some(())
    }

    fn skip(&mut self, frame: &Frame) -> Option<()> {
        let Fit::Whole(length, _) = frame.fit(&self.text, &[]) else { return None };
        self.text.drain(..length);
        Some(())
    }

    /// Begins a call, if one of `heads` has been written.
    fn begin(&mut self, heads: &[Frame], is_tagged: bool) -> Option<State> {
        let names: Vec<_> = self.callable.tools.iter().map(|(name, _)| name.as_str()).collect();
        let (length, (name, shape)) = heads.iter().find_map(|head| {
            let Fit::Whole(length, name) = head.fit(&self.text, &names) else { return None };
            Some((length, self.callable.tools.iter().find(|(known, _)| known == name)?.clone()))
        })?;
        self.text.drain(..length);
        let id = format!("call_{}", Alphanumeric.sample_string(&mut rand::rng(), 24));
        self.deltas.push(ToolCallDelta {
            index: self.count,
            id,
            name,
            arguments: if is_tagged { "{" } else { "" }.into(),
        });
        (self.shape, self.arguments, self.count) = (shape, 0, self.count + 1);
        Some(if is_tagged { State::Between } else { State::Json(Transcoder::default()) })
    }

    fn between(&mut self, close: &Frame, tagged: &Tagged) -> Option<State> {
        match close.fit(&self.text, &[]) {
            Fit::Whole(length, _) => {
                self.text.drain(..length);
                self.decide();
                self.send("}");
                return Some(State::Next);
            }
            Fit::Open => return None,
            Fit::No => {}
        }
        let keys: Vec<_> = self.objects().flat_map(|object| &object.listed).map(|one| one.name.as_str()).collect();
        let separator = if self.arguments + self.undecided.len() == 0 { "" } else { &tagged.separator.0[..] };
        let fit = |open: &Frame| Frame(format!("{separator}{}", open.0)).fit(&self.text, &keys);
        let (length, key, is_text) = match tagged.string.as_ref().map_or(Fit::No, |string| fit(&string.open)) {
            Fit::Whole(length, key) => (length, key.to_owned(), true),
            Fit::Open => return None,
            Fit::No => match fit(&tagged.value.open) {
                Fit::Whole(length, key) => (length, key.to_owned(), false),
                Fit::Open | Fit::No => return None,
            },
        };
        self.text.drain(..length);
        Some(if is_text && self.kinds(&key).any(Kind::is_string) {
            State::Text { key, searched: 0, passed: None }
        } else {
            State::Value { key, transcoder: Transcoder::default(), json: String::new() }
        })
    }

    fn text_argument(
        &mut self,
        key: String,
        searched: usize,
        mut passed: Option<usize>,
        tagged: &Tagged,
    ) -> Option<State> {
        let wrapper = tagged.string.as_ref()?;
        match wrapper.short_end() {
            Some(short_end) if self.text.starts_with(short_end) => self.text.insert(0, '\n'),
            Some(short_end) if short_end.starts_with(&self.text) => return None,
            _ => {}
        }
        // No other value is longer than `False` and starts otherwise.
        let short = "False".len() + wrapper.end.len();
        let looks_like_text = self.text.len() > short
            && !self.text[..self.text.ceil_char_boundary(short)].contains(&wrapper.end)
            && !self.text.starts_with(|first: char| matches!(first, '{' | '[' | '-' | '0'..='9'));
        let is_string = !tagged.is_untyped() || looks_like_text || self.kinds(&key).all(Kind::is_string);
        if is_string && self.objects().count() == 1 {
            self.send_argument(&key, "\"");
            return Some(State::String);
        }
        let mut from = self.text.floor_char_boundary(searched.saturating_sub(wrapper.end.len()));
        let end = loop {
            let Some(end) = self.text[from..].find(&wrapper.end).map(|end| from + end) else {
                self.state = State::Text { key: key.clone(), searched: self.text.len(), passed };
                break passed.filter(|_| self.has_ended)?;
            };
            from = end + wrapper.end.len();
            if is_string || !may_go_on_as_json(&self.text[..from]) {
                break passed.filter(|_| !self.is_value(&key, &self.text[..end])).unwrap_or(end);
            }
            passed = passed.or(Some(end));
        };
        let text: String = self.text.drain(..end).collect();
        self.add(key, if is_string { Written::Json(Value::from(text).to_string()) } else { Written::Untyped(text) });
        Some(State::Wrapper(Frame(format!("{}{}", wrapper.end, wrapper.close.0))))
    }

    /// Whether `text` spells a value, other than a string, that `key` may have.
    fn is_value(&self, key: &str, text: &str) -> bool {
        let value = as_value(text).and_then(|json| serde_json::from_str(&json).ok());
        value.is_some_and(|value| self.objects().any(|one| self.callable.shapes.contains(one.value(key), &value)))
    }

    fn add(&mut self, key: String, value: Written) {
        self.undecided.push((key, value));
        if self.objects().count() == 1 {
            self.decide();
        }
    }

    /// Sends the arguments that wait, with the types of the first kind of object that they fit.
    fn decide(&mut self) {
        let undecided = std::mem::take(&mut self.undecided);
        let shapes = &self.callable.shapes;
        let is_in = |shape, json: &str| serde_json::from_str(json).is_ok_and(|value| shapes.contains(shape, &value));
        let typed = |object: &Object, (key, written): &(String, Written)| match written {
            Written::Json(json) => json.clone(),
            Written::Untyped(text) => {
                let value = as_value(text).filter(|json| is_in(object.value(key), json));
                value.unwrap_or_else(|| Value::from(&text[..]).to_string())
            }
        };
        let fits = |object: &&Object| {
            let is_given = |name: &String| undecided.iter().any(|(key, _)| key == name);
            object.listed.iter().all(|property| !property.required || is_given(&property.name))
                && undecided.iter().all(|argument| is_in(object.value(&argument.0), &typed(object, argument)))
        };
        let Some(object) = self.objects().find(fits).or(self.objects().next()) else { return };
        let values: Vec<_> = undecided.iter().map(|argument| typed(object, argument)).collect();
        undecided.iter().zip(values).for_each(|((key, _), json)| self.send_argument(key, &json));
    }

    fn objects(&self) -> impl Iterator<Item = &Object> {
        self.callable.shapes.objects(self.shape)
    }

    /// What the value of `key` may be.
    fn kinds(&self, key: &str) -> impl Iterator<Item = &Kind> {
        self.objects().flat_map(move |object| &self.callable.shapes[object.value(key)])
    }

    fn send_argument(&mut self, key: &str, json: &str) {
        let comma = if self.arguments == 0 { "" } else { "," };
        self.arguments += 1;
        self.send(&format!("{comma}{}:{json}", Value::from(key)));
    }

    fn send(&mut self, arguments: &str) {
        match self.deltas.last_mut() {
            Some(delta) => delta.arguments += arguments,
            None if arguments.is_empty() => {}
            None => self.deltas.push(ToolCallDelta {
                index: self.count - 1,
                arguments: arguments.into(),
                ..ToolCallDelta::default()
            }),
        }
    }
}

/// The JSON of the value other than a string that `text` spells, if it might.
fn as_value(text: &str) -> Option<String> {
    let (mut transcoder, mut json) = (Transcoder::default(), String::new());
    let is_whole = transcoder.read(&format!("{text} "), None, &mut json) == text.len() && transcoder.is_done();
    (is_whole && !text.starts_with(['"', ' ', '\t', '\r', '\n'])).then_some(json)
}

/// Whether `text` is the start of an array or an object.
fn may_go_on_as_json(text: &str) -> bool {
    let mut json = String::new();
    Transcoder::default().read(text, None, &mut json);
    text.starts_with(['[', '{']) && serde_json::from_str::<Value>(&json).is_err_and(|error| error.is_eof())
}

/// The length of the part of `text` in which `end` cannot yet turn out to begin.
fn before_any(text: &str, end: &str) -> usize {
    let mut starts = text.len().saturating_sub(end.len())..text.len();
    starts.find(|&start| text.get(start..).is_some_and(|tail| end.starts_with(tail))).unwrap_or(text.len())
}
