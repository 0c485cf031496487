//! A gated delta net between its projections, in three launches, or four for a prompt.

use sublet_ggml::{Node, Stored, Tensor, Type};

use crate::arguments::{self, ChunkKeys, ChunkMix, ChunkedRule, Convolution, DeltaRule, State};
use crate::module::{DELTA_NET, Launch, at, expect};
use crate::{Norm, Rounded};

const HEAD: usize = arguments::HEAD as usize;
const TAPS: usize = arguments::TAPS as usize;
const CHUNK_TOKENS: usize = arguments::CHUNK_TOKENS as usize;
const CONVOLUTION_TOKENS: usize = arguments::CONVOLUTION_TOKENS as usize;

/// The kernels for one layer's states.
pub struct DeltaNet<'a> {
    states: &'a Stored,
    offset: usize,
    key_heads: usize,
    heads: usize,
}

/// One pass of one layer. Rows are tokens, sequence after sequence.
#[derive(Clone, Copy)]
pub struct DeltaStep<'g> {
    /// `[channels, rows]`: the query heads, the key heads and the value heads.
    pub mixed: Tensor<'g>,
    /// `[heads * head size, rows]`.
    pub gate: Tensor<'g>,
    /// `[heads, rows]`, before its bias and activation.
    pub alpha: Tensor<'g>,
    /// `[heads, rows]`, before its activation.
    pub beta: Tensor<'g>,
    /// The convolution's weights, `[taps, channels]`.
    pub taps: Tensor<'g>,
    /// `[heads]`.
    pub alpha_bias: Tensor<'g>,
    /// `[heads]`: the logarithm of the decay for each unit of alpha.
    pub rate: Tensor<'g>,
    /// The output norm's weights, `[head size]`.
    pub norm: Tensor<'g>,
    /// `[sequences]`: the row of the states that each starts from.
    pub from: Tensor<'g>,
    /// `[sequences, snapshots]`: the rows for its state after the last token, the one before, and so on.
    pub to: Tensor<'g>,
    /// Whether the gate is a sigmoid, and not SiLU.
    pub is_sigmoid: bool,
    /// That of the norms.
    pub epsilon: f32,
}

impl<'a> DeltaNet<'a> {
    /// Each row of `states` has, from float `offset` on, the convolution's window and then the rule's state. None if the
    /// kernels do not have these sizes.
    pub fn new(states: &'a Stored, offset: usize, [head_size, key_heads, heads, taps]: [usize; 4]) -> Option<Self> {
        let fits = states.backend().is_gpu() && (head_size, taps) == (HEAD, TAPS) && Rounded::takes(heads * HEAD);
        let aligned = offset.is_multiple_of(4) && states.shape()[0].is_multiple_of(4);
        (fits && aligned).then_some(Self { states, offset, key_heads, heads })
    }

    /// The normed and gated output, `[heads * head size, rows]`.
    pub fn apply<'g>(&self, step: DeltaStep<'g>) -> (Tensor<'g>, Rounded<'g>) {
        let DeltaStep { mixed, gate, alpha, beta, taps, alpha_bias, rate, norm, from, to, is_sigmoid, epsilon } = step;
        let (graph, key_heads, heads) = (mixed.graph(), self.key_heads, self.heads);
        let (rows, [sequences, snapshots, ..], channels) =
            (mixed.shape()[1], to.shape(), (2 * key_heads + heads) * HEAD);
        let (tokens, window) = (rows / sequences, channels * (TAPS - 1));
        let sizes =
            [rows * channels, rows * heads * HEAD, rows * heads, rows * heads, TAPS * channels, heads, heads, HEAD];
        for (tensor, size) in [mixed, gate, alpha, beta, taps, alpha_bias, rate, norm].into_iter().zip(sizes) {
            expect(tensor, Type::F32, size);
        }
        expect(from, Type::I32, sequences);
        expect(to, Type::I32, sequences * snapshots);
        let (first, stride) = (at::<f32>(&graph.stored(self.states)).wrapping_add(self.offset), self.states.shape()[0]);
        assert!(snapshots <= tokens && self.offset + window + heads * HEAD * HEAD <= stride);
        let state = move |node: &Node, offset: usize| State {
            rows: first.wrapping_add(offset),
            stride: stride as i64,
            from: at(node.source(0)),
            to: at(node.source(1)),
            snapshot_count: snapshots as i32,
        };
        // SAFETY: the sizes are those of the tensors, and the caller names rows that the states have.
        unsafe {
            let convolved =
                graph.kernel(Type::F32, &[channels, rows], &[from, to, mixed, taps], move |node, stream| {
                    let argument = Convolution {
                        state: state(node, 0),
                        input: at(node.source(2)),
                        weights: at(node.source(3)),
                        output: at(node),
                        channels: channels as i32,
                        tokens: tokens as i32,
                        normed_heads: 2 * key_heads as i32,
                        epsilon,
                    };
                    let grid = [channels / HEAD, tokens.div_ceil(CONVOLUTION_TOKENS), sequences];
                    DELTA_NET.launch(stream, Launch::new(c"delta_convolution", grid, 32 * CONVOLUTION_TOKENS), argument)
                });
            let sources = [from, to, alpha, beta, convolved, alpha_bias, rate];
            // The chunks' records lie behind the output.
            let (outputs, is_chunked) =
                (rows * heads * HEAD, sequences == 1 && snapshots == 1 && tokens > CHUNK_TOKENS);
            let chunks = usize::from(is_chunked) * tokens.div_ceil(CHUNK_TOKENS);
            let records = chunks * (key_heads * size_of::<ChunkKeys>() + heads * size_of::<ChunkMix>());
            let recalled =
                graph.kernel(Type::F32, &[outputs + records / size_of::<f32>()], &sources, move |node, stream| {
                    let [alpha, beta, mixed, alpha_bias, rate] =
                        [2, 3, 4, 5, 6].map(|index| at::<f32>(node.source(index)).cast_const());
                    let rule = {
                        let [heads, key_heads, tokens] = [heads, key_heads, tokens].map(|size| size as i32);
                        let (state, output) = (state(node, window), at(node));
                        DeltaRule { state, mixed, alpha, beta, alpha_bias, rate, output, heads, key_heads, tokens }
                    };
                    if !is_chunked {
                        let grid = [HEAD / arguments::STATE_COLUMNS as usize, heads, sequences];
                        return DELTA_NET.launch(stream, Launch::new(c"delta_rule", grid, HEAD), rule);
                    }
                    let keys = rule.output.wrapping_add(outputs).cast::<ChunkKeys>();
                    let argument = ChunkedRule { rule, keys, mixes: keys.wrapping_add(chunks * key_heads).cast() };
                    let threads = arguments::CHUNK_THREADS as usize;
                    DELTA_NET.launch(stream, Launch::new(c"delta_solve", [chunks, key_heads, 1], threads), argument)?;
                    let launch =
                        Launch::new(c"delta_chunks", [HEAD / arguments::CHUNK_COLUMNS as usize, heads, 1], threads);
                    DELTA_NET.launch(stream, launch, argument)
                });
            let input = recalled.schedule().view(&[heads * HEAD, rows], &[Type::F32.bytes(heads * HEAD)], 0);
            Rounded::of_heads(Norm { input, weights: norm, epsilon }, gate, is_sigmoid)
                .expect("`new` has checked the width")
        }
    }
}
