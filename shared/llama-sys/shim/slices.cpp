#include "slices.hpp"

#include <algorithm>

#include "ggml-impl.h"

namespace sublet {
namespace {

// A 1024 px picture of Qwen's keeps its products whole.
constexpr size_t MOST_BORROWED = 44 << 20;
// cuBLAS's largest tile.
constexpr int64_t TOKEN_STEP = 256;

// cuBLAS wants both inputs in the weights' 16-bit type, and writes f16 products as f16 first; quantised weights take a
// smaller copy of the input.
size_t borrowed_per_token(const ggml_tensor * node) {
    const ggml_tensor * weights = node->src[0], * input = node->src[1];
    if (weights->type == GGML_TYPE_F32) return input->type == GGML_TYPE_F32 ? 0 : input->ne[0] * sizeof(float);
    return ((input->type == weights->type ? 0 : input->ne[0]) + (weights->type == GGML_TYPE_BF16 ? 0 : node->ne[0])) * sizeof(ggml_fp16_t);
}

size_t most_borrowed(const ggml_tensor * node) {
    return ggml_is_matrix(node) ? std::max(MOST_BORROWED, borrowed_per_token(node) * TOKEN_STEP) : SIZE_MAX;
}

// The tokens in a slice, which are all of them if the node is to stay whole.
int64_t slice_of(const ggml_tensor * node) {
    const int64_t tokens = ggml_nrows(node);
    if (node->op != GGML_OP_MUL_MAT || borrowed_per_token(node) * tokens <= most_borrowed(node)) return tokens;
    const int64_t largest = most_borrowed(node) / borrowed_per_token(node) / TOKEN_STEP * TOKEN_STEP;
    const int64_t slices = (tokens + largest - 1) / largest;
    return GGML_PAD((tokens + slices - 1) / slices, TOKEN_STEP);
}

ggml_tensor rows_of(ggml_tensor matrix, int64_t first, int64_t most) {
    matrix.data = static_cast<char *>(matrix.data) + first * matrix.nb[1];
    matrix.ne[1] = std::min(most, matrix.ne[1] - first);
    matrix.nb[2] = matrix.nb[3] = matrix.ne[1] * matrix.nb[1];
    return matrix;
}

}  // namespace

size_t borrowed_for(const ggml_tensor * node) {
    if (node->op != GGML_OP_MUL_MAT) return 0;
    const size_t widened = ggml_is_quantized(node->src[0]->type) ? ggml_nelements(node->src[0]) * sizeof(ggml_fp16_t) : 0;
    return std::min<size_t>(borrowed_per_token(node) * ggml_nrows(node), most_borrowed(node)) + widened;
}

ggml_status compute_in_slices(ggml_backend_t backend, ggml_cgraph * graph, Compute compute) {
    ggml_status status = GGML_STATUS_SUCCESS;
    const auto launch = [&](ggml_cgraph part) {
        if (status == GGML_STATUS_SUCCESS && part.n_nodes) status = compute(backend, &part);
    };
    int start = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor * node = graph->nodes[i];
        const int64_t tokens = slice_of(node);
        if (tokens == ggml_nrows(node)) continue;
        launch(ggml_graph_view(graph, start, i));
        for (int64_t first = 0; first < node->ne[1]; first += tokens) {
            ggml_tensor input = rows_of(*node->src[1], first, tokens), slice = rows_of(*node, first, tokens), * only = &slice;
            slice.src[1] = &input;
            ggml_cgraph part = ggml_graph_view(graph, i, i + 1);
            part.nodes = &only;
            launch(part);
        }
        start = i + 1;
    }
    launch(start ? ggml_graph_view(graph, start, graph->n_nodes) : *graph);
    return status;
}

}  // namespace sublet
