// Lets a computation on the GPU begin before all its weights are there.
#pragma once

#include <functional>

#include "executor.h"

namespace sublet {

// Holds back nodes of the calling thread's next computations, for as long as this lives.
class Execution {
public:
    Execution();
    ~Execution();
    Execution(const Execution &) = delete;

    // Says whether a node cannot be launched yet. If so, those before the last product up to it are launched, and then
    // `wait` is called.
    std::function<bool(const ggml_tensor * node)> must_wait;
    std::function<void(const ggml_tensor * node)> wait;
};

// Whether `backend` would be, or has been, installed.
bool has_executor(ggml_backend_t backend);

}  // namespace sublet
