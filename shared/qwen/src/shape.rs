//! What sets one graph apart from another's.

/// What a pass gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// Nothing: it only fills the cache.
    Nothing,
    /// The logits of its last row.
    Last,
    /// The logits of every row. Its last rows can then be taken back.
    Every,
    /// Every row's final state.
    Embeddings,
}

/// The passes of one graph: some of the MTP head alone, each of which reads what the last has guessed; and then perhaps the
/// model's, which reads all those tokens.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Passes {
    pub drafts: Vec<Shape>,
    pub model: Option<Shape>,
    /// Whether its input is tokens, and not their embeddings. With drafts it is each sequence's last token.
    pub reads_tokens: bool,
}

impl Passes {
    pub fn shapes(&self) -> impl Iterator<Item = &Shape> {
        self.drafts.iter().chain(&self.model)
    }

    pub fn is_round(&self) -> bool {
        self.shapes().all(|shape| shape.output == Output::Every)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Shape {
    pub output: Output,
    pub sequences: usize,
    /// The rows of each sequence.
    pub tokens: usize,
    /// The cells that plain attention reads of each sequence. Empty if every layer has a kernel.
    pub spans: Vec<usize>,
    /// For the indexer's kernels: no sequence has more pages. Zero without them.
    pub reach: usize,
    /// How many of each output's best logits are picked on the device.
    pub shortlist: usize,
    /// Of each adapter.
    pub scales: Vec<f32>,
}

impl Shape {
    pub fn rows(&self) -> usize {
        self.sequences * self.tokens
    }

    /// How many of a sequence's last tokens leave a state behind.
    pub fn snapshots(&self) -> usize {
        if self.output == Output::Every { self.tokens } else { 1 }
    }
}
