//! An output matrix in two bits a weight, which narrows a draft's token down to a few candidates.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use sublet_ggml::{Computer, Graph, Result, Runs, Store, Stored, Tensor, Type};

use crate::arguments::{self, MOST_SCREEN_SLOTS, MOST_SCREEN_WIDTH, SCREEN_CLASSES, SCREEN_ROWS, SCREEN_WARPS};
use crate::module::{Launch, Module, at, expect, source};
use crate::products::matrix;
use crate::{Matmul, formats};

const CLASSES: usize = SCREEN_CLASSES as usize;
const ROWS: usize = SCREEN_ROWS as usize;
const WARPS: usize = SCREEN_WARPS as usize;
/// Those that files have for their output matrix. The kernels read its rows where they lie, which not all formats allow.
const FORMATS: [Type; 4] = [Type::Q4_K, Type::Q5_K, Type::Q6_K, Type::Q8_0];
/// The slots of a tile, and the weights of a word.
const SIXTEEN: usize = 16;

static SOURCE: &str = source!("arguments.h", "instructions.cu", "prelude.cu", "formats.cu", "screen.cu");

/// A matrix with its screen.
pub struct Screen {
    weights: Stored,
    /// The codes, and then the scales.
    words: Stored,
}

fn slots(weights: &Stored) -> usize {
    weights.shape()[1].div_ceil(CLASSES).next_multiple_of(SIXTEEN)
}

impl Screen {
    /// A smaller matrix is quickly read whole.
    pub const LEAST_VOCABULARY: usize = 8 * CLASSES;

    /// The bytes of a matrix's screen, if it can have one.
    pub fn size(weights: &Stored) -> Option<usize> {
        let ([width, vocabulary, ..], slots) = (weights.shape(), slots(weights));
        let fits = vocabulary >= Self::LEAST_VOCABULARY
            && slots <= MOST_SCREEN_SLOTS as usize
            && width <= MOST_SCREEN_WIDTH as usize;
        (fits && FORMATS.contains(&weights.kind()) && Matmul::takes(weights))
            .then(|| Type::I32.bytes(CLASSES * slots * (width / SIXTEEN + 1)))
    }

    /// Allocates it, for a matrix that has a [size](Self::size). [`Self::fill`] comes next.
    pub fn new(weights: &Stored) -> Result<Self> {
        let (store, size) = (Store::new(weights.backend()), Self::size(weights).expect("the matrix can have a screen"));
        let words = store.add(Type::I32, &[size / size_of::<i32>()]);
        store.allocate()?;
        Ok(Self { weights: weights.clone(), words })
    }

    pub(crate) fn module(kind: Type) -> Arc<Module> {
        formats::module(SOURCE, kind, [])
    }

    /// `any` is a node of the graph that is to keep the tensors alive.
    fn argument(&self, any: Tensor<'_>) -> arguments::Screen {
        let ([width, vocabulary, ..], slots) = (self.weights.shape(), slots(&self.weights));
        let codes = at::<u32>(&any.graph().stored(&self.words));
        arguments::Screen {
            weights: matrix(&self.weights, any),
            codes,
            scales: codes.wrapping_add(CLASSES * slots * width / SIXTEEN).cast(),
            input: null(),
            output: null_mut(),
            width: width as i32,
            vocabulary: vocabulary as i32,
            slots: slots as i32,
            rows: 0,
            codebook: formats::known_codebook(self.weights.kind()),
        }
    }

    /// A node that writes the screen from the matrix. Its own value means nothing.
    pub fn filling<'g>(&self, graph: &'g Graph) -> Tensor<'g> {
        let words = graph.stored(&self.words);
        let (argument, module) = (self.argument(words), Self::module(self.weights.kind()));
        let blocks = CLASSES * slots(&self.weights) / WARPS;
        // SAFETY: the sizes are those of the tensors.
        unsafe {
            graph.kernel(Type::F32, &[1], &[words], move |_, stream| {
                module.launch(stream, Launch::new(c"make_screen", [blocks, 1, 1], 32 * WARPS), argument)
            })
        }
    }

    /// Writes the screen from the matrix.
    pub fn fill(&self, computer: &mut Computer) -> Result<()> {
        let graph = Graph::new(computer.backend(), 8);
        self.filling(&graph).schedule();
        let mut program = computer.prepare(graph, Runs::Seldom)?;
        computer.run(&mut program, 1, &mut [])
    }

    /// For an input of `[width, rows]`, `[candidates, rows, 2]`: some tokens' logits, and then those tokens. The likeliest
    /// of the vocabulary is nearly always among them.
    pub fn candidates<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        let (argument, module) = (self.argument(input), Self::module(self.weights.kind()));
        let rows = input.shape()[1];
        expect(input, Type::F32, self.weights.shape()[0] * rows);
        // SAFETY: the sizes are those of the tensors.
        unsafe {
            input.graph().kernel(Type::F32, &[CLASSES / WARPS, rows, 2], &[input], move |node, stream| {
                let launch = Launch::new(c"screen_classes", [CLASSES / WARPS, rows.div_ceil(ROWS), 1], 32 * WARPS);
                let (input, output, rows) = (at(node.source(0)), at(node), rows as i32);
                module.launch(stream, launch, arguments::Screen { input, output, rows, ..argument })
            })
        }
    }
}
