// Models and contexts: the calls that may throw, and the sizes that llama.cpp reports only to C++.
#pragma once

#include "llama.h"

#ifdef __cplusplus
extern "C" {
#endif

// Macros of llama.h that the generated bindings lack.
static const llama_token SUBLET_NO_TOKEN = LLAMA_TOKEN_NULL;
static const llama_state_seq_flags SUBLET_STATE_WHOLE = LLAMA_STATE_SEQ_FLAGS_NONE;
static const llama_state_seq_flags SUBLET_STATE_PARTIAL = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;

typedef struct sublet_memory_use {
    size_t weights, cache, scratch;
} sublet_memory_use;

struct llama_model * sublet_model_load(const char * path, struct llama_model_params params);

// Whether the file holds the weights of an MTP head. Conversions often drop them and keep the key that counts them.
bool sublet_model_has_mtp_head(const struct llama_model * model);

// Whether any layer computes on the CPU.
bool sublet_model_computes_on_host(const struct llama_model * model);

// Reserves scratch for a pass with all of the model's LoRA adapters.
bool sublet_context_reserve_for_adapters(struct llama_context * context);

// Forgets a sequence from `position` on. Fails if there is no such sequence, or a recurrent state cannot go back there.
bool sublet_context_cut(struct llama_context * context, llama_seq_id sequence, llama_pos position);

// What a context and its model take on `device`, or would take if the model was loaded with `no_alloc`.
bool sublet_context_memory(const struct llama_context * context, ggml_backend_dev_t device, sublet_memory_use * use);

#ifdef __cplusplus
}
#endif
