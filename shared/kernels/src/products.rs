//! Small matrices with a few tokens, where ggml's quantize-then-multiply spends its time on launches.

use sublet_ggml::{Stored, Tensor, Type};

use crate::arguments::{self, Matrix, PRODUCT_ROWS, PRODUCT_THREADS, PRODUCT_TOKENS};
use crate::module::{Launch, PRODUCTS, at, expect};

// Beyond these, ggml's kernels have enough work to hide their launches.
pub(crate) const MOST_TOKENS: usize = 24;
const MOST_ROWS: usize = 512;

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
