//! Which kernels of paged attention serve a pass, and how it is dealt to the card's multiprocessors.

use std::ffi::CStr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use sublet_ggml::{Rope, Type};

use crate::module::{Card, Launch, Module, source};

static DENSE: &str = source!(
    "instructions.cu",
    "rope.cu",
    "paged_cells.cu",
    "paged_dense.cu",
    "paged_share.cu",
    "paged_formats.cu",
    "paged_store.cu",
    "paged_decode.cu",
    "paged_prefill.cu",
    "paged_merge.cu"
);
static SPARSE: &str = source!(
    "instructions.cu",
    "rope.cu",
    "paged_cells.cu",
    "paged_sparse.cu",
    "paged_share.cu",
    "paged_formats.cu",
    "paged_store.cu",
    "paged_decode.cu",
    "paged_merge.cu"
);

pub(crate) const HEAD: usize = 256;
pub(crate) const MOST_PART_BYTES: usize = 64 << 20;
/// Up to so many queries of one KV head, the kernels for decoding are the faster.
const MOST_DECODED: usize = 160;
/// By a block's octets of queries.
const DECODE_KERNELS: [&CStr; 4] = [c"paged_decode_1", c"paged_decode_2", c"paged_decode_3", c"paged_decode_4"];
/// The cells that a block takes at a time.
const DECODE_CELLS: usize = 64;
const PREFILL_CELLS: usize = 32;

/// What stays the same from pass to pass.
#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    /// The format of a cell's keys.
    pub keys: Type,
    /// That of its values, which follow them.
    pub values: Type,
    /// The size of a head.
    pub head_size: usize,
    /// The query heads.
    pub heads: usize,
    /// The key and value heads.
    pub kv_heads: usize,
    /// From one cell to the next.
    pub cell_bytes: usize,
    /// From one page to the next.
    pub page_bytes: usize,
    /// Whether each token attends only to the cells that an indexer picks.
    pub is_sparse: bool,
    /// How queries and keys are rotated.
    pub rope: Rope,
    /// That of their norms.
    pub epsilon: f32,
}

impl AttentionShape {
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// That of queries and keys as the tensor cores take them: halves, or else bytes and a scale.
    fn operand_pitch(&self) -> usize {
        pitch(if self.keys == Type::F16 { Type::F16 } else { Type::Q8_0 })
    }

    pub(crate) fn module(&self) -> Arc<Module> {
        let (keys, values, group) = (self.keys.number(), self.values.number(), self.group());
        Module::variant(
            if self.is_sparse { SPARSE } else { DENSE },
            vec![format!("KEY_TYPE={keys}"), format!("VALUE_TYPE={values}"), format!("GROUP={group}")],
        )
    }
}

/// How one pass is dealt to the card's multiprocessors. `paged_cells.cu` explains the words.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    kernel: &'static CStr,
    threads: usize,
    shared_bytes: usize,
    pub block_queries: usize,
    pub splits: usize,
    pub split_cells: usize,
}

impl Plan {
    pub fn new(shape: &AttentionShape, card: Card, sequences: usize, tokens: usize) -> Self {
        let queries = tokens * shape.group();
        let most = sequences.max(MOST_PART_BYTES / (tokens * shape.heads * (2 * HEAD + 4)));
        // One sequence may be far longer than the others, and then takes all the splits that are to spare.
        let splits = most.min(4 * sequences - 3)..=most;
        if queries <= MOST_DECODED {
            Self::decode(shape, card, queries, splits)
        } else {
            Self::prefill(shape, card, queries, splits)
        }
    }

    /// For `rows` that each attend to `cells` of their own.
    pub fn sparse(shape: &AttentionShape, card: Card, rows: usize, cells: usize) -> Self {
        let filling = Self::decode(shape, card, shape.group(), 1..=usize::MAX);
        Self { splits: rows * (filling.splits / rows).clamp(1, cells.div_ceil(DECODE_CELLS)), ..filling }
    }

    /// Fills the card once, with two blocks on a multiprocessor where they fit. A third gains nothing.
    fn decode(shape: &AttentionShape, card: Card, queries: usize, splits: RangeInclusive<usize>) -> Self {
        let runs = queries.div_ceil(8 * DECODE_KERNELS.len());
        let block_queries = queries.div_ceil(runs).next_multiple_of(8);
        // `DecodeWorkspace`. CUDA keeps another KiB for each block.
        let shared_bytes = DECODE_CELLS * (pitch(shape.keys) + pitch(shape.values))
            + block_queries * (shape.operand_pitch() + 2 * DECODE_CELLS + 16);
        let wave = card.processors * (card.shared_bytes / (shared_bytes + 1024)).min(2);
        let splits = (wave / (runs * shape.kv_heads)).clamp(*splits.start(), *splits.end());
        let kernel = DECODE_KERNELS[block_queries / 8 - 1];
        Self { kernel, threads: 128, shared_bytes, block_queries, splits, split_cells: DECODE_CELLS }
    }

    /// Takes the fewest splits that leave few multiprocessors idle in the last wave of blocks.
    fn prefill(shape: &AttentionShape, card: Card, queries: usize, splits: RangeInclusive<usize>) -> Self {
        let runs = queries.div_ceil(128);
        let (blocks, mut choices) = (runs * shape.kv_heads, splits.take(card.processors + 1));
        let time = |splits: usize| (blocks * splits).div_ceil(card.processors) as f64 / splits as f64;
        let best = choices.clone().map(time).fold(f64::INFINITY, f64::min);
        let splits = choices.find(|&splits| time(splits) <= 1.05 * best).expect("the best is among them");
        // Past one wave a split costs its blocks' start and their parts, so it must have many cells.
        let split_cells = PREFILL_CELLS * if blocks * splits <= card.processors { 1 } else { blocks };
        // `PrefillWorkspace`.
        let shared_bytes = 2 * PREFILL_CELLS * (shape.operand_pitch() + pitch(Type::F16) + 36 + pitch(Type::Q8_0));
        let block_queries = queries.div_ceil(runs).next_multiple_of(16);
        Self { kernel: c"paged_prefill", threads: 256, shared_bytes, block_queries, splits, split_cells }
    }

    pub fn attend(&self, shape: &AttentionShape, tokens: usize) -> Launch {
        let grid = [(tokens * shape.group()).div_ceil(self.block_queries) * shape.kv_heads, self.splits, 1];
        Launch { shared_bytes: self.shared_bytes, ..Launch::new(self.kernel, grid, self.threads) }
    }

    /// The more parts a query has, the more of a block's 16 teams share them.
    pub fn merge(&self, shape: &AttentionShape, sequences: usize, tokens: usize) -> Launch {
        let teams = match self.splits.div_ceil(sequences) {
            ..=7 => 1,
            8..=56 => 4,
            _ => 16,
        };
        let grid = [(sequences * tokens * shape.heads * teams).div_ceil(4), 1, 1];
        Launch { kernel: c"paged_merge", grid, block: [8, teams, 16 / teams], shared_bytes: 0 }
    }
}

/// The bytes from one head to the next in shared memory.
fn pitch(kind: Type) -> usize {
    kind.bytes(HEAD) | 16
}
