// Changes to a graph that llama.cpp has built, made before it is allocated.
#pragma once

#include <vector>

#include "ggml.h"

namespace sublet {

// The best logits of each output, picked on the device so that the host reads kilobytes and not megabytes.
struct Shortlist {
    ggml_tensor * order = nullptr;  // [blocks, outputs]: the blocks by falling maximum
    ggml_tensor * kept = nullptr;   // [block size, kept blocks, outputs]
};

Shortlist add_shortlist(ggml_context * context, ggml_cgraph * graph, ggml_tensor * logits, int64_t blocks_to_keep);

// Lets all threads share the look-up of many tokens in host memory. ggml gives it one.
void spread_lookups(ggml_cgraph * graph);

// Drops every node that neither writes to a cache nor leads to one of `results`. Inputs stay even if nothing reads
// them, because llama.cpp fills them regardless; those in `optional_inputs` it fills only if they are allocated.
void prune(ggml_cgraph * graph, const std::vector<ggml_tensor *> & results, const std::vector<ggml_tensor *> & optional_inputs);

}  // namespace sublet
