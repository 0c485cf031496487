// Reaches the ggml backends that mtmd makes for itself and does not show.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "ggml-backend.h"

namespace sublet {

class ProjectorBackends {
public:
    // Runs `load`, and notes the backends that it starts on `device` and on the CPU.
    void collect(ggml_backend_dev_t device, const std::function<void()> & load);

    // Runs `encode` with graphs built and allocated, but not computed. Returns what CUDA's pool of temporary buffers
    // would have to hold for them.
    size_t rehearse(const std::function<void()> & encode);

    // Waits until they are idle.
    void synchronize();

    // Whether the rehearsed graph ran wholly under our executor, so that nothing else reads the weights.
    bool runs_in_one_stretch() const;

private:
    std::vector<ggml_backend_t> backends;
    int stretches = 0;
};

}  // namespace sublet
