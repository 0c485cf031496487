#include "graph.hpp"

#include <algorithm>

#include "ggml-backend.h"
#include "ggml-impl.h"

namespace sublet {

// CUDA sorts up to this many values in one small kernel.
static constexpr int64_t MAX_BLOCKS = 1024;

static constexpr int64_t MANY_TOKENS = 128;

// The k best logits lie in the k blocks with the highest maxima, and sorting those maxima is cheap.
Shortlist add_shortlist(ggml_context * context, ggml_cgraph * graph, ggml_tensor * logits, int64_t blocks_to_keep) {
    const int64_t vocabulary = logits->ne[0], outputs = logits->ne[1];
    int64_t size = 1;
    while (size * MAX_BLOCKS < vocabulary) {
        size *= 2;
    }
    const int64_t blocks = (vocabulary + size - 1) / size;
    if (blocks * size != vocabulary) {
        logits = ggml_pad(context, logits, blocks * size - vocabulary, 0, 0, 0);
    }
    Shortlist list;
    list.order = ggml_argsort(context, ggml_pool_1d(context, logits, GGML_OP_POOL_MAX, size, size, 0), GGML_SORT_ORDER_DESC);
    ggml_tensor * best = ggml_view_2d(context, list.order, std::min(blocks, blocks_to_keep), outputs, list.order->nb[1], 0);
    list.kept = ggml_get_rows(context, ggml_reshape_3d(context, logits, size, blocks, outputs), best);
    ggml_set_output(list.order);
    ggml_set_output(list.kept);
    ggml_build_forward_expand(graph, list.kept);
    return list;
}

static void look_up(ggml_tensor * rows, int thread, int threads, void *) {
    const ggml_tensor * table = rows->src[0];
    const auto * tokens = static_cast<const int32_t *>(rows->src[1]->data);
    for (int64_t i = rows->ne[1] * thread / threads; i < rows->ne[1] * (thread + 1) / threads; i++) {
        auto * row = reinterpret_cast<float *>(static_cast<char *>(rows->data) + i * rows->nb[1]);
        ggml_get_type_traits(table->type)->to_float(static_cast<const char *>(table->data) + tokens[i] * table->nb[1], row, rows->ne[0]);
    }
}

void spread_lookups(ggml_cgraph * graph) {
    for (ggml_tensor ** at = graph->nodes; at != graph->nodes + graph->n_nodes; at++) {
        ggml_tensor * node = *at;
        if (node->op != GGML_OP_GET_ROWS || node->ne[1] < MANY_TOKENS || !ggml_is_matrix(node)) continue;
        const ggml_tensor * table = node->src[0];
        if (table->buffer && ggml_backend_buffer_is_host(table->buffer) && ggml_get_type_traits(table->type)->to_float &&
            (node->src[1]->flags & GGML_TENSOR_FLAG_INPUT)) {
            const ggml_custom_op_params params{look_up, GGML_N_TASKS_MAX, nullptr};
            node->op = GGML_OP_CUSTOM;
            ggml_set_op_params(node, &params, sizeof(params));
        }
    }
}

// Whether a node's result lands in memory that it does not own: a cache, or another node's result.
static bool writes_in_place(const ggml_tensor * node) {
    return node->view_src && !ggml_op_is_empty(node->op) && !ggml_is_empty(node);
}

void prune(ggml_cgraph * graph, const std::vector<ggml_tensor *> & results, const std::vector<ggml_tensor *> & optional_inputs) {
    const ggml_hash_set & known = graph->visited_hash_set;
    std::vector<bool> needed(known.size);
    const auto flag = [&](const ggml_tensor * tensor) { return needed[ggml_hash_find(&known, tensor)]; };
    for (ggml_tensor * result : results) {
        flag(result) = true;
    }
    std::vector<ggml_tensor *> kept;
    for (int i = graph->n_nodes - 1; i >= 0; i--) {
        ggml_tensor * node = graph->nodes[i];
        const bool selected = node->flags & GGML_TENSOR_FLAG_COMPUTE;
        if (flag(node) || (selected && writes_in_place(node) && (node->view_src->buffer || flag(node->view_src)))) {
            kept.push_back(node);
            for (ggml_tensor * source : node->src) {
                if (source) {
                    flag(source) = true;
                }
            }
            if (node->view_src) {
                flag(node->view_src) = true;
            }
        }
    }
    for (int i = 0; i < graph->n_leafs; i++) {
        ggml_tensor * leaf = graph->leafs[i];
        const bool optional = std::find(optional_inputs.begin(), optional_inputs.end(), leaf) != optional_inputs.end();
        if ((leaf->flags & GGML_TENSOR_FLAG_INPUT) && !optional) {
            kept.push_back(leaf);
        }
    }
    ggml_graph_clear(graph);
    std::for_each(kept.rbegin(), kept.rend(), [&](ggml_tensor * tensor) { ggml_build_forward_order(graph, tensor); });
}

}  // namespace sublet
