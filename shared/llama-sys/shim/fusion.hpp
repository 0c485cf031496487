// Finds groups of nodes that our kernels do in fewer launches, and puts kernel nodes in their place. A group that is
// not exactly as expected is left to ggml.
#pragma once

#include <initializer_list>
#include <list>
#include <vector>

#include "kernels.hpp"

namespace sublet {

// The kernel nodes of one graph. It must outlive the graph.
class Fusion {
public:
    // Rewrites the graph for `backend`, which has our kernels. The nodes that this leaves unused are still to be pruned.
    void apply(ggml_context * context, ggml_cgraph * graph, ggml_backend_sched_t scheduler, ggml_backend_t backend);

    // Whether `tensor` is a weight or a cache, or a view of one, in the backend's own memory.
    bool is_resident(const ggml_tensor * tensor) const;
    // Makes `kernel` compute `node`, from `sources`.
    void replace(ggml_tensor * node, std::initializer_list<ggml_tensor *> sources, NodeKernel kernel);
    // A new node of `elements` floats.
    ggml_tensor * add(int64_t elements, std::initializer_list<ggml_tensor *> sources, NodeKernel kernel);

    // The graph's copies into caches.
    std::vector<ggml_tensor *> cache_writes;

private:
    ggml_context * context = nullptr;
    ggml_backend_sched_t scheduler = nullptr;
    ggml_backend_t backend = nullptr;
    std::list<NodeKernel> kernels;
};

// Each tries the group that ends in `node`, and says whether it has replaced it.
bool fuse_delta_net(Fusion & fusion, ggml_tensor * node);
bool fuse_routed_experts(Fusion & fusion, ggml_tensor * node);
bool fuse_shared_expert(Fusion & fusion, ggml_tensor * node);
bool fuse_small_product(Fusion & fusion, ggml_tensor * node);

// For matching. Each passes a null on, so that a chain of them needs one check.

inline ggml_tensor * as(ggml_tensor * node, ggml_op op) {
    return node && node->op == op ? node : nullptr;
}

inline ggml_tensor * source(const ggml_tensor * node, int index = 0) {
    return node ? node->src[index] : nullptr;
}

inline ggml_tensor * input_of(ggml_tensor * node, ggml_unary_op op) {
    return as(node, GGML_OP_UNARY) && ggml_get_unary_op(node) == op ? node->src[0] : nullptr;
}

inline ggml_tensor * unreshaped(ggml_tensor * node) {
    return as(node, GGML_OP_RESHAPE) ? unreshaped(node->src[0]) : node;
}

inline bool is_plain(const ggml_tensor * tensor, int64_t elements) {
    return tensor && tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor) && ggml_nelements(tensor) == elements;
}

inline float * floats(const ggml_tensor * tensor) {
    return static_cast<float *>(tensor->data);
}

}  // namespace sublet
