//! The input of the quantized products, with the element-wise steps that lead to it.

use std::ptr::{null, null_mut};

use sublet_ggml::{Node, Stored, Tensor, Type};

use crate::arguments::{ByteRows, HEAD, MOST_OCTETS, Matrix, ROUNDING_THREADS, Rounding, STRIPE};
use crate::formats::BLOCK;
use crate::module::{Launch, PRODUCTS, at, expect};
use crate::products::{is_readable, matrix};

/// More tokens are rounded to bytes.
const MOST_IN_HALVES: usize = 8 * MOST_OCTETS as usize;

/// It takes no step, and writes nothing.
pub(crate) const NO_ROUNDING: Rounding = Rounding {
    input: null(),
    gate: null(),
    norm: null(),
    head_norm: null(),
    weigher: Matrix { data: null(), row_bytes: 0, type_: 0 },
    weighed: null(),
    floats: null_mut(),
    halves: null_mut(),
    bytes: ByteRows { levels: null_mut(), scales: null_mut() },
    width: 0,
    weighed_width: 0,
    is_sigmoid: 0,
    epsilon: 0.0,
};

impl ByteRows {
    /// The words that so many inputs take.
    pub(crate) fn words(count: usize) -> usize {
        count / 4 + count / 32
    }

    /// Those at the start of a node.
    pub(crate) fn of(node: &Node, count: usize) -> Self {
        Self { levels: at(node), scales: at::<u32>(node).wrapping_add(count / 4) }
    }
}

/// A weighted RMS norm.
#[derive(Clone, Copy)]
pub struct Norm<'g> {
    /// `[width, tokens]`.
    pub input: Tensor<'g>,
    /// One for each column that is normed together.
    pub weights: Tensor<'g>,
    /// What is added to the mean square.
    pub epsilon: f32,
}

/// The input of a [`crate::Matmul`]. Each way to make one gives None unless the kernels take its shape.
#[derive(Clone, Copy)]
pub struct Rounded<'g> {
    /// It begins with the halves or the bytes.
    pub(crate) node: Tensor<'g>,
    pub(crate) width: usize,
    pub(crate) tokens: usize,
    /// What it is the result of, if it is that of [`Self::normed`].
    pub(crate) norm: Option<Norm<'g>>,
}

impl<'g> Rounded<'g> {
    /// Whether a matrix of so many columns can be multiplied.
    pub fn takes(width: usize) -> bool {
        width.is_multiple_of(BLOCK)
    }

    /// Whether it is in bytes.
    pub(crate) fn is_prompt(self) -> bool {
        self.tokens > MOST_IN_HALVES
    }

    /// The words that the rounded values take.
    fn room(width: usize, tokens: usize) -> usize {
        match tokens {
            ..=MOST_IN_HALVES => tokens.next_multiple_of(8) * width.next_multiple_of(STRIPE as usize) / 2,
            _ => ByteRows::words(width * tokens),
        }
    }

    /// `complete` adds to the argument what the sources after the first are for.
    fn make(
        sources: &[Tensor<'g>],
        keeps_floats: bool,
        complete: impl Fn(&Node, Rounding) -> Rounding + 'static,
    ) -> Option<Self> {
        let (input, [width, tokens, ..]) = (sources[0], sources[0].shape());
        let is_plain = |tensor: &Tensor<'_>| tensor.kind() == Type::F32 && tensor.is_contiguous();
        if !(Self::takes(width) && input.shape()[2..] == [1, 1] && sources.iter().all(is_plain)) {
            return None;
        }
        let room = Self::room(width, tokens);
        let size = room + usize::from(keeps_floats) * width * tokens;
        // SAFETY: the sizes are those of the tensors.
        let node = unsafe {
            input.graph().kernel(Type::F32, &[size], sources, move |node, stream| {
                let argument = Rounding {
                    input: at(node.source(0)),
                    floats: if keeps_floats { at::<f32>(node).wrapping_add(room) } else { null_mut() },
                    halves: if tokens <= MOST_IN_HALVES { at(node) } else { null_mut() },
                    bytes: ByteRows::of(node, width * tokens),
                    width: width as i32,
                    ..NO_ROUNDING
                };
                let grid = [width.div_ceil(STRIPE as usize), tokens, 1];
                let launch = Launch::new(c"round_input", grid, ROUNDING_THREADS as usize);
                PRODUCTS.launch(stream, launch, complete(node, argument))
            })
        };
        Some(Self { node, width, tokens, norm: None })
    }

    /// With the floats that it has kept.
    fn with_floats(self) -> (Tensor<'g>, Self) {
        let Self { node, width, tokens, .. } = self;
        (node.view(&[width, tokens], &[Type::F32.bytes(width)], Type::F32.bytes(Self::room(width, tokens))), self)
    }

    /// `[width, tokens]` as it is.
    pub fn of(input: Tensor<'g>) -> Option<Self> {
        Self::make(&[input], false, |_, argument| argument)
    }

    /// A norm's result, which is given in floats too.
    pub fn normed(norm @ Norm { input, weights, epsilon }: Norm<'g>) -> Option<(Tensor<'g>, Self)> {
        expect(weights, Type::F32, input.shape()[0]);
        let complete = move |node: &Node, argument| Rounding { norm: at(node.source(1)), epsilon, ..argument };
        Some(Self { norm: Some(norm), ..Self::make(&[input, weights], true, complete)? }.with_floats())
    }

    /// The same of each of a delta net's heads, times the SiLU or the sigmoid of `gate`.
    pub(crate) fn of_heads(norm: Norm<'g>, gate: Tensor<'g>, is_sigmoid: bool) -> Option<(Tensor<'g>, Self)> {
        let (Norm { input, weights, epsilon }, is_sigmoid) = (norm, is_sigmoid.into());
        expect(weights, Type::F32, HEAD as usize);
        expect(gate, Type::F32, input.elements());
        let complete = move |node: &Node, argument| Rounding {
            head_norm: at(node.source(1)),
            gate: at(node.source(2)),
            is_sigmoid,
            epsilon,
            ..argument
        };
        Self::make(&[input, weights, gate], true, complete).map(Self::with_floats)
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
