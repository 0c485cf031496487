// Stands between ggml's scheduler and its CUDA backend, to run our kernels among ggml's and replay both as CUDA graphs.
#pragma once

#include <functional>
#include <list>

#include "ggml-backend-impl.h"
#include "kernels.hpp"

namespace sublet {

// The CUDA graphs of one ggml graph: one for each stretch that the scheduler gives to the GPU.
class Recordings {
public:
    struct Recording {
        ~Recording();
        const ggml_tensor * first_node = nullptr;
        uint64_t version = 0;
        bool is_current = false;
        cuda::GraphExec exec = nullptr;
    };

    Recording & of(const ggml_cgraph & graph);

private:
    std::list<Recording> all;
};

// What the calling thread's next computations do beyond the usual, for as long as this lives.
class Execution {
public:
    Execution();
    ~Execution();
    Execution(const Execution &) = delete;

    // Lets the graph's inputs be copied to `buffer` without a wait after each. They must stay as they are until the
    // backend is synchronized, and the graph must have only one stretch on the GPU.
    void queue_inputs(ggml_backend_t backend, ggml_backend_buffer_t buffer);

    // Where to keep CUDA graphs, if the same graph will be computed again.
    Recordings * recordings = nullptr;
    // Says whether a node cannot be launched yet. If so, those before it are launched, and then `wait` is called.
    std::function<bool(const ggml_tensor * node)> must_wait;
    std::function<void(const ggml_tensor * node)> wait;

private:
    friend struct Interposer;
    ggml_backend_t queueing_on = nullptr;
    ggml_backend_buffer_t queueing_into = nullptr;
    decltype(ggml_backend_buffer_i::set_tensor) stock_set_tensor = nullptr;
};

// Takes over the computations of `backend`, if it has our kernels.
void install_executor(ggml_backend_t backend);

}  // namespace sublet
