//! One pass through a model: the rows that go in, and what comes out.

use std::ptr::NonNull;
use std::slice;

use sublet_domain::Token;
use sublet_llama_sys as sys;

use crate::shortlist::shortlist;
use crate::{Context, Error, Result, Row};

#[derive(Clone, Copy)]
struct Entry {
    sequence: usize,
    /// None for a picture's row.
    token: Option<Token>,
    place: [sys::llama_pos; 4],
    output: bool,
}

/// The rows of one micro-batch. Those of a sequence stand together, and a recurrent model needs as many of each.
#[derive(Default)]
pub struct Batch {
    entries: Vec<Entry>,
    /// The pictures' rows, one after another.
    embeddings: Vec<f32>,
    scales: Vec<f32>,
}

impl Batch {
    /// Empties it, keeping its memory.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.embeddings.clear();
        self.scales.clear();
    }

    /// Sets the scale of each of the model's LoRA adapters, for all rows. Until then none applies.
    pub fn adapt(&mut self, scales: &[f32]) {
        scales.clone_into(&mut self.scales);
    }

    /// Adds a row of `sequence`. If it is an `output`, the pass gives its logits.
    pub fn push(&mut self, sequence: usize, row: Row<'_>, output: bool) {
        let (token, place) = match row {
            Row::Token(token, position) => (Some(token), [position.0; 4]),
            Row::Embedding(values, [time, y, x]) => {
                self.embeddings.extend_from_slice(values);
                (None, [time.0, y.0, x.0, 0])
            }
        };
        self.entries.push(Entry { sequence, token, place, output });
    }
}

/// What a pass is for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wanted {
    /// If it gives nothing, it may still run when the call returns, until [`Context::settle`].
    pub lingers: bool,
    /// The hidden states that an MTP head reads.
    pub hidden: bool,
    /// Every row's final state, in place of logits.
    pub embeddings: bool,
    /// The rows attend to later rows too.
    pub bidirectional: bool,
    /// It is a round of generating, and takes the threads for that.
    pub repeats: bool,
}

/// What a pass gave, in host memory. The device is idle, unless the pass [lingers](Wanted::lingers).
#[derive(Default)]
pub struct Outputs<'a> {
    logits: &'a [f32],
    states: &'a [f32],
    vocabulary: usize,
}

const STEP: &str = "cannot run the model";

/// llama.cpp's batch.
struct RawBatch(NonNull<sys::llama_batch_ext>);

impl RawBatch {
    /// Adds an entry, with the floats that it carries: a picture's row, a hidden state, or none.
    fn push(&mut self, entry: Entry, floats: &[f32]) -> Result<()> {
        let (raw, floats) =
            (self.0.as_ptr(), sys::llama_embd { data: floats.as_ptr(), n_rows: 1, n_embd: floats.len() });
        // SAFETY: the batch is alive, checks its arguments, and copies what they point to.
        let added = unsafe {
            let index = match entry.token {
                Some(token) => sys::llama_batch_ext_add_token(raw, entry.sequence as i32, token.0),
                None => sys::llama_batch_ext_add(raw, entry.sequence as i32),
            };
            sys::llama_batch_ext_set_pos(raw, index, entry.place.as_ptr())
                && sys::llama_batch_ext_set_output_logits(raw, index, entry.output)
                && (floats.n_embd == 0 || sys::llama_batch_ext_set_embd_token(raw, index, floats))
        };
        added
            .then_some(())
            .ok_or_else(|| Error::new(STEP, "the batch has too many rows, or an unknown token or sequence"))
    }
}

impl Drop for RawBatch {
    fn drop(&mut self) {
        // SAFETY: it is ours alone.
        unsafe { sys::llama_batch_ext_free(self.0.as_ptr()) }
    }
}

impl Context {
    /// Runs the batch. After a failure its sequences must be cleared.
    pub fn run(&mut self, batch: &mut Batch, wanted: Wanted) -> Result<Outputs<'_>> {
        let width = self.model.input_width();
        let picture_rows = batch.entries.iter().filter(|entry| entry.token.is_none()).count();
        if batch.entries.is_empty() || batch.embeddings.len() != picture_rows * width {
            return Err(Error::new(STEP, "the batch is empty, or its rows are not as wide as the model"));
        }
        let mut embeddings = batch.embeddings.chunks_exact(width);
        let rows = batch.entries.iter().map(|&entry| {
            let floats = entry.token.is_none().then(|| embeddings.next()).flatten();
            (Entry { output: entry.output || wanted.embeddings, ..entry }, floats.unwrap_or_default())
        });
        self.adapt(&batch.scales);
        self.process(&rows.collect::<Vec<_>>(), wanted, false)
    }

    /// Runs the batch through an MTP head. `hidden` holds, in any number of parts, the hidden state before each row. Only
    /// a sequence's last row may be an output.
    pub fn run_head(&mut self, batch: &mut Batch, hidden: &[&[f32]], wanted: Wanted) -> Result<Outputs<'_>> {
        let width = self.model.output_width();
        let hidden: Vec<_> = hidden.iter().flat_map(|part| part.chunks(width)).collect();
        if hidden.len() != batch.entries.len() || hidden.iter().any(|state| state.len() != width) {
            return Err(Error::new(STEP, "the hidden states do not fit the batch"));
        }
        // llama.cpp's batch cannot carry a picture's row and a hidden state too. With M-RoPE positions may jump, and the
        // head passes over the row; otherwise it sees the first token there. That costs at most a worse draft.
        let stand_in = (!self.model.has_mrope()).then_some(Token(0));
        let rows = batch.entries.iter().zip(hidden);
        let rows =
            rows.filter_map(|(&entry, state)| Some((Entry { token: Some(entry.token.or(stand_in)?), ..entry }, state)));
        // Where only some rows are outputs, llama.cpp copies the wrong hidden states of most heads.
        let (guessing, behind): (Vec<_>, Vec<_>) = rows.partition(|(entry, _)| entry.output);
        self.adapt(&batch.scales);
        if !behind.is_empty() {
            self.process(&behind, wanted, true)?;
        }
        if guessing.is_empty() { Ok(Outputs::default()) } else { self.process(&guessing, wanted, true) }
    }

    /// Waits until the device is idle.
    pub fn settle(&mut self) {
        // SAFETY: the context is alive.
        unsafe { sys::llama_synchronize(self.raw.as_ptr()) }
    }

    /// llama.cpp reserves scratch anew whenever the scales change.
    fn adapt(&mut self, scales: &[f32]) {
        let pairs = self.model.adapters.iter().zip(scales).map(|(lora, &scale)| (lora.as_ptr(), scale));
        let (mut adapters, mut scales): (Vec<_>, Vec<_>) = pairs.unzip();
        // SAFETY: both lists are as long, and the adapters live as long as the model.
        unsafe {
            sys::llama_set_adapters_lora(self.raw.as_ptr(), adapters.as_mut_ptr(), adapters.len(), scales.as_mut_ptr())
        };
    }

    fn process(&mut self, rows: &[(Entry, &[f32])], wanted: Wanted, is_head: bool) -> Result<Outputs<'_>> {
        let (context, outputs) = (self.raw.as_ptr(), rows.iter().filter(|(entry, _)| entry.output).count());
        // llama.cpp would abort.
        if outputs > self.max_outputs {
            return Err(Error::new(STEP, "the batch has more outputs than the context was made for"));
        }
        // SAFETY: the context is alive, and outlives the batch.
        let batch = NonNull::new(unsafe { sys::llama_batch_ext_init(context) });
        let mut batch = RawBatch(batch.ok_or_else(|| Error::shim(STEP))?);
        rows.iter().try_for_each(|&(entry, floats)| batch.push(entry, floats))?;
        let threads = if wanted.repeats { self.threads } else { self.prompt_threads }.cast_signed();
        // SAFETY: the context and the batch are alive.
        let ran = unsafe {
            let causal = sys::llama_get_causal_attn(context);
            sys::llama_set_causal_attn(context, causal && !wanted.bidirectional);
            sys::llama_set_n_threads(context, threads, threads);
            sys::llama_set_embeddings(context, wanted.embeddings);
            sys::sublet_context_want_hidden(context, wanted.hidden, is_head);
            let ran = sys::sublet_context_run(context, batch.0.as_ptr());
            sys::llama_set_causal_attn(context, causal);
            ran
        };
        if !ran {
            return Err(Error::shim(STEP));
        }
        if wanted.lingers && outputs == 0 && !wanted.hidden {
            return Ok(Outputs::default());
        }
        self.settle();
        let (vocabulary, width) = (self.model.vocabulary_size(), self.model.output_width());
        let copied = |first: *const f32, length: usize| match length {
            0 => Ok(&[][..]),
            _ if first.is_null() => Err(Error::new(STEP, "it does not give what was asked for")),
            // SAFETY: llama.cpp's copies have the lengths below, and last until the next pass, which `self` holds off.
            _ => Ok(unsafe { slice::from_raw_parts(first, length) }),
        };
        let hidden_rows = if is_head { outputs } else { rows.len() } * usize::from(wanted.hidden);
        // SAFETY: the context is alive.
        let (logits, states) = unsafe {
            if wanted.embeddings && sys::llama_pooling_type(context) == sys::LLAMA_POOLING_TYPE_RANK {
                (&[][..], copied(sys::llama_get_embeddings_seq(context, rows[0].0.sequence as i32), 1)?)
            } else if wanted.embeddings {
                (&[][..], copied(sys::llama_get_embeddings(context), outputs * width)?)
            } else {
                let logits = copied(sys::llama_get_logits(context), outputs * vocabulary)?;
                (logits, copied(sys::sublet_context_hidden(context), hidden_rows * width)?)
            }
        };
        Ok(Outputs { logits, states, vocabulary })
    }
}

impl Outputs<'_> {
    /// The hidden states or embeddings that were wanted, row after row. An MTP head gives those of its outputs,
    /// and a context that scores gives one number.
    pub fn states(&self) -> &[f32] {
        self.states
    }

    fn row(&self, output: usize) -> Option<&[f32]> {
        self.logits.chunks_exact(self.vocabulary.max(1)).nth(output)
    }

    /// Fills `best` with the `count` best logits of one output or more, unsorted, and returns a bound on all others.
    pub fn shortlist(&self, output: usize, count: usize, best: &mut Vec<(Token, f32)>) -> f32 {
        shortlist(self.row(output).expect("the pass has this output"), count, best)
    }

    /// The likeliest token of one output.
    pub fn best(&self, output: usize) -> Token {
        let mut best = Vec::new();
        shortlist(self.row(output).expect("the pass has this output"), 1, &mut best);
        best.first().map_or(Token(0), |&(token, _)| token)
    }

    /// All logits of one output.
    pub fn logits(&mut self, output: usize) -> Result<&[f32]> {
        self.row(output).ok_or_else(|| Error::new("cannot read the logits", "the pass has no such output"))
    }
}
