//! Choosing each token of a reply from the model's logits.

mod chooser;
mod defaults;
mod guide;
mod logits;
mod nucleus;
mod rank;
mod row;
mod scores;
mod spelling;
mod token_set;

use sublet_domain::{BiasTarget, Error, Sampling, Token, TokenCount};
use sublet_llama::Vocabulary;

use self::chooser::{Chooser, Everything, Filter};
pub use self::defaults::model_defaults;
pub(crate) use self::guide::{Calls, Form, Guide, Phase, Thinking};
pub use self::guide::{Channel, Reading};
pub use self::logits::{Logits, Shortlist};
pub use self::scores::Report;
pub(crate) use self::spelling::Spelling;

/// A token of the reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampled {
    /// The token.
    pub token: Token,
    /// Its log-probability, or zero if the request did not ask.
    pub logprob: f32,
    /// The likeliest tokens at its place, best first, with theirs.
    pub alternatives: Vec<(Token, f32)>,
    /// How its text is to be read.
    pub reading: Reading,
}

/// Chooses the tokens of one reply.
pub struct Sampler {
    chooser: Chooser,
    guide: Guide,
    report: Option<Report>,
}

impl Sampler {
    /// A sampler for a reply in a context of `context` tokens.
    pub(crate) fn new(
        settings: &Sampling,
        vocabulary: &Vocabulary,
        context: TokenCount,
        guide: Guide,
        report: Option<Report>,
    ) -> Result<Self, Error> {
        let biases = biases(settings, vocabulary)?;
        let chooser = Chooser::new(settings, biases, vocabulary.size(), context, Some(vocabulary))?;
        Ok(Self { chooser, guide, report })
    }

    /// Shows it the next tokens of the prompt, which the penalties count too.
    pub fn read_prompt(&mut self, tokens: &[Token]) {
        self.chooser.read_prompt(tokens);
    }

    /// Chooses the next token, and takes it as part of the reply.
    ///
    /// The choice, and the random numbers that it uses, depend on the row of logits and not on its shortlist.
    pub fn sample(&mut self, logits: &mut dyn Logits) -> Result<Sampled, Error> {
        let token = match self.guide.dictated() {
            Some(token) => self.chooser.impose(token),
            None => self.choose(logits)?,
        };
        let (logprob, alternatives) = match self.report {
            None => (0.0, Vec::new()),
            Some(Report::Model(count)) => scores::of_model(logits, token, count)?,
            Some(Report::Samplers(count)) => scores::of_samplers(self.chooser.survivors(), token, count),
        };
        self.chooser.accept(token);
        Ok(Sampled { token, logprob, alternatives, reading: self.guide.accept(token)? })
    }

    fn choose(&mut self, logits: &mut dyn Logits) -> Result<Token, Error> {
        // The model mostly obeys the grammar by itself, and then one token is checked in place of all.
        let first = self.chooser.choose(logits, &mut Everything)?;
        if self.guide.allows(first) {
            return Ok(first);
        }
        if let Some(token) = self.guide.redirect(first) {
            return Ok(self.chooser.impose(token));
        }
        let second = self.chooser.choose(logits, &mut self.guide);
        self.guide.check()?;
        second
    }
}

/// The biases of the request and of the model, token by token.
fn biases(settings: &Sampling, vocabulary: &Vocabulary) -> Result<Vec<(Token, f32)>, Error> {
    let mut biases = Vec::new();
    for entry in &settings.logit_bias {
        let bias = if entry.bias <= f32::MIN { f32::NEG_INFINITY } else { entry.bias };
        match &entry.target {
            BiasTarget::Token(token) => biases.push((*token, bias)),
            BiasTarget::Text(text) => {
                let tokens = vocabulary.tokenize(text, false);
                let tokens = tokens.map_err(|error| Error::Invalid(format!("logit_bias: {error}")))?;
                biases.extend(tokens.into_iter().map(|token| (token, bias)));
            }
        }
    }
    let ends = if settings.ignore_eos { vocabulary.ends_of_generation() } else { &[] };
    biases.extend(vocabulary.suppressed().iter().chain(ends).map(|&token| (token, f32::NEG_INFINITY)));
    // Clients send the ids of other models' tokenizers, and llama-server lets them.
    biases.retain(|&(token, _)| vocabulary.contains(token));
    Ok(biases)
}
