// Copies a sequence's cache to the host and back. Replies that ran together lie interleaved in the cache, a few cells
// each, and llama.cpp's own calls would make a copy and wait for it for each such run, in each layer.
#pragma once

#include "llama.h"

#ifdef __cplusplus
extern "C" {
#endif

// The size from llama_state_seq_get_size_ext is enough. The device must be idle.
bool sublet_snapshot_take(struct llama_context * context, llama_seq_id sequence, llama_state_seq_flags flags, uint8_t * to, size_t size);
bool sublet_snapshot_restore(struct llama_context * context, llama_seq_id sequence, llama_state_seq_flags flags, const uint8_t * from, size_t size);

#ifdef __cplusplus
}
#endif
