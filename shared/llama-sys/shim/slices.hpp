// Computes an encoder's large products a slice of tokens at a time. CUDA makes 16-bit copies of a product's input and
// result in its pool, which lies outside the arena and never shrinks.
#pragma once

#include "stream.hpp"

namespace sublet {

// The most that CUDA borrows from its pool for `node`, with this many tokens or fewer.
size_t borrowed_for(const ggml_tensor * node);

ggml_status compute_in_slices(ggml_backend_t backend, ggml_cgraph * graph, Compute compute);

}  // namespace sublet
