// Models and contexts: the calls that may throw, and those that llama.cpp offers only to C++.
#pragma once

#include "llama.h"

#ifdef __cplusplus
extern "C" {
#endif

// Macros of llama.h that the generated bindings lack.
static const llama_state_seq_flags SUBLET_STATE_WHOLE = LLAMA_STATE_SEQ_FLAGS_NONE;
static const llama_state_seq_flags SUBLET_STATE_PARTIAL = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;

typedef struct sublet_memory_use {
    size_t weights, cache, scratch;
} sublet_memory_use;

struct llama_model * sublet_model_load(const char * path, struct llama_model_params params);

// Whether the file holds the weights of an MTP head. Conversions often drop them and keep the key that counts them.
bool sublet_model_has_mtp_head(const struct llama_model * model);

// Whether tokens and embeddings may share a batch.
bool sublet_model_mixes_rows(const struct llama_model * model);

// Reserves scratch for a pass with all of the model's LoRA adapters.
bool sublet_context_reserve_for_adapters(struct llama_context * context);

// Makes passes give the hidden states that an MTP head reads: those of their outputs, or of all rows.
void sublet_context_want_hidden(struct llama_context * context, bool wanted, bool only_outputs);

// Those of the last pass, row after row.
const float * sublet_context_hidden(struct llama_context * context);

// Starts a batch, and `llama_synchronize` waits for it. After a failure the device is idle.
bool sublet_context_run(struct llama_context * context, struct llama_batch_ext * batch);

// What a context and its model take on `device`, or would take if the model was loaded with `no_alloc`.
bool sublet_context_memory(const struct llama_context * context, ggml_backend_dev_t device, sublet_memory_use * use);

#ifdef __cplusplus
}
#endif
