#include "executor.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <string>
#include <vector>

#include "error.hpp"
#include "ggml-backend-impl.h"
#include "ggml-impl.h"

namespace {

// The start of ggml_backend_cuda_context in ggml-cuda/common.cuh. ggml has no call that gives a backend's stream.
struct CudaContext {
    int device;
    std::string name;
    void * copy_event;
    void * first_stream_of_first_device;
};

std::atomic<sublet_compute> ours{nullptr};
sublet_compute stock = nullptr;
thread_local sublet::Execution * current = nullptr;

ggml_status compute(ggml_backend_t backend, ggml_cgraph * graph) {
    int start = 0;
    const auto launch_before = [&](int end) {
        ggml_cgraph part = ggml_graph_view(graph, start, end);
        start = end;
        return ours.load()(backend, &part);
    };
    // Only before a product: nodes that are fused must stay together, or results would depend on the upload's pace.
    for (int i = 0, product = 0; current && current->must_wait && i < graph->n_nodes; i++) {
        if (graph->nodes[i]->op == GGML_OP_MUL_MAT) product = i;
        if (!current->must_wait(graph->nodes[i])) continue;
        if (const ggml_status status = launch_before(product); status != GGML_STATUS_SUCCESS) return status;
        current->wait(graph->nodes[i]);
    }
    return launch_before(graph->n_nodes);
}

}  // namespace

sublet::Execution::Execution() {
    current = this;
}

sublet::Execution::~Execution() {
    current = nullptr;
}

bool sublet::has_executor(ggml_backend_t backend) {
    return ours && strcmp(ggml_backend_name(backend), "CUDA0") == 0;
}

void sublet_executor_register(sublet_compute compute) {
    ours = compute;
}

void sublet_executor_install(ggml_backend_t backend) {
    if (!sublet::has_executor(backend)) return;
    static std::once_flag once;
    std::call_once(once, [&] { stock = backend->iface.graph_compute; });
    // ggml makes the stream when it first needs it.
    ggml_backend_synchronize(backend);
    GGML_ASSERT(static_cast<CudaContext *>(backend->context)->name == "CUDA0" && sublet_executor_stream(backend) &&
                "the CUDA plug-in was built from another llama.cpp");
    backend->iface.graph_compute = compute;
}

// ggml would record a stretch that it sees twice unchanged, inside our recording, so each is headed by a node that does
// nothing and is never the same.
bool sublet_executor_launch(ggml_backend_t backend, ggml_cgraph * graph, int start, int end) {
    if (std::all_of(graph->nodes + start, graph->nodes + end, [](const ggml_tensor * node) { return ggml_op_is_empty(node->op); })) return true;
    return sublet::guard(false, [&] {
        static thread_local ggml_tensor header{};
        static thread_local std::vector<ggml_tensor *> nodes;
        header.ne[1]++;
        nodes.assign(1, &header);
        nodes.insert(nodes.end(), graph->nodes + start, graph->nodes + end);
        ggml_cgraph stretch = ggml_graph_view(graph, start, end);
        stretch.nodes = nodes.data();
        stretch.n_nodes = nodes.size();
        return stock(backend, &stretch) == GGML_STATUS_SUCCESS;
    });
}

void * sublet_executor_stream(ggml_backend_t backend) {
    return static_cast<CudaContext *>(backend->context)->first_stream_of_first_device;
}
