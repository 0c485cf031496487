//! What a pass gave.

use sublet_domain::Token;
use sublet_ggml::{Backend, Computer, Error, Handle, HostBuffer, Program, Read, Result};

use crate::graphs::{LogitPorts, Ports};

/// Host memory for the outputs of one pass after another.
pub(crate) struct Buffers {
    order: HostBuffer,
    kept: HostBuffer,
    masses: HostBuffer,
    drafted: HostBuffer,
    /// The final states, or one row of logits.
    floats: HostBuffer,
}

/// What a pass gave. The device is idle.
pub struct Outputs<'a> {
    computer: &'a mut Computer,
    program: &'a Program,
    buffers: &'a mut Buffers,
    logits: Option<LogitPorts>,
    drafted: Option<Handle>,
    has_states: bool,
}

impl Buffers {
    pub fn new(backend: Backend) -> Self {
        let [order, kept, masses, drafted, floats] = [(); 5].map(|()| HostBuffer::new(backend));
        Self { order, kept, masses, drafted, floats }
    }

    /// Runs a program whose inputs have been written.
    pub fn run<'a>(
        &'a mut self,
        computer: &'a mut Computer,
        program: &'a mut Program,
        ports: &Ports,
        threads: u32,
    ) -> Result<Outputs<'a>> {
        let logits = ports.logits;
        let wanted = [
            (logits.map(|ports| ports.order), &mut self.order),
            (logits.map(|ports| ports.kept), &mut self.kept),
            (logits.map(|ports| ports.masses), &mut self.masses),
            (ports.drafted, &mut self.drafted),
            (ports.states, &mut self.floats),
        ];
        let reads = wanted.into_iter().filter_map(|(from, into)| Some(Read { from: from?, bytes: None, into }));
        computer.run(program, threads, &mut reads.collect::<Vec<_>>())?;
        Ok(Outputs {
            computer,
            program,
            buffers: self,
            logits,
            drafted: ports.drafted,
            has_states: ports.states.is_some(),
        })
    }
}

impl Outputs<'_> {
    /// The final states, row after row, if they were wanted.
    pub fn states(&self) -> &[f32] {
        if self.has_states { self.buffers.floats.values() } else { &[] }
    }

    /// The kept blocks of one output, best first: each block's logits, with the tokens of those that are not padding.
    fn blocks(&self, output: usize) -> impl Iterator<Item = (std::ops::Range<usize>, &[f32])> {
        let ports = self.logits.expect("the pass gave logits");
        let [vocabulary, blocks] = [ports.all, ports.order].map(|port| self.program.node(port).shape()[0]);
        let [size, kept, ..] = self.program.node(ports.kept).shape();
        let order = &self.buffers.order.values::<i32>()[output * blocks..][..kept];
        let logits = &self.buffers.kept.values::<f32>()[output * kept * size..][..kept * size];
        order.iter().map(move |&block| block as usize * size..vocabulary).zip(logits.chunks_exact(size))
    }

    /// Fills `best` with the `count` best logits of one output or more, unsorted, and returns a bound on all others. It has
    /// fewer if the pass has kept fewer.
    pub fn shortlist(&self, output: usize, count: usize, best: &mut Vec<(Token, f32)>) -> f32 {
        /// So many logits are compared at once, in vector instructions.
        const LANES: usize = 32;
        // One more, since the padded block may be among them.
        let blocks = || self.blocks(output).take(count.saturating_add(1));
        let last_block = blocks().last().map_or(&[][..], |(_, logits)| logits);
        let floor = last_block.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        // A NaN is passed on, so that the sampler reports it.
        let is_kept = |logit: f32| (logit >= floor) | logit.is_nan();
        best.clear();
        for (tokens, logits) in blocks() {
            for (index, group) in logits.chunks(LANES).enumerate() {
                if group.iter().fold(false, |any, &logit| any | is_kept(logit)) {
                    let kept = tokens.clone().skip(index * LANES).zip(group).filter(|&(_, &logit)| is_kept(logit));
                    best.extend(kept.map(|(token, &logit)| (Token(token as i32), logit)));
                }
            }
        }
        floor
    }

    /// The logarithm of the sum of one output's exponentials.
    pub fn log_total(&self, output: usize) -> Option<f64> {
        let blocks = self.program.node(self.logits?.masses).shape()[1];
        let masses = &self.buffers.masses.values::<[f32; 2]>()[output * blocks..][..blocks];
        let top = masses.iter().map(|&[maximum, _]| maximum).fold(f32::MIN, f32::max);
        let total: f64 = masses.iter().map(|&[maximum, sum]| f64::from((maximum - top).exp() * sum)).sum();
        Some(f64::from(top) + total.ln())
    }

    /// What the head has guessed for each conversation, if it has run.
    pub fn drafts(&self) -> Vec<Vec<Token>> {
        let Some(port) = self.drafted else { return Vec::new() };
        let each = self.buffers.drafted.values::<i32>().chunks_exact(self.program.node(port).shape()[0]);
        each.map(|tokens| tokens[1..].iter().copied().map(Token).collect()).collect()
    }

    /// All logits of one output, copied from the device. They lie in scratch, so no other tenant may have run since.
    pub fn logits(&mut self, output: usize) -> Result<&[f32]> {
        let all = self.logits.map(|ports| ports.all).filter(|&all| output < self.program.node(all).shape()[1]);
        let from = all.ok_or_else(|| Error::new("cannot read the logits", "the pass has no such output"))?;
        let row = self.program.node(from).strides()[1];
        let read = Read { from, bytes: Some(output * row..(output + 1) * row), into: &mut self.buffers.floats };
        self.computer.read(self.program, &mut [read])?;
        Ok(self.buffers.floats.values())
    }
}
