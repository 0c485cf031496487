//! The product for a prompt, which plain matrices and experts share.

use std::ffi::c_char;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use sublet_ggml::{Result, Stream, Type};

use crate::arguments::{self, TILE_ROWS, TILE_THREADS, TILE_TOKENS};
use crate::formats;
use crate::module::{Card, Launch, Module, source};
use crate::rounded::NO_ROUNDING;

static SOURCE: &str = source!("arguments.h", "instructions.cu", "prelude.cu", "formats.cu", "tiled.cu");

pub(crate) fn module(kind: Type) -> Arc<Module> {
    formats::module(SOURCE, kind, [])
}

/// Up to four matrices in one format, and the tokens or picks that they multiply.
pub(crate) struct Tiled {
    module: Arc<Module>,
    row_tiles: usize,
    /// It has no input or output yet.
    pub argument: arguments::Tiled,
}

impl Tiled {
    /// `matrices` are each one's data and rows.
    pub fn new(kind: Type, matrices: &[(*const c_char, usize)], width: usize, tokens: usize) -> Self {
        let argument = arguments::Tiled {
            weights: std::array::from_fn(|index| matrices.get(index).map_or(null(), |matrix| matrix.0)),
            rows: std::array::from_fn(|index| matrices.get(index).map_or(0, |matrix| matrix.1 as i32)),
            expert_bytes: 0,
            groups: null(),
            picks: null(),
            input: NO_ROUNDING.bytes,
            addends: [null(); 2],
            output: null_mut(),
            width: width as i32,
            tokens: tokens as i32,
            tile_tokens: 0,
            picks_per_input: 1,
            codebook: formats::known_codebook(kind),
        };
        let row_tiles = matrices.iter().map(|matrix| matrix.1.div_ceil(TILE_ROWS as usize)).sum();
        Self { module: module(kind), row_tiles, argument }
    }

    /// Tiles have fewer tokens where full ones would leave much of the card idle. No result depends on that.
    ///
    /// # Safety
    /// The memory that `argument` names has its sizes.
    pub unsafe fn launch(&self, stream: Stream, argument: arguments::Tiled) -> Result<()> {
        let (tokens, processors) = (argument.tokens as usize, Card::get()?.processors);
        let sizes = [1, 2, 4].map(|parts| TILE_TOKENS as usize / parts);
        let fills = |&size: &usize| 4 * self.row_tiles * tokens.div_ceil(size) >= 3 * processors;
        let size = sizes.into_iter().find(fills).unwrap_or(sizes[2]);
        let launch = Launch::new(c"tiled", [tokens.div_ceil(size), self.row_tiles, 1], TILE_THREADS as usize);
        // SAFETY: by the caller's promise.
        unsafe { self.module.launch(stream, launch, arguments::Tiled { tile_tokens: size as i32, ..argument }) }
    }

    /// # Safety
    /// As above, and it names so many groups.
    pub unsafe fn launch_groups(&self, stream: Stream, groups: usize, argument: arguments::Tiled) -> Result<()> {
        let launch = Launch::new(c"tiled", [self.row_tiles, groups, 1], TILE_THREADS as usize);
        // SAFETY: by the caller's promise.
        unsafe { self.module.launch(stream, launch, argument) }
    }
}
