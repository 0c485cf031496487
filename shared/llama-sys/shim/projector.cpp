#include "projector.h"

#include <filesystem>
#include <stdexcept>

#include "error.hpp"
#include "executor.hpp"
#include "ggml-cpp.h"
#include "gguf.h"
#include "projector_backend.hpp"

struct sublet_projector {
    mtmd::context_ptr context;
    sublet::ProjectorBackends backends;
};

namespace {

// mtmd does not notice when the last tensor is cut short, and calls a language model a projector without keys.
void check_file(const char * path) {
    std::error_code unreadable;
    const auto size = std::filesystem::file_size(path, unreadable);
    if (unreadable) throw std::runtime_error(unreadable.message());
    const gguf_context_ptr file(gguf_init_from_file(path, {/* no_alloc */ true, nullptr}));
    if (!file) throw std::runtime_error("it is not a whole GGUF file");
    if (gguf_find_key(file.get(), "clip.has_vision_encoder") < 0) throw std::runtime_error("it holds no vision encoder");
    for (int64_t i = 0; i < gguf_get_n_tensors(file.get()); i++) {
        const size_t start = gguf_get_data_offset(file.get()) + gguf_get_tensor_offset(file.get(), i);
        if (start + gguf_get_tensor_size(file.get(), i) > size) throw std::runtime_error("the file is cut short");
    }
}

// Launches each node as soon as its weights have arrived, so that early layers compute while later ones are uploaded.
void follow_upload(sublet::Execution & execution, sublet_placement * placement) {
    const auto each_source = [](const ggml_tensor * node, auto && visit) {
        for (const ggml_tensor * source : node->src) {
            // Kernels read a quantised row's padding too.
            if (source && source->buffer) visit(source->data, ggml_backend_buffer_get_alloc_size(source->buffer, source));
        }
    };
    execution.must_wait = [=](const ggml_tensor * node) {
        bool missing = false;
        each_source(node, [&](const void * start, size_t size) { missing |= !sublet_placement_has_arrived(placement, start, size); });
        return missing;
    };
    execution.wait = [=](const ggml_tensor * node) {
        each_source(node, [&](const void * start, size_t size) { sublet_placement_await(placement, start, size); });
    };
}

}  // namespace

sublet_projector * sublet_projector_load(const char * path, const llama_model * model, mtmd_context_params params) {
    return sublet::guard(nullptr, [&]() -> sublet_projector * {
        check_file(path);
        auto projector = std::make_unique<sublet_projector>();
        projector->backends.collect(params.device,
                                    [&] { projector->context.reset(mtmd_init_from_file(path, model, params)); });
        if (!projector->context) return nullptr;
        if (!mtmd_support_vision(projector->context.get())) throw std::runtime_error("it holds no vision encoder");
        return projector.release();
    });
}

void sublet_projector_free(sublet_projector * projector) {
    delete projector;
}

mtmd_input_chunks * sublet_projector_cut(const sublet_projector * projector, uint32_t width, uint32_t height,
                                         const unsigned char * rgb) {
    return sublet::guard(nullptr, [&]() -> mtmd_input_chunks * {
        const mtmd::bitmap_ptr bitmap(mtmd_bitmap_init(width, height, rgb));
        mtmd::input_chunks_ptr chunks(mtmd_input_chunks_init());
        const mtmd_input_part picture{nullptr, bitmap.get()};
        const mtmd_input_part * parts[] = {&picture};
        return mtmd_tokenize_from_parts(projector->context.get(), chunks.get(), parts, 1, false) ? nullptr : chunks.release();
    });
}

const mtmd_context * sublet_projector_context(const sublet_projector * projector) {
    return projector->context.get();
}

const float * sublet_projector_encode(sublet_projector * projector, const mtmd_input_chunk * chunk,
                                      sublet_placement * placement) {
    const float * rows = sublet::guard(nullptr, [&]() -> const float * {
        sublet::Execution execution;
        if (placement && projector->backends.runs_in_one_stretch()) {
            follow_upload(execution, placement);
        } else if (placement) {
            sublet_placement_await(placement, nullptr, 0);
        }
        mtmd_context * context = projector->context.get();
        return mtmd_encode_chunk(context, chunk) ? nullptr : mtmd_get_output_embd(context);
    });
    // mtmd waits for the device when it succeeds, but not on every way out.
    if (!rows) projector->backends.synchronize();
    return rows;
}

bool sublet_projector_rehearse(sublet_projector * projector, const mtmd_input_chunk * chunk, size_t * pool) {
    return sublet::guard(false, [&] {
        bool done = false;
        *pool = projector->backends.rehearse([&] { done = !mtmd_encode_chunk(projector->context.get(), chunk); });
        return done;
    });
}
