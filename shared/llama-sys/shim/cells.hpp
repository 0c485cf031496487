// How often a growing cache changes the shape of its graphs.
#pragma once

#include "llama-memory.h"

namespace sublet {

// Attention covers the cells in use, rounded up to 256 by default, and each such step has every graph rebuilt and
// recorded again. On a GPU a few more masked cells cost far less than that.
void attend_in_steps_of(llama_memory_i * memory, uint32_t cells);

}  // namespace sublet
