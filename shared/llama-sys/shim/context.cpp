#include "context.h"

#include "cells.hpp"
#include "error.hpp"
#include "llama-ext.h"
#include "llama-model.h"

llama_model * sublet_model_load(const char * path, llama_model_params params) {
    return sublet::guard(nullptr, [&] { return llama_model_load_from_file(path, params); });
}

bool sublet_model_has_mtp_head(const llama_model * model) {
    const size_t head = model->hparams.n_layer();
    return llama_model_n_layer_nextn(model) > 0 && head < model->layers.size() && model->layers[head].nextn.eh_proj;
}

bool sublet_model_computes_on_host(const llama_model * model) {
    return model->devices.empty() || model->has_tensor_overrides() || model->n_gpu_layers() <= model->hparams.n_layer_all;
}

bool sublet_context_cut(llama_context * context, llama_seq_id sequence, llama_pos position) {
    return uint32_t(sequence) < llama_n_seq_max(context) && sublet::cut(llama_get_memory(context), sequence, position);
}

bool sublet_context_memory(const llama_context * context, ggml_backend_dev_t device, sublet_memory_use * use) {
    return sublet::guard(false, [&] {
        // Host memory comes under several buffer types (plain, mapped, repacked), and a GPU's under one.
        const bool host = ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
        *use = {};
        for (const auto & [type, sizes] : llama_get_memory_breakdown(context)) {
            if (host || type == ggml_backend_dev_buffer_type(device)) {
                use->weights += sizes.model;
                use->cache += sizes.context;
                use->scratch += sizes.compute;
            }
        }
        return true;
    });
}
