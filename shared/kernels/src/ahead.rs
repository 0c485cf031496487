//! Compiles kernels side by side, before they are needed.

use std::collections::BTreeMap;
use std::sync::Arc;

use sublet_ggml::{Backend, Stored};

use crate::module::{DELTA_NET, INDEXER, PRODUCTS, TOWER};
use crate::{Matmul, RoutedExperts, formats, forms};

/// Starts other threads on the kernels for a model with these matrices and stacks of experts. The self-check meanwhile
/// compiles attention's, which follow the cache.
pub fn compile_ahead<'a>(backend: Backend, weights: impl Iterator<Item = &'a Stored>) {
    if forms::why_all_plain(backend).is_some() {
        return;
    }
    for module in [&DELTA_NET, &PRODUCTS, &INDEXER, &TOWER] {
        std::thread::spawn(|| module.code().is_ok());
    }
    let known = weights.filter(|weights| weights.backend().is_gpu() && formats::codebook(weights.kind()).is_some());
    let modules = known.map(|weights| match weights.shape()[2] {
        1 => Matmul::module(weights.kind()),
        _ => RoutedExperts::module(weights.kind()),
    });
    for module in modules.map(|module| (Arc::as_ptr(&module), module)).collect::<BTreeMap<_, _>>().into_values() {
        std::thread::spawn(move || module.code().is_ok());
    }
}
