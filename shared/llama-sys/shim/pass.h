// Runs one micro-batch through a context, in place of llama_decode.
//
// llama_decode remembers one graph, so a draft-and-verify loop, whose shapes alternate, would rebuild at every call and
// never replay a CUDA graph. A runner keeps a graph for each shape. They cost no VRAM: all their scratch is the arena.
#pragma once

#include "llama.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sublet_runner sublet_runner;

typedef struct sublet_row {
    llama_seq_id sequence;
    llama_token token;   // LLAMA_TOKEN_NULL if the row is an embedding
    llama_pos place[4];  // a token uses the first alone
    bool output;
} sublet_row;

typedef struct sublet_floats {
    const float * values;
    size_t count;
} sublet_floats;

typedef struct sublet_adapter {
    struct llama_adapter_lora * lora;
    float scale;
} sublet_adapter;

typedef struct sublet_pass {
    const sublet_row * rows;  // those of one sequence stand together
    uint32_t n_rows;
    const float * embeddings;  // one for every row if any row is an embedding, else null
    const sublet_floats * hidden;  // for an MTP head: the target's hidden state before each row, in parts
    uint32_t n_hidden;
    const sublet_adapter * adapters;  // the LoRA adapters that apply
    uint32_t n_adapters;
    uint32_t shortlist;        // how many blocks of logits to keep for each output, at least one
    bool want_hidden;          // return the hidden states that an MTP head reads
    bool want_embeddings;      // return each output's final state, and no logits
    bool bidirectional;
    bool repeats;  // this shape will come again, so keep its graph
} sublet_pass;

// Host copies, valid until the runner's next pass.
typedef struct sublet_outputs {
    // The vocabulary is cut into `n_blocks` blocks of `block_size` logits, the last one padded with zeros.
    uint32_t block_size, n_blocks, n_kept;
    const int32_t * order;  // [outputs][n_blocks]: the blocks by falling maximum
    const float * kept;     // [outputs][n_kept][block_size]: the logits of the first of them
    const float * states;   // [n_states][state_width]: hidden states or embeddings
    uint32_t n_states, state_width;
} sublet_outputs;

// The context must outlive the runner. `max_rows` bounds a pass.
sublet_runner * sublet_runner_new(struct llama_context * context, uint32_t max_rows);
void sublet_runner_free(sublet_runner * runner);

// Whether tokens and embeddings may share a pass.
bool sublet_runner_mixes(const sublet_runner * runner);

// Returns when the device is idle, whether it succeeds or not. After a failure the rows' sequences must be cleared.
bool sublet_runner_run(sublet_runner * runner, const sublet_pass * pass, sublet_outputs * outputs);

// All logits of one output of the last pass, valid until the next call. They are read from scratch, which nothing may
// have used since.
const float * sublet_runner_logits(sublet_runner * runner, uint32_t output);

#ifdef __cplusplus
}
#endif
