#include "fusion.hpp"

#include <algorithm>

#include "ggml-impl.h"

namespace sublet {

static constexpr int THREADS = 256, WARPS = THREADS / 32;

bool Fusion::is_resident(const ggml_tensor * tensor) const {
    const ggml_backend_buffer_t buffer = !tensor ? nullptr : tensor->view_src ? tensor->view_src->buffer : tensor->buffer;
    return buffer && ggml_backend_buffer_get_type(buffer) == ggml_backend_get_default_buffer_type(backend);
}

void Fusion::replace(ggml_tensor * node, std::initializer_list<ggml_tensor *> sources, NodeKernel kernel) {
    std::fill(std::copy(sources.begin(), sources.end(), node->src), std::end(node->src), nullptr);
    node->flags |= GGML_TENSOR_FLAG_COMPUTE;
    assign_kernel(node, &kernels.emplace_back(std::move(kernel)));
    ggml_backend_sched_set_tensor_backend(scheduler, node, backend);
}

ggml_tensor * Fusion::add(int64_t elements, std::initializer_list<ggml_tensor *> sources, NodeKernel kernel) {
    ggml_tensor * node = ggml_new_tensor_1d(context, GGML_TYPE_F32, elements);
    replace(node, sources, std::move(kernel));
    return node;
}

// The sort and the pooling that graph.cpp has added, if the logits are made on the device.
static bool fuse_shortlist(Fusion & fusion, ggml_tensor * node) {
    ggml_tensor * maxima = as(source(as(node, GGML_OP_ARGSORT)), GGML_OP_POOL_1D);
    ggml_tensor * logits = source(maxima);
    if (!logits || !is_plain(logits, ggml_nelements(logits))) return false;
    const ggml_tensor * head = logits;
    while (head && head->op != GGML_OP_MUL_MAT) head = head->src[0];
    if (!fusion.is_resident(source(head))) return false;
    fusion.replace(maxima, {logits}, [](const ggml_tensor & node, cuda::Stream stream) {
        const int blocks = ggml_nelements(&node), size = node.src[0]->ne[0] / node.ne[0];
        launch(stream, "block_maxima", {blocks_for(blocks, WARPS)}, THREADS, BlockMaxima{floats(node.src[0]), floats(&node), size, blocks});
    });
    fusion.replace(node, {maxima}, [](const ggml_tensor & node, cuda::Stream stream) {
        const Ranking arguments{floats(node.src[0]), static_cast<int *>(node.data), int(node.ne[0])};
        launch(stream, "ranking", {blocks_for(node.ne[0], WARPS), node.ne[1]}, THREADS, arguments);
    });
    return true;
}

void Fusion::apply(ggml_context * context, ggml_cgraph * graph, ggml_backend_sched_t scheduler, ggml_backend_t backend) {
    this->context = context;
    this->scheduler = scheduler;
    this->backend = backend;
    kernels.clear();
    cache_writes.clear();
    std::vector<ggml_tensor *> tensors(graph->leafs, graph->leafs + graph->n_leafs);
    tensors.insert(tensors.end(), graph->nodes, graph->nodes + graph->n_nodes);
    std::copy_if(tensors.begin(), tensors.end(), std::back_inserter(cache_writes),
                 [&](const ggml_tensor * node) { return node->op == GGML_OP_CPY && is_resident(node); });
    // From the end, so that a large group is found before a part of it is.
    std::for_each(tensors.rbegin(), tensors.rend(), [&](ggml_tensor * node) {
        if (!(node->flags & GGML_TENSOR_FLAG_COMPUTE) || node->view_src || ggml_is_empty(node)) return;
        for (const auto fuse : {fuse_delta_net, fuse_routed_experts, fuse_shared_expert, fuse_small_product, fuse_shortlist}) {
            if (fuse(*this, node)) return;
        }
    });
    // Adding the nodes anew brings the new ones in, each just before the node that reads it.
    ggml_graph_clear(graph);
    for (ggml_tensor * tensor : tensors) ggml_build_forward_order(graph, tensor);
}

}  // namespace sublet
