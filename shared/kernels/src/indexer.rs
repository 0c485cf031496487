//! The indexer of sparse attention, from its projections to each token's list of cells. One launch stores the pools' keys,
//! and for each tile of tokens one scores the pools and one picks the best. No launch's shape depends on how long a
//! sequence is, within the pass's reach.

use std::ptr::{null, null_mut};

use sublet_ggml::{Node, Result, Rope, Stored, Tensor, Type};

use crate::arguments::{self, INDEX_ROTATED, MOST_PICKS, PICK_THREADS, State};
use crate::module::{Card, INDEXER, Launch, at, expect};

const HEADS: usize = arguments::INDEX_HEADS as usize;
const SIZE: usize = arguments::INDEX_SIZE as usize;
const POOL: usize = arguments::POOL as usize;
const PAGE_POOLS: usize = arguments::PAGE_POOLS as usize;
/// The most scratch for a prompt's scores.
const MOST_SCORE_BYTES: usize = 128 << 20;
/// A warp scores for so many tokens.
const OCTET: usize = 8;

/// An indexer's sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexShape {
    /// Its query heads. It has one key head.
    pub heads: usize,
    /// The size of each.
    pub size: usize,
    /// How many neighbouring cells share a key.
    pub pool: usize,
    /// How many such pools a token picks. It also attends to the cells of the unfinished one.
    pub picks: usize,
}

impl IndexShape {
    /// The most pools that so many consecutive cells touch.
    pub fn pools_touched(self, cells: usize) -> usize {
        (cells + 2 * (self.pool - 1)) / self.pool
    }

    /// The floats that a sequence keeps: the keys that an unfinished pool may have.
    pub fn window(self) -> usize {
        (self.pool - 1) * self.size
    }
}

/// One pass of one layer. Rows are tokens, sequence after sequence.
#[derive(Clone, Copy)]
pub struct IndexStep<'g> {
    /// `[heads * size, rows]`, and the weights of their norm. Without them the pass only stores keys.
    pub queries: Option<(Tensor<'g>, Tensor<'g>)>,
    /// `[size, rows]`.
    pub keys: Tensor<'g>,
    /// The weights of a pooled key's norm.
    pub key_norm: Tensor<'g>,
    /// `[4 * rows]`.
    pub positions: Tensor<'g>,
    /// `[4 * sequences * pools touched]`: those of each pool's first cell.
    pub pool_positions: Tensor<'g>,
    /// `[1 + most pages, sequences]`: the number of a sequence's cells before this pass, and then its pages of keys.
    pub pages: Tensor<'g>,
    /// The same with its pages of cells.
    pub frames: Tensor<'g>,
    /// `[sequences]`: the row of the windows that each starts from.
    pub from: Tensor<'g>,
    /// `[sequences, snapshots]`: the rows for its window after the last token, the one before, and so on.
    pub to: Tensor<'g>,
    /// No sequence has more pages.
    pub reach: usize,
    /// That of the norms.
    pub epsilon: f32,
}

/// The kernels for one layer's keys.
pub struct Indexer<'a> {
    pooled: (&'a Stored, usize),
    windows: (&'a Stored, usize),
    shape: IndexShape,
    rope: Rope,
    card: Card,
}

impl<'a> Indexer<'a> {
    /// `pooled` has a row of keys for each page, and `windows` one for each state; with each comes the value at which this
    /// layer's part of a row starts. None if the kernels do not have this shape, and an error if the card cannot run them.
    pub fn new(
        pooled: (&'a Stored, usize),
        windows: (&'a Stored, usize),
        shape: IndexShape,
        rope: Rope,
    ) -> Result<Option<Self>> {
        let sized =
            (shape.heads, shape.size, shape.pool, rope.dimensions) == (HEADS, SIZE, POOL, INDEX_ROTATED as usize);
        if !(sized && shape.picks <= MOST_PICKS as usize && pooled.0.kind() == Type::F16 && pooled.0.backend().is_gpu())
        {
            return Ok(None);
        }
        Ok(Some(Self { pooled, windows, shape, rope, card: Card::get()? }))
    }

    /// Stores the pass's keys. With queries, the result is the table of [`crate::AttentionStep::picks`].
    pub fn apply<'g>(&self, step: IndexStep<'g>) -> Option<Tensor<'g>> {
        let IndexStep { queries, keys, key_norm, positions, pool_positions, pages, frames, from, to, reach, epsilon } =
            step;
        let (graph, rows, [table_stride, sequences, ..]) = (keys.graph(), keys.shape()[1], pages.shape());
        let (tokens, snapshots, wanted) = (rows / sequences, to.shape()[1], self.shape.picks);
        let pools = self.shape.pools_touched(tokens);
        expect(keys, Type::F32, rows * SIZE);
        expect(key_norm, Type::F32, SIZE);
        let sizes = [4 * rows, 4 * sequences * pools, table_stride * sequences, sequences, sequences * snapshots];
        [positions, pool_positions, frames, from, to]
            .into_iter()
            .zip(sizes)
            .for_each(|(tensor, size)| expect(tensor, Type::I32, size));
        let fixed = arguments::Indexer {
            window: State {
                rows: at::<f32>(&graph.stored(self.windows.0)).wrapping_add(self.windows.1),
                stride: self.windows.0.shape()[0] as i64,
                from: null(),
                to: null(),
                snapshot_count: snapshots as i32,
            },
            queries: null(),
            keys: null(),
            query_norm: null(),
            key_norm: null(),
            positions: null(),
            pool_positions: null(),
            pages: null(),
            frames: null(),
            pooled: at::<u16>(&graph.stored(self.pooled.0)).wrapping_add(self.pooled.1),
            prepared: null_mut(),
            scores: null_mut(),
            maxima: null_mut(),
            picks: null_mut(),
            page_stride: self.pooled.0.shape()[0] as i64,
            table_stride: table_stride as i32,
            sequences: sequences as i32,
            tokens: tokens as i32,
            pools: pools as i32,
            wanted: wanted as i32,
            first_token: 0,
            tile_tokens: 0,
            reach: reach as i32,
            rope_sections: self.rope.sections,
            rope_ratio: self.rope.base.powf(-2.0 / self.rope.dimensions as f32),
            rope_scaling: self.rope.scaling(),
            epsilon,
        };
        let storing = move |node: &Node| {
            let [pool_positions, pages, from, to] =
                [2, 3, 4, 5].map(|index| at::<i32>(node.source(index)).cast_const());
            let (keys, key_norm, window) = (at(node.source(0)), at(node.source(1)), State { from, to, ..fixed.window });
            arguments::Indexer { window, keys, key_norm, pool_positions, pages, ..fixed }
        };
        let store = move |jobs: usize| Launch::new(c"index_store", [jobs.div_ceil(4), sequences, 1], 128);
        let sources = [keys, key_norm, pool_positions, pages, from, to];
        let Some((queries, query_norm)) = queries else {
            // SAFETY: the sizes are those of the tensors, and the caller names pages and rows that there are.
            let stored = unsafe {
                graph.kernel(Type::F32, &[1], &sources, move |node, stream| {
                    INDEXER.launch(stream, store(pools), storing(node))
                })
            };
            stored.schedule();
            return None;
        };
        expect(queries, Type::F32, rows * HEADS * SIZE);
        expect(query_norm, Type::F32, SIZE);
        let fitting = MOST_SCORE_BYTES / Type::F32.bytes(sequences * reach * PAGE_POOLS);
        let (tile, warps) = (tokens.min((fitting / OCTET).max(1) * OCTET), 16 * self.card.processors);
        // The node holds the prepared queries, the scores, their maxima and the picks. These are the words at which each starts.
        let scores_at = rows * HEADS * SIZE / 2;
        let maxima_at = scores_at + sequences * tile * reach * PAGE_POOLS;
        let picks_at = maxima_at + sequences * tile * reach;
        let sources = [&sources[..], &[queries, query_norm, positions, frames]].concat();
        // SAFETY: as above, and no sequence passes the reach.
        let node = unsafe {
            graph.kernel(Type::I32, &[picks_at + rows * (2 + wanted)], &sources, move |node, stream| {
                let words = at::<i32>(node);
                let argument = arguments::Indexer {
                    queries: at(node.source(6)),
                    query_norm: at(node.source(7)),
                    positions: at(node.source(8)),
                    frames: at(node.source(9)),
                    prepared: words.cast(),
                    scores: words.wrapping_add(scores_at).cast(),
                    maxima: words.wrapping_add(maxima_at).cast(),
                    picks: words.wrapping_add(picks_at),
                    ..storing(node)
                };
                INDEXER.launch(stream, store(pools + tokens * HEADS), argument)?;
                (0..tokens).step_by(tile).try_for_each(|first| {
                    let (count, mut argument) = (tile.min(tokens - first), argument);
                    (argument.first_token, argument.tile_tokens) = (first as i32, count as i32);
                    let octets = count.div_ceil(OCTET);
                    let blocks = (octets * (warps / octets).clamp(1, reach)).div_ceil(4);
                    INDEXER.launch(stream, Launch::new(c"index_scores", [blocks, sequences, 1], 128), argument)?;
                    INDEXER.launch(
                        stream,
                        Launch::new(c"index_pick", [count, sequences, 1], PICK_THREADS as usize),
                        argument,
                    )
                })
            })
        };
        Some(node.schedule().view(&[2 + wanted, rows], &[Type::I32.bytes(2 + wanted)], Type::I32.bytes(picks_at)))
    }
}
