//! How a family of models writes a reply: the tags around its thinking, and the syntax of its tool calls.
//!
//! It is learnt from how the chat template prints sample replies, since that is what the model was trained on.

mod calls;
mod frame;
mod thinking;

pub use self::calls::{CallSyntax, Tagged, Wrapper};
pub use self::frame::{Fit, Frame, Piece};
pub use self::thinking::ThinkingTags;

/// Texts that a sample reply is made of, and that no template holds.
pub const THOUGHT: &str = "qzThought";
pub const ANSWER: &str = "qzAnswer";
pub const TOOL: &str = "qzTool";
pub const IDS: [&str; 2] = ["qzIdent00", "qzIdent11"];

/// Renders what follows the user's message in a sample conversation. That is nothing if the template refuses.
pub trait Samples {
    /// The generation prompt.
    fn opening(&self) -> String;

    /// A reply of [`ANSWER`], after this thinking.
    fn answer(&self, thought: &str) -> String;

    /// A reply that calls [`TOOL`] with each of these arguments, and with [`IDS`].
    fn calls(&self, arguments: &[&str]) -> String;
}

#[derive(Clone, Debug, Default)]
pub struct Format {
    pub thinking: Option<ThinkingTags>,
    /// What may stand before the content, the usual text first.
    pub prefixes: Vec<String>,
    pub calls: Option<CallSyntax>,
    /// Whether a call within the thinking is mere text.
    pub drafts_calls: bool,
}

impl Format {
    /// The format of the template `source`. `ends` are the spellings of the tokens that end a reply.
    pub fn learn(source: &str, samples: &dyn Samples, ends: &[String]) -> Self {
        let thinking = ThinkingTags::learn(source, &samples.answer(THOUGHT));
        let (opening, answer) = (samples.opening(), samples.answer(""));
        // Where the reply's own text begins in a sample that holds `mark`.
        let start = |sample: &str, mark: &str| {
            let before = &sample[..sample.find(mark)?];
            let closed = thinking.as_ref().and_then(|tags| Some(before.rfind(&tags.end)? + tags.end.len()));
            Some(shared_tags(before, &opening).max(closed.unwrap_or(0)))
        };
        let (before, after) = answer.split_once(ANSWER).unwrap_or_default();
        let prefix = before[start(&answer, ANSWER).unwrap_or(0)..].trim_start();
        let mut prefixes = Vec::from_iter((!prefix.is_empty()).then(|| prefix.to_owned()));
        if source.contains(HARMONY) {
            prefixes.push("<|channel|>commentary<|message|>".into());
        }
        let calls = |arguments: &[&str]| {
            let sample = samples.calls(arguments);
            let start = start(&sample, TOOL)?.max(shared_tags(&sample, before));
            let end = sample.rfind(TOOL).filter(|&name| start <= name)?;
            let stop = ends.iter().filter_map(|token| sample[end..].find(token)).min();
            let text = &sample[start..stop.map_or(sample.len(), |stop| end + stop)];
            Some(text.trim().strip_suffix(after.trim()).filter(|_| stop.is_none()).unwrap_or(text).trim().to_owned())
        };
        Self { calls: CallSyntax::learn(source, &calls), prefixes, thinking, drafts_calls: false }
    }

    /// The texts that mark the thinking and the content.
    pub fn marks(&self) -> impl Iterator<Item = &str> {
        let thinking = self.thinking.iter().flat_map(|tags| [&tags.start, &tags.end]);
        thinking.chain(&self.prefixes).map(String::as_str)
    }

    /// Whether `text`, the spelling of a control token, is part of the format.
    pub fn uses(&self, text: &str) -> bool {
        self.marks().chain(self.calls.iter().flat_map(CallSyntax::texts)).any(|part| part.contains(text))
    }
}

/// The mark of GPT-OSS's format.
const HARMONY: &str = "<|channel|>";

/// The length of the start that two texts share, without a tag that it would cut.
fn shared(one: &str, other: &str) -> usize {
    let length = one.chars().zip(other.chars()).take_while(|(one, other)| one == other).map(|(one, _)| one.len_utf8());
    let start = &one[..length.sum()];
    start.rfind('<').filter(|&tag| !start[tag..].contains('>')).unwrap_or(start.len())
}

/// The same, but unless that is all of `other`, it ends with a tag or a line.
fn shared_tags(one: &str, other: &str) -> usize {
    if one.starts_with(other) {
        return other.len();
    }
    one[..shared(one, other)].rfind(['>', ']', '\n', ':']).map_or(0, |end| end + 1)
}
