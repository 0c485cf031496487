//! Compiles kernels side by side, before they are needed.

use std::collections::BTreeMap;
use std::sync::Arc;

use sublet_ggml::{Backend, Stored};

use crate::module::{DELTA_NET, INDEXER, PRODUCTS, TOWER};
use crate::{LookUp, Matmul, RoutedExperts, Screen, forms};

/// Starts other threads on the kernels for a model with this embedding table, these matrices and these experts. The
/// self-check meanwhile compiles attention's, which follow the cache.
pub fn compile_ahead<'a>(
    backend: Backend,
    table: &Stored,
    matrices: impl Iterator<Item = &'a Stored>,
    experts: impl Iterator<Item = RoutedExperts<'a>>,
) {
    if !backend.is_gpu() || forms::are_all_plain() {
        return;
    }
    for module in [&DELTA_NET, &PRODUCTS, &INDEXER, &TOWER] {
        std::thread::spawn(|| module.code().is_ok());
    }
    let mut modules =
        Vec::from_iter(LookUp::takes(table.kind(), table.shape()[0]).then(|| LookUp::module(table.kind())));
    for weights in matrices.filter(|weights| Matmul::takes(weights)) {
        modules.extend(Matmul::modules(weights.kind()));
        modules.extend(Screen::size(weights).map(|_| Screen::module(weights.kind())));
    }
    experts.for_each(|experts| modules.extend(experts.modules()));
    let distinct: BTreeMap<_, _> = modules.into_iter().map(|module| (Arc::as_ptr(&module), module)).collect();
    for module in distinct.into_values() {
        std::thread::spawn(move || module.code().is_ok());
    }
}
