//! From a request to the tokens that the model reads, and the form of its reply.

mod clock;
mod config;
mod conversation;
mod efforts;
mod form;
mod history;
mod infill;
mod jinja;
mod python;
mod shield;
mod stack;
mod template;
mod traits;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use sublet_domain::{
    Chat, Error, Infill, Input, Media, ModelInfo, Part, RawPart, RenderedPrompt, Request, Sampling, Segment, Token,
    TokenCount,
};
use sublet_llama::{Model, Vocabulary};

pub use self::config::ChatConfig;
use self::form::{Forms, Sides};
pub use self::infill::InfillConfig;
use self::shield::Piece;
use self::stack::on_stack;
use self::template::{Start, Template};
use crate::reply::{Reader, Stops};
use crate::sampling::{Report, Sampler, model_defaults};
use crate::shared::Pool;

/// Enough for the deepest schema that is let through, many times over.
const STACK: usize = 256 << 20;
/// A text of more bytes than this for each token of the context is counted in pieces before it is tokenized.
const LIKELY_TOO_LONG: usize = 8;
const PIECE: usize = 16 << 10;
const ONLY_SCORED: &str = "a query and a document can only be scored";
/// The most alternatives reported for one token.
const MOST_ALTERNATIVES: u32 = 1000;

/// A piece of a tokenized prompt.
#[derive(Clone, Debug)]
pub enum PromptPart {
    /// Text.
    Tokens(Vec<Token>),
    /// A picture, with the tokens that frame it.
    Media(Arc<Media>),
}

/// All that one reply needs.
pub struct Prepared {
    /// At least one token, and fewer than the context holds.
    pub prompt: Vec<PromptPart>,
    /// Chooses the reply's tokens. It has seen the prompt.
    pub sampler: Sampler,
    /// Reads them.
    pub reader: Reader,
}

/// Turns requests into prompts. Its methods block, for a time linear in the request.
pub struct Prompter {
    vocabulary: Vocabulary,
    template: Template,
    forms: Forms,
    config: ChatConfig,
    info: ModelInfo,
    renderings: Pool<Chat, Rendering>,
    stops: Pool<Vec<String>, Stops>,
}

/// A chat's prompt, in stretches of tokens that each end before a medium or at the end.
struct Rendering {
    stretches: Vec<(Vec<Token>, Option<usize>)>,
    start: Start,
}

impl Prompter {
    /// Reads the model's vocabulary and template, and adds what they say to `info`.
    pub fn new(model: Arc<Model>, config: ChatConfig, mut info: ModelInfo) -> Result<Self, Error> {
        info.sampling = Sampling::default().with(&model_defaults(&model)).with(&config.sampling);
        let vocabulary = Vocabulary::new(model);
        let template = on_stack(STACK, || Template::new(&vocabulary, &config))?;
        let text =
            |token: Option<Token>| String::from_utf8_lossy(token.map_or(&[], |token| vocabulary.piece(token))).into();
        (info.bos_token, info.eos_token) = (text(vocabulary.bos()), text(vocabulary.eos()));
        info.chat_template.clone_from(&template.source);
        info.template_capabilities = template.traits.capabilities(&template.source);
        let forms = Forms::new(&vocabulary, template.format.clone());
        Ok(Self { vocabulary, template, forms, config, info, renderings: Pool::default(), stops: Pool::default() })
    }

    /// The model's tokens.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// What is known of the model.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// The prompt of `request`, and what chooses and reads its reply. The work stops once the caller `has_left`.
    pub fn prepare(&self, request: &Request<Media>, has_left: &AtomicBool) -> Result<Prepared, Error> {
        let options = &request.options;
        if options.logprobs.is_some_and(|count| count > MOST_ALTERNATIVES) {
            return Err(Error::Invalid(format!("top_logprobs and n_probs must be at most {MOST_ALTERNATIVES}")));
        }
        let constraint = options.constraint.as_ref();
        let (prompt, Sides { guide, spelling, layout, calls }, rendering) = on_stack(STACK, || match &request.input {
            Input::Raw(parts) => {
                parts
                    .iter()
                    .try_for_each(|part| if let RawPart::Text(text) = part { self.may_fit(text) } else { Ok(()) })?;
                Ok((self.fitting(self.raw_prompt(parts, &request.media)?)?, self.forms.raw(constraint)?, None))
            }
            Input::Infill(infill) => Ok((
                self.fitting(vec![PromptPart::Tokens(self.infill_prompt(infill)?)])?,
                self.forms.raw(constraint)?,
                None,
            )),
            Input::Pair(_) => Err(invalid(ONLY_SCORED)),
            Input::Chat(chat) => {
                // A message takes at least a token.
                if chat.messages.len() > self.info.context.0 as usize {
                    return Err(Error::TooLarge("there are more messages than the context has tokens".into()));
                }
                let rendering = self.renderings.get(chat, || {
                    let (text, start) = self.template.render(chat, &self.config, has_left)?;
                    self.may_fit(&text)?;
                    self.tokenized(&text, start)
                })?;
                let prompt = self.fitting(self.chat_prompt(&rendering, &request.media)?)?;
                let sides = self.forms.chat(chat, &rendering.start, constraint, options.stream, &self.config)?;
                Ok((prompt, sides, Some(rendering)))
            }
        })?;
        let report = if options.post_sampling_probs { Report::Samplers } else { Report::Model };
        let report = options.logprobs.map(|count| report(count as usize));
        let settings = self.info.sampling.with(&options.sampling);
        let mut sampler = Sampler::new(&settings, &self.vocabulary, self.info.context, guide, report)?;
        for part in &prompt {
            match part {
                PromptPart::Tokens(tokens) => sampler.read_prompt(tokens),
                PromptPart::Media(media) => media.layout.iter().for_each(|segment| {
                    if let Segment::Tokens(tokens) = segment {
                        sampler.read_prompt(tokens);
                    }
                }),
            }
        }
        let stops = if options.stop.is_empty() { &self.config.stop } else { &options.stop };
        let mut reader = Reader::new(spelling, layout, calls, self.stops.get(stops, || Stops::new(stops.clone()))?);
        reader.demand_indent(options.least_indent as usize);
        reader.keep(rendering);
        Ok(Prepared { prompt, sampler, reader })
    }

    /// The prompt of a request that wants no reply, and a sampler that binds nothing.
    pub fn prepare_embedding(&self, request: &Request<Media>) -> Result<(Vec<PromptPart>, Sampler), Error> {
        let prompt = on_stack(STACK, || match &request.input {
            Input::Raw(parts) => self.raw_prompt(parts, &request.media),
            Input::Pair(pair) => self.pair_prompt(pair, &request.media),
            Input::Chat(_) | Input::Infill(_) => Err(invalid("only a raw prompt can be embedded")),
        })?;
        let guide = self.forms.raw(None)?.guide;
        Ok((prompt, Sampler::new(&Sampling::default(), &self.vocabulary, self.info.context, guide, None)?))
    }

    /// The prompt of `request`, however long it is.
    pub fn render(&self, request: &Request<Media>, has_left: &AtomicBool) -> Result<RenderedPrompt, Error> {
        on_stack(STACK, || match &request.input {
            Input::Chat(chat) => {
                let (prompt, start) = self.template.render(chat, &self.config, has_left)?;
                let tokens = length(&self.chat_prompt(&self.tokenized(&prompt, start)?, &request.media)?);
                Ok(RenderedPrompt { text: self.template.shield.reveal(&prompt), tokens })
            }
            Input::Infill(infill) => {
                let tokens = self.infill_prompt(infill)?;
                Ok(RenderedPrompt { text: self.detokenize(&tokens)?, tokens: TokenCount::of(tokens.len()) })
            }
            Input::Pair(_) => Err(invalid(ONLY_SCORED)),
            Input::Raw(parts) => {
                let shown = |part: &RawPart| match part {
                    RawPart::Text(text) => Ok(text.clone()),
                    RawPart::Tokens(tokens) => self.detokenize(tokens),
                    RawPart::Media(_) => Ok(shield::SHOWN_MARKER.into()),
                };
                let text = parts.iter().map(shown).collect::<Result<_, _>>()?;
                Ok(RenderedPrompt { text, tokens: length(&self.raw_prompt(parts, &request.media)?) })
            }
        })
    }

    /// The tokens of `text`, with `framed` as a prompt would have them.
    pub fn tokenize(&self, text: &str, framed: bool, parse_control: bool) -> Result<Vec<Token>, Error> {
        let tokens = on_stack(STACK, || self.vocabulary.tokenize(text, parse_control).map_err(invalid))?;
        let (before, after) = if framed { self.vocabulary.frame() } else { (None, None) };
        Ok(before.into_iter().chain(tokens).chain(after).collect())
    }

    /// The text of `tokens`, control tokens included.
    pub fn detokenize(&self, tokens: &[Token]) -> Result<String, Error> {
        let pieces: Vec<_> = self.known(tokens)?.iter().map(|&token| self.vocabulary.piece(token)).collect();
        Ok(String::from_utf8_lossy(&pieces.concat()).into_owned())
    }

    /// Refuses a text that is far too long without tokenizing all of it, which takes seconds and gigabytes for one
    /// long word. The size that the refusal gives is then an estimate.
    fn may_fit(&self, text: &str) -> Result<(), Error> {
        let context = self.info.context;
        let (mut read, mut tokens) = (0, 0);
        while read < text.len() && text.len() > LIKELY_TOO_LONG * context.0 as usize {
            let end = text.floor_char_boundary(read + PIECE);
            tokens += self.template.shield.tokenize(&self.vocabulary, &text[read..end]).map_err(invalid)?.len();
            read = end;
            // The cuts add a few tokens each, which is far from half of all.
            if tokens > 2 * context.0 as usize && read < text.len() {
                return Err(Error::ContextExceeded { prompt: TokenCount::of(tokens * text.len() / read), context });
            }
        }
        Ok(())
    }

    fn tokenized(&self, text: &str, start: Start) -> Result<Rendering, Error> {
        let (mut stretches, mut tokens) = (Vec::new(), Vec::new());
        for piece in self.template.shield.pieces(text) {
            match piece {
                Piece::Text(text) => {
                    tokens.extend(self.template.shield.tokenize(&self.vocabulary, text).map_err(invalid)?)
                }
                Piece::Media(index) => stretches.push((std::mem::take(&mut tokens), Some(index))),
            }
        }
        stretches.push((tokens, None));
        Ok(Rendering { stretches, start })
    }

    fn chat_prompt(&self, rendering: &Rendering, media: &[Media]) -> Result<Vec<PromptPart>, Error> {
        let (before, after) = self.vocabulary.frame();
        let mut prompt = Vec::new();
        push_tokens(&mut prompt, before);
        push_rendering(&mut prompt, rendering, media)?;
        push_tokens(&mut prompt, after);
        Ok(prompt)
    }

    fn infill_prompt(&self, gap: &Infill) -> Result<Vec<Token>, Error> {
        self.may_fit(&gap.prompt)?;
        infill::prompt(gap, &self.vocabulary, self.config.infill, self.info.context)
    }

    /// A query and a document in the model's template for reranking, or else between its separators.
    fn pair_prompt(&self, pair: &[Vec<Part>; 2], media: &[Media]) -> Result<Vec<PromptPart>, Error> {
        let shield = &self.template.shield;
        let shielded = |part: &Part| match part {
            Part::Text(text) => shield.text(text),
            Part::Media(index) => shield.marker(*index),
        };
        let [query, document] = pair.each_ref().map(|parts| parts.iter().map(shielded).collect::<String>());
        let mut prompt = Vec::new();
        let push = |prompt: &mut Vec<PromptPart>, text: &str| {
            self.may_fit(text)?;
            push_rendering(prompt, &self.tokenized(text, Start::Fresh)?, media)
        };
        if let Some(template) = self.vocabulary.model().metadata("tokenizer.chat_template.rerank") {
            let pieces: Vec<_> = template.split("{query}").map(|text| text.replace("{document}", &document)).collect();
            push(&mut prompt, &pieces.join(&query))?;
        } else if media.is_empty() {
            let [start, between, end] = self.vocabulary.pair_frame();
            for (tokens, text) in [(start, &query[..]), (between, &document[..]), (end, "")] {
                push_tokens(&mut prompt, tokens);
                push(&mut prompt, text)?;
            }
        } else {
            return Err(invalid("pictures need a reranker whose file has a template for reranking"));
        }
        Ok(prompt)
    }

    fn raw_prompt(&self, parts: &[RawPart], media: &[Media]) -> Result<Vec<PromptPart>, Error> {
        // A caller who starts with token ids frames the prompt too.
        let (before, after) =
            if matches!(parts, [RawPart::Tokens(_), ..]) { (None, None) } else { self.vocabulary.frame() };
        let mut prompt = Vec::new();
        push_tokens(&mut prompt, before);
        for part in parts {
            match part {
                RawPart::Text(text) => push_tokens(&mut prompt, self.vocabulary.tokenize(text, true).map_err(invalid)?),
                RawPart::Tokens(tokens) => push_tokens(&mut prompt, self.known(tokens)?.iter().copied()),
                RawPart::Media(index) => prompt.push(medium(media, *index)?),
            }
        }
        push_tokens(&mut prompt, after);
        Ok(prompt)
    }

    /// `tokens`, if the vocabulary has them all.
    fn known<'a>(&self, tokens: &'a [Token]) -> Result<&'a [Token], Error> {
        match tokens.iter().find(|&&token| !self.vocabulary.contains(token)) {
            Some(Token(id)) => {
                Err(invalid(format!("the token {id} is not among the model's {}", self.vocabulary.size())))
            }
            None => Ok(tokens),
        }
    }

    fn fitting(&self, prompt: Vec<PromptPart>) -> Result<Vec<PromptPart>, Error> {
        match (length(&prompt), self.info.context) {
            (TokenCount(0), _) => Err(invalid("the prompt is empty")),
            (tokens, context) if tokens >= context => Err(Error::ContextExceeded { prompt: tokens, context }),
            _ => Ok(prompt),
        }
    }
}

/// The tokens of a prompt, pictures included.
pub fn length(prompt: &[PromptPart]) -> TokenCount {
    let of_part = |part: &PromptPart| match part {
        PromptPart::Tokens(tokens) => TokenCount::of(tokens.len()),
        PromptPart::Media(media) => media.layout.iter().map(Segment::tokens).sum(),
    };
    prompt.iter().map(of_part).sum()
}

fn push_tokens(prompt: &mut Vec<PromptPart>, tokens: impl IntoIterator<Item = Token>) {
    let mut tokens = tokens.into_iter().peekable();
    match prompt.last_mut() {
        Some(PromptPart::Tokens(last)) => last.extend(tokens),
        _ if tokens.peek().is_some() => prompt.push(PromptPart::Tokens(tokens.collect())),
        _ => {}
    }
}

fn push_rendering(prompt: &mut Vec<PromptPart>, rendering: &Rendering, media: &[Media]) -> Result<(), Error> {
    for (tokens, index) in &rendering.stretches {
        push_tokens(prompt, tokens.iter().copied());
        prompt.extend(index.map(|index| medium(media, index)).transpose()?);
    }
    Ok(())
}

fn medium(media: &[Media], index: usize) -> Result<PromptPart, Error> {
    let medium = media.get(index).ok_or_else(|| invalid("the prompt points to a picture that the request lacks"))?;
    Ok(PromptPart::Media(Arc::new(medium.clone())))
}

fn invalid(cause: impl ToString) -> Error {
    Error::Invalid(cause.to_string())
}
