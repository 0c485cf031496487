#include "lane.hpp"

#include <cstring>
#include <stdexcept>
#include <tuple>

#include "context.h"
#include "ggml-impl.h"
#include "llama-model.h"
#include "mask.hpp"

namespace sublet {

// Room for the nodes that are added to llama.cpp's graph.
static constexpr uint32_t SPARE_NODES = 1024;

bool Shape::operator==(const Shape & other) const {
    return std::tie(rows, sequences, outputs, shortlist, hidden, embeddings, adapters) ==
           std::tie(other.rows, other.sequences, other.outputs, other.shortlist, other.hidden, other.embeddings, other.adapters);
}

// llama.cpp allows for the whole model's tensors, and clearing room for that many nodes makes a head's lane slow to make.
static uint32_t node_budget(const llama_context & context, uint32_t rows) {
    const bool is_head = context.get_cparams().ctx_type == LLAMA_CONTEXT_TYPE_MTP;
    return (is_head ? 1024 * context.get_model().hparams.n_layer_nextn : context.graph_max_nodes(rows)) + SPARE_NODES;
}

HostScratch::HostScratch(ggml_backend_buffer_type_t pinned) : pinned(pinned), type(*pinned) {
    type.context = this;
    type.iface.alloc_buffer = [](ggml_backend_buffer_type_t type, size_t size) -> ggml_backend_buffer_t {
        auto & self = *static_cast<HostScratch *>(type->context);
        if (self.blocks.empty() || ggml_backend_buffer_get_size(self.blocks.back().get()) < size) {
            ggml_backend_buffer_ptr block(ggml_backend_buft_alloc_buffer(self.pinned, 2 * size + (2 << 20)));
            if (!block) return nullptr;
            self.blocks.push_back(std::move(block));
        }
        ggml_backend_buffer_t block = self.blocks.back().get();
        return ggml_backend_cpu_buffer_from_ptr(ggml_backend_buffer_get_base(block), ggml_backend_buffer_get_size(block));
    };
}

Lane::Lane(llama_context & context, HostScratch * host_scratch, uint32_t max_rows) :
    scheduler(context.get_sched()), context(context), model(context.get_model()), host_scratch(host_scratch), result(node_budget(context, max_rows)) {}

Lane::Lane(llama_context & context, HostScratch * host_scratch, const Shape & shape) : Lane(context, host_scratch, shape.rows) {
    this->shape = shape;
    take_own_scheduler();
}

void Lane::take_own_scheduler() {
    own_scheduler.reset();
    scheduler = context.get_sched();
    std::vector<ggml_backend_t> backends;
    std::vector<ggml_backend_buffer_type_t> types;
    for (int i = 0; i < ggml_backend_sched_get_n_backends(scheduler); i++) {
        backends.push_back(ggml_backend_sched_get_backend(scheduler, i));
        types.push_back(ggml_backend_sched_get_buffer_type(scheduler, backends.back()));
    }
    if (host_scratch) {
        types.back() = &host_scratch->type;
    }
    own_scheduler.reset(ggml_backend_sched_new(backends.data(), types.data(), backends.size(), result.get_max_nodes(), false,
                                               context.get_cparams().op_offload));
    scheduler = own_scheduler.get();
}

// Left alone, the scheduler would run a layer's first norm wherever the layer before it ran.
void Lane::place(ggml_tensor * tensor, const char * name, int layer) const {
    if (layer < 0) {
        ggml_set_name(tensor, name);
        return;
    }
    ggml_format_name(tensor, "%s-%d", name, layer);
    const bool layers_may_move = shape.rows >= 32 && model.n_gpu_layers() <= model.hparams.n_layer_all;
    if (layers_may_move || (strcmp(name, "norm") != 0 && strcmp(name, "l_last") != 0)) {
        return;
    }
    for (int i = 0; i < ggml_backend_sched_get_n_backends(scheduler); i++) {
        ggml_backend_t backend = ggml_backend_sched_get_backend(scheduler, i);
        if (ggml_backend_get_device(backend) == model.dev_layer(layer) && ggml_backend_supports_op(backend, tensor)) {
            ggml_backend_sched_set_tensor_backend(scheduler, tensor, backend);
        }
    }
}

// Keeps what the pass asked for. An MTP head that reads a prompt, for one, needs its keys and values and nothing else.
void Lane::trim(ggml_cgraph * graph) {
    shortlist = {};
    logits = shape.outputs > 0 && !shape.embeddings ? result.get_logits() : nullptr;
    // The context never pools, so the pooled states are those of each row, after any last dense layers.
    states = shape.embeddings ? result.get_embd_pooled() : shape.hidden ? result.get_h_nextn() : nullptr;
    if ((shape.embeddings || shape.hidden) && !states) {
        throw std::runtime_error("the model's graph does not give its hidden states");
    }
    if (shape.outputs > 0 && !shape.embeddings && !logits) {
        throw std::runtime_error("the model's graph gives no logits");
    }
    std::vector<ggml_tensor *> results, masks;
    if (logits) {
        shortlist = add_shortlist(result.get_ctx(), graph, logits, shape.shortlist);
        results.push_back(shortlist.kept);
    }
    if (states) {
        ggml_build_forward_expand(graph, states);
        results.push_back(states);
    }
    for (const auto & input : result.inputs) {
        if (auto * attention = dynamic_cast<llm_graph_input_attn_kv *>(input.get())) {
            masks.push_back(attention->self_kq_mask);
        }
    }
    // The fused kernels know the model's own products only.
    if (ggml_backend_t device = ggml_backend_sched_get_backend(scheduler, 0); has_kernels(device) && shape.adapters.empty()) {
        fusion.apply(result.get_ctx(), graph, scheduler, device);
    }
    spread_lookups(graph);
    prune(graph, results, masks);
    // ggml lays a graph out like the last if it has as many nodes and leaves, and looks at nothing but the sizes of what
    // the nodes read. A pruned graph may be wired otherwise, and has inputs that are filled but not read.
    if (graph->n_leafs == last_leaf_count) {
        ggml_tensor * marker = ggml_new_tensor_1d(result.get_ctx(), GGML_TYPE_I32, 1);
        ggml_set_input(marker);
        ggml_build_forward_order(graph, marker);
    }
    last_leaf_count = graph->n_leafs;
}

void Lane::prepare(llm_graph_params & params, const Shape & wanted) {
    params.sched = scheduler;
    params.res = &result;
    params.cb = [this](const llama_ubatch &, ggml_tensor * tensor, const char * name, int layer) { place(tensor, name, layer); };
    if (built && shape == wanted && result.can_reuse(params)) {
        return;
    }
    built = false;
    shape = wanted;
    result.reset();
    ggml_backend_sched_reset(scheduler);
    ggml_cgraph * graph = model.build_graph(params);
    trim(graph);
    if (!ggml_backend_sched_alloc_graph(scheduler, graph)) {
        // A scheduler that failed to allocate believes that it has the buffers.
        take_own_scheduler();
        throw std::runtime_error("the graph's scratch does not fit the arena");
    }
    built = true;
}

static void fill_hidden(ggml_tensor * states, const sublet_pass & pass) {
    size_t filled = 0;
    for (const sublet_floats * part = pass.hidden; part != pass.hidden + pass.n_hidden; part++) {
        const size_t size = part->count * sizeof(float);
        if (filled + size > ggml_nbytes(states)) {
            throw std::runtime_error("the hidden states are wider than the MTP head takes them");
        }
        ggml_backend_tensor_set(states, part->values, filled, size);
        filled += size;
    }
}

// A llama.cpp batch has one array of floats, so it cannot carry a picture's rows and the hidden states too. Says whether
// `input` is the one that a head takes its rows by.
static bool fill_head_input(llm_graph_input_i * input, const llama_ubatch & ubatch, const sublet_pass & pass) {
    if (const auto * head = dynamic_cast<llm_graph_input_embd_h *>(input)) {
        ggml_tensor * rows = ubatch.token ? head->tokens : head->embd;
        ggml_backend_tensor_set(rows, ubatch.token ? static_cast<const void *>(ubatch.token) : ubatch.embd, 0, ggml_nbytes(rows));
        fill_hidden(head->h, pass);
        return true;
    }
    // Other heads take the hidden states in place of embeddings. They see a picture's rows as the first token.
    if (const auto * head = dynamic_cast<llm_graph_input_embd *>(input)) {
        const std::vector<llama_token> first(ubatch.n_tokens);
        ggml_backend_tensor_set(head->tokens, ubatch.token ? ubatch.token : first.data(), 0, ggml_nbytes(head->tokens));
        fill_hidden(head->embd, pass);
        return true;
    }
    return false;
}

void Lane::start(const llama_ubatch & ubatch, const sublet_pass & pass) {
    bool hidden_taken = pass.n_hidden == 0;
    for (const auto & input : result.inputs) {
        if (!hidden_taken && fill_head_input(input.get(), ubatch, pass)) {
            hidden_taken = true;
        } else {
            fill_input(*input, context, ubatch);
        }
    }
    if (!hidden_taken) {
        throw std::runtime_error("the model's MTP head takes its hidden states in an unknown way");
    }
    Execution execution;
    execution.recordings = pass.repeats ? &recordings : nullptr;
    ggml_backend_t device = ggml_backend_sched_get_backend(scheduler, 0);
    // With no layer on the host, the host's only stretch is the look-up of the tokens, which comes first.
    const ggml_tensor * in_scratch = shortlist.kept ? shortlist.kept : states;
    if (has_kernels(device) && in_scratch && !sublet_model_computes_on_host(&model) && ggml_backend_sched_get_n_splits(scheduler) <= 2) {
        execution.queue_inputs(device, in_scratch->buffer);
    }
    if (ggml_backend_sched_graph_compute_async(scheduler, result.get_gf()) != GGML_STATUS_SUCCESS) {
        throw std::runtime_error("the computation failed");
    }
}

}  // namespace sublet
