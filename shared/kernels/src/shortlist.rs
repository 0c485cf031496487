//! Finds the best logit, or the blocks of the vocabulary that hold the best.

use std::ptr::null;

use sublet_ggml::{Tensor, Type};

use crate::arguments::{BlockMaxima, LIKELIEST_THREADS, Likeliest, Ranking};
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

/// For `logits` of `[count, rows]`: the index of each row's best, or what `names` has there.
pub fn likeliest<'g>(logits: Tensor<'g>, names: Option<Tensor<'g>>) -> Tensor<'g> {
    let ([count, rows, ..], has_names) = (logits.shape(), names.is_some());
    let sources: Vec<_> = [logits].into_iter().chain(names).collect();
    sources.iter().for_each(|&source| expect(source, Type::F32, count * rows));
    // SAFETY: the sizes are those of the tensors.
    unsafe {
        logits.graph().kernel(Type::I32, &[rows], &sources, move |node, stream| {
            let names = if has_names { at::<f32>(node.source(1)).cast_const() } else { null() };
            let argument = Likeliest { logits: at(node.source(0)), names, output: at(node), count: count as i32 };
            PRODUCTS.launch(stream, Launch::new(c"likeliest", [rows, 1, 1], LIKELIEST_THREADS as usize), argument)
        })
    }
}
