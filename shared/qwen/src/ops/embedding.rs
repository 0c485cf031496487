//! Looks up tokens that are on the device, such as a draft's. It knows nothing of adapters.

use sublet_ggml::{Stored, Tensor};
use sublet_kernels::{Forms, LookUp};

use super::Ops;

/// The operation's name.
pub(crate) fn name(table: &Stored) -> String {
    format!("embeddings in {}", table.kind())
}

pub(crate) fn kernel<'a>(table: &'a Stored, forms: &Forms) -> Option<LookUp<'a>> {
    LookUp::new(table).filter(|_| forms.has_kernel(&name(table)))
}

impl<'g> Ops<'g> {
    /// `[width, tokens]`.
    pub fn embeddings(&self, table: &Stored, tokens: Tensor<'g>) -> Tensor<'g> {
        let tokens = tokens.reshape(&[tokens.elements()]);
        match kernel(table, self.setting.forms) {
            Some(kernel) => kernel.apply(tokens),
            None => self.stored(table).rows(tokens).beside(table),
        }
    }
}
