//! Hands one output of a pass to a sampler.

use sublet_domain::{Error, Token};
use sublet_llama::Outputs;

use super::internal;
use crate::sampling::{Logits, Sampled, Sampler, Shortlist};

/// How many of the best logits leave the device. It covers the usual `top_k`, 20 to 64, with room for penalties.
pub const SHORTLIST: u32 = 80;

struct Output<'a, 'pass> {
    outputs: &'a mut Outputs<'pass>,
    index: usize,
    best: Vec<(Token, f32)>,
    failure: Option<Error>,
}

impl Logits for Output<'_, '_> {
    fn shortlist(&mut self) -> Shortlist<'_> {
        let floor = self.outputs.shortlist(self.index, &mut self.best);
        Shortlist { candidates: &self.best, floor }
    }

    fn all(&mut self) -> &[f32] {
        self.outputs.logits(self.index).unwrap_or_else(|error| {
            self.failure = Some(internal(error));
            &[]
        })
    }
}

pub fn sample(sampler: &mut Sampler, outputs: &mut Outputs<'_>, index: usize) -> Result<Sampled, Error> {
    let mut output = Output { outputs, index, best: Vec::with_capacity(2 * SHORTLIST as usize), failure: None };
    let sampled = sampler.sample(&mut output);
    output.failure.map_or(sampled, Err)
}
