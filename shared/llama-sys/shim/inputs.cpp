#include "inputs.hpp"

#include <vector>

#include "ggml-backend-impl.h"

namespace {

// CUDA takes up to so many bytes of pageable memory along with the call, and does not wait.
constexpr size_t MOST_BYTES = 64 << 10;

struct Input {
    ggml_tensor * tensor;
    size_t offset;
    std::vector<char> bytes;
};

thread_local ggml_backend_t queueing = nullptr;
thread_local ggml_status (*stock)(ggml_backend_t, ggml_cgraph *) = nullptr;
thread_local std::vector<Input> inputs;

ggml_status compute(ggml_backend_t backend, ggml_cgraph * graph) {
    for (const Input & input : inputs) ggml_backend_tensor_set_async(backend, input.tensor, input.bytes.data(), input.offset, input.bytes.size());
    inputs.clear();
    return stock(backend, graph);
}

}  // namespace

sublet::QueuedInputs::QueuedInputs(ggml_backend_t backend) {
    if (!backend->iface.set_tensor_async) return;
    queueing = backend, stock = backend->iface.graph_compute;
    backend->iface.graph_compute = compute;
}

sublet::QueuedInputs::~QueuedInputs() {
    if (queueing) queueing->iface.graph_compute = stock;
    queueing = nullptr;
    inputs.clear();
}

bool sublet::queue_input(ggml_tensor * tensor, const void * data, size_t offset, size_t size) {
    if (!queueing || size > MOST_BYTES) return false;
    const char * first = static_cast<const char *>(data);
    inputs.push_back({tensor, offset, {first, first + size}});
    return true;
}
