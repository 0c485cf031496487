//! A model's hyperparameters.

use std::ops::Range;

use sublet_ggml::Rope;
use sublet_kernels::IndexShape;

/// The cells of a page.
pub const PAGE: usize = 64;

/// A gated delta net's sizes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeltaSizes {
    pub head_size: usize,
    pub key_heads: usize,
    pub heads: usize,
    pub taps: usize,
    /// Whether the output's gate is a sigmoid, and not SiLU.
    pub is_sigmoid: bool,
}

impl DeltaSizes {
    /// What is convolved: the query heads, the key heads and the value heads.
    pub fn channels(self) -> usize {
        (2 * self.key_heads + self.heads) * self.head_size
    }

    /// The floats that the convolution keeps of earlier tokens.
    pub fn window(self) -> usize {
        (self.taps - 1) * self.channels()
    }

    /// The floats of the rule's state.
    pub fn memory(self) -> usize {
        self.heads * self.head_size * self.head_size
    }

    /// Both together.
    pub fn state(self) -> usize {
        self.window() + self.memory()
    }
}

/// The sizes that all layers share. A feed-forward block's are its tensors'.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sizes {
    pub width: usize,
    /// Of the residual.
    pub streams: usize,
    pub vocabulary: usize,
    pub epsilon: f32,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub rope: Rope,
    /// If attention is sparse.
    pub indexer: Option<IndexShape>,
    pub delta: DeltaSizes,
    /// Zero in a dense model.
    pub experts: usize,
    pub experts_used: usize,
}

impl Sizes {
    /// The width of the residual, and of a hidden state: all the streams side by side.
    pub fn residual(&self) -> usize {
        self.streams * self.width
    }

    /// How many cells plain attention reads of a sequence that has so many. That seldom changes, since a new span takes a
    /// new graph, and it suits ggml's tiles. An indexer also picks the pool that follows a finished one.
    pub fn span(&self, cells: usize) -> usize {
        let cells = cells + usize::from(self.indexer.is_some());
        cells.next_multiple_of((cells.next_power_of_two() / 32).max(256))
    }
}

/// How Qwen4 looks n-grams up.
#[derive(Clone, Debug)]
pub(crate) struct NgramSizes {
    /// The one before which they are added.
    pub layer: usize,
    /// Of the convolution that follows.
    pub taps: usize,
    pub row_size: usize,
    /// The hash has one for each token of the longest n-gram, the last first.
    pub multipliers: Vec<u64>,
    /// Each head's rows of the table: as many heads for two tokens as for three, and so on.
    pub rows: Vec<Range<usize>>,
    pub end_token: u64,
    /// What an image's row counts as.
    pub image_token: u64,
}
