//! Quantized matrices times some tokens: a few in halves, or a prompt in bytes.

use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use sublet_ggml::{Node, Stored, Tensor, Type};

use crate::arguments::{self, ByteRows, MATMUL_ROWS, MATMUL_THREADS};
use crate::module::{Launch, Module, at, expect, source};
use crate::products::matrix;
use crate::tiled::{self, Tiled};
use crate::{Rounded, formats};

const ROWS: usize = MATMUL_ROWS as usize;
const KERNELS: [&CStr; 3] = [c"matmul_1", c"matmul_2", c"matmul_4"];

static SOURCE: &str = source!("arguments.h", "instructions.cu", "prelude.cu", "formats.cu", "matmul.cu");

/// The products of up to four matrices in one format with one input, in one launch.
pub struct Matmul<'a>(Vec<&'a Stored>);

/// The sources after a node's first.
fn addends(node: &Node, count: usize) -> [*const f32; 2] {
    [1, 2].map(|index| if index <= count { at::<f32>(node.source(index)).cast_const() } else { null() })
}

impl<'a> Matmul<'a> {
    /// Whether the kernels can read a matrix.
    pub fn takes(weights: &Stored) -> bool {
        let [width, rows, ..] = weights.shape();
        let shaped = Rounded::takes(width) && rows.is_multiple_of(ROWS) && weights.shape()[2..] == [1, 1];
        shaped && weights.backend().is_gpu() && formats::codebook(weights.kind()).is_some()
    }

    /// For matrices that it [takes](Self::takes).
    pub fn new(matrices: Vec<&'a Stored>) -> Self {
        let fits = |weights: &&Stored| Self::takes(weights) && weights.kind() == matrices[0].kind();
        assert!((1..=4).contains(&matrices.len()) && matrices.iter().all(fits));
        Self(matrices)
    }

    pub(crate) fn modules(kind: Type) -> [Arc<Module>; 2] {
        [formats::module(SOURCE, kind, []), tiled::module(kind)]
    }

    fn rows(&self) -> usize {
        self.0.iter().map(|weights| weights.shape()[1]).sum()
    }

    /// Each product, `[rows, tokens]`. To that of a single matrix it can add two `addends`.
    pub fn apply<'g>(&self, input: Rounded<'g>, addends: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
        let (tokens, sources) = (input.tokens, [&[input.node], addends].concat());
        assert!(self.0.iter().all(|weights| weights.shape()[0] == input.width) && addends.len() <= 2);
        addends.iter().for_each(|&addend| expect(addend, Type::F32, self.rows() * tokens));
        let products = if input.is_prompt() { self.of_many(input, &sources) } else { self.of_few(input, &sources) };
        let mut start = 0;
        let product = |weights: &&Stored| {
            let row_bytes = Type::F32.bytes(weights.shape()[1]);
            start += row_bytes * tokens;
            products.view(&[weights.shape()[1], tokens], &[row_bytes], start - row_bytes * tokens)
        };
        self.0.iter().map(product).collect()
    }

    fn of_few<'g>(&self, Rounded { node, width, tokens, .. }: Rounded<'g>, sources: &[Tensor<'g>]) -> Tensor<'g> {
        let (kind, rows, added) = (self.0[0].kind(), self.rows(), sources.len() - 1);
        let argument = arguments::Matmul {
            weights: std::array::from_fn(|index| self.0.get(index).map_or(null(), |it| matrix(it, node).data)),
            tile_ends: [1, 2, 3, 4]
                .map(|count| self.0.iter().take(count).map(|it| (it.shape()[1] / ROWS) as i32).sum()),
            input: null(),
            addends: [null(); 2],
            output: null_mut(),
            width: width as i32,
            tokens: tokens as i32,
            codebook: formats::known_codebook(kind),
        };
        let ([module, _], kernel) =
            (Self::modules(kind), KERNELS[tokens.div_ceil(8).next_power_of_two().ilog2() as usize]);
        // SAFETY: the sizes are those of the tensors.
        unsafe {
            node.graph().kernel(Type::F32, &[rows * tokens], sources, move |node, stream| {
                let (input, addends, threads) = (at(node.source(0)), addends(node, added), MATMUL_THREADS as usize);
                let blocks = (rows / ROWS).min(module.resident_blocks(kernel, threads)?);
                let argument = arguments::Matmul { input, addends, output: at(node), ..argument };
                module.launch(stream, Launch::new(kernel, [blocks, 1, 1], threads), argument)
            })
        }
    }

    fn of_many<'g>(&self, Rounded { node, width, tokens, .. }: Rounded<'g>, sources: &[Tensor<'g>]) -> Tensor<'g> {
        let matrices: Vec<_> = self.0.iter().map(|weights| (matrix(weights, node).data, weights.shape()[1])).collect();
        let (tiled, added) = (Tiled::new(self.0[0].kind(), &matrices, width, tokens), sources.len() - 1);
        // SAFETY: the sizes are those of the tensors.
        unsafe {
            node.graph().kernel(Type::F32, &[self.rows() * tokens], sources, move |node, stream| {
                let (input, addends) = (ByteRows::of(node.source(0), width * tokens), addends(node, added));
                tiled.launch(stream, arguments::Tiled { input, addends, output: at(node), ..tiled.argument })
            })
        }
    }
}
