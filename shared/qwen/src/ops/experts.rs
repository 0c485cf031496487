//! A mixture of experts: the routed ones and the shared one.

use sublet_ggml::Tensor;
use sublet_kernels::{ExpertRows, RoutedExperts, Router};

use super::{Ops, Skip, formats};
use crate::reader::Linear;
use crate::weights::{Experts, Mixture};

/// The least normal half. The chosen experts' probabilities never sum to less.
const LEAST_SUM: f32 = 6.103_515_6e-5;

impl Experts {
    pub fn matrices(&self) -> [&Linear; 3] {
        [self.gate.as_ref().unwrap_or(&self.up), &self.up, &self.down]
    }
}

impl Mixture {
    /// The operation's name.
    pub fn name(&self, used: usize) -> String {
        let of = |matrices: [&Linear; 3]| match matrices.map(|matrix| matrix.weights.kind()) {
            [gate, up, down] if gate != up => format!("{gate}, {up} and {down}"),
            _ => formats(&matrices),
        };
        let shared = self.kernel(used).filter(RoutedExperts::has_shared).map(|_| of(self.shared.matrices()));
        let shared = shared.map_or_else(String::new, |formats| format!(", with a shared one in {formats}"));
        format!("routed experts in {}{shared}", of(self.routed.matrices()))
    }

    pub fn kernel(&self, used: usize) -> Option<RoutedExperts<'_>> {
        let [gate, up, down] = self.routed.matrices().map(|matrix| &matrix.weights);
        let (rows, shared) = (down.shape()[0], self.shared.matrices().map(|matrix| &matrix.weights));
        let up = ExpertRows { stack: up, start: if self.routed.gate.is_some() { 0 } else { rows }, rows };
        RoutedExperts::new([ExpertRows { stack: gate, start: 0, rows }, up], down, shared, used)
    }
}

impl<'g> Ops<'g> {
    /// The residual after each token's likeliest experts, and the shared one.
    pub fn add_mixture(&self, weights: &Mixture, x: Tensor<'g>, skip: Skip<'g>) -> Tensor<'g> {
        let (Mixture { router, routed, shared, weigher }, used) = (weights, self.setting.sizes.experts_used);
        let with_shared = |routed| self.add_swiglu(shared, x, Some((weigher, routed)), skip);
        let plain = || with_shared(self.routed_experts(routed, self.linear(router, x), x));
        let kernel = weights.kernel(used).filter(|_| self.may_use_kernel(&weights.name(used), &routed.matrices()));
        let Some((kernel, rounded)) = kernel.and_then(|kernel| Some((kernel, self.rounded(x)?))) else {
            return plain();
        };
        if !RoutedExperts::are_few(x.shape()[1]) {
            return with_shared(kernel.in_groups(rounded, self.linear(router, x)));
        }
        let Some(router) = Router::new(&router.weights, &weigher.weights).filter(|_| !self.is_adapted(&[router]))
        else {
            return plain();
        };
        if !kernel.has_shared() || self.is_adapted(&shared.matrices()) || self.is_adapted(&[weigher]) {
            return with_shared(kernel.without_shared().one_by_one(router, (x, rounded), None));
        }
        skip.plus_by_kernel(|addend| kernel.one_by_one(router, (x, rounded), addend))
    }

    /// The plain sum of each token's likeliest experts, by the router's `logits`.
    ///
    /// ggml's CUDA backend has one kernel for the routing and one for the sum, for just these nodes in just this order.
    fn routed_experts(&self, weights: &Experts, logits: Tensor<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let ([width, rows, ..], experts, used) = (x.shape(), logits.shape()[0], self.setting.sizes.experts_used);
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
