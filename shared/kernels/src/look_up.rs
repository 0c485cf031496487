//! Looks tokens up on the device, in an embedding table that stays in host memory.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use sublet_ggml::{Stored, Tensor, Type};

use crate::arguments::{self, MOST_TABLE_WIDTH};
use crate::formats::{self, BLOCK};
use crate::module::{Launch, Module, at, expect, source};
use crate::products::matrix;

static SOURCE: &str = source!("arguments.h", "instructions.cu", "prelude.cu", "formats.cu", "look_up.cu");

/// The kernel for one table.
pub struct LookUp<'a>(&'a Stored);

impl<'a> LookUp<'a> {
    /// Whether it can read rows of this format and width.
    pub fn takes(kind: Type, width: usize) -> bool {
        formats::codebook(kind).is_some() && width.is_multiple_of(BLOCK) && width <= MOST_TABLE_WIDTH as usize
    }

    /// None unless it [takes](Self::takes) the table, and that is pinned or on the device.
    pub fn new(table: &'a Stored) -> Option<Self> {
        (Self::takes(table.kind(), table.shape()[0]) && table.is_open_to_kernels()).then_some(Self(table))
    }

    pub(crate) fn module(kind: Type) -> Arc<Module> {
        formats::module(SOURCE, kind, [])
    }

    /// `[width, tokens]`, for tokens that the table has.
    pub fn apply<'g>(&self, tokens: Tensor<'g>) -> Tensor<'g> {
        let (kind, width, count) = (self.0.kind(), self.0.shape()[0], tokens.elements());
        expect(tokens, Type::I32, count);
        let (module, table, codebook) = (Self::module(kind), matrix(self.0, tokens), formats::known_codebook(kind));
        let argument = arguments::LookUp { table, tokens: null(), output: null_mut(), width: width as i32, codebook };
        // SAFETY: the sizes are those of the tensors, and the caller names rows that the table has.
        unsafe {
            tokens.graph().kernel(Type::F32, &[width, count], &[tokens], move |node, stream| {
                let argument = arguments::LookUp { tokens: at(node.source(0)), output: at(node), ..argument };
                module.launch(stream, Launch::new(c"look_up", [count, 1, 1], 4 * width / BLOCK), argument)
            })
        }
    }
}
