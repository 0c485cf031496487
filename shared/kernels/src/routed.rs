//! The experts that a router has chosen for a few tokens, in two launches.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use sublet_ggml::{Node, Stored, Tensor, Type};

use crate::arguments::{MOST_COLUMNS, MOST_TILE_ROWS, ROUTED_THREADS, Routed, TILE_BYTES};
use crate::formats::{self, BLOCK};
use crate::module::{Launch, Module, at, expect, source};
use crate::products::matrix;

/// Each token's experts are multiplied apart. Beyond this, enough tokens share one for ggml's way to pay.
const MOST_TOKENS: usize = 48;

static SOURCE: &str = source!("arguments.h", "instructions.cu", "prelude.cu", "formats.cu", "routed.cu");

/// The same rows of every expert in a stack. Some files have an expert's gate and up matrices as one.
#[derive(Clone, Copy)]
pub struct ExpertRows<'a> {
    /// `[width, all rows, experts]`.
    pub stack: &'a Stored,
    /// The first row.
    pub start: usize,
    /// How many there are.
    pub rows: usize,
}

impl ExpertRows<'_> {
    /// The rows of a tile that holds `parts` of these. Rows have an even size, so eight start on a multiple of 16 bytes.
    fn tile_rows(self, parts: usize) -> Option<usize> {
        let known = formats::codebook(self.stack.kind()).is_some() && self.stack.shape()[0].is_multiple_of(BLOCK);
        let readable = known && self.stack.backend().is_gpu();
        let fits = |&tile_rows: &usize| {
            let whole_tiles =
                [self.start, self.rows, self.stack.shape()[1]].iter().all(|rows| rows.is_multiple_of(tile_rows));
            readable && whole_tiles && parts * tile_rows * self.stack.strides()[1] <= TILE_BYTES as usize
        };
        [MOST_TILE_ROWS as usize, 8].into_iter().find(fits)
    }

    fn module(self) -> Arc<Module> {
        Module::variant(SOURCE, vec![format!("FORMAT={}", self.stack.kind().to_string().to_uppercase())])
    }

    fn argument(self, tile_rows: usize, used: usize, input: Tensor<'_>) -> Routed {
        let mut weights = matrix(self.stack, input);
        weights.data = weights.data.wrapping_add(self.start * self.stack.strides()[1]);
        Routed {
            weights,
            gates: null(),
            expert_bytes: self.stack.strides()[2] as i64,
            chosen: null(),
            shares: null(),
            input: null(),
            output: null_mut(),
            width: self.stack.shape()[0] as i32,
            rows: self.rows as i32,
            tile_rows: tile_rows as i32,
            used: used as i32,
            chosen_stride: 0,
            codebook: *formats::codebook(self.stack.kind()).expect("the format has a kernel"),
        }
    }
}

/// The sum, over each token's chosen experts, of `down(swiglu(gate(x), up(x))) * share`.
pub struct RoutedExperts<'a> {
    matrices: [ExpertRows<'a>; 3],
    tile_rows: [usize; 2],
    used: usize,
}

impl<'a> RoutedExperts<'a> {
    /// None if the kernels cannot read the matrices, with `used` experts for each token.
    pub fn new(gate: ExpertRows<'a>, up: ExpertRows<'a>, down: &'a Stored, used: usize) -> Option<Self> {
        let ([inner, width, experts, _], first) = (down.shape(), up.stack.shape());
        let down = ExpertRows { stack: down, start: 0, rows: width };
        let twins =
            gate.stack.kind() == up.stack.kind() && gate.stack.shape() == first && gate.tile_rows(2) == up.tile_rows(2);
        let shaped = [first[0], gate.rows, up.rows, first[2]] == [width, inner, inner, experts];
        let tile_rows = [up.tile_rows(2)?, down.tile_rows(used)?];
        let fits = twins && shaped && width.max(used * inner) <= MOST_COLUMNS as usize;
        fits.then_some(Self { matrices: [gate, up, down], tile_rows, used })
    }

    /// For an `input` of `[width, tokens]`, with `chosen` and `shares` of `[used, tokens]`. None if there are too many tokens.
    ///
    /// ggml routes in one kernel only if the choice does not take the place of the router's `logits`, so these are kept.
    pub fn apply<'g>(&self, input: Tensor<'g>, [logits, chosen, shares]: [Tensor<'g>; 3]) -> Option<Tensor<'g>> {
        let tokens = Some(input.shape()[1]).filter(|&tokens| tokens <= MOST_TOKENS)?;
        let ([gate, up, down], [up_tile, down_tile], used) = (self.matrices, self.tile_rows, self.used);
        let (width, inner, threads) = (down.rows, up.rows, ROUTED_THREADS as usize);
        expect(input, Type::F32, width * tokens);
        expect(shares, Type::F32, used * tokens);
        assert!(chosen.kind() == Type::I32 && chosen.shape() == [used, tokens, 1, 1]);
        let first =
            Routed { gates: gate.argument(up_tile, used, input).weights.data, ..up.argument(up_tile, used, input) };
        let second = down.argument(down_tile, used, input);
        let (up_module, down_module) = (up.module(), down.module());
        let bound = |node: &Node, argument: Routed| {
            let (input, chosen) = (node.source(0), node.source(1));
            let chosen_stride = (chosen.strides()[1] / size_of::<i32>()) as i32;
            Routed { input: at(input), output: at(node), chosen: at(chosen), chosen_stride, ..argument }
        };
        // The second kernel reads the choice before it waits, so nothing may come between the two.
        shares.schedule();
        // SAFETY: the sizes are those of the tensors, and a router chooses only experts that there are.
        Some(unsafe {
            let activations = input.graph().kernel(
                Type::F32,
                &[inner, used, tokens],
                &[input, chosen, logits],
                move |node, stream| {
                    up_module.launch(
                        stream,
                        Launch::new(c"routed_up", [used * tokens, inner / up_tile, 1], threads),
                        bound(node, first),
                    )
                },
            );
            let sum = input.graph().kernel(
                Type::F32,
                &[width, tokens],
                &[activations, chosen, shares],
                move |node, stream| {
                    let argument = Routed { shares: at(node.source(2)), ..bound(node, second) };
                    down_module.launch(
                        stream,
                        Launch::new(c"routed_down", [tokens, width / down_tile, 1], threads),
                        argument,
                    )
                },
            );
            sum.schedule()
        })
    }
}
