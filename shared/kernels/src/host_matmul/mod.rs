//! Q8_0 matrices times tokens on the CPU. Mixed files keep their dense matrices in that format, for which ggml has no
//! tiled product.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::slice::{from_raw_parts, from_raw_parts_mut};

use sublet_ggml::{Backend, Jobs, Node, Stored, Tensor, Type};

use crate::module::{at, expect};

/// The weights that share a scale, and the bytes that they take with it.
const BLOCK: usize = 32;
const BLOCK_BYTES: usize = 34;
/// The rows that a vector holds.
const PANEL_ROWS: usize = 8;
/// A job's rows stay in the cache while all tokens pass.
const JOB_ROWS: usize = 4 * PANEL_ROWS;

/// A block of a token, rounded as ggml would.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Input {
    /// Four to a word.
    levels: [i32; BLOCK / 4],
    scale: f32,
    /// What undoes adding 128 to every weight.
    correction: i32,
}

/// A block of some rows.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
struct Panel {
    /// For each four columns, every row's levels.
    levels: [[i32; PANEL_ROWS]; BLOCK / 4],
    scales: [f32; PANEL_ROWS],
}

/// Takes a token's results for the panel with this number.
type Put<'a> = &'a mut dyn FnMut(usize, usize, [f32; PANEL_ROWS]);

/// The steps in one set of instructions. They may be called only on a CPU that has it.
#[derive(Clone, Copy)]
struct Steps {
    round: unsafe fn(&[f32], &mut [Input]),
    /// Lays out the rows of one panel.
    pack: unsafe fn(&[u8], &mut [Panel]),
    /// Every panel with every token, of so many blocks each.
    multiply: unsafe fn(&[Panel], &[Input], usize, Put<'_>),
}

/// Those that this CPU runs, the fastest first.
fn usable_steps() -> Vec<Steps> {
    #[cfg(target_arch = "x86_64")]
    return x86::usable_steps();
    #[cfg(not(target_arch = "x86_64"))]
    Vec::new()
}

/// The products of matrices with one input.
#[derive(Clone, Copy)]
pub struct HostMatmul<'g> {
    steps: Steps,
    rounded: Tensor<'g>,
    width: usize,
    tokens: usize,
}

impl<'g> HostMatmul<'g> {
    /// Whether the kernel can read a matrix. Beside a GPU it takes none, so that a prompt can borrow them.
    pub fn takes(backend: Backend, weights: &Stored) -> bool {
        let shaped = weights.shape()[1].is_multiple_of(PANEL_ROWS) && weights.shape()[2..] == [1, 1];
        let is_readable = weights.kind() == Type::Q8_0 && weights.is_open_to_host();
        !backend.is_gpu() && shaped && is_readable && !usable_steps().is_empty()
    }

    /// Rounds `[width, tokens]`, for matrices that it [takes](Self::takes).
    pub fn new(input: Tensor<'g>) -> Self {
        Self::with(usable_steps()[0], input)
    }

    fn with(steps: Steps, input: Tensor<'g>) -> Self {
        let input = if input.is_contiguous() { input } else { input.contiguous() };
        let [width, tokens, ..] = input.shape();
        expect(input, Type::F32, width * tokens);
        let blocks = width / BLOCK;
        let round = move |node: &Node, jobs: Jobs<'_>| {
            for token in jobs {
                // SAFETY: the sizes are those of the tensors, this job alone has the token, and the CPU runs the steps.
                unsafe {
                    let values = from_raw_parts(at::<f32>(node.source(0)).add(token * width), width);
                    (steps.round)(values, from_raw_parts_mut(at::<Input>(node).add(token * blocks), blocks));
                }
            }
        };
        let shape = [blocks * size_of::<Input>(), tokens];
        // SAFETY: as above.
        let rounded = unsafe { input.graph().host_kernel(Type::I8, &shape, &[input], tokens, round) };
        Self { steps, rounded, width, tokens }
    }

    /// `[rows, tokens]`.
    pub fn apply(self, weights: &Stored) -> Tensor<'g> {
        let (Self { steps, rounded, width, tokens }, graph) = (self, self.rounded.graph());
        assert!(Self::takes(weights.backend(), weights) && weights.shape()[0] == width);
        let (rows, blocks) = (weights.shape()[1], width / BLOCK);
        let multiply = move |node: &Node, jobs: Jobs<'_>| {
            let (row_bytes, mut panels) = (blocks * BLOCK_BYTES, Vec::new());
            for first in jobs.map(|job| job * JOB_ROWS) {
                let count = JOB_ROWS.min(rows - first);
                panels.resize(count / PANEL_ROWS * blocks, Panel::default());
                // SAFETY: the sizes are those of the tensors, this job alone has the rows, and the CPU runs the steps.
                unsafe {
                    let matrix = from_raw_parts(at::<u8>(node.source(0)).add(first * row_bytes), count * row_bytes);
                    for (rows, panel) in matrix.chunks(PANEL_ROWS * row_bytes).zip(panels.chunks_mut(blocks)) {
                        (steps.pack)(rows, panel);
                    }
                    let inputs = from_raw_parts(at::<Input>(node.source(1)), tokens * blocks);
                    (steps.multiply)(&panels, inputs, blocks, &mut |token, panel, results| {
                        at::<f32>(node).add(token * rows + first).cast::<[f32; PANEL_ROWS]>().add(panel).write(results);
                    });
                }
            }
        };
        let sources = [graph.stored(weights), rounded];
        // SAFETY: as above.
        unsafe { graph.host_kernel(Type::F32, &[rows, tokens], &sources, rows.div_ceil(JOB_ROWS), multiply) }
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use sublet_ggml::{Computer, DeviceChoice, Graph, HostBuffer, Read, Runs};

    use super::*;
    use crate::Random;

    #[test]
    fn every_set_of_instructions_gives_ggmls_product_on_any_number_of_threads() {
        let backend = Backend::init(&DeviceChoice::Cpu).unwrap();
        let (mut computer, mut random) = (Computer::new(backend).unwrap(), Random::new(backend));
        assert!(!usable_steps().is_empty(), "this CPU has no AVX2");
        for (width, rows, tokens) in [(32, 8, 1), (96, 40, 2), (256, 104, 7), (2048, 64, 4), (160, 32, 37)] {
            let (weights, input) = (random.weights(Type::Q8_0, &[width, rows]), random.floats(&[width, tokens]));
            let (weights, input) = (weights.unwrap(), input.unwrap());
            // The levels at both ends, which a sum of two products only just holds, and a block of zeros.
            weights.write(2, &[[0x80; 16], [0x7f; 16]].concat());
            input.write(0, bytemuck::cast_slice(&[-3f32; BLOCK]));
            if tokens > 1 {
                input.zero(Type::F32.bytes(width)..Type::F32.bytes(width + BLOCK));
            }
            for steps in usable_steps() {
                let graph = Graph::new(backend, 16);
                let x = graph.stored(&input);
                let products = [HostMatmul::with(steps, x).apply(&weights), graph.stored(&weights).matmul(x)];
                let from = products[0].concat(products[1], 1).output();
                let mut program = computer.prepare(graph, Runs::Often).unwrap();
                for threads in [3, 1, 4] {
                    let mut values = HostBuffer::new(backend);
                    computer.run(&mut program, threads, &mut [Read { from, bytes: None, into: &mut values }]).unwrap();
                    let (found, wanted) = values.values::<f32>().split_at(rows * tokens);
                    let is_near = found.iter().zip(wanted).all(|(found, wanted)| (found - wanted).abs() < 1e-4);
                    assert!(is_near, "{width} by {rows}, {tokens} tokens: {found:?} against {wanted:?}");
                }
            }
        }
    }
}
