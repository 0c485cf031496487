//! The syntax of tool calls.

use super::frame::{Frame, HOLE, WORD};
use super::{HARMONY, IDS, TOOL, shared};

const KEY: &str = "qzKey";
const TEXT: &str = "qzText";
const NUMBER: &str = "71717";

/// A reply's calls: a head, arguments and `close`, then for each further call `next`, arguments and `close`, and at
/// last `finish`.
#[derive(Clone, Debug)]
pub struct CallSyntax {
    /// What may stand before the first arguments, the usual frame first. The hole is the tool's name.
    pub heads: Vec<Frame>,
    pub close: Frame,
    /// There is none if a reply holds only one call.
    pub next: Option<Frame>,
    pub finish: Frame,
    /// How the arguments are written, if not as a JSON object.
    pub tagged: Option<Tagged>,
}

/// Arguments that are written one by one, as in `<parameter=KEY>VALUE</parameter>`.
#[derive(Clone, Debug)]
pub struct Tagged {
    /// Around a string, which has no escapes. Without it a string is a value like the others.
    pub string: Option<Wrapper>,
    /// Around the JSON of any other value.
    pub value: Wrapper,
    pub separator: Frame,
    /// If there is one, it stands for JSON's quotes within a value, whose strings have no escapes and keys no quotes.
    pub quote: Option<String>,
}

/// What stands around an argument's value. The holes are its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wrapper {
    pub open: Frame,
    /// The fixed text that follows the value, and what follows that.
    pub end: String,
    pub close: Frame,
}

impl CallSyntax {
    /// `sample` gives the text of a reply with a call for each of its arguments, as the template `source` prints it.
    pub(super) fn learn(source: &str, sample: &dyn Fn(&[&str]) -> Option<String>) -> Option<Self> {
        // The templates of these families print no calls, or not as the model writes them.
        let known = |head: &str, close: &str, next: &str, finish: &str| {
            let frame = |text: &str| Frame(text.replace('@', &HOLE.to_string()));
            let next = Some(frame(next));
            Some(Self { heads: vec![frame(head)], close: frame(close), next, finish: frame(finish), tagged: None })
        };
        if source.contains("List of tools: ") || source.contains("<|tool_call_start|>") {
            let value = Wrapper::new(&format!("{HOLE}={NUMBER}"), NUMBER)?;
            let tagged = Some(Tagged { string: None, value, separator: Frame(", ".into()), quote: None });
            return Some(Self { tagged, ..known("<|tool_call_start|>[@(", ")", ", @(", "]<|tool_call_end|>")? });
        }
        if let Some(mut syntax) = Self::printed(&|arguments| sample(arguments).map(|text| with_holes(&text))) {
            if source.contains(HARMONY) {
                syntax.heads.insert(
                    0,
                    Frame(format!("<|channel|>commentary to=functions.{HOLE} <|constrain|>json<|message|>")),
                );
                syntax.heads.push(Frame(format!("<|channel|>commentary to=functions.{HOLE}<|message|>")));
            }
            return Some(syntax);
        }
        if source.contains("<tool_call>") {
            let head = "<tool_call>\n{\"name\": \"@\", \"arguments\": ";
            return known(head, "}\n</tool_call>", head, "");
        }
        let call = "{\"name\": \"@\", \"arguments\": ";
        let list = ["<|tool_call|>", "functools"].into_iter().find(|tag| source.contains(tag))?;
        known(&format!("{list}[{call}"), "}", &format!(", {call}"), "]")
    }

    fn printed(sample: &dyn Fn(&[&str]) -> Option<String>) -> Option<Self> {
        let with_text = format!(r#"{{"{KEY}1": "{TEXT}"}}"#);
        let one = sample(&[&with_text])?;
        let (key, text) = (one.find(KEY)?, one.find(TEXT)?);
        let (arguments, tagged) = if matches!(one.get(key + KEY.len()..text)?, r#"": ""# | r#"":""#) {
            (one[..key].rfind('{')?..text + one[text..].find('}')? + 1, None)
        } else {
            let none = sample(&["{}"])?;
            let number = sample(&[&format!(r#"{{"{KEY}1": {NUMBER}}}"#)])?;
            let two = sample(&[&format!(r#"{{"{KEY}1": "{TEXT}", "{KEY}2": "{TEXT}"}}"#)])?;
            let start = shared(&one, &none);
            // Some templates put a line's end after the last argument alone.
            [0, 1].into_iter().find_map(|line_end| {
                let tail = (none.len() - start + line_end).min(one.len());
                let string = one.get(start..one.len() - tail)?;
                let separator = between(&two, start + string.len(), string.len() + tail)?;
                let tagged = Tagged::new(string, between(&number, start, tail)?, separator)?;
                Some((start..one.len() - tail, Some(tagged)))
            })?
        };
        let (head, end) = (&one[..arguments.start], &one[arguments.end..]);
        let both = sample(&[&with_text, &with_text]).filter(|both| both.matches(TEXT).count() == 2);
        let link = both.as_ref().and_then(|both| both.get(arguments.end..both.rfind(&one[arguments.clone()])?));
        let close = link.map_or(end, |link| &end[..shared(end, link)]).trim_end();
        let after_close = |text: &str| Frame(text[close.len()..].trim_start().into());
        (head.contains(HOLE) && (tagged.is_none() || !close.is_empty())).then(|| Self {
            heads: vec![Frame(head.into())],
            close: Frame(close.into()),
            next: link.map(after_close).filter(|next| next.0.contains(HOLE)),
            finish: after_close(end),
            tagged,
        })
    }

    /// The tag that a call begins with, if it has one that `is_shared` with nothing else in a reply.
    pub fn tag(&self, is_shared: impl Fn(&str) -> bool) -> Option<&str> {
        let lead = self.heads[0].lead();
        let end = match lead.chars().next()? {
            '<' => lead.find('>')?,
            '[' => lead.find(']')?,
            _ => return None,
        };
        Some(&lead[..=end]).filter(|tag| !is_shared(tag))
    }

    /// For a syntax with no tag, the texts that show a call of `tool` to have begun.
    pub fn beginnings(&self, tool: &str) -> impl Iterator<Item = String> {
        self.heads.iter().map(move |head| match head.lead() {
            // A name alone is often mentioned.
            "" => head.0.replace(HOLE, tool) + "{",
            lead => format!("{lead}{tool}"),
        })
    }

    /// All of its fixed text.
    pub(super) fn texts(&self) -> impl Iterator<Item = &str> {
        let wrappers = self.tagged.iter().flat_map(|tagged| tagged.string.iter().chain([&tagged.value]));
        let frames = self.heads.iter().chain(&self.next).chain([&self.close, &self.finish]);
        frames.map(|frame| &frame.0[..]).chain(wrappers.flat_map(|one| [&one.open.0[..], &one.end, &one.close.0]))
    }
}

impl Tagged {
    /// From the text of an argument that is a string, and of one that is a number.
    fn new(string: &str, number: &str, separator: &str) -> Option<Self> {
        let (string, value) =
            (Wrapper::new(string, TEXT).filter(|one| !one.end.is_empty())?, Wrapper::new(number, NUMBER)?);
        let quote = (string.open.0 == value.open.0.clone() + &string.end).then(|| string.end.clone());
        Some(Self { string: Some(string), value, separator: Frame(separator.into()), quote })
    }

    /// Whether a string looks like any other value, so that only the schema tells `1` from `"1"`.
    pub fn is_untyped(&self) -> bool {
        self.string.as_ref() == Some(&self.value)
    }

    /// The character that follows a key.
    pub fn key_end(&self) -> char {
        self.value.open.0.split_once(HOLE).and_then(|(_, after)| after.chars().next()).unwrap_or('\n')
    }
}

impl Wrapper {
    fn new(argument: &str, value: &str) -> Option<Self> {
        // Some name the value's type.
        let argument = argument.replace(KEY, &HOLE.to_string()).replace("\"number\"", &format!("\"{WORD}\""));
        let (open, after) = argument.split_once(value).filter(|(open, _)| open.contains(HOLE))?;
        let (end, close) = after.split_at(after.find([HOLE, WORD]).unwrap_or(after.len()));
        Some(Self { open: Frame(open.into()), end: end.into(), close: Frame(close.into()) })
    }

    /// Where a value has lines of its own, models often give an empty one none. This then follows `open` at once.
    pub fn short_end(&self) -> Option<&str> {
        self.end.strip_prefix('\n').filter(|short| !short.is_empty() && self.open.0.ends_with('\n'))
    }
}

/// A sample in which all calls and all keys look alike.
fn with_holes(sample: &str) -> String {
    let mut text = sample.replace(TOOL, &HOLE.to_string());
    for number in ["0", "1", "2"] {
        text = text.replace(&format!("{KEY}{number}"), KEY);
        text = text.replace(&format!("\"{number}\""), &format!("\"{WORD}\""));
        text = text.replace(&format!("{HOLE}:{number}"), &format!("{HOLE}:{WORD}"));
    }
    IDS.iter().fold(text, |text, id| text.replace(id, &WORD.to_string()))
}

/// `text` without so many bytes at its start and at its end.
fn between(text: &str, start: usize, end: usize) -> Option<&str> {
    text.get(start..text.len().checked_sub(end)?)
}
