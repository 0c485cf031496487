//! Finds the blocks of the vocabulary that hold the best logits.

use sublet_ggml::{Tensor, Type};

use crate::arguments::{BlockMaxima, Ranking};
use crate::module::{Launch, PRODUCTS, at, expect};

const THREADS: usize = 256;
const WARPS: usize = THREADS / 32;

/// For logits of `[size, blocks, rows]`, of which each row has so many `values`: each row's blocks by falling maximum, as
/// `[blocks, rows]`; and each block's maximum with the sum of its exponentials over the maximum's, as `[2, blocks, rows]`.
pub fn rank_blocks(logits: Tensor<'_>, values: usize) -> (Tensor<'_>, Tensor<'_>) {
    let ([size, blocks, rows, _], graph) = (logits.shape(), logits.graph());
    expect(logits, Type::F32, size * blocks * rows);
    // SAFETY: the sizes are those of the tensors.
    unsafe {
        let maxima = graph.kernel(Type::F32, &[2, blocks, rows], &[logits], move |node, stream| {
            let argument = BlockMaxima {
                input: at(node.source(0)),
                output: at(node),
                size: size as i32,
                blocks: (blocks * rows) as i32,
                row_blocks: blocks as i32,
                row_values: values as i32,
            };
            PRODUCTS.launch(
                stream,
                Launch::new(c"block_maxima", [(blocks * rows).div_ceil(WARPS), 1, 1], THREADS),
                argument,
            )
        });
        let order = graph.kernel(Type::I32, &[blocks, rows], &[maxima], move |node, stream| {
            let argument = Ranking { values: at(node.source(0)), order: at(node), count: blocks as i32 };
            PRODUCTS.launch(stream, Launch::new(c"ranking", [blocks.div_ceil(WARPS), rows, 1], THREADS), argument)
        });
        (order, maxima)
    }
}
