#include "executor.hpp"

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "ggml-impl.h"

namespace sublet {
namespace {

// The start of ggml_backend_cuda_context in ggml-cuda/common.cuh. ggml has no call that gives a backend's stream.
struct CudaContext {
    int device;
    std::string name;
    void * copy_event;
    cuda::Stream first_stream_of_first_device;
};

cuda::Stream stream_of(ggml_backend_t backend) {
    return static_cast<CudaContext *>(backend->context)->first_stream_of_first_device;
}

ggml_backend_i stock;
thread_local Execution * current = nullptr;

// For experts that it has no batched kernel for, ggml reads the routing back to the host in mid-graph.
bool can_be_recorded(const ggml_tensor * node) {
    return node->op != GGML_OP_MUL_MAT_ID || (ggml_is_quantized(node->src[0]->type) && (node->src[0]->type != GGML_TYPE_IQ1_M || node->ne[2] == 1));
}

// Has ggml launch some of a graph's nodes. It would record a stretch that it sees twice unchanged, inside our recording,
// so each is headed by a node that does nothing and is never the same.
void launch_stock(ggml_backend_t backend, ggml_cgraph * graph, int start, int end) {
    if (std::all_of(graph->nodes + start, graph->nodes + end, [](const ggml_tensor * node) { return ggml_op_is_empty(node->op); })) return;
    static thread_local ggml_tensor header{};
    static thread_local std::vector<ggml_tensor *> nodes;
    header.ne[1]++;
    nodes.assign(1, &header);
    nodes.insert(nodes.end(), graph->nodes + start, graph->nodes + end);
    ggml_cgraph stretch = ggml_graph_view(graph, start, end);
    stretch.nodes = nodes.data();
    stretch.n_nodes = nodes.size();
    if (stock.graph_compute(backend, &stretch) != GGML_STATUS_SUCCESS) throw std::runtime_error("the computation failed");
}

void launch_all(ggml_backend_t backend, ggml_cgraph * graph) {
    int start = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor * node = graph->nodes[i];
        const NodeKernel * kernel = node->op == GGML_OP_CUSTOM ? kernel_of(node) : substitute_for(node);
        const bool interrupted = current && current->must_wait && current->must_wait(node);
        if (!kernel && !interrupted) continue;
        launch_stock(backend, graph, start, i);
        if (interrupted) current->wait(node);
        if (kernel) (*kernel)(*node, stream_of(backend));
        start = kernel ? i + 1 : i;
    }
    launch_stock(backend, graph, start, graph->n_nodes);
}

void record(ggml_backend_t backend, ggml_cgraph * graph, cuda::GraphExec & exec) {
    const cuda::Driver & driver = cuda::driver();
    cuda::check(driver.begin_capture(stream_of(backend), cuda::CAPTURE_MODE_RELAXED), "record a graph");
    cuda::Graph recorded = nullptr;
    try {
        launch_all(backend, graph);
    } catch (...) {
        if (driver.end_capture(stream_of(backend), &recorded) == 0) driver.destroy_graph(recorded);
        throw;
    }
    cuda::check(driver.end_capture(stream_of(backend), &recorded), "record a graph");
    // Updating is far cheaper than instantiating, and works if only addresses and sizes have changed.
    cuda::UpdateResult outcome{};
    if (exec && driver.update(exec, recorded, &outcome) != 0) {
        driver.destroy_exec(exec);
        exec = nullptr;
    }
    const int status = exec ? 0 : driver.instantiate(&exec, recorded, 0);
    driver.destroy_graph(recorded);
    cuda::check(status, "instantiate a graph");
}

}  // namespace

struct Interposer {
    static void stop_queueing(Execution & execution) {
        if (execution.queueing_into) execution.queueing_into->iface.set_tensor = execution.stock_set_tensor;
        execution.queueing_into = nullptr;
    }

    static void set_tensor(ggml_backend_buffer_t, ggml_tensor * tensor, const void * data, size_t offset, size_t size) {
        cuda::check(cuda::driver().copy_to_device(static_cast<char *>(tensor->data) + offset, data, size, stream_of(current->queueing_on)), "copy an input");
    }

    static void synchronize(ggml_backend_t backend) {
        if (!current || !current->queueing_into) stock.synchronize(backend);
    }

    static ggml_status compute(ggml_backend_t backend, ggml_cgraph * graph) {
        if (current) stop_queueing(*current);
        if (!current || !current->recordings || graph->n_nodes == 0) {
            launch_all(backend, graph);
            return GGML_STATUS_SUCCESS;
        }
        Recordings::Recording & recording = current->recordings->of(*graph);
        if (recording.version != graph->uid) {
            // The first run is not recorded: it lets ggml make its handles and grow its pool, and may be the only one.
            recording.is_current = false;
            recording.version = std::all_of(graph->nodes, graph->nodes + graph->n_nodes, can_be_recorded) ? graph->uid : 0;
            launch_all(backend, graph);
            return GGML_STATUS_SUCCESS;
        }
        if (!recording.is_current) record(backend, graph, recording.exec);
        recording.is_current = true;
        cuda::check(cuda::driver().replay(recording.exec, stream_of(backend)), "replay a graph");
        return GGML_STATUS_SUCCESS;
    }
};

Recordings::Recording::~Recording() {
    if (exec) cuda::driver().destroy_exec(exec);
}

Recordings::Recording & Recordings::of(const ggml_cgraph & graph) {
    for (Recording & recording : all) {
        if (recording.first_node == graph.nodes[0]) return recording;
    }
    all.emplace_back().first_node = graph.nodes[0];
    return all.back();
}

Execution::Execution() {
    current = this;
}

Execution::~Execution() {
    Interposer::stop_queueing(*this);
    current = nullptr;
}

void Execution::queue_inputs(ggml_backend_t backend, ggml_backend_buffer_t buffer) {
    queueing_on = backend;
    queueing_into = buffer;
    stock_set_tensor = buffer->iface.set_tensor;
    buffer->iface.set_tensor = Interposer::set_tensor;
}

void install_executor(ggml_backend_t backend) {
    if (!has_kernels(backend)) return;
    static std::once_flag once;
    std::call_once(once, [&] { stock = backend->iface; });
    // ggml makes the stream when it first needs it.
    ggml_backend_synchronize(backend);
    GGML_ASSERT(static_cast<CudaContext *>(backend->context)->name == "CUDA0" && stream_of(backend) &&
                "the CUDA plug-in was built from another llama.cpp");
    backend->iface.graph_compute = Interposer::compute;
    backend->iface.synchronize = Interposer::synchronize;
}

}  // namespace sublet
