//! What a pass of either runner gave, and its way to a sampler.

use sublet_chat::sampling::{Logits, Sampled, Sampler, Shortlist};
use sublet_domain::{Error, Token};

use crate::engine::fault::internal;

/// How many of the best logits leave the device. It covers the usual `top_k`, 20 to 64, with room for penalties.
pub const SHORTLIST: usize = 80;

pub enum Outputs<'a> {
    Own(sublet_qwen::Outputs<'a>),
    Stock(sublet_llama::Outputs<'a>),
}

impl Outputs<'_> {
    /// The final states, row after row, if they were wanted.
    pub fn states(&self) -> &[f32] {
        match self {
            Self::Own(outputs) => outputs.states(),
            Self::Stock(outputs) => outputs.states(),
        }
    }

    /// Chooses a token from one output's logits.
    pub fn sample(&mut self, sampler: &mut Sampler, index: usize) -> Result<Sampled, Error> {
        let best = Vec::with_capacity(2 * SHORTLIST);
        let mut output = Output { outputs: self, index, best, listed: None, log_total: None, failure: None };
        let sampled = sampler.sample(&mut output);
        output.failure.map_or(sampled, Err)
    }
}

struct Output<'a, 'pass> {
    outputs: &'a mut Outputs<'pass>,
    index: usize,
    best: Vec<(Token, f32)>,
    /// How many `best` was filled for, and its floor.
    listed: Option<(usize, f32)>,
    log_total: Option<f64>,
    failure: Option<Error>,
}

impl Logits for Output<'_, '_> {
    fn shortlist(&mut self, count: usize) -> Shortlist<'_> {
        let count = count.min(SHORTLIST);
        let listed = self.listed.filter(|&(listed, _)| listed >= count).unwrap_or_else(|| match self.outputs {
            Outputs::Own(outputs) => (count, outputs.shortlist(self.index, count, &mut self.best)),
            Outputs::Stock(outputs) => (count, outputs.shortlist(self.index, count, &mut self.best)),
        });
        self.listed = Some(listed);
        Shortlist { candidates: &self.best, floor: listed.1 }
    }

    fn log_total(&mut self) -> Option<f64> {
        if let (None, Outputs::Own(outputs)) = (self.log_total, &self.outputs) {
            self.log_total = outputs.log_total(self.index);
        }
        self.log_total
    }

    fn all(&mut self) -> &[f32] {
        let logits = match self.outputs {
            Outputs::Own(outputs) => outputs.logits(self.index),
            Outputs::Stock(outputs) => outputs.logits(self.index),
        };
        logits.unwrap_or_else(|error| {
            self.failure = Some(internal(error));
            &[]
        })
    }
}
