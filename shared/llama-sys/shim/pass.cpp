#include "pass.h"

#include <algorithm>
#include <list>
#include <stdexcept>

#include "cells.hpp"
#include "context.h"
#include "error.hpp"
#include "lane.hpp"
#include "llama-batch.h"
#include "llama-memory.h"
#include "llama-model.h"

using sublet::Lane;
using sublet::Shape;

namespace {

// An MTP head sees one shape for each count of rows to catch up on, which several slots multiply.
constexpr size_t MAX_LANES = 32;

constexpr uint32_t GPU_CELL_STEP = 1024;

// Up to this many rows, waking threads to look up their embeddings takes longer than the look-up.
constexpr uint32_t ROWS_FOR_ONE_THREAD = 64;

// Host memory that results are copied to; pinned if there is a GPU.
class Landing {
public:
    explicit Landing(ggml_backend_buffer_type_t type) : type(type) {}

    void * copy(ggml_backend_sched_t scheduler, ggml_tensor * tensor, size_t offset, size_t size) {
        if (!buffer || ggml_backend_buffer_get_size(buffer.get()) < size) {
            buffer.reset(ggml_backend_buft_alloc_buffer(type, std::max<size_t>(2 * size, 1 << 20)));
            if (!buffer) {
                throw std::runtime_error("no host memory for the results");
            }
        }
        void * destination = ggml_backend_buffer_get_base(buffer.get());
        ggml_backend_tensor_get_async(ggml_backend_sched_get_tensor_backend(scheduler, tensor), tensor, destination, offset, size);
        return destination;
    }

    void * copy(ggml_backend_sched_t scheduler, ggml_tensor * tensor) { return copy(scheduler, tensor, 0, ggml_nbytes(tensor)); }

private:
    ggml_backend_buffer_type_t type;
    ggml_backend_buffer_ptr buffer;
};

ggml_backend_t host_backend(ggml_backend_sched_t scheduler) {
    return ggml_backend_sched_get_backend(scheduler, ggml_backend_sched_get_n_backends(scheduler) - 1);
}

ggml_backend_buffer_type_t landing_type(const llama_model & model) {
    ggml_backend_buffer_type_t pinned = ggml_backend_dev_host_buffer_type(model.dev_output());
    return pinned ? pinned : ggml_backend_cpu_buffer_type();
}

}  // namespace

struct sublet_runner {
    llama_context & context;
    const llama_model & model;
    const uint32_t max_rows;
    const bool is_head;
    const bool mixes;
    // The batch gets embeddings one float wide. llama.cpp would copy real ones three times on their way to the graph.
    llama_batch_ext batch;
    llama_batch_allocr splitter;
    llama_adapter_cvec no_control_vector;
    llama_adapter_loras adapters;
    llama_cross no_cross_attention;
    std::unique_ptr<sublet::HostScratch> host_scratch;
    Lane general;
    std::list<Lane> lanes;  // the most recently used first
    Lane * last = nullptr;
    Landing order, kept, states, logits;
    ggml_backend_set_n_threads_t set_threads;

    sublet_runner(llama_context & context, uint32_t max_rows) :
        context(context),
        model(context.get_model()),
        max_rows(max_rows),
        is_head(context.get_cparams().ctx_type == LLAMA_CONTEXT_TYPE_MTP),
        mixes(!is_head && llm_arch_supports_mixed_batch(model.arch)),
        batch(max_rows, 1, 1, context.n_seq_max(), context.get_memory(), model.vocab.n_tokens(), model.hparams.n_pos_per_embd()),
        splitter(model.hparams.n_pos_per_embd(), mixes),
        host_scratch(model.devices.empty() ? nullptr : new sublet::HostScratch(ggml_backend_dev_host_buffer_type(model.devices[0].dev))),
        general(context, host_scratch.get(), max_rows),
        order(landing_type(model)),
        kept(landing_type(model)),
        states(landing_type(model)),
        logits(landing_type(model)) {
        ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(ggml_backend_get_device(host_backend(context.get_sched())));
        set_threads = reinterpret_cast<ggml_backend_set_n_threads_t>(ggml_backend_reg_get_proc_address(cpu, "ggml_backend_set_n_threads"));
        sublet::install_executor(ggml_backend_sched_get_backend(context.get_sched(), 0));
        if (!model.devices.empty()) {
            sublet::attend_in_steps_of(context.get_memory(), GPU_CELL_STEP);
        }
    }

    void fill_batch(const sublet_pass & pass) {
        static const float placeholder = 0;
        batch.clear();
        for (const sublet_row * row = pass.rows; row != pass.rows + pass.n_rows; row++) {
            const int32_t index = batch.add_token(row->sequence);
            const bool filled = row->token == LLAMA_TOKEN_NULL ? batch.set_token_embd(index, {&placeholder, 1, 1}) :
                                                                 batch.set_token_id(index, row->token);
            if (!filled || !batch.set_token_pos(index, row->place) || !batch.set_output(index, row->output)) {
                throw std::runtime_error("the batch has too many rows, or an unknown token or sequence");
            }
        }
        if (!splitter.init(batch, model.vocab, false)) {
            throw std::runtime_error("the batch does not continue its sequences");
        }
    }

    // Takes cache cells for the batch. A model without a cache gets none.
    llama_memory_context_ptr take_cells() {
        if (!context.get_memory()) {
            return nullptr;
        }
        llama_memory_context_ptr cells = context.get_memory()->init_batch(splitter, std::max(max_rows, context.n_ubatch()), false);
        if (!cells || cells->get_status() != LLAMA_MEMORY_STATUS_SUCCESS || !cells->apply()) {
            throw std::runtime_error("the cache has no room for the batch");
        }
        return cells;
    }

    Lane & lane_for(const Shape & shape) {
        const auto found = std::find_if(lanes.begin(), lanes.end(), [&](const Lane & lane) { return lane.shape == shape; });
        if (found != lanes.end()) {
            lanes.splice(lanes.begin(), lanes, found);
        } else {
            if (lanes.size() == MAX_LANES) {
                lanes.pop_back();
            }
            lanes.emplace_front(context, host_scratch.get(), shape);
        }
        return lanes.front();
    }

    llm_graph_params graph_params(const sublet_pass & pass, const llama_ubatch & ubatch, const llama_memory_context_i * cells) const {
        llm_graph_params params{};
        params.arch = model.arch;
        params.hparams = model.hparams;
        params.cparams = context.get_cparams();
        params.cparams.causal_attn &= !pass.bidirectional;
        params.cparams.embeddings = pass.want_embeddings;
        params.cparams.embeddings_nextn = pass.want_hidden;
        params.cparams.embeddings_nextn_masked = is_head;
        params.ubatch = ubatch;
        params.gtype = is_head ? LLM_GRAPH_TYPE_DECODER_MTP : cells ? LLM_GRAPH_TYPE_DEFAULT : LLM_GRAPH_TYPE_ENCODER;
        params.backend_cpu = host_backend(context.get_sched());
        params.cvec = &no_control_vector;
        params.loras = &adapters;
        params.mctx = cells;
        params.cross = &no_cross_attention;
        params.prec_policy = &model.prec_policy;
        params.n_outputs = splitter.get_n_outputs();
        return params;
    }

    void run(const sublet_pass & pass, sublet_outputs & outputs) {
        last = nullptr;
        fill_batch(pass);
        const llama_memory_context_ptr cells = take_cells();
        llama_ubatch ubatch = cells ? cells->get_ubatch() : splitter.split_simple(max_rows);
        const auto & rows = ubatch.data->batch_idxs;
        if (ubatch.n_tokens != pass.n_rows || !std::is_sorted(rows.begin(), rows.end())) {
            throw std::runtime_error("the rows do not form one micro-batch");
        }
        ubatch.embd = const_cast<float *>(pass.embeddings);

        adapters.clear();
        std::for_each_n(pass.adapters, pass.n_adapters, [&](sublet_adapter adapter) { adapters[adapter.lora] = adapter.scale; });
        llm_graph_params params = graph_params(pass, ubatch, cells.get());
        const Shape shape{pass.n_rows, ubatch.n_seqs_unq, params.n_outputs, pass.shortlist, pass.want_hidden, pass.want_embeddings, adapters};
        Lane & lane = pass.repeats ? lane_for(shape) : general;
        lane.prepare(params, shape);
        const bool light = pass.n_rows <= ROWS_FOR_ONE_THREAD && !sublet_model_computes_on_host(&model);
        set_threads(params.backend_cpu, light ? 1 : pass.repeats ? context.n_threads() : context.n_threads_batch());
        lane.start(ubatch, pass);

        outputs = {};
        if (const sublet::Shortlist & list = lane.shortlist; list.kept) {
            outputs.block_size = list.kept->ne[0];
            outputs.n_kept = list.kept->ne[1];
            outputs.n_blocks = list.order->ne[0];
            outputs.order = static_cast<const int32_t *>(order.copy(lane.scheduler, list.order));
            outputs.kept = static_cast<const float *>(kept.copy(lane.scheduler, list.kept));
        }
        if (lane.states) {
            outputs.state_width = lane.states->ne[0];
            outputs.n_states = ggml_nrows(lane.states);
            outputs.states = static_cast<const float *>(states.copy(lane.scheduler, lane.states));
        }
        last = &lane;
    }
};

sublet_runner * sublet_runner_new(llama_context * context, uint32_t max_rows) {
    return sublet::guard(nullptr, [&] { return new sublet_runner(*context, max_rows); });
}

void sublet_runner_free(sublet_runner * runner) {
    delete runner;
}

bool sublet_runner_mixes(const sublet_runner * runner) {
    return runner->mixes;
}

bool sublet_runner_run(sublet_runner * runner, const sublet_pass * pass, sublet_outputs * outputs) {
    const bool ran = sublet::guard(false, [&] {
        runner->run(*pass, *outputs);
        return true;
    });
    // Every lane shares the context's backends, so this waits for all of them.
    ggml_backend_sched_synchronize(runner->general.scheduler);
    return ran;
}

const float * sublet_runner_logits(sublet_runner * runner, uint32_t output) {
    return sublet::guard(nullptr, [&] {
        const Lane * lane = runner->last;
        if (!lane || !lane->logits || output >= lane->logits->ne[1]) {
            throw std::runtime_error("the last pass has no such output");
        }
        const size_t size = lane->logits->nb[1];
        const void * row = runner->logits.copy(lane->scheduler, lane->logits, output * size, size);
        ggml_backend_sched_synchronize(lane->scheduler);
        return static_cast<const float *>(row);
    });
}
