// A lane holds one built and allocated graph, and rebuilds it only when a pass no longer fits it.
#pragma once

#include "executor.hpp"
#include "fusion.hpp"
#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "graph.hpp"
#include "llama-context.h"
#include "llama-graph.h"
#include "pass.h"

namespace sublet {

// What tells one pass's graph from another's, beyond what llama.cpp compares.
struct Shape {
    uint32_t rows, sequences, outputs, shortlist;
    bool hidden, embeddings;
    llama_adapter_loras adapters;

    bool operator==(const Shape & other) const;
};

// Pinned memory for the inputs of lanes on a GPU. They share it as they share the arena, since pinning is slow.
struct HostScratch {
    explicit HostScratch(ggml_backend_buffer_type_t pinned);
    HostScratch(const HostScratch &) = delete;

    ggml_backend_buffer_type_t pinned;
    ggml_backend_buffer_type type;
    // Each is at least twice the one before, which lanes may still point into.
    std::vector<ggml_backend_buffer_ptr> blocks;
};

class Lane {
public:
    // A lane for any pass. It uses the context's own scheduler, whose buffers are reserved for the largest.
    Lane(llama_context & context, HostScratch * host_scratch, uint32_t max_rows);
    // A lane for one small shape, with a scheduler of its own.
    Lane(llama_context & context, HostScratch * host_scratch, const Shape & shape);

    // Makes the graph fit `params`, whose `sched`, `res` and `cb` are filled in here.
    void prepare(llm_graph_params & params, const Shape & shape);
    // Fills the inputs and starts the computation.
    void start(const llama_ubatch & ubatch, const sublet_pass & pass);

    Shape shape{};
    ggml_backend_sched_t scheduler;
    Shortlist shortlist;
    ggml_tensor * logits = nullptr;
    ggml_tensor * states = nullptr;

private:
    void take_own_scheduler();
    void place(ggml_tensor * tensor, const char * name, int layer) const;
    void trim(ggml_cgraph * graph);

    const llama_context & context;
    const llama_model & model;
    HostScratch * host_scratch;  // null without a GPU
    ggml_backend_sched_ptr own_scheduler;
    llm_graph_result result;
    Fusion fusion;
    Recordings recordings;
    int last_leaf_count = 0;
    bool built = false;
};

}  // namespace sublet
