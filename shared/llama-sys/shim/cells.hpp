// The cells of the key and value caches, where llama.cpp's handling of them is slow for a large cache.
#pragma once

#include "llama-memory.h"

namespace sublet {

// Attention covers the cells in use, rounded up to 256 by default, and each such step has every graph rebuilt and
// recorded again. On a GPU a few more masked cells cost far less than that.
void attend_in_steps_of(llama_memory_i * memory, uint32_t cells);

// As llama_memory_seq_rm from `position` on. That visits every cell, used or not, which at 262,144 cells takes a tenth
// of a round.
bool cut(llama_memory_i * memory, llama_seq_id sequence, llama_pos position);

}  // namespace sublet
