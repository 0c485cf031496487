#include "context.h"

#include <stdexcept>

#include "error.hpp"
#include "inputs.hpp"
#include "llama-context.h"
#include "llama-ext.h"
#include "llama-model.h"

llama_model * sublet_model_load(const char * path, llama_model_params params) {
    return sublet::guard(nullptr, [&] { return llama_model_load_from_file(path, params); });
}

bool sublet_model_has_mtp_head(const llama_model * model) {
    const size_t head = model->hparams.n_layer();
    return llama_model_n_layer_nextn(model) > 0 && head < model->layers.size() && model->layers[head].nextn.eh_proj;
}

bool sublet_model_mixes_rows(const llama_model * model) {
    return llm_arch_supports_mixed_batch(model->arch);
}

bool sublet_context_reserve_for_adapters(llama_context * context) {
    return sublet::guard(false, [&] {
        std::vector<llama_adapter_lora *> adapters(context->get_model().loras.begin(), context->get_model().loras.end());
        std::vector<float> scales(adapters.size(), 1);
        llama_set_adapters_lora(context, adapters.data(), adapters.size(), scales.data());
        context->sched_reserve();
        return true;
    });
}

void sublet_context_want_hidden(llama_context * context, bool wanted, bool only_outputs) {
    llama_set_embeddings_nextn(context, wanted, only_outputs);
}

const float * sublet_context_hidden(llama_context * context) {
    return llama_get_embeddings_nextn(context);
}

bool sublet_context_run(llama_context * context, llama_batch_ext * batch) {
    const bool ran = sublet::guard(false, [&] {
        const sublet::QueuedInputs queued(ggml_backend_sched_get_backend(context->get_sched(), 0));
        const int32_t status = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch);
        if (status == 1) throw std::runtime_error("the cache has no room for the batch");
        return status == 0;
    });
    if (!ran) llama_synchronize(context);
    // A scheduler that failed to allocate believes that it has the buffers. Setting this makes llama.cpp take a new one.
    if (!ran) llama_set_embeddings_layer_inp(context, 0, false);
    return ran;
}

bool sublet_context_memory(const llama_context * context, ggml_backend_dev_t device, sublet_memory_use * use) {
    return sublet::guard(false, [&] {
        // Host memory comes under several buffer types (plain, mapped, repacked), and a GPU's under one.
        const bool host = ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
        const auto counts = [&](ggml_backend_buffer_type_t type) { return host || type == ggml_backend_dev_buffer_type(device); };
        *use = {};
        for (const llama_adapter_lora * adapter : context->get_model().loras) {
            for (const auto & buffer : adapter->bufs) {
                if (counts(ggml_backend_buffer_get_type(buffer.get()))) use->weights += ggml_backend_buffer_get_size(buffer.get());
            }
        }
        for (const auto & [type, sizes] : llama_get_memory_breakdown(context)) {
            if (counts(type)) {
                use->weights += sizes.model;
                use->cache += sizes.context;
                use->scratch += sizes.compute;
            }
        }
        return true;
    });
}
