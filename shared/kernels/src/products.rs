//! Small matrices with a few tokens, where ggml's quantize-then-multiply spends its time on launches.

use sublet_ggml::{Stored, Tensor, Type};

use crate::arguments::{self, EXPERT_TAIL, Matrix, PRODUCT_ROWS, PRODUCT_THREADS, PRODUCT_TOKENS};
use crate::module::{Launch, PRODUCTS, at, expect};

// Beyond these, ggml's kernels have enough work to hide their launches.
pub(crate) const MOST_TOKENS: usize = 24;
const MOST_ROWS: usize = 512;
const MOST_EXPERT_WEIGHTS: usize = 1 << 22;

const ROWS: usize = PRODUCT_ROWS as usize;

pub(crate) fn is_readable(weights: &Stored) -> bool {
    let known = [Type::F32, Type::F16, Type::BF16, Type::Q8_0].contains(&weights.kind());
    known && weights.backend().is_gpu() && weights.shape()[0].is_multiple_of(32) && weights.shape()[2..] == [1, 1]
}

/// Weights that `input`'s graph keeps alive.
pub(crate) fn matrix(weights: &Stored, input: Tensor<'_>) -> Matrix {
    input.graph().stored(weights);
    Matrix { data: at(weights), row_bytes: weights.strides()[1] as i64, type_: weights.kind().number() }
}

/// A thread takes eight columns at a time.
pub(crate) fn launch(kernel: &'static std::ffi::CStr, blocks: usize, width: usize, tokens: usize) -> Launch {
    let threads = (width.div_ceil(8 * 32) * 32).min(PRODUCT_THREADS as usize);
    Launch::new(kernel, [blocks, tokens.div_ceil(PRODUCT_TOKENS as usize), 1], threads)
}

/// The product with a matrix of few rows, such as a router.
pub struct SmallMatmul<'a>(&'a Stored);

impl<'a> SmallMatmul<'a> {
    /// Whether a matrix is one that this operation is for, in any format.
    pub fn is_small(weights: &Stored) -> bool {
        weights.shape()[1] <= MOST_ROWS
    }

    /// None if the kernel cannot read the matrix.
    pub fn new(weights: &'a Stored) -> Option<Self> {
        (is_readable(weights) && Self::is_small(weights) && weights.shape()[1].is_multiple_of(ROWS))
            .then_some(Self(weights))
    }

    /// The product with `[width, tokens]`. None if there are too many tokens, unless one block has all the rows.
    pub fn apply<'g>(&self, input: Tensor<'g>) -> Option<Tensor<'g>> {
        let [width, rows, ..] = self.0.shape();
        let tokens = Some(input.shape()[1]).filter(|&tokens| tokens <= MOST_TOKENS || rows == ROWS)?;
        expect(input, Type::F32, width * tokens);
        let weights = matrix(self.0, input);
        // SAFETY: the sizes are those of the tensors.
        Some(unsafe {
            input.graph().kernel(Type::F32, &[rows, tokens], &[input], move |node, stream| {
                let [width_, rows_, tokens_] = [width, rows, tokens].map(|size| size as i32);
                let (input, output) = (at(node.source(0)), at(node));
                let argument =
                    arguments::SmallProduct { weights, input, output, width: width_, rows: rows_, tokens: tokens_ };
                PRODUCTS.launch(stream, launch(c"small_product", rows / ROWS, width, tokens), argument)
            })
        })
    }
}

/// `routed + down(swiglu(gate(x), up(x))) * sigmoid(weigher(x)) + residual`, in two launches.
pub struct SharedExpert<'a>([&'a Stored; 4]);

impl<'a> SharedExpert<'a> {
    /// None if the kernels cannot read the matrices.
    pub fn new(gate: &'a Stored, up: &'a Stored, down: &'a Stored, weigher: &'a Stored) -> Option<Self> {
        let (all, [width, rows, ..]) = ([gate, up, down, weigher], gate.shape());
        let shaped =
            up.shape() == gate.shape() && down.shape()[..2] == [rows, width] && weigher.shape()[..2] == [width, 1];
        (shaped && all.into_iter().all(is_readable) && width * rows <= MOST_EXPERT_WEIGHTS).then_some(Self(all))
    }

    /// For tensors of `[width, tokens]`. None if there are too many tokens.
    pub fn apply<'g>(&self, input: Tensor<'g>, routed: Tensor<'g>, residual: Option<Tensor<'g>>) -> Option<Tensor<'g>> {
        let ([width, inner, ..], tokens) =
            (self.0[0].shape(), Some(input.shape()[1]).filter(|&tokens| tokens <= MOST_TOKENS)?);
        [input, routed].into_iter().chain(residual).for_each(|tensor| expect(tensor, Type::F32, width * tokens));
        let [gate, up, down, weigher] = self.0.map(|weights| matrix(weights, input));
        let (graph, [outer, middle, count]) = (input.graph(), [width, inner, tokens].map(|size| size as i32));
        // SAFETY: the sizes are those of the tensors.
        Some(unsafe {
            let activations =
                graph.kernel(Type::F32, &[inner + EXPERT_TAIL as usize, tokens], &[input], move |node, stream| {
                    let (input, output) = (at(node.source(0)), at(node));
                    let argument = arguments::ExpertUp {
                        gate,
                        up,
                        weigher,
                        input,
                        output,
                        width: outer,
                        rows: middle,
                        tokens: count,
                    };
                    PRODUCTS.launch(stream, launch(c"expert_up", inner / 2 + 1, width, tokens), argument)
                });
            let (sources, adds) =
                (Vec::from_iter([activations, routed].into_iter().chain(residual)), residual.is_some());
            graph.kernel(Type::F32, &[width, tokens], &sources, move |node, stream| {
                let [input, routed] = [0, 1].map(|index| at::<f32>(node.source(index)).cast_const());
                let residual = if adds { at::<f32>(node.source(2)).cast_const() } else { std::ptr::null() };
                let argument = arguments::ExpertDown {
                    down,
                    input,
                    routed,
                    residual,
                    output: at(node),
                    width: middle,
                    rows: outer,
                    tokens: count,
                };
                PRODUCTS.launch(stream, launch(c"expert_down", width / ROWS, inner, tokens), argument)
            })
        })
    }
}
