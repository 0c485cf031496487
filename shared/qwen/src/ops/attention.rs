//! Gated attention over each sequence's pages, between its projections.

use sublet_ggml::{CacheTypes, Tensor, Type};
use sublet_kernels::{AttentionShape, AttentionStep, Indexer, PagedAttention};

use super::indexer::{self, Choice};
use super::{Normed, Ops, Setting};
use crate::cache::{Cache, Cells};
use crate::sizes::Sizes;

const KEYS: usize = 0;
const VALUES: usize = 1;

/// Plain sparse attention gathers the cells of so many tokens at a time.
pub(crate) const GATHERED_TOKENS: usize = 32;

/// What a pass's rows ask.
#[derive(Clone, Copy)]
pub(crate) struct Queries<'a, 'g> {
    /// Each head's query, and then its gate.
    pub gated: Normed<'a, 'g>,
    /// The indexer's.
    pub index: Option<Normed<'a, 'g>>,
}

/// What they add to the cache.
#[derive(Clone, Copy)]
pub(crate) struct NewCells<'a, 'g> {
    pub keys: Normed<'a, 'g>,
    pub values: Tensor<'g>,
    /// The indexer's keys.
    pub index: Option<Normed<'a, 'g>>,
}

/// The operation's name.
pub(crate) fn name(sizes: &Sizes, types: CacheTypes) -> String {
    let kind = if sizes.indexer.is_some() { "sparse attention" } else { "attention" };
    match (types.keys.kind(), types.values.kind()) {
        (keys, values) if keys == values => format!("{kind} in {keys}"),
        (keys, values) => format!("{kind} in {keys} and {values}"),
    }
}

/// With the indexer's, if there is one.
pub(crate) type Kernels<'a> = (PagedAttention<'a>, Option<Indexer<'a>>);

pub(crate) fn kernels<'a>(cache: &'a Cache, layer: usize, sizes: &Sizes) -> sublet_ggml::Result<Option<Kernels<'a>>> {
    let (Sizes { head_size, heads, kv_heads, rope, epsilon, .. }, cells) = (*sizes, cache.cells(layer));
    let (keys, values, cell_bytes, page_bytes) =
        (cells.types.keys.kind(), cells.types.values.kind(), cells.cell_bytes, cells.page_bytes());
    let (is_sparse, indexer) = (sizes.indexer.is_some(), indexer::kernel(cache, layer, sizes)?);
    let shape =
        AttentionShape { keys, values, head_size, heads, kv_heads, cell_bytes, page_bytes, is_sparse, rope, epsilon };
    let attention = PagedAttention::new(&cells.pool, cells.far.as_ref(), cells.offset, shape)?;
    Ok(attention.filter(|_| indexer.is_some() == is_sparse).map(|attention| (attention, indexer)))
}

impl<'a> Setting<'a> {
    fn attention_kernels(self, layer: usize) -> Option<Kernels<'a>> {
        let allowed = self.flash_attention && self.forms.has_kernel(&name(self.sizes, self.cache.cells(layer).types));
        allowed.then(|| kernels(self.cache, layer, self.sizes).ok().flatten()).flatten()
    }

    pub fn has_attention_kernel(self) -> bool {
        self.cache.attending().any(|layer| self.attention_kernels(layer).is_some())
    }

    /// Whether any layer's attention is plain, so that graphs depend on the sequences' lengths.
    pub fn has_plain_attention(self) -> bool {
        self.cache.attending().any(|layer| self.attention_kernels(layer).is_none())
    }
}

impl<'g> Ops<'g> {
    /// Writes the rows' cells, and attends.
    pub fn gated_attention(&self, layer: usize, queries: Queries<'_, 'g>, new: NewCells<'_, 'g>) -> Tensor<'g> {
        self.attend(layer, Some(queries), new).expect("there are queries")
    }

    /// Only writes the rows' cells.
    pub fn store(&self, layer: usize, new: NewCells<'_, 'g>) {
        self.attend(layer, None, new);
    }

    fn attend(&self, layer: usize, queries: Option<Queries<'_, 'g>>, new: NewCells<'_, 'g>) -> Option<Tensor<'g>> {
        let Some((kernel, indexer)) = self.setting.attention_kernels(layer) else {
            self.plain_store(self.setting.cache.cells(layer), new.keys, new.values);
            new.index.into_iter().for_each(|keys| self.plain_store_keys(layer, keys));
            return queries.map(|queries| self.plain_attention(layer, queries));
        };
        let index_queries = queries.and_then(|queries| queries.index);
        kernel.apply(AttentionStep {
            picks: indexer
                .zip(new.index)
                .and_then(|(indexer, keys)| self.index_by_kernel(layer, &indexer, index_queries, keys)),
            queries: queries.map(|Queries { gated: (queries, norm), .. }| (queries, self.stored(norm))),
            keys: new.keys.0,
            key_norm: self.stored(new.keys.1),
            values: new.values,
            positions: self.inputs.positions,
            table: self.inputs.table,
        })
    }

    fn rotated(&self, cells: &Cells, side: usize, heads: Tensor<'g>) -> Tensor<'g> {
        cells.rotations[side].as_ref().map_or(heads, |matrix| heads.hadamard(self.stored(matrix)))
    }

    /// Queries or keys of `[head size, heads, rows]`, ready to be multiplied.
    fn placed(&self, cells: &Cells, (heads, norm): Normed<'_, 'g>) -> Tensor<'g> {
        self.rotated(cells, KEYS, self.norm(norm, heads).rope(self.inputs.positions, self.setting.sizes.rope))
    }

    /// The format of a layer's keys or values, and the bytes of each as a row of `words`. A row starts at every `unit`,
    /// and only those at which a cell starts are ever named. ggml moves such rows unchanged, whatever they hold.
    fn side(&self, cells: &Cells, side: usize, words: Type, unit: usize) -> (Type, Tensor<'g>) {
        let (kinds, values) = (
            [cells.types.keys.kind(), cells.types.values.kind()],
            self.setting.sizes.kv_heads * self.setting.sizes.head_size,
        );
        let (start, bytes) = (cells.offset + side * kinds[KEYS].bytes(values), kinds[side].bytes(values));
        let rows = (cells.pool.bytes() - start - bytes) / unit + 1;
        (kinds[side], self.stored(&cells.pool).view_as(words, &[bytes / words.bytes(1), rows], &[unit], start))
    }

    fn plain_store(&self, cells: &Cells, (keys, norm): Normed<'_, 'g>, values: Tensor<'g>) {
        let (sizes, rows, indices) = (self.setting.sizes, self.shape.rows(), self.inputs.cell_indices(cells));
        let keys = self.placed(cells, (keys.reshape(&[sizes.head_size, sizes.kv_heads, rows]), norm));
        for (side, heads) in [(KEYS, keys), (VALUES, self.rotated(cells, VALUES, values))] {
            let (kind, all) = self.side(cells, side, Type::F32, indices.unit);
            let (encoded, words) = (heads.reshape(&values.shape()).cast(kind), all.shape()[0]);
            all.set_rows(indices.written, encoded.view_as(Type::F32, &[words, rows], &[Type::F32.bytes(words)], 0))
                .schedule();
        }
    }

    fn plain_attention(&self, layer: usize, Queries { gated: (both, norm), index }: Queries<'_, 'g>) -> Tensor<'g> {
        let (Sizes { head_size, heads, .. }, cells) = (*self.setting.sizes, self.setting.cache.cells(layer));
        let (rows, tokens, indices) = (self.shape.rows(), self.shape.tokens, self.inputs.cell_indices(cells));
        let both = both.reshape(&[2 * head_size, heads, rows]);
        let (queries, gates) =
            (self.placed(cells, (both.narrow(0, 0, head_size), norm)), both.narrow(0, head_size, head_size));
        let choices = index.map(|queries| self.plain_choices(layer, queries)).unwrap_or_default();
        let mut parts = Vec::new();
        for (sequence, &read) in indices.read.iter().enumerate() {
            let queries = queries.narrow(2, sequence * tokens, tokens);
            if let Some(Some(choice)) = choices.get(sequence) {
                parts.extend(self.attend_to_picks(cells, queries, (indices.unit, read), choice));
            } else {
                let [keys, values] = self.gathered(cells, (indices.unit, read), 1);
                parts.push(
                    self.softmax_attention(cells, [queries.swap(1, 2), keys, values], self.inputs.mask(sequence))
                        .schedule(),
                );
            }
        }
        let attended = parts.into_iter().reduce(|all, next| all.concat(next, 2));
        let attended = self.rotated(cells, VALUES, attended.expect("a pass has a sequence"));
        (attended * gates.contiguous().sigmoid()).reshape(&[heads * head_size, rows])
    }

    /// The keys and the values of the cells that `read` names, as so many `lists`: `[head size, cells, kv heads, lists]`.
    fn gathered(&self, cells: &Cells, (unit, read): (usize, Tensor<'g>), lists: usize) -> [Tensor<'g>; 2] {
        let (Sizes { head_size, kv_heads, .. }, length) = (*self.setting.sizes, read.elements() / lists);
        [KEYS, VALUES].map(|side| {
            let (kind, all) = self.side(cells, side, Type::I32, unit);
            let strides = [kv_heads, 1, length * kv_heads].map(|heads| kind.bytes(heads * head_size));
            all.rows(read).beside(&cells.pool).view_as(kind, &[head_size, length, kv_heads, lists], &strides, 0)
        })
    }

    /// Each token attends to a copy of its own cells. The result is in runs of tokens.
    fn attend_to_picks(
        &self,
        cells: &Cells,
        queries: Tensor<'g>,
        (unit, read): (usize, Tensor<'g>),
        choice: &Choice<'g>,
    ) -> Vec<Tensor<'g>> {
        let ([head_size, heads, tokens, _], by_pool) = (queries.shape(), read.reshape(&choice.by_pool()));
        let of_run = |first: usize| {
            let count = GATHERED_TOKENS.min(tokens - first);
            let [picked, mask] = choice.pick(first..first + count);
            let [keys, values] = self.gathered(cells, (unit, by_pool.rows(picked).reshape(&[mask.elements()])), count);
            let queries = queries.narrow(2, first, count).reshape(&[head_size, 1, heads, count]);
            self.softmax_attention(cells, [queries, keys, values], mask).reshape(&[head_size, heads, count]).schedule()
        };
        (0..tokens).step_by(GATHERED_TOKENS).map(of_run).collect()
    }

    /// From `[head size, tokens or cells, heads]` to `[head size, heads, tokens]`.
    fn softmax_attention(
        &self,
        cells: &Cells,
        [queries, keys, values]: [Tensor<'g>; 3],
        mask: Tensor<'g>,
    ) -> Tensor<'g> {
        let scale = (self.setting.sizes.head_size as f32).sqrt().recip();
        if self.setting.flash_attention {
            return queries.flash_attention(keys, values, Some(mask), scale).beside(&cells.pool);
        }
        let weights = keys.matmul(queries).precise().masked_softmax(mask, scale);
        values.swap(0, 1).contiguous().matmul(weights).swap(1, 2).contiguous()
    }
}
