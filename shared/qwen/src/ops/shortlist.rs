//! Picks the best logits where they are, so that few are copied to the host.

use sublet_ggml::{Tensor, Type};

use super::Ops;

/// The operation's name.
pub(crate) const NAME: &str = "top logits";

/// That of finding a draft's token through a screen.
pub(crate) const SCREEN: &str = "draft screen";

/// CUDA sorts up to this many values in one small kernel.
const MOST_BLOCKS: usize = 1024;

/// The k best logits lie in the k blocks of the vocabulary with the highest maxima, and sorting those is cheap.
pub(crate) struct Shortlist<'g> {
    /// `[blocks, outputs]`: the blocks, the best first.
    pub order: Tensor<'g>,
    /// `[block size, kept blocks, outputs]`: the logits of the first of them.
    pub kept: Tensor<'g>,
    /// `[2, blocks, outputs]`: each block's maximum, and the sum of its logits' exponentials over the maximum's.
    pub masses: Tensor<'g>,
}

impl<'g> Ops<'g> {
    /// Each row's likeliest token, which is the index of its logit unless there are `names`.
    pub fn likeliest(&self, logits: Tensor<'g>, names: Option<Tensor<'g>>, on_gpu: bool) -> Tensor<'g> {
        if on_gpu && self.setting.forms.has_kernel(NAME) {
            return sublet_kernels::likeliest(logits, names);
        }
        let ([count, rows, ..], best) = (logits.shape(), logits.argmax().cast(Type::F32).at_least(0.0).cast(Type::I32));
        names.map_or(best, |names| names.reshape(&[1, count, rows]).rows(best.reshape(&[1, rows])).cast(Type::I32))
    }

    /// `on_gpu` says where the logits are made.
    pub fn shortlist(&self, logits: Tensor<'g>, on_gpu: bool) -> Shortlist<'g> {
        let [vocabulary, outputs, ..] = logits.shape();
        let size = vocabulary.div_ceil(MOST_BLOCKS).next_power_of_two();
        let blocks = vocabulary.div_ceil(size);
        let padded = logits.pad(blocks * size - vocabulary);
        let by_block = padded.reshape(&[size, blocks, outputs]);
        let (order, masses) = if on_gpu && self.setting.forms.has_kernel(NAME) {
            sublet_kernels::rank_blocks(by_block, vocabulary)
        } else {
            let maxima = padded.block_maxima(size);
            let by_row = maxima.reshape(&[1, blocks, outputs]);
            let weights = (by_block - by_row).exp().reshape(&padded.shape()).narrow(0, 0, vocabulary).contiguous();
            let sums = weights.pad(blocks * size - vocabulary).reshape(&by_block.shape()).sum_rows();
            (maxima.ranking(), by_row.concat(sums, 0))
        };
        // The zeros that fill the last block may lift it among the best, so it must not count as one.
        let count = blocks.min(self.shape.shortlist.max(1) + usize::from(blocks * size > vocabulary));
        Shortlist { order, masses, kept: by_block.rows(order.narrow(0, 0, count)) }
    }
}
