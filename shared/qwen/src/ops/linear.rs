//! Matrix multiplications, with what adapters add to them.

use std::cell::LazyCell;

use sublet_ggml::{Stored, Tensor};
use sublet_kernels::{HostMatmul, Matmul, Norm, Rounded, SmallMatmul};

use super::{Ops, Skip};
use crate::reader::{Linear, Lora};
use crate::weights::Swiglu;

/// The name of the operation that norms a block's input.
pub(crate) const NORM: &str = "norm";

/// The operation's name.
pub(crate) fn name(weights: &Stored) -> String {
    let is_small = SmallMatmul::is_small(weights) && !Matmul::takes(weights);
    format!("{}matmul in {}", if is_small { "small " } else { "" }, weights.kind())
}

impl<'g> Ops<'g> {
    /// The adapters that apply to a matrix in this pass, with their scales.
    pub(super) fn adapters<'a>(&self, linear: &'a Linear) -> Vec<(&'a Lora, f32)> {
        let scaled =
            linear.adapters.iter().filter_map(|lora| Some((lora, lora.scale * self.shape.scales.get(lora.adapter)?)));
        scaled.filter(|&(_, scale)| scale != 0.0).collect()
    }

    pub(super) fn is_adapted(&self, matrices: &[&Linear]) -> bool {
        matrices.iter().any(|matrix| !self.adapters(matrix).is_empty())
    }

    fn adapted(
        &self,
        linear: &Linear,
        x: Tensor<'g>,
        base: Tensor<'g>,
        multiply: impl Fn(&Stored, Tensor<'g>) -> Tensor<'g>,
    ) -> Tensor<'g> {
        self.adapters(linear)
            .into_iter()
            .fold(base, |sum, (lora, scale)| sum + multiply(&lora.b, multiply(&lora.a, x)).scale(scale))
    }

    fn has_matmul(&self, linear: &Linear) -> bool {
        Matmul::takes(&linear.weights) && self.setting.forms.has_kernel(&name(&linear.weights))
    }

    /// The kernels' copy of `x`, which is made only once.
    pub(super) fn rounded(&self, x: Tensor<'g>) -> Option<Rounded<'g>> {
        let known = self.rounded.borrow().iter().rfind(|(other, _)| other.is(x)).map(|&(_, rounded)| rounded);
        known.or_else(|| Rounded::of(x).inspect(|&rounded| self.rounded.borrow_mut().push((x, rounded))))
    }

    /// The norm of a single stream, which matrices will read.
    pub(super) fn input_norm(&self, weights: &Stored, x: Tensor<'g>) -> Tensor<'g> {
        let has_kernel = weights.backend().is_gpu() && self.setting.forms.has_kernel(NORM);
        let norm = Norm { input: x, weights: self.stored(weights), epsilon: self.setting.sizes.epsilon };
        let both = has_kernel.then(|| Rounded::normed(norm)).flatten();
        both.map_or_else(|| self.norm(weights, x), |both| self.with_rounded(both))
    }

    /// Notes a tensor's copy, which came with it.
    pub(super) fn with_rounded(&self, both: (Tensor<'g>, Rounded<'g>)) -> Tensor<'g> {
        self.rounded.borrow_mut().push(both);
        both.0
    }

    /// Up to four matrices with one input. Those in one format share a launch.
    pub fn linears<const N: usize>(&self, linears: [&Linear; N], x: Tensor<'g>) -> [Tensor<'g>; N] {
        let (multiply, mut products) = (|weights: &Stored, x| self.stored(weights).matmul(x), [None; N]);
        let on_host = LazyCell::new(|| HostMatmul::new(x));
        std::array::from_fn(|index| {
            let weights = &linears[index].weights;
            if products[index].is_none()
                && self.has_matmul(linears[index])
                && let Some(input) = self.rounded(x)
            {
                let is_alike =
                    |&other: &usize| linears[other].weights.kind() == weights.kind() && self.has_matmul(linears[other]);
                let alike: Vec<_> = (index..N).filter(is_alike).collect();
                let kernel = Matmul::new(alike.iter().map(|&other| &linears[other].weights).collect());
                alike
                    .into_iter()
                    .zip(kernel.apply(input, &[]))
                    .for_each(|(other, product)| products[other] = Some(product));
            }
            let alone = || match weights {
                _ if Matmul::takes(weights) || !self.setting.forms.has_kernel(&name(weights)) => None,
                _ if HostMatmul::takes(self.graph.backend(), weights) => Some(on_host.apply(weights)),
                _ => SmallMatmul::new(weights)?.apply(x),
            };
            let base = products[index].or_else(alone).unwrap_or_else(|| multiply(weights, x));
            self.adapted(linears[index], x, base, multiply)
        })
    }

    pub fn linear(&self, linear: &Linear, x: Tensor<'g>) -> Tensor<'g> {
        self.linears([linear], x)[0]
    }

    /// The products with the matrices of a stack that `chosen` names for each token.
    pub(super) fn expert_linear(&self, linear: &Linear, x: Tensor<'g>, chosen: Tensor<'g>) -> Tensor<'g> {
        let multiply = |weights: &Stored, x| self.stored(weights).expert_matmul(x, chosen);
        self.adapted(linear, x, multiply(&linear.weights, x), multiply)
    }

    /// The residual after a matrix's product with `input`, and `other`, have been added by the kernel.
    fn added_by_kernel(
        &self,
        linear: &Linear,
        input: impl FnOnce() -> Option<Rounded<'g>>,
        other: Option<Tensor<'g>>,
        skip: Skip<'g>,
    ) -> Option<Tensor<'g>> {
        let input = (self.has_matmul(linear) && !self.is_adapted(&[linear])).then(input).flatten()?;
        let kernel = Matmul::new(vec![&linear.weights]);
        Some(skip.plus_by_kernel(|single| kernel.apply(input, &Vec::from_iter(other.into_iter().chain(single)))[0]))
    }

    /// The residual after a block that ends in this matrix.
    pub fn add_linear(&self, linear: &Linear, x: Tensor<'g>, skip: Skip<'g>) -> Tensor<'g> {
        self.added_by_kernel(linear, || self.rounded(x), None, skip)
            .unwrap_or_else(|| skip.plus(self.linear(linear, x)))
    }

    /// The residual after a feed-forward block. A shared expert has a weigher, and comes beside the routed experts' sum.
    pub fn add_swiglu(
        &self,
        weights: &Swiglu,
        x: Tensor<'g>,
        as_shared: Option<(&Linear, Tensor<'g>)>,
        skip: Skip<'g>,
    ) -> Tensor<'g> {
        let ([gate, up], (weigher, routed)) = (self.linears([&weights.gate, &weights.up], x), as_shared.unzip());
        let weighing = weigher.map(|weigher| (&weigher.weights, x));
        let input = || (!self.is_adapted(weigher.as_slice())).then(|| Rounded::gated(gate, up, weighing)).flatten();
        self.added_by_kernel(&weights.down, input, routed, skip).unwrap_or_else(|| {
            let output = self.linear(&weights.down, gate.swiglu(up));
            skip.plus(as_shared.map_or(output, |(weigher, routed)| routed + output * self.linear(weigher, x).sigmoid()))
        })
    }
}
