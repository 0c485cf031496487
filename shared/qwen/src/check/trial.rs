//! Runs one operation alone, pass after pass, on two short sequences.

use sublet_ggml::{Computer, Graph, Result, Runs, Stored, Tensor};
use sublet_kernels::run_trial;

use crate::Model;
use crate::cache::Capacity;
use crate::ngrams::Content;
use crate::ops::{Ops, Setting};
use crate::sequence::Sequence;
use crate::shape::{Output, Shape};
use crate::sizes::PAGE;
use crate::trail::Mark;

/// The passes of a trial, as sequences and tokens of each: a prefill for either sequence, then every kernel for decoding.
pub(super) const PASSES: [(&[usize], usize); 7] =
    [(&[0], 150), (&[1], 70), (&[0, 1], 4), (&[1], 1), (&[0], 2), (&[1, 0], 7), (&[0], 17)];
/// Those for operations that keep nothing, and have kernels only for a few rows.
pub(super) const SHORT_PASSES: [(&[usize], usize); 2] = [(&[0], 1), (&[0], 7)];
/// One for each of the matmul's kernels, and of the experts'.
pub(super) const MATMUL_PASSES: [(&[usize], usize); 5] = [(&[0], 1), (&[0], 7), (&[0], 13), (&[0], 27), (&[0], 140)];
pub(super) const EXPERT_PASSES: [(&[usize], usize); 3] = [(&[0], 1), (&[0], 7), (&[0], 150)];
pub(super) const MOST_ROWS: usize = 150;
const MOST_SNAPSHOTS: usize = 17;
/// Each sequence's pages, in no order.
const PAGES: [&[u32]; 2] = [&[3, 0, 4], &[2, 1]];
/// The most that one pass writes.
pub(super) const NEAR_PAGES: usize = 3;
pub(super) const CAPACITY: Capacity =
    Capacity { pages: 5, far_pages: 0, state_rows: PAGES.len() * MOST_SNAPSHOTS, guess_rows: 0, trail: 0 };

pub(super) struct Trial<'a> {
    model: &'a Model,
    name: &'a str,
    setting: Setting<'a>,
    computer: Computer,
}

impl<'a> Trial<'a> {
    pub fn new(model: &'a Model, name: &'a str, setting: Setting<'a>) -> Result<Self> {
        let states = (0..CAPACITY.state_rows).flat_map(|row| setting.cache.state_row(row));
        states.for_each(|span| span.tensor.zero(span.bytes));
        Ok(Self { model, name, setting, computer: Computer::new(model.backend)? })
    }

    /// Runs `operation` once for each pass, on the next rows of `inputs`.
    pub fn run<const N: usize>(
        &mut self,
        passes: &[(&[usize], usize)],
        inputs: [Stored; N],
        operation: impl for<'g> Fn(&Ops<'g>, [Tensor<'g>; N]) -> Tensor<'g>,
    ) -> Result<Vec<Vec<f32>>> {
        let (mut results, mut lengths, mut backs, mut first_row) = (Vec::new(), [0; 2], [0; 2], 0);
        for &(which, tokens) in passes {
            let sequence = |&index: &usize| {
                let (start, to): (usize, _) = (lengths[index], index * MOST_SNAPSHOTS);
                let mark = |cell: usize| Mark {
                    content: Content::Image,
                    place: [cell, cell / 5, cell % 7].map(|it| it as i32),
                };
                let (pages, marks) =
                    (&PAGES[index][..(start + tokens).div_ceil(PAGE)], (0..start + tokens).map(mark).collect());
                Sequence { start, pages, from: to + backs[index], to, marks, trail: start }
            };
            let sequences: Vec<_> = which.iter().map(sequence).collect();
            let shape = Shape {
                output: if tokens <= MOST_SNAPSHOTS { Output::Every } else { Output::Last },
                sequences: which.len(),
                tokens,
                spans: sequences.iter().map(|sequence| self.setting.sizes.span(sequence.cells().end)).collect(),
                reach: CAPACITY.pages,
                shortlist: 8,
                scales: Vec::new(),
            };
            let graph = Graph::new(self.computer.backend(), self.model.most_tensors(&shape, 2, 1));
            let ops = Ops::new(&graph, self.setting, &shape);
            let rows = std::array::from_fn(|index| ops.stored(&inputs[index]).narrow(1, first_row, shape.rows()));
            let (result, feeds) = (operation(&ops, rows).contiguous().output(), ops.finish());
            let mut program = self.computer.prepare(graph, Runs::AsTrial)?;
            if !self.setting.cache.is_empty() {
                sequences.iter().for_each(|it| self.setting.cache.open_for_writing(it.pages, it.cells()));
                feeds.write(&mut self.computer, &program, &shape, &sequences, self.setting.cache)?;
            }
            results.push(run_trial(self.name, &mut self.computer, &mut program, result)?);
            first_row += shape.rows();
            for &index in which {
                // As after a round whose last drafts were rejected.
                backs[index] = shape.snapshots() / 2;
                lengths[index] += tokens - backs[index];
            }
        }
        Ok(results)
    }
}
