// Sublet's own CUDA kernels. Without them every graph runs as llama.cpp built it.
#pragma once

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

// Compiles `source` for the card with NVRTC and loads it. Call it once, with the card's primary context current and
// before any context or projector is made.
bool sublet_kernels_load(const char * source);

#ifdef __cplusplus
}
#endif
