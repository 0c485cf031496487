//! The one request that every dialect is translated to.

use std::time::Duration;

use serde_json::Value;

use crate::{Chat, DrafterKind, MediaFile, Part, SamplingChanges, Token, TokenCount};

/// A request for one reply. `M` is [`MediaFile`] as it arrives, and [`crate::Media`] once the encoder has laid it out.
#[derive(Clone, Debug, PartialEq)]
pub struct Request<M = MediaFile> {
    /// What the model reads.
    pub input: Input,
    /// The media that `input` points to.
    pub media: Vec<M>,
    /// How it replies.
    pub options: Options,
}

/// What the model reads.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// A conversation, rendered by the model's template.
    Chat(Chat),
    /// A prompt as it stands.
    Raw(Vec<RawPart>),
    /// A gap in a file.
    Infill(Infill),
    /// A query and a document, for a reranker to score.
    Pair([Vec<Part>; 2]),
}

/// The text around a gap that the model is to fill. All of it stays text, whatever it spells.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Infill {
    /// What stands before the gap's line.
    pub prefix: String,
    /// The start of that line, which is never cut.
    pub prompt: String,
    /// What follows the gap.
    pub suffix: String,
    /// Pieces of other files, each as a name and a text.
    pub extra: Vec<(String, String)>,
}

/// A query or a document, as it arrives.
#[derive(Clone, Debug, PartialEq)]
pub struct Passage<M = MediaFile> {
    /// Text and media, in order.
    pub content: Vec<Part>,
    /// The media that `content` points to.
    pub media: Vec<M>,
}

impl<M> Passage<M> {
    /// The request that scores `document` for this query.
    pub fn paired(mut self, mut document: Self, options: Options) -> Request<M> {
        for part in &mut document.content {
            if let Part::Media(index) = part {
                *index += self.media.len();
            }
        }
        self.media.append(&mut document.media);
        Request { input: Input::Pair([self.content, document.content]), media: self.media, options }
    }
}

/// A piece of a raw prompt.
#[derive(Clone, Debug, PartialEq)]
pub enum RawPart {
    /// Text in which control tokens count as such: the caller is doing the template's job.
    Text(String),
    /// Token ids.
    Tokens(Vec<Token>),
    /// An index into the request's media.
    Media(usize),
}

/// How the model replies. What is not set follows the server's flags.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// How tokens are chosen.
    pub sampling: SamplingChanges,
    /// The longest reply. With zero, the prompt is only read into the cache.
    pub max_tokens: Option<TokenCount>,
    /// Once the reply has been growing for this long, it ends with its next line break.
    pub time_limit: Option<Duration>,
    /// The content ends before the text of a line, other than its first, that begins with fewer blanks than this.
    pub least_indent: u32,
    /// Texts that end the content, and are not part of it.
    pub stop: Vec<String>,
    /// The form that the content must have.
    pub constraint: Option<Constraint>,
    /// Report each token's log-probability, with this many alternatives.
    pub logprobs: Option<u32>,
    /// Report the probabilities that the samplers left, not the model's own.
    pub post_sampling_probs: bool,
    /// Whether cached prefixes may be used.
    pub cache_prompt: Option<bool>,
    /// The slot to run in.
    pub slot: Option<u32>,
    /// Send the reply as it grows. Otherwise it comes as one delta.
    pub stream: bool,
    /// Report progress through the prompt.
    pub report_progress: bool,
    /// The longest draft for this reply, below the server's own ceiling. Zero turns drafting off.
    pub max_draft: Option<u32>,
    /// Which of the server's drafters may draft for this reply.
    pub drafters: Option<Vec<DrafterKind>>,
    /// The frames a second to take from its videos. Zero takes every frame.
    pub video_fps: Option<f64>,
    /// The most tokens of each video's frames.
    pub video_max_tokens: Option<TokenCount>,
    /// The LoRA adapters to apply, and no others.
    pub adapters: Vec<AdapterScale>,
    /// The model that the caller names. Without `adapters`, an adapter's name chooses it.
    pub model: String,
}

/// How strongly a request wants one LoRA adapter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdapterScale {
    /// The adapter's place among the server's.
    pub id: u32,
    /// One is as it was trained, and zero leaves it out.
    pub scale: f32,
}

/// A form that the content must have.
#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    /// JSON that matches a schema.
    JsonSchema(Value),
    /// A sentence of a GBNF grammar.
    Grammar(String),
}
