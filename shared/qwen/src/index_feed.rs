//! The inputs that only the indexers read. Each enters a graph when a layer first asks for it.

use std::cell::{OnceCell, RefCell};

use sublet_ggml::{Computer, Graph, Handle, Program, Result, Tensor, Type};
use sublet_kernels::IndexShape;

use crate::cache::Columns;
use crate::sequence::{Sequence, parts, table};
use crate::shape::Shape;
use crate::sizes::PAGE;

/// What is added to the score of a pool that must be picked, or must not.
const DECISIVE: f32 = 1e30;
/// Added for each pool of distance. It is lost in any score but zero, and so makes the older of two such pools win.
const TIE_BREAK: f32 = 1e-30;

pub(crate) struct IndexInputs<'g> {
    graph: &'g Graph,
    shape: &'g Shape,
    sizes: IndexShape,
    most_pages: usize,
    common: OnceCell<Tensor<'g>>,
    /// By how many keys lie from one page to the next.
    indices: RefCell<Vec<(usize, Tensor<'g>)>>,
    numbers: OnceCell<Tensor<'g>>,
}

/// Where the plain form finds keys. Those of pools count from a layer's start in the first page.
pub(crate) struct KeyIndices<'g> {
    /// `[pool * pools touched * sequences]`: each touched pool's cells, among the sequences' windows and rows. A pool that
    /// is not finished repeats its last, and a sequence that touches fewer pools repeats its last pool.
    pub members: Tensor<'g>,
    /// `[pools touched * sequences]`: where their keys go.
    pub written: Tensor<'g>,
    /// For each sequence: the keys of its span, filled up with the first; and where each token's part of the ramp starts.
    pub read: Vec<[Tensor<'g>; 2]>,
}

/// Floats with which the plain form tells what a sequence's tokens may see.
pub(crate) struct Numbers<'g> {
    /// `[1, tokens]`: the tokens' own cells.
    pub own: Tensor<'g>,
    /// `[2 * pools]`: a token's part is added to its scores, so that its unfinished pool is picked, and no later one.
    pub ramp: Tensor<'g>,
    /// `[pool, pools]`: the cells of the span, counted up.
    pub cells: Tensor<'g>,
}

/// The same inputs, once the graph is a program.
pub(crate) struct IndexFeed {
    sizes: IndexShape,
    table_stride: usize,
    common: Option<Handle>,
    indices: Vec<(usize, Handle)>,
    numbers: Option<Handle>,
}

impl<'g> IndexInputs<'g> {
    pub fn new(graph: &'g Graph, shape: &'g Shape, sizes: IndexShape, most_pages: usize) -> Self {
        let (common, indices, numbers) = Default::default();
        Self { graph, shape, sizes, most_pages, common, indices, numbers }
    }

    fn touched(&self) -> usize {
        self.shape.sequences * self.sizes.pools_touched(self.shape.tokens)
    }

    /// See [`sublet_kernels::IndexStep`].
    pub fn pool_positions_and_pages(&self) -> [Tensor<'g>; 2] {
        let (positions, stride, sequences) = (4 * self.touched(), 1 + self.most_pages, self.shape.sequences);
        let mut take =
            parts(*self.common.get_or_init(|| self.graph.input(Type::I32, &[positions + stride * sequences])));
        [take(positions, 1), take(stride, sequences)]
    }

    pub fn key_indices(&self, keys: &Columns) -> KeyIndices<'g> {
        let (stride, mut known) = (keys.rows.shape()[0] / self.sizes.size, self.indices.borrow_mut());
        let (pool, tokens, touched, spans) = (self.sizes.pool, self.shape.tokens, self.touched(), &self.shape.spans);
        let whole = known.iter().find(|(known, _)| *known == stride).map(|&(_, whole)| whole).unwrap_or_else(|| {
            let read: usize = spans.iter().map(|span| span / pool + tokens).sum();
            let whole = self.graph.input(Type::I32, &[(pool + 1) * touched + read]);
            known.push((stride, whole));
            whole
        });
        let mut take = parts(whole);
        KeyIndices {
            members: take(pool * touched, 1),
            written: take(touched, 1),
            read: spans.iter().map(|span| [take(span / pool, 1), take(tokens, 1)]).collect(),
        }
    }

    pub fn numbers(&self, sequence: usize) -> Numbers<'g> {
        let (pool, tokens, spans) = (self.sizes.pool, self.shape.tokens, &self.shape.spans);
        let length = spans.iter().map(|span| tokens + 2 * span / pool + span).sum();
        let mut take = parts(*self.numbers.get_or_init(|| self.graph.input(Type::F32, &[length])));
        let each = |&span: &usize| Numbers {
            own: take(1, tokens),
            ramp: take(2 * span / pool, 1),
            cells: take(pool, span / pool),
        };
        spans[..=sequence].iter().map(each).fold(None, |_, numbers| Some(numbers)).expect("the pass has this sequence")
    }

    pub fn finish(self) -> IndexFeed {
        IndexFeed {
            sizes: self.sizes,
            table_stride: 1 + self.most_pages,
            common: self.common.get().map(|input| input.handle()),
            indices: self.indices.take().into_iter().map(|(stride, whole)| (stride, whole.handle())).collect(),
            numbers: self.numbers.get().map(|input| input.handle()),
        }
    }
}

impl IndexFeed {
    /// The pools that a sequence touches, with the last repeated as often as any might touch more.
    fn touched(&self, sequence: &Sequence<'_>) -> impl Iterator<Item = usize> + use<> {
        let (cells, pool) = (sequence.cells(), self.sizes.pool);
        (0..self.sizes.pools_touched(cells.len()))
            .map(move |index| (cells.start / pool + index).min((cells.end - 1) / pool))
    }

    pub fn write(
        &self,
        computer: &mut Computer,
        program: &Program,
        shape: &Shape,
        sequences: &[Sequence<'_>],
    ) -> Result<()> {
        let pool = self.sizes.pool;
        if let Some(input) = self.common {
            let first_cells =
                sequences.iter().flat_map(|it| self.touched(it).map(move |index| it.mark(index * pool).place));
            let places: Vec<_> = first_cells.collect();
            let mut all: Vec<_> =
                [0, 1, 2, 0].into_iter().flat_map(|axis| places.iter().map(move |it| it[axis])).collect();
            all.extend(table(self.table_stride, sequences.iter().map(|it| (it.start, it.pages))));
            computer.write(program, input, all.len(), |to| to.copy_from_slice(&all))?;
        }
        for &(stride, input) in &self.indices {
            let all = self.indices(stride, shape, sequences);
            computer.write(program, input, all.len(), |to| {
                to.iter_mut().zip(all).for_each(|(to, index)| *to = index as i32)
            })?;
        }
        let Some(input) = self.numbers else { return Ok(()) };
        let mut all = Vec::new();
        for (sequence, &span) in sequences.iter().zip(&shape.spans) {
            all.extend(sequence.cells().map(|cell| cell as f32));
            all.extend((1..=span / pool).rev().map(|distance| distance as f32 * TIE_BREAK));
            all.extend((0..span / pool).map(|later| if later == 0 { DECISIVE } else { -DECISIVE }));
            all.extend((0..span).map(|cell| cell as f32));
        }
        computer.write(program, input, all.len(), |to| to.copy_from_slice(&all))
    }

    /// See [`KeyIndices`].
    fn indices(&self, stride: usize, shape: &Shape, sequences: &[Sequence<'_>]) -> Vec<usize> {
        let (pool, in_page, mut all) = (self.sizes.pool, PAGE / self.sizes.pool, Vec::new());
        let key =
            |sequence: &Sequence<'_>, index: usize| sequence.pages[index / in_page] as usize * stride + index % in_page;
        for (number, sequence) in sequences.iter().enumerate() {
            let (cells, first_row) = (sequence.cells(), number * (pool - 1 + shape.tokens) + pool - 1);
            let members = self.touched(sequence).flat_map(|index| index * pool..(index + 1) * pool);
            all.extend(members.map(|cell| first_row + cell.min(cells.end - 1) - cells.start));
        }
        all.extend(sequences.iter().flat_map(|sequence| self.touched(sequence).map(move |index| key(sequence, index))));
        for (sequence, &span) in sequences.iter().zip(&shape.spans) {
            let (cells, pools) = (sequence.cells(), span / pool);
            all.extend((0..pools).map(|index| key(sequence, if index * pool < cells.end { index } else { 0 })));
            all.extend(cells.map(|cell| pools - (cell + 1) / pool));
        }
        all
    }
}
