//! One pass through a model: the rows that go in, and what comes out.

use std::slice;

use sublet_domain::{Position, Token};
use sublet_llama_sys as sys;

use crate::{Context, Error, Result};

/// What a row holds.
#[derive(Clone, Copy, Debug)]
pub enum Row<'a> {
    /// A token, at a position.
    Token(Token, Position),
    /// A row of a picture's embeddings, at its place in time, height and width.
    Embedding(&'a [f32], [Position; 3]),
}

/// The rows of one micro-batch. Those of a sequence stand together, and a recurrent model needs as many of each.
#[derive(Default)]
pub struct Batch {
    rows: Vec<sys::sublet_row>,
    /// Grows and is never cleared: what lies under a token's row is not read.
    embeddings: Vec<f32>,
    embedding_width: Option<usize>,
    scales: Vec<f32>,
}

impl Batch {
    /// Empties it, keeping its memory.
    pub fn clear(&mut self) {
        self.rows.clear();
        self.embedding_width = None;
        self.scales.clear();
    }

    /// Sets the scale of each of the model's LoRA adapters, for all rows. Until then none applies.
    pub fn adapt(&mut self, scales: &[f32]) {
        scales.clone_into(&mut self.scales);
    }

    /// Adds a row of `sequence`. If it is an `output`, the pass gives its logits.
    pub fn push(&mut self, sequence: usize, row: Row<'_>, output: bool) {
        let (token, place) = match row {
            Row::Token(token, position) => (token.0, [position.0; 4]),
            Row::Embedding(values, [time, y, x]) => {
                let start = self.rows.len() * values.len();
                self.embeddings.resize(self.embeddings.len().max(start + values.len()), 0.0);
                self.embeddings[start..][..values.len()].copy_from_slice(values);
                self.embedding_width = Some(values.len());
                (sys::SUBLET_NO_TOKEN, [time.0, y.0, x.0, 0])
            }
        };
        self.rows.push(sys::sublet_row { sequence: sequence as i32, token, place, output });
    }
}

/// What a pass is for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wanted {
    /// At least this many of each output's best logits.
    pub shortlist: u32,
    /// The hidden states that an MTP head reads.
    pub hidden: bool,
    /// Each output's final state, in place of its logits.
    pub embeddings: bool,
    /// The rows attend to later rows too.
    pub bidirectional: bool,
    /// Passes of this shape will follow, so its graph is kept.
    pub repeats: bool,
}

/// What a pass gave. The device is idle.
pub struct Outputs<'a> {
    context: &'a mut Context,
    raw: sys::sublet_outputs,
    count: usize,
}

impl Context {
    /// Runs the batch. After a failure its sequences must be cleared.
    pub fn run(&mut self, batch: &mut Batch, wanted: Wanted) -> Result<Outputs<'_>> {
        self.run_head(batch, &[], wanted)
    }

    /// Runs the batch through an MTP head. `hidden` holds, in any number of parts, the hidden state before each row.
    pub fn run_head(&mut self, batch: &mut Batch, hidden: &[&[f32]], wanted: Wanted) -> Result<Outputs<'_>> {
        const STEP: &str = "cannot run the model";
        let rows = batch.rows.len();
        let hidden: Vec<_> =
            hidden.iter().map(|part| sys::sublet_floats { values: part.as_ptr(), count: part.len() }).collect();
        let hidden_count: usize = hidden.iter().map(|part| part.count).sum();
        let hidden_fits = hidden.is_empty() || hidden_count == rows * self.model.output_width();
        if rows == 0 || !hidden_fits || batch.embedding_width.is_some_and(|width| width != self.model.input_width()) {
            return Err(Error::new(STEP, "the batch is empty, or its rows are not as wide as the model"));
        }
        if let Some(width) = batch.embedding_width {
            batch.embeddings.resize(batch.embeddings.len().max(rows * width), 0.0);
        }
        let applied = self.model.adapters.iter().zip(&batch.scales).filter(|(_, scale)| **scale != 0.0);
        let adapters: Vec<_> =
            applied.map(|(lora, &scale)| sys::sublet_adapter { lora: lora.as_ptr(), scale }).collect();
        let pass = sys::sublet_pass {
            adapters: adapters.as_ptr(),
            n_adapters: adapters.len() as u32,
            rows: batch.rows.as_ptr(),
            n_rows: rows as u32,
            embeddings: batch.embedding_width.map_or(std::ptr::null(), |_| batch.embeddings.as_ptr()),
            hidden: hidden.as_ptr(),
            n_hidden: hidden.len() as u32,
            shortlist: wanted.shortlist.max(1),
            want_hidden: wanted.hidden,
            want_embeddings: wanted.embeddings,
            bidirectional: wanted.bidirectional,
            repeats: wanted.repeats,
        };
        let mut raw = std::mem::MaybeUninit::uninit();
        // SAFETY: the arrays hold a row of the model's width for each row, as checked above, and outlive the call.
        if !unsafe { sys::sublet_runner_run(self.runner.as_ptr(), &raw const pass, raw.as_mut_ptr()) } {
            return Err(Error::shim(STEP));
        }
        let count = if wanted.embeddings { 0 } else { batch.rows.iter().filter(|row| row.output).count() };
        // SAFETY: a pass that succeeds fills its outputs.
        Ok(Outputs { context: self, raw: unsafe { raw.assume_init() }, count })
    }
}

impl Outputs<'_> {
    /// The hidden states or embeddings that were wanted, row after row. Hidden states come for every row, except from
    /// some MTP heads, which give those of their outputs.
    pub fn states(&self) -> &[f32] {
        match self.raw.n_states as usize * self.raw.state_width as usize {
            0 => &[],
            // SAFETY: the shim's copy has this length and lasts until the next pass, which `self` holds off.
            length => unsafe { slice::from_raw_parts(self.raw.states, length) },
        }
    }

    /// The kept blocks of one output, best first: each block's first token and its logits.
    fn blocks(&self, output: usize) -> impl DoubleEndedIterator<Item = (usize, &[f32])> {
        assert!(output < self.count, "the pass has {} outputs", self.count);
        let (size, kept) = (self.raw.block_size as usize, self.raw.n_kept as usize);
        // SAFETY: the shim's copies have these shapes, `output` is in range, and they last as `states` does.
        let (order, logits) = unsafe {
            (
                slice::from_raw_parts(self.raw.order.add(output * self.raw.n_blocks as usize), kept),
                slice::from_raw_parts(self.raw.kept.add(output * kept * size), kept * size),
            )
        };
        order.iter().map(move |&block| block as usize * size).zip(logits.chunks_exact(size))
    }

    /// Fills `best` with the best logits of one output, unsorted, and returns a bound on all others.
    pub fn shortlist(&self, output: usize, best: &mut Vec<(Token, f32)>) -> f32 {
        let vocabulary = self.context.model.vocabulary_size();
        let last_block = self.blocks(output).next_back().map_or(&[][..], |(_, logits)| logits);
        let floor = last_block.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        best.clear();
        for (first, logits) in self.blocks(output) {
            // A NaN is passed on, so that the sampler reports it.
            let kept = (first..vocabulary).zip(logits).filter(|&(_, &logit)| logit >= floor || logit.is_nan());
            best.extend(kept.map(|(token, &logit)| (Token(token as i32), logit)));
        }
        floor
    }

    /// The likeliest token of one output.
    pub fn best(&self, output: usize) -> Token {
        let vocabulary = self.context.model.vocabulary_size();
        let first_block = self.blocks(output).take(1).flat_map(|(first, logits)| (first..vocabulary).zip(logits));
        Token(first_block.max_by(|a, b| a.1.total_cmp(b.1)).map_or(0, |(token, _)| token as i32))
    }

    /// All logits of one output, copied from the device. They lie in scratch, so no other tenant may have run since.
    pub fn logits(&mut self, output: usize) -> Result<&[f32]> {
        // SAFETY: the runner is alive, and checks `output`.
        let row = unsafe { sys::sublet_runner_logits(self.context.runner.as_ptr(), output as u32) };
        if row.is_null() {
            return Err(Error::shim("cannot read the logits"));
        }
        // SAFETY: the copy has a logit for each token, and lasts until the next call, which needs `self`.
        Ok(unsafe { slice::from_raw_parts(row, self.context.model.vocabulary_size()) })
    }
}
