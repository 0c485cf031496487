//! The routed experts.

use sublet_ggml::Tensor;
use sublet_kernels::{self as kernels, ExpertRows};

use super::{Ops, formats};
use crate::reader::Linear;
use crate::weights::Experts;

/// The least normal half. The chosen experts' probabilities never sum to less.
const LEAST_SUM: f32 = 6.103_515_6e-5;

impl Experts {
    pub fn matrices(&self) -> [&Linear; 3] {
        [self.gate.as_ref().unwrap_or(&self.up), &self.up, &self.down]
    }

    /// The operation's name.
    pub fn name(&self) -> String {
        match self.matrices().map(|matrix| matrix.weights.kind()) {
            [gate, up, down] if gate != up => format!("routed experts in {gate}, {up} and {down}"),
            _ => format!("routed experts in {}", formats(&self.matrices())),
        }
    }

    pub fn kernel(&self, used: usize) -> Option<kernels::RoutedExperts<'_>> {
        let ([gate, up, down], rows) = (self.matrices().map(|matrix| &matrix.weights), self.down.weights.shape()[0]);
        let up = ExpertRows { stack: up, start: if self.gate.is_some() { 0 } else { rows }, rows };
        kernels::RoutedExperts::new(ExpertRows { stack: gate, start: 0, rows }, up, down, used)
    }
}

impl<'g> Ops<'g> {
    /// The sum of each token's likeliest experts, by the router's `logits`.
    ///
    /// ggml's CUDA backend has one kernel for the routing and one for the sum, for just these nodes in just this order.
    pub fn routed_experts(&self, weights: &Experts, logits: Tensor<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let ([width, rows, ..], experts, used) = (x.shape(), logits.shape()[0], self.setting.sizes.experts_used);
        if let Some(kernel) = weights.kernel(used).filter(|_| self.may_use_kernel(&weights.name(), &weights.matrices()))
        {
            return kernel.apply(x, logits);
        }
        let probabilities = logits.softmax();
        let chosen = probabilities.top(used);
        let shares = probabilities.reshape(&[1, experts, rows]).rows(chosen).reshape(&[used, rows]);
        let shares = (shares / shares.sum_rows().at_least(LEAST_SUM)).reshape(&[1, used, rows]).schedule();

        let (x, inner) = (x.reshape(&[width, 1, rows]), weights.down.weights.shape()[0]);
        let up = self.expert_linear(&weights.up, x, chosen);
        let activations = match &weights.gate {
            Some(gate) => self.expert_linear(gate, x, chosen).swiglu(up),
            None => up.narrow(0, 0, inner).swiglu(up.narrow(0, inner, inner)),
        };
        let each = (self.expert_linear(&weights.down, activations, chosen) * shares).schedule();
        let [_, expert_bytes, row_bytes, _] = each.strides();
        let terms: Vec<_> =
            (0..used).map(|expert| each.view(&[width, rows], &[row_bytes], expert * expert_bytes).schedule()).collect();
        terms[1..].iter().fold(terms[0], |sum, &term| (sum + term).schedule())
    }
}
