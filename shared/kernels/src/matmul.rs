//! Quantized matrices times a few tokens, with the steps before and after them.

use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use sublet_ggml::{Node, Stored, Tensor, Type};

use crate::arguments::{
    self, Codebook, MATMUL_BLOCKS, MATMUL_ROWS, MATMUL_STAGES, MATMUL_THREADS, MOST_OCTETS, Matrix, ROUNDING_THREADS,
    Rounding, STRIPE,
};
use crate::formats::{self, BLOCK};
use crate::module::{Card, Launch, Module, PRODUCTS, at, expect, source};
use crate::products::{is_readable, matrix};

/// With more, ggml's products of bytes are the faster.
const MOST_TOKENS: usize = 8 * MOST_OCTETS as usize;
const ROWS: usize = MATMUL_ROWS as usize;
const KERNELS: [&CStr; 3] = [c"matmul_1", c"matmul_2", c"matmul_4"];

static SOURCE: &str = source!("arguments.h", "instructions.cu", "prelude.cu", "formats.cu", "matmul.cu");

/// The input of a [`Matmul`]. Each way to make one gives None unless the kernels take its shape.
#[derive(Clone, Copy)]
pub struct Rounded<'g> {
    /// It begins with the halves.
    node: Tensor<'g>,
    width: usize,
    tokens: usize,
}

impl<'g> Rounded<'g> {
    /// Whether a matrix of so many columns can be multiplied.
    pub fn takes(width: usize) -> bool {
        width.is_multiple_of(BLOCK)
    }

    /// The floats that the halves' memory would hold.
    fn room(width: usize, tokens: usize) -> usize {
        tokens.next_multiple_of(8) * width.next_multiple_of(STRIPE as usize) / 2
    }

    /// `complete` adds to the argument what the sources after the first are for.
    fn make(
        sources: &[Tensor<'g>],
        keeps_floats: bool,
        complete: impl Fn(&Node, Rounding) -> Rounding + 'static,
    ) -> Option<Self> {
        let (input, [width, tokens, ..]) = (sources[0], sources[0].shape());
        let is_plain = |tensor: &Tensor<'_>| tensor.kind() == Type::F32 && tensor.is_contiguous();
        if !(Self::takes(width)
            && tokens <= MOST_TOKENS
            && input.shape()[2..] == [1, 1]
            && sources.iter().all(is_plain))
        {
            return None;
        }
        let room = Self::room(width, tokens);
        let size = room + usize::from(keeps_floats) * width * tokens;
        // SAFETY: the sizes are those of the tensors.
        let node = unsafe {
            input.graph().kernel(Type::F32, &[size], sources, move |node, stream| {
                let argument = Rounding {
                    input: at(node.source(0)),
                    gate: null(),
                    norm: null(),
                    weigher: Matrix { data: null(), row_bytes: 0, type_: 0 },
                    weighed: null(),
                    floats: if keeps_floats { at::<f32>(node).wrapping_add(room) } else { null_mut() },
                    halves: at(node),
                    width: width as i32,
                    weighed_width: 0,
                    epsilon: 0.0,
                };
                let grid = [width.div_ceil(STRIPE as usize), tokens, 1];
                let launch = Launch::new(c"round_input", grid, ROUNDING_THREADS as usize);
                PRODUCTS.launch(stream, launch, complete(node, argument))
            })
        };
        Some(Self { node, width, tokens })
    }

    /// `[width, tokens]` as it is.
    pub fn of(input: Tensor<'g>) -> Option<Self> {
        Self::make(&[input], false, |_, argument| argument)
    }

    /// Its weighted RMS norm, which is given in floats too.
    pub fn normed(input: Tensor<'g>, weights: Tensor<'g>, epsilon: f32) -> Option<(Tensor<'g>, Self)> {
        expect(weights, Type::F32, input.shape()[0]);
        let complete = move |node: &Node, argument| Rounding { norm: at(node.source(1)), epsilon, ..argument };
        let rounded @ Self { node, width, tokens } = Self::make(&[input, weights], true, complete)?;
        let start = Type::F32.bytes(Self::room(width, tokens));
        Some((node.view(&[width, tokens], &[Type::F32.bytes(width)], start), rounded))
    }

    /// `swiglu(gate, up)`. With a weigher of one row and its input, times the sigmoid of their product.
    pub fn gated(gate: Tensor<'g>, up: Tensor<'g>, weighing: Option<(&Stored, Tensor<'g>)>) -> Option<Self> {
        assert_eq!(gate.shape(), up.shape());
        let Some((weigher, weighed)) = weighing else {
            return Self::make(&[up, gate], false, |node, argument| Rounding { gate: at(node.source(1)), ..argument });
        };
        let weighed_width = Some(weigher.shape()[0]).filter(|_| is_readable(weigher))?;
        assert_eq!(weighed.shape(), [weighed_width, up.shape()[1], 1, 1]);
        let (weigher, weighed_width) = (matrix(weigher, up), weighed_width as i32);
        Self::make(&[up, gate, weighed], false, move |node, argument| Rounding {
            gate: at(node.source(1)),
            weigher,
            weighed: at(node.source(2)),
            weighed_width,
            ..argument
        })
    }
}

/// The products of up to four matrices in one format with one input, in one launch.
pub struct Matmul<'a>(Vec<&'a Stored>);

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

    pub(crate) fn module(kind: Type) -> Arc<Module> {
        formats::module(SOURCE, kind)
    }

    /// Each product, `[rows, tokens]`. To that of a single matrix it can add two `addends`.
    pub fn apply<'g>(
        &self,
        Rounded { node: input, width, tokens }: Rounded<'g>,
        addends: &[Tensor<'g>],
    ) -> Vec<Tensor<'g>> {
        let (kind, all_rows) = (self.0[0].kind(), self.0.iter().map(|weights| weights.shape()[1]).sum::<usize>());
        assert!(self.0.iter().all(|weights| weights.shape()[0] == width) && addends.len() <= 2);
        addends.iter().for_each(|&addend| expect(addend, Type::F32, all_rows * tokens));
        let argument = arguments::Matmul {
            weights: std::array::from_fn(|index| self.0.get(index).map_or(null(), |it| matrix(it, input).data)),
            tile_ends: [1, 2, 3, 4]
                .map(|count| self.0.iter().take(count).map(|it| (it.shape()[1] / ROWS) as i32).sum()),
            input: null(),
            addends: [null(); 2],
            output: null_mut(),
            width: width as i32,
            tokens: tokens as i32,
            codebook: *formats::codebook(kind).expect("the format has a kernel"),
        };
        let (module, octets, added) = (Self::module(kind), tokens.div_ceil(8).next_power_of_two(), addends.len());
        let has_grid = formats::has_grid(kind);
        // matmul.cu's `MatmulSpace`, and the word that a format may read past it.
        let stage = 16 * ROWS * ((kind.bytes(BLOCK) / 2 + 1) | 1);
        let shared_bytes =
            Type::F32.bytes(MATMUL_THREADS as usize / 32 * 8 * octets * ROWS) + MATMUL_STAGES as usize * stage + 16;
        // SAFETY: the sizes are those of the tensors.
        let products = unsafe {
            input.graph().kernel(Type::F32, &[all_rows * tokens], &[&[input], addends].concat(), move |node, stream| {
                let addends = [1, 2]
                    .map(|index| if index <= added { at::<f32>(node.source(index)).cast_const() } else { null() });
                let argument = arguments::Matmul { input: at(node.source(0)), addends, output: at(node), ..argument };
                // As many blocks as run at once. The kernel's other variables and the driver's take some room too.
                let Card { processors, shared_bytes: room, .. } = Card::get()?;
                let each = (room / (shared_bytes + 1024 + usize::from(has_grid) * size_of::<Codebook>()))
                    .clamp(1, MATMUL_BLOCKS as usize - octets / 4);
                let blocks = (all_rows / ROWS).min(each * processors);
                let launch = Launch::new(KERNELS[octets.ilog2() as usize], [blocks, 1, 1], MATMUL_THREADS as usize);
                module.launch(stream, Launch { shared_bytes, ..launch }, argument)
            })
        };
        let mut start = 0;
        let product = |weights: &&Stored| {
            let row_bytes = Type::F32.bytes(weights.shape()[1]);
            start += row_bytes * tokens;
            products.view(&[weights.shape()[1], tokens], &[row_bytes], start - row_bytes * tokens)
        };
        self.0.iter().map(product).collect()
    }
}
