//! A pass's inputs other than its embeddings: how they enter a graph, and how they are filled before each run.

use std::cell::RefCell;

use sublet_ggml::{Computer, Graph, Handle, Program, Result, Tensor, Type};

use crate::cache::{Cache, Cells};
use crate::sequence::{Sequence, parts, table};
use crate::shape::Shape;
use crate::sizes::PAGE;

/// How far apart the cells and the pages of some layers are.
#[derive(Clone, Copy, PartialEq)]
struct Spacing {
    cell_bytes: usize,
    page_bytes: usize,
}

impl Spacing {
    fn of(cells: &Cells) -> Self {
        Self { cell_bytes: cells.cell_bytes, page_bytes: cells.page_bytes() }
    }

    /// Every cell starts at a multiple of this.
    fn unit(self) -> usize {
        let (mut larger, mut smaller) = (self.page_bytes, self.cell_bytes);
        while smaller > 0 {
            (larger, smaller) = (smaller, larger % smaller);
        }
        larger
    }

    fn index(self, unit: usize, pages: &[u32], cell: usize) -> i32 {
        (pages[cell / PAGE] as usize * (self.page_bytes / unit) + cell % PAGE * (self.cell_bytes / unit)) as i32
    }
}

/// The inputs of a graph that is being built. Those of all layers are one tensor, since each takes a copy to the device.
pub(crate) struct Inputs<'g> {
    /// `[4 * rows]`: every row's place in time, then in height, then in width, and in time again.
    pub positions: Tensor<'g>,
    /// `[sequences]`: see [`Sequence::from`].
    pub from: Tensor<'g>,
    /// `[sequences, snapshots]`: see [`Sequence::to`].
    pub to: Tensor<'g>,
    /// The same rows in the order of the tokens, `[snapshots * sequences]`.
    pub to_in_order: Tensor<'g>,
    /// `[1 + most pages, sequences]`: each sequence's start, and then its pages' frames.
    pub table: Tensor<'g>,
    all: Tensor<'g>,
    shape: &'g Shape,
    indices: RefCell<Vec<(Spacing, Tensor<'g>)>>,
    /// For each sequence: what its mask is cut from, and the mask.
    masks: RefCell<Vec<(Tensor<'g>, Tensor<'g>)>>,
}

/// Where plain attention, which has no far frames, finds one layer's cells, in `unit`s from that layer's start in the first page.
pub(crate) struct CellIndices<'g> {
    pub unit: usize,
    /// `[rows]`: those that the pass writes.
    pub written: Tensor<'g>,
    /// For each sequence, `[span]`. The span is filled up with the first cell: any other might hold a NaN.
    pub read: Vec<Tensor<'g>>,
}

/// The same inputs, once the graph is a program.
pub(crate) struct Feed {
    all: Handle,
    table_stride: usize,
    indices: Vec<(Spacing, Handle)>,
    ramps: Vec<Handle>,
}

/// The words of one copy of a ramp: a row of halves, zero and then minus infinity, of which each row of a causal mask is
/// a window.
fn ramp_words(span: usize, tokens: usize) -> usize {
    (span + tokens).div_ceil(2)
}

impl<'g> Inputs<'g> {
    pub fn new(graph: &'g Graph, shape: &'g Shape, most_pages: usize) -> Self {
        let (rows, sequences, snapshots) = (shape.rows(), shape.sequences, shape.snapshots());
        let all = graph.input(Type::I32, &[4 * rows + sequences * (2 + 2 * snapshots + most_pages)]);
        let mut take = parts(all);
        Self {
            positions: take(4 * rows, 1),
            from: take(sequences, 1),
            to: take(sequences, snapshots),
            to_in_order: take(sequences * snapshots, 1),
            table: take(1 + most_pages, sequences),
            all,
            shape,
            indices: RefCell::default(),
            masks: RefCell::default(),
        }
    }

    pub fn cell_indices(&self, cells: &Cells) -> CellIndices<'g> {
        let (spacing, mut known, shape) = (Spacing::of(cells), self.indices.borrow_mut(), self.shape);
        let whole = known.iter().find(|(known, _)| *known == spacing).map(|&(_, whole)| whole).unwrap_or_else(|| {
            let whole = self.all.graph().input(Type::I32, &[shape.rows() + shape.spans.iter().sum::<usize>()]);
            known.push((spacing, whole));
            whole
        });
        let mut take = parts(whole);
        CellIndices {
            unit: spacing.unit(),
            written: take(shape.rows(), 1),
            read: shape.spans.iter().map(|&span| take(span, 1)).collect(),
        }
    }

    /// A sequence's causal mask, `[span, tokens]` in halves. It may take a gigabyte, so the device cuts it from a ramp. ggml
    /// gathers only whole words unchanged, so the ramp comes twice, the second time shifted by a half.
    pub fn mask(&self, sequence: usize) -> Tensor<'g> {
        let (mut masks, tokens) = (self.masks.borrow_mut(), self.shape.tokens);
        while masks.len() <= sequence {
            let span = self.shape.spans[masks.len()];
            let words = 2 * ramp_words(span, tokens);
            let ramp = self.all.graph().input(Type::I32, &[words + tokens]);
            let windows = ramp.view(&[span / 2, words - span / 2 + 1], &[Type::I32.bytes(1)], 0);
            let mask = windows.rows(ramp.narrow(0, words, tokens));
            masks.push((ramp, mask.view_as(Type::F16, &[span, tokens], &[Type::F16.bytes(span)], 0)));
        }
        masks[sequence].1
    }

    pub fn finish(self) -> Feed {
        Feed {
            all: self.all.handle(),
            table_stride: self.table.shape()[0],
            indices: self.indices.take().into_iter().map(|(spacing, whole)| (spacing, whole.handle())).collect(),
            ramps: self.masks.take().into_iter().map(|(ramp, _)| ramp.handle()).collect(),
        }
    }
}

fn fill(to: &mut [i32], values: impl Iterator<Item = i32>) {
    to.iter_mut().zip(values).for_each(|(to, value)| *to = value);
}

impl Feed {
    /// The pages that the sequences write must be open for that.
    pub fn write(
        &self,
        computer: &mut Computer,
        program: &Program,
        shape: &Shape,
        sequences: &[Sequence<'_>],
        cache: &Cache,
    ) -> Result<()> {
        let (tokens, snapshots) = (shape.tokens, shape.snapshots());
        let marks = || sequences.iter().flat_map(|sequence| &sequence.marks[sequence.trail..]);
        let mut all: Vec<_> =
            [0, 1, 2, 0].into_iter().flat_map(|axis| marks().map(move |mark| mark.place[axis])).collect();
        all.extend(sequences.iter().map(|sequence| sequence.from as i32));
        all.extend((0..snapshots).flat_map(|back| sequences.iter().map(move |sequence| (sequence.to + back) as i32)));
        all.extend(sequences.iter().flat_map(|sequence| (0..snapshots).rev().map(|back| (sequence.to + back) as i32)));
        let frames: Vec<_> = sequences.iter().map(|sequence| cache.frames(sequence.pages)).collect();
        all.extend(table(self.table_stride, sequences.iter().zip(&frames).map(|(it, frames)| (it.start, &frames[..]))));
        computer.write(program, self.all, all.len(), |to| to.copy_from_slice(&all))?;

        for &(spacing, input) in &self.indices {
            let unit = spacing.unit();
            let index = |sequence: &Sequence<'_>, cell| {
                spacing.index(unit, sequence.pages, if cell < sequence.start + tokens { cell } else { 0 })
            };
            let written = sequences
                .iter()
                .flat_map(|sequence| (0..tokens).map(move |token| index(sequence, sequence.start + token)));
            let read = sequences
                .iter()
                .zip(&shape.spans)
                .flat_map(|(sequence, &span)| (0..span).map(move |cell| index(sequence, cell)));
            computer.write(program, input, program.node(input).elements(), |to| fill(to, written.chain(read)))?;
        }
        for ((&input, sequence), &span) in self.ramps.iter().zip(sequences).zip(&shape.spans) {
            const MINUS_INFINITY: u32 = 0xfc00;
            let words = ramp_words(span, tokens);
            let half = |at: usize| if at < sequence.start + tokens { 0 } else { MINUS_INFINITY };
            let copy = |shift| {
                (0..words).map(move |word| (half(2 * word + shift) | half(2 * word + shift + 1) << 16).cast_signed())
            };
            let windows = (0..tokens).rev().map(|hidden| (hidden % 2 * words + hidden / 2) as i32);
            computer.write(program, input, 2 * words + tokens, |to| fill(to, copy(0).chain(copy(1)).chain(windows)))?;
        }
        Ok(())
    }
}
