// Launches the kernels that kernels.h has loaded.
#pragma once

#include <cstdint>
#include <functional>

#include "driver.hpp"
#include "ggml-backend.h"

namespace sublet {

#include "../kernels/arguments.h"

// Whether `backend` is a CUDA backend and the kernels are loaded.
bool has_kernels(ggml_backend_t backend);

struct Grid {
    int64_t x, y = 1, z = 1;
};

// `arguments` is the kernel's struct of arguments.h.
void launch_kernel(cuda::Stream stream, const char * name, Grid grid, int threads, const void * arguments);

template <typename Arguments>
void launch(cuda::Stream stream, const char * name, Grid grid, int threads, const Arguments & arguments) {
    launch_kernel(stream, name, grid, threads, &arguments);
}

constexpr int64_t blocks_for(int64_t items, int64_t per_block) {
    return (items + per_block - 1) / per_block;
}

// Computes a node. It gets the node, since the scheduler may put copies in place of its sources.
using NodeKernel = std::function<void(const ggml_tensor & node, cuda::Stream stream)>;

// Makes `kernel`, which must outlive the graph, compute `node`.
void assign_kernel(ggml_tensor * node, const NodeKernel * kernel);

// The kernel that computes `node`, or null if ggml does.
const NodeKernel * kernel_of(const ggml_tensor * node);

// A kernel that computes one of ggml's own nodes faster, or null.
const NodeKernel * substitute_for(const ggml_tensor * node);

}  // namespace sublet
