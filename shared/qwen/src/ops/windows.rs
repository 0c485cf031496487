//! Rows that a sequence keeps of its last few tokens, and the n-grams' convolution over them.

use sublet_ggml::{Tensor, Type};

use super::Ops;
use crate::cache::Columns;
use crate::reader::Linear;
use crate::weights::Ngrams;

impl<'g> Ops<'g> {
    /// Each sequence's rows of `x` after the `kept` ones before them, as `[width, kept + tokens, sequences]`. The kept rows
    /// lie from float `start` of the layer's state on.
    pub(super) fn after_window(&self, layer: usize, start: usize, kept: usize, x: Tensor<'g>) -> Tensor<'g> {
        let (Columns { rows, offset }, width) = (self.setting.cache.state(layer), x.shape()[0]);
        let (tokens, sequences) = (self.shape.tokens, self.shape.sequences);
        let windows = self.stored(rows).narrow(0, offset + start, kept * width);
        let before = windows.rows(self.inputs.from).beside(rows).reshape(&[width, kept, sequences]);
        let all = before.concat(x.reshape(&[width, tokens, sequences]), 1);
        for back in 0..self.shape.snapshots() {
            let window = all.narrow(1, tokens - back, kept).reshape(&[kept * width, sequences]);
            windows.set_rows(self.inputs.to.narrow(1, back, 1), window).schedule();
        }
        all
    }

    /// Each token's rows of the n-gram table, side by side, as `reader` takes them.
    pub fn ngram_rows(&self, reader: &Linear) -> Tensor<'g> {
        *self.ngram_rows.get_or_init(|| self.graph.input(Type::F32, &[reader.weights.shape()[0], self.shape.rows()]))
    }

    /// The convolution of each channel over tokens that lie an n-gram apart. Its window follows the delta net's state.
    pub fn ngram_convolution(&self, layer: usize, weights: &Ngrams, x: Tensor<'g>) -> Tensor<'g> {
        let all = self.after_window(layer, self.setting.sizes.delta.state(), weights.kept(), x);
        let taps = self.stored(&weights.taps).swap(0, 1).contiguous().cast(Type::F32);
        let term = |tap| all.narrow(1, tap * weights.dilation, self.shape.tokens) * taps.narrow(1, tap, 1);
        (1..taps.shape()[1]).fold(term(0), |sum, tap| sum + term(tap)).reshape(&x.shape())
    }
}
