//! One sequence of a pass, and what all inputs that describe sequences share.

use std::ops::Range;

use sublet_ggml::Tensor;

use crate::ngrams::Content;
use crate::trail::Mark;

pub(crate) struct Sequence<'a> {
    /// The cell of its first row.
    pub start: usize,
    /// Up to the last row's.
    pub pages: &'a [u32],
    /// The row of states that it starts from.
    pub from: usize,
    /// The row for its state after the last token. Those after earlier tokens follow.
    pub to: usize,
    /// Its trail, and then its rows.
    pub marks: Vec<Mark>,
    /// How many of them are the trail's.
    pub trail: usize,
}

impl Sequence<'_> {
    /// Those of its rows.
    pub fn cells(&self) -> Range<usize> {
        self.start..self.start + self.marks.len() - self.trail
    }

    pub fn mark(&self, cell: usize) -> Mark {
        self.marks[self.trail + cell - self.start]
    }

    pub fn contents(&self) -> Vec<Content> {
        self.marks.iter().map(|mark| mark.content).collect()
    }
}

/// Each sequence's start and then its pages, `stride` apart.
pub(crate) fn table<'a>(stride: usize, sequences: impl Iterator<Item = (usize, &'a [u32])>) -> Vec<i32> {
    let mut all = Vec::new();
    for (index, (start, pages)) in sequences.enumerate() {
        all.resize(index * stride, 0);
        all.push(start as i32);
        all.extend(pages.iter().map(|&page| page.cast_signed()));
    }
    all
}

/// Hands out consecutive parts of a tensor.
pub(crate) fn parts<'g>(whole: Tensor<'g>) -> impl FnMut(usize, usize) -> Tensor<'g> {
    let (mut taken, kind) = (0, whole.kind());
    move |length, count| {
        taken += length * count;
        whole.view(&[length, count], &[kind.bytes(length)], kind.bytes(taken - length * count))
    }
}
