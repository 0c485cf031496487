//! The mix of the residual streams before a block, for a few tokens, in two launches where ggml takes a dozen.

use sublet_ggml::{Stored, Tensor, Type};

use crate::arguments::{self, MIX_WARPS, MOST_RANK, Matrix, PART_TAIL, PRODUCT_ROWS};
use crate::module::{Launch, PRODUCTS, at, expect};
use crate::products::{MOST_TOKENS, is_readable, launch, matrix};

const STREAMS: usize = arguments::STREAMS as usize;

/// The kernels for one mix's matrices.
pub struct StreamMix<'a> {
    down: &'a Stored,
    inject: Option<&'a Stored>,
    up: &'a Stored,
}

impl<'a> StreamMix<'a> {
    /// None if the kernels cannot read the matrices, or there are not four streams.
    pub fn new(streams: usize, down: &'a Stored, inject: Option<&'a Stored>, up: &'a Stored) -> Option<Self> {
        let [all, rank, ..] = down.shape();
        let shaped = streams == STREAMS && all.is_multiple_of(32 * STREAMS) && rank <= MOST_RANK as usize;
        let agree = up.shape()[..2] == [rank, all] && inject.is_none_or(|inject| inject.shape()[..2] == [all, STREAMS]);
        (shaped && agree && [down, up].into_iter().chain(inject).all(is_readable)).then_some(Self { down, inject, up })
    }

    /// The block's input and, with `inject`, the streams' shares of its output. None if there are too many tokens.
    pub fn apply<'g>(
        &self,
        streams: Tensor<'g>,
        norm: Tensor<'g>,
        epsilon: f32,
    ) -> Option<(Tensor<'g>, Option<Tensor<'g>>)> {
        let ([all, rank, ..], tokens) =
            (self.down.shape(), Some(streams.shape()[1]).filter(|&tokens| tokens <= MOST_TOKENS)?);
        expect(streams, Type::F32, all * tokens);
        expect(norm, Type::F32, all);
        let [down, up] = [self.down, self.up].map(|weights| matrix(weights, streams));
        let none = Matrix { data: std::ptr::null(), ..down };
        let (inject, width) = (self.inject.map_or(none, |weights| matrix(weights, streams)), all / STREAMS);
        let blocks = 1 + rank / PRODUCT_ROWS as usize + usize::from(self.inject.is_some());
        // The node holds the output, the shares and the parts.
        let (shares_at, parts_at) = (tokens * width, tokens * (width + STREAMS));
        let floats = parts_at + tokens * STREAMS * (rank + PART_TAIL as usize);
        // SAFETY: the sizes are those of the tensors.
        let node = unsafe {
            streams.graph().kernel(Type::F32, &[floats], &[streams, norm], move |node, stream| {
                let output = at::<f32>(node);
                let argument = arguments::StreamMix {
                    down,
                    inject,
                    up,
                    streams: at(node.source(0)),
                    norm: at(node.source(1)),
                    parts: output.wrapping_add(parts_at),
                    output,
                    shares: output.wrapping_add(shares_at),
                    width: width as i32,
                    rank: rank as i32,
                    tokens: tokens as i32,
                    epsilon,
                };
                let of_one = launch(c"mix_down", blocks, width, tokens);
                let (groups, warps) = (of_one.grid[1], MIX_WARPS as usize);
                PRODUCTS.launch(stream, Launch { grid: [blocks, groups, STREAMS], ..of_one }, argument)?;
                PRODUCTS.launch(stream, Launch::new(c"mix_up", [width / warps, groups, 1], 32 * warps), argument)
            })
        };
        let part = |length, start| node.view(&[length, tokens], &[Type::F32.bytes(length)], Type::F32.bytes(start));
        Some((part(width, 0), self.inject.map(|_| part(STREAMS, shares_at))))
    }
}
