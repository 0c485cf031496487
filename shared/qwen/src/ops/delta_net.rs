//! A gated delta net, between its projections.

use sublet_ggml::{Tensor, Type};
use sublet_kernels::{DeltaNet, DeltaStep};

use super::Ops;
use crate::cache::Columns;
use crate::sizes::DeltaSizes;
use crate::weights::DeltaRule;

/// The operation's name.
pub(crate) const NAME: &str = "delta net";

/// What a layer's matrices make of its input.
pub(crate) struct Projections<'g> {
    /// The queries, keys and values, before the convolution.
    pub mixed: Tensor<'g>,
    pub gate: Tensor<'g>,
    /// Sets how fast the memory decays.
    pub alpha: Tensor<'g>,
    /// Sets how strongly a token is written to it.
    pub beta: Tensor<'g>,
}

pub(crate) fn kernel(state: &Columns, sizes: DeltaSizes) -> Option<DeltaNet<'_>> {
    DeltaNet::new(&state.rows, state.offset, [sizes.head_size, sizes.key_heads, sizes.heads, sizes.taps])
}

impl<'g> Ops<'g> {
    pub fn gated_delta_rule(&self, layer: usize, weights: &DeltaRule, x: Projections<'g>) -> Tensor<'g> {
        let (state, sizes, Projections { mixed, gate, alpha, beta }) =
            (self.setting.cache.state(layer), self.setting.sizes, x);
        let [taps, alpha_bias, rate, norm] =
            [&weights.taps, &weights.alpha_bias, &weights.rate, &weights.norm].map(|w| self.stored(w));
        let (from, to, is_sigmoid, epsilon) = (self.inputs.from, self.inputs.to, sizes.delta.is_sigmoid, sizes.epsilon);
        let step = DeltaStep { mixed, gate, alpha, beta, taps, alpha_bias, rate, norm, from, to, is_sigmoid, epsilon };
        match kernel(state, sizes.delta).filter(|_| self.setting.forms.has_kernel(NAME)) {
            Some(kernel) => self.with_rounded(kernel.apply(step)),
            None => self.plain_delta_rule(state, step),
        }
    }

    /// `floats` of each row of the states, from float `start` of this layer's on.
    fn states(&self, state: &Columns, start: usize, floats: usize) -> Tensor<'g> {
        self.stored(&state.rows).narrow(0, state.offset + start, floats)
    }

    fn plain_convolution(&self, state: &Columns, step: DeltaStep<'g>) -> Tensor<'g> {
        let (sizes, tokens, sequences) = (self.setting.sizes.delta, self.shape.tokens, self.shape.sequences);
        let (windows, kept, channels) = (self.states(state, 0, sizes.window()), sizes.taps - 1, sizes.channels());
        let before = windows.rows(step.from).beside(&state.rows).reshape(&[kept, channels, sequences]);
        let all = before.concat(step.mixed.reshape(&[channels, tokens, sequences]).swap(0, 1), 0);
        for back in 0..self.shape.snapshots() {
            let window = all.narrow(0, tokens - back, kept).reshape(&[sizes.window(), sequences]);
            windows.set_rows(step.to.narrow(1, back, 1), window).schedule();
        }
        all.convolve(step.taps).silu()
    }

    fn plain_delta_rule(&self, state: &Columns, step: DeltaStep<'g>) -> Tensor<'g> {
        let sizes @ DeltaSizes { head_size, key_heads, heads, .. } = self.setting.sizes.delta;
        let (tokens, sequences, snapshots, rows) =
            (self.shape.tokens, self.shape.sequences, self.shape.snapshots(), self.shape.rows());
        let convolved = self.plain_convolution(state, step);
        let ([_, token_bytes, sequence_bytes, _], head_bytes) = (convolved.strides(), Type::F32.bytes(head_size));
        let some_heads = |first: usize, count| {
            convolved.view(
                &[head_size, count, tokens, sequences],
                &[head_bytes, token_bytes, sequence_bytes],
                first * head_bytes,
            )
        };
        let unit_length = |heads: Tensor<'g>| {
            heads.rms_norm(step.epsilon / head_size as f32).scale((head_size as f32).sqrt().recip())
        };
        let (queries, keys) = (unit_length(some_heads(0, key_heads)), unit_length(some_heads(key_heads, key_heads)));
        let log_decay = ((step.alpha + step.alpha_bias).softplus() * step.rate).reshape(&[1, heads, tokens, sequences]);
        let beta = step.beta.sigmoid().reshape(&[1, heads, tokens, sequences]);

        let memories = self.states(state, sizes.window(), sizes.memory());
        let memory = memories.rows(step.from).beside(&state.rows).reshape(&[head_size, head_size, heads, sequences]);
        let result = queries
            .delta_rule([keys, some_heads(2 * key_heads, heads), log_decay, beta], memory, snapshots)
            .beside(&state.rows);
        let after = result.view(
            &[sizes.memory(), sequences * snapshots],
            &[Type::F32.bytes(sizes.memory())],
            rows * heads * head_bytes,
        );
        memories.set_rows(step.to.reshape(&[sequences * snapshots]), after).schedule();

        let recalled = result.view(&[head_size, heads, rows], &[head_bytes, heads * head_bytes], 0);
        let gate = step.gate.reshape(&[head_size, heads, rows]);
        let gated =
            recalled.rms_norm(step.epsilon) * step.norm * if step.is_sigmoid { gate.sigmoid() } else { gate.silu() };
        gated.reshape(&[heads * head_size, rows])
    }
}
