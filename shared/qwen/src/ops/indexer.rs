//! The indexer of sparse attention. It keeps one key for each *pool* of neighbouring cells: the mean of theirs, normed, and
//! rotated by the first one's position. A token attends to the pools that score best, and to the cells after the last.

use std::ops::Range;

use sublet_ggml::{Tensor, Type};
use sublet_kernels::{IndexShape, IndexStep, Indexer};

use super::{Normed, Ops};
use crate::cache::{Cache, Columns};
use crate::index_feed::IndexInputs;
use crate::sizes::Sizes;

/// Times a cell's distance past a token's own, this is minus infinity as a half.
const UNSEEN: f32 = -1e6;

pub(super) fn kernel<'a>(cache: &'a Cache, layer: usize, sizes: &Sizes) -> sublet_ggml::Result<Option<Indexer<'a>>> {
    let (Some(keys), Some(shape)) = (&cache.cells(layer).index, sizes.indexer) else { return Ok(None) };
    let windows = cache.state(layer);
    Indexer::new((&keys.rows, keys.offset), (&windows.rows, windows.offset), shape, sizes.rope)
}

/// What the plain form picks from, for one sequence.
pub(super) struct Choice<'g> {
    sizes: IndexShape,
    /// `[size, heads, tokens]`.
    queries: Tensor<'g>,
    /// `[size, pools]`.
    keys: Tensor<'g>,
    /// `[pools, windows]`, and each token's window.
    ramp: [Tensor<'g>; 2],
    own: Tensor<'g>,
    cells: Tensor<'g>,
}

impl<'g> Choice<'g> {
    /// The shape of the span's cells, pool by pool.
    pub fn by_pool(&self) -> [usize; 4] {
        self.cells.shape()
    }

    /// The pools of some tokens, `[picks * tokens]`, with the mask of those pools' cells, `[cells, 1, 1, tokens]`.
    pub fn pick(&self, tokens: Range<usize>) -> [Tensor<'g>; 2] {
        let (IndexShape { heads, size, pool, picks }, pools) = (self.sizes, self.keys.shape()[1]);
        let (first, count, picks) = (tokens.start, tokens.len(), pools.min(picks + 1));
        let queries = self.queries.narrow(2, first, count).reshape(&[size, heads * count]);
        let products = self.keys.matmul(queries).precise().relu().reshape(&[pools, heads, count]);
        let bias = self.ramp[0].rows(self.ramp[1].narrow(0, first, count)).reshape(&[pools, 1, count]);
        let scores = (0..heads).fold(bias, |sum, head| sum + products.narrow(1, head, 1));
        let picked = scores.reshape(&[pools, count]).top_unordered(picks).reshape(&[picks * count]);
        let past_own = self.cells.rows(picked).reshape(&[picks * pool, count]) - self.own.narrow(1, first, count);
        [picked, past_own.relu().scale(UNSEEN).cast(Type::F16).reshape(&[picks * pool, 1, 1, count])]
    }
}

impl<'g> Ops<'g> {
    fn indexer(&self, layer: usize) -> (IndexShape, &IndexInputs<'g>, &'g Columns) {
        let parts = self
            .setting
            .sizes
            .indexer
            .zip(self.index_inputs.as_ref())
            .zip(self.setting.cache.cells(layer).index.as_ref());
        parts.map(|((sizes, inputs), keys)| (sizes, inputs, keys)).expect("the model has an indexer")
    }

    /// Stores the keys and, with queries, picks.
    pub(super) fn index_by_kernel(
        &self,
        layer: usize,
        kernel: &Indexer<'_>,
        queries: Option<Normed<'_, 'g>>,
        (keys, norm): Normed<'_, 'g>,
    ) -> Option<Tensor<'g>> {
        let [pool_positions, pages] = self.indexer(layer).1.pool_positions_and_pages();
        kernel.apply(IndexStep {
            queries: queries.map(|(queries, norm)| (queries, self.stored(norm))),
            keys,
            key_norm: self.stored(norm),
            positions: self.inputs.positions,
            pool_positions,
            pages,
            frames: self.inputs.table,
            from: self.inputs.from,
            to: self.inputs.to,
            reach: self.shape.reach,
            epsilon: self.setting.sizes.epsilon,
        })
    }

    /// A layer's keys as rows, of which only its own are ever named.
    fn pooled_keys(&self, keys: &Columns, size: usize) -> Tensor<'g> {
        let (count, kind) = ((keys.rows.elements() - keys.offset) / size, keys.rows.kind());
        self.stored(&keys.rows).view(&[size, count], &[kind.bytes(size)], kind.bytes(keys.offset))
    }

    /// It also writes a key for an unfinished pool, so that every key that is read is a number.
    pub(super) fn plain_store_keys(&self, layer: usize, (keys, norm): Normed<'_, 'g>) {
        let (IndexShape { size, pool, .. }, inputs, stored) = self.indexer(layer);
        let (indices, [positions, _]) = (inputs.key_indices(stored), inputs.pool_positions_and_pages());
        let (all, count) = (self.after_window(layer, 0, pool - 1, keys), indices.written.elements());
        let members = all.reshape(&[size, all.elements() / size]).rows(indices.members).reshape(&[size, pool, count]);
        let sum = (1..pool).fold(members.narrow(1, 0, 1), |sum, member| sum + members.narrow(1, member, 1));
        let pooled = self.norm(norm, sum.scale((pool as f32).recip())).rope(positions, self.setting.sizes.rope);
        self.pooled_keys(stored, size).set_rows(indices.written, pooled.reshape(&[size, count])).schedule();
    }

    /// For each sequence. One whose span is no longer than a token's picks has no choice.
    pub(super) fn plain_choices(&self, layer: usize, (queries, norm): Normed<'_, 'g>) -> Vec<Option<Choice<'g>>> {
        let (sizes, inputs, stored) = self.indexer(layer);
        let (tokens, heads) = (self.shape.tokens, queries.reshape(&[sizes.size, sizes.heads, self.shape.rows()]));
        let queries = self.norm(norm, heads).rope(self.inputs.positions, self.setting.sizes.rope);
        // Rounded as the keys are, so that both forms meet the same near ties.
        let queries = queries.cast(stored.rows.kind()).cast(Type::F32);
        let choice = |(sequence, [read, windows]): (usize, [Tensor<'g>; 2])| {
            let pools = Some(read.elements()).filter(|&pools| pools > sizes.picks)?;
            let numbers = inputs.numbers(sequence);
            Some(Choice {
                sizes,
                queries: queries.narrow(2, sequence * tokens, tokens),
                keys: self.pooled_keys(stored, sizes.size).rows(read).beside(&stored.rows),
                ramp: [numbers.ramp.view(&[pools, pools + 1], &[Type::F32.bytes(1)], 0), windows],
                own: numbers.own,
                cells: numbers.cells,
            })
        };
        inputs.key_indices(stored).read.into_iter().enumerate().map(choice).collect()
    }
}
