//! Gated attention over lists of pages, from the projections to the input of the output matrix, in three launches: one
//! stores the new cells, one attends to shares of all cells, and one merges the shares. No launch's shape depends on how
//! long a sequence is, so a recorded graph serves any length.
//!
//! For quantized keys the queries are rounded to 8 bits, as on ggml's CPU backend. That moves a score by about 0.7% of
//! the scores' spread, which a comparison with the plain form must allow.

use std::ptr::{null, null_mut};

use cudarc::driver::sys as cuda;
use sublet_ggml::{Node, Result, Stored, Tensor, Type, check_cuda};

use crate::arguments::{PAGE_POOLS, POOL};
use crate::module::{Card, Launch, at, expect};
use crate::paged_plan::{AttentionShape, HEAD, MOST_PART_BYTES, Plan};

/// Up to so many tokens of a sequence read the cells in host memory where they lie. More have them staged on the card.
const MOST_UNSTAGED: usize = 8;
const FORMATS: [Type; 3] = [Type::F16, Type::Q8_0, Type::Q4_0];

/// One pass of one layer. Rows are tokens, sequence after sequence.
#[derive(Clone, Copy)]
pub struct AttentionStep<'g> {
    /// `[2 * head size * heads, rows]`, each head's query and then its gate; and the weights of the queries' norm. Without
    /// them the pass only writes its cells.
    pub queries: Option<(Tensor<'g>, Tensor<'g>)>,
    /// `[head size * kv heads, rows]`.
    pub keys: Tensor<'g>,
    /// The weights of their norm.
    pub key_norm: Tensor<'g>,
    /// As the keys.
    pub values: Tensor<'g>,
    /// `[4 * rows]`.
    pub positions: Tensor<'g>,
    /// `[1 + most pages, sequences]`: the number of a sequence's cells before this pass, and then its pages.
    pub table: Tensor<'g>,
    /// What [`crate::Indexer::apply`] gave, if attention is sparse and there are queries.
    pub picks: Option<Tensor<'g>>,
}

/// `struct PagedAttention` of `paged_cells.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Argument {
    queries: *const f32,
    keys: *const f32,
    values: *const f32,
    query_norm: *const f32,
    key_norm: *const f32,
    positions: *const i32,
    table: *const i32,
    cells: *mut u8,
    output: *mut f32,
    parts: *mut u16,
    masses: *mut f32,
    far_cells: *const u8,
    page_bytes: i64,
    far_page_bytes: i64,
    near_pages: i32,
    cell_bytes: i32,
    table_stride: i32,
    sequences: i32,
    tokens: i32,
    kv_heads: i32,
    block_queries: i32,
    splits: i32,
    split_cells: i32,
    rope_dimensions: i32,
    rope_sections: [i32; 4],
    rope_ratio: f32,
    rope_scaling: [f32; 5],
    epsilon: f32,
    scale: f32,
}

/// `struct Staging` of `paged_sparse.cu`.
#[repr(C)]
struct Staging {
    table: *const i32,
    far_cells: *const u8,
    staged: *mut u8,
    taken: *mut u32,
    far_page_bytes: i64,
    near_pages: i32,
    cell_bytes: i32,
    table_stride: i32,
    rows: i32,
}

impl Staging {
    /// For the cells that `reading` would read in host memory.
    fn of(reading: &Argument, staged: *mut u8, taken: *mut u32) -> Self {
        let Argument { table, far_cells, far_page_bytes, near_pages, cell_bytes, table_stride, sequences, .. } =
            *reading;
        Self { table, far_cells, staged, taken, far_page_bytes, near_pages, cell_bytes, table_stride, rows: sequences }
    }
}

/// The kernels for one layer's cells.
pub struct PagedAttention<'a> {
    pool: &'a Stored,
    far: Option<&'a Stored>,
    offset: usize,
    shape: AttentionShape,
    card: Card,
}

impl<'a> PagedAttention<'a> {
    /// The most scratch for the partial results of a pass that is split.
    pub const MOST_PART_BYTES: usize = MOST_PART_BYTES;

    /// The layer's cells start at byte `offset` of each page of `pool`. Sparse attention also reads pages in pinned host
    /// memory, whose numbers follow the pool's. None if the kernels do not have this shape, and an error if the card
    /// cannot run them.
    pub fn new(
        pool: &'a Stored,
        far: Option<&'a Stored>,
        offset: usize,
        shape: AttentionShape,
    ) -> Result<Option<Self>> {
        let aligned = (offset | shape.cell_bytes | shape.page_bytes).is_multiple_of(16);
        if !(pool.backend().is_gpu() && aligned && Self::serves(&shape)) {
            return Ok(None);
        }
        Ok(Some(Self { pool, far, offset, shape, card: Card::get()? }))
    }

    /// Whether the kernels have this shape.
    pub fn serves(shape: &AttentionShape) -> bool {
        let heads = shape.head_size == HEAD && shape.heads.is_multiple_of(shape.kv_heads);
        heads && FORMATS.contains(&shape.keys) && FORMATS.contains(&shape.values)
    }

    /// Writes the pass's cells. With queries, the result is `[head size * heads, rows]`.
    pub fn apply<'g>(&self, step: AttentionStep<'g>) -> Option<Tensor<'g>> {
        let AttentionStep { queries, keys, key_norm, values, positions, table, picks } = step;
        let AttentionShape { heads, kv_heads, rope, .. } = self.shape;
        let (graph, rows, [table_stride, sequences, ..]) = (keys.graph(), keys.shape()[1], table.shape());
        let (tokens, shape, module) = (rows / sequences, self.shape, self.shape.module());
        expect(keys, Type::F32, rows * kv_heads * HEAD);
        expect(values, Type::F32, rows * kv_heads * HEAD);
        expect(key_norm, Type::F32, HEAD);
        expect(positions, Type::I32, 4 * rows);
        expect(table, Type::I32, table_stride * sequences);
        assert!(picks.is_some() == (shape.is_sparse && queries.is_some()) && (shape.is_sparse || self.far.is_none()));
        let picks_stride = picks.map(|picks| picks.shape()[0]);
        // To sparse attention, each row is a sequence.
        let (plan, runs, run_tokens) = match picks_stride {
            Some(stride) => (Plan::sparse(&shape, self.card, rows, (stride - 1) * POOL as usize), rows, 1),
            None => (Plan::new(&shape, self.card, sequences, tokens), sequences, tokens),
        };
        let fixed = Argument {
            queries: null(),
            keys: null(),
            values: null(),
            query_norm: null(),
            key_norm: null(),
            positions: null(),
            table: null(),
            cells: at::<u8>(&graph.stored(self.pool)).wrapping_add(self.offset),
            output: null_mut(),
            parts: null_mut(),
            masses: null_mut(),
            far_cells: self.far.map_or(null(), |far| at::<u8>(&graph.stored(far)).wrapping_add(self.offset)),
            page_bytes: self.shape.page_bytes as i64,
            far_page_bytes: self.shape.page_bytes as i64,
            near_pages: self.pool.shape()[1] as i32,
            cell_bytes: self.shape.cell_bytes as i32,
            table_stride: table_stride as i32,
            sequences: sequences as i32,
            tokens: tokens as i32,
            kv_heads: kv_heads as i32,
            block_queries: plan.block_queries as i32,
            splits: plan.splits as i32,
            split_cells: plan.split_cells as i32,
            rope_dimensions: rope.dimensions as i32,
            rope_sections: rope.sections,
            rope_ratio: rope.base.powf(-2.0 / rope.dimensions as f32),
            rope_scaling: rope.scaling(),
            epsilon: self.shape.epsilon,
            scale: (HEAD as f32).sqrt().recip(),
        };
        let storing = move |node: &Node| {
            let [keys, values, key_norm] = [0, 1, 2].map(|index| at::<f32>(node.source(index)).cast_const());
            Argument { keys, values, key_norm, positions: at(node.source(3)), table: at(node.source(4)), ..fixed }
        };
        let store = move |jobs: usize| Launch::new(c"paged_store", [rows, jobs.div_ceil(4), 1], 128);
        let Some((queries, query_norm)) = queries else {
            // SAFETY: the sizes are those of the tensors, and the caller names pages that the pool has.
            let stored = unsafe {
                graph.kernel(Type::F32, &[1], &[keys, values, key_norm, positions, table], move |node, stream| {
                    module.launch(stream, store(2 * kv_heads), storing(node))
                })
            };
            stored.schedule();
            return None;
        };
        expect(queries, Type::F32, rows * heads * 2 * HEAD);
        expect(query_norm, Type::F32, HEAD);
        let far_pools =
            self.far.filter(|_| tokens > MOST_UNSTAGED).map_or(0, |far| far.shape()[1] * PAGE_POOLS as usize);
        let (parts, pool_bytes) = (run_tokens * heads * plan.splits, POOL as usize * shape.cell_bytes);
        // The node holds the output, the splits' parts in halves, the staged cells, a flag for each of their pools, and
        // the parts' masses. These are the words at which each starts.
        let parts_at = rows * heads * HEAD;
        let staged_at = parts_at + parts * HEAD / 2;
        let taken_at = staged_at + far_pools * pool_bytes / 4;
        let masses_at = taken_at + far_pools;
        let sources =
            Vec::from_iter([keys, values, key_norm, positions, table, queries, query_norm].into_iter().chain(picks));
        // SAFETY: as above.
        let node = unsafe {
            graph.kernel(Type::F32, &[masses_at + parts], &sources, move |node, stream| {
                let output = at::<f32>(node);
                let argument = Argument {
                    queries: at(node.source(5)),
                    query_norm: at(node.source(6)),
                    output,
                    parts: output.wrapping_add(parts_at).cast(),
                    masses: output.wrapping_add(masses_at),
                    ..storing(node)
                };
                let mut reading = Argument { sequences: runs as i32, tokens: run_tokens as i32, ..argument };
                if let Some(stride) = picks_stride {
                    (reading.table, reading.table_stride) = (at(node.source(7)), stride as i32);
                }
                if far_pools > 0 {
                    let (staged, taken) =
                        (output.wrapping_add(staged_at).cast::<u8>(), output.wrapping_add(taken_at).cast::<u32>());
                    check_cuda("stage cells", cuda::cuMemsetD32Async(taken as u64, 0, far_pools, stream.0))?;
                    let grid = [(rows * reading.table_stride as usize).div_ceil(128), 1, 1];
                    module.launch(
                        stream,
                        Launch::new(c"paged_stage", grid, 128),
                        Staging::of(&reading, staged, taken),
                    )?;
                    (reading.far_cells, reading.far_page_bytes) = (staged, (PAGE_POOLS as usize * pool_bytes) as i64);
                }
                // Attention reads its table before it waits, so this must come between it and the indexer.
                module.launch(stream, store(2 * kv_heads + heads), argument)?;
                module.launch(stream, plan.attend(&shape, run_tokens), reading)?;
                module.launch(stream, plan.merge(&shape, runs, run_tokens), reading)
            })
        };
        Some(node.schedule().view(&[heads * HEAD, rows], &[Type::F32.bytes(heads * HEAD)], 0))
    }
}
