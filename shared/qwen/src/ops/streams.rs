//! The residual: how a block reads it, and how the block's output is added to it.

use sublet_ggml::Tensor;
use sublet_kernels::StreamMix;

use super::{Ops, formats};
use crate::reader::Linear;
use crate::weights::{Entry, Mix};

/// The way around a block.
#[derive(Clone, Copy)]
pub(crate) struct Skip<'g> {
    pub residual: Tensor<'g>,
    /// `[streams, rows]`: how much of the block's output each stream gets, if there are several.
    pub shares: Option<Tensor<'g>>,
}

impl<'g> Skip<'g> {
    /// The residual after the block.
    pub fn plus(self, output: Tensor<'g>) -> Tensor<'g> {
        let Some(shares) = self.shares else { return output + self.residual };
        let ([width, rows, ..], streams) = (output.shape(), shares.shape()[0]);
        self.residual.reshape(&[width, streams, rows]).add_shares(output, shares).reshape(&self.residual.shape())
    }

    /// The same, for a block whose last kernel can add a single stream by itself.
    pub fn plus_by_kernel(self, output: impl FnOnce(Option<Tensor<'g>>) -> Tensor<'g>) -> Tensor<'g> {
        if self.shares.is_none() { output(Some(self.residual)) } else { self.plus(output(None)) }
    }
}

impl Mix {
    pub fn matrices(&self) -> Vec<&Linear> {
        [&self.down, &self.up].into_iter().chain(&self.inject).collect()
    }

    /// The operation's name.
    pub fn name(&self) -> String {
        format!("stream mix in {}", formats(&self.matrices()))
    }

    pub fn kernel(&self) -> Option<StreamMix<'_>> {
        let inject = self.inject.as_ref().map(|inject| &inject.weights);
        StreamMix::new(self.norm.shape()[1], &self.down.weights, inject, &self.up.weights)
    }
}

impl<'g> Ops<'g> {
    /// A residual that has `x` in each stream.
    pub fn in_each_stream(&self, x: Tensor<'g>) -> Tensor<'g> {
        if self.setting.sizes.streams == 1 { x } else { x.repeat(&[self.setting.sizes.residual(), x.shape()[1]]) }
    }

    /// A residual as `[width, streams, rows]`.
    pub fn by_stream(&self, residual: Tensor<'g>) -> Tensor<'g> {
        residual.reshape(&[self.setting.sizes.width, self.setting.sizes.streams, residual.shape()[1]])
    }

    /// A block's input, and the way around the block.
    pub fn enter(&self, entry: &Entry, residual: Tensor<'g>) -> (Tensor<'g>, Skip<'g>) {
        let (x, shares) = match entry {
            Entry::Norm(weights) => (self.input_norm(weights, residual), None),
            Entry::Mix(mix) => self.mix(mix, residual),
        };
        (x, Skip { residual, shares })
    }

    /// What the MTP head reads of the last residual: one stream after its norm, or several as they are.
    pub fn hidden(&self, exit: &Entry, residual: Tensor<'g>) -> Tensor<'g> {
        if let Entry::Norm(weights) = exit { self.input_norm(weights, residual) } else { residual }
    }

    /// What the output matrix reads of that.
    pub fn final_state(&self, exit: &Entry, hidden: Tensor<'g>) -> Tensor<'g> {
        if let Entry::Mix(mix) = exit { self.mix(mix, hidden).0 } else { hidden }
    }

    fn mix(&self, mix: &Mix, residual: Tensor<'g>) -> (Tensor<'g>, Option<Tensor<'g>>) {
        let (sizes, kernel) = (self.setting.sizes, mix.kernel());
        let kernel = kernel.filter(|_| self.may_use_kernel(&mix.name(), &mix.matrices()));
        kernel.and_then(|kernel| kernel.apply(residual, self.stored(&mix.norm), sizes.epsilon)).unwrap_or_else(|| {
            let normed = self.norm(&mix.norm, self.by_stream(residual));
            let all = normed.reshape(&residual.shape());
            let mean_product = |matrix| self.linear(matrix, all).scale((sizes.streams as f32).recip());
            let gates = self.by_stream(self.linear(&mix.up, mean_product(&mix.down).silu()));
            // Now, or the normed streams would stay until the block has ended.
            let shares = mix.inject.as_ref().map(|inject| mean_product(inject).sigmoid().scale(2.0).schedule());
            (normed.gated_mean(gates), shares)
        })
    }
}
