//! Compiles kernels side by side, before they are needed.

use std::collections::BTreeMap;
use std::sync::Arc;

use sublet_ggml::{Backend, Stored};

use crate::module::{DELTA_NET, INDEXER, PRODUCTS, TOWER};
use crate::{Matmul, RoutedExperts, Screen, formats, forms, screen};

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
    let modules = known.flat_map(|weights| {
        let product = if weights.shape()[2] == 1 { Matmul::module } else { RoutedExperts::module }(weights.kind());
        Screen::size(weights).map(|_| formats::module(screen::SOURCE, weights.kind())).into_iter().chain([product])
    });
    for module in modules.map(|module| (Arc::as_ptr(&module), module)).collect::<BTreeMap<_, _>>().into_values() {
        std::thread::spawn(move || module.code().is_ok());
    }
}
