#include "projector.h"

#include <filesystem>
#include <map>
#include <optional>
#include <stdexcept>
#include <vector>

#include "error.hpp"
#include "executor.hpp"
#include "ggml-cpp.h"
#include "gguf.h"
#include "loan.hpp"
#include "precision.hpp"
#include "projector_backend.hpp"

struct sublet_projector {
    mtmd::context_ptr context;
    sublet::ProjectorBackends backends;
    std::map<mtmd_input_chunk_type, sublet::Rehearsal> rehearsals;
};

namespace {

// mtmd does not notice when the last tensor is cut short, and calls a language model a projector without keys.
void check_file(const char * path) {
    std::error_code unreadable;
    const auto size = std::filesystem::file_size(path, unreadable);
    if (unreadable) throw std::runtime_error(unreadable.message());
    const gguf_context_ptr file(gguf_init_from_file(path, {/* no_alloc */ true, nullptr}));
    if (!file) throw std::runtime_error("it is not a whole GGUF file");
    if (gguf_find_key(file.get(), "clip.has_vision_encoder") < 0 && gguf_find_key(file.get(), "clip.has_audio_encoder") < 0) {
        throw std::runtime_error("it holds no vision encoder, and no audio encoder");
    }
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

mtmd_input_chunks * cut(const sublet_projector * projector, std::initializer_list<mtmd_input_part> parts) {
    mtmd::input_chunks_ptr chunks(mtmd_input_chunks_init());
    std::vector<const mtmd_input_part *> list;
    for (const mtmd_input_part & part : parts) list.push_back(&part);
    const bool failed = mtmd_tokenize_from_parts(projector->context.get(), chunks.get(), list.data(), list.size(), false);
    return failed ? nullptr : chunks.release();
}

mtmd_input_chunks * cut(const sublet_projector * projector, const mtmd::bitmap_ptr & bitmap) {
    return cut(projector, {mtmd_input_part{nullptr, bitmap.get()}});
}

}  // namespace

sublet_projector * sublet_projector_load(const char * path, const llama_model * model, mtmd_context_params params) {
    return sublet::guard(nullptr, [&]() -> sublet_projector * {
        check_file(path);
        auto projector = std::make_unique<sublet_projector>();
        projector->backends.collect(params.device,
                                    [&] { projector->context.reset(mtmd_init_from_file(path, model, params)); });
        if (!projector->context) return nullptr;
        return projector.release();
    });
}

void sublet_projector_free(sublet_projector * projector) {
    delete projector;
}

mtmd_input_chunks * sublet_projector_cut(const sublet_projector * projector, uint32_t width, uint32_t height,
                                         const unsigned char * rgb) {
    return sublet::guard(nullptr, [&] { return cut(projector, mtmd::bitmap_ptr(mtmd_bitmap_init(width, height, rgb))); });
}

mtmd_input_chunks * sublet_projector_cut_pair(const sublet_projector * projector, uint32_t width, uint32_t height,
                                              const unsigned char * first, const unsigned char * second) {
    return sublet::guard(nullptr, [&] {
        const mtmd::bitmap_ptr one(mtmd_bitmap_init(width, height, first)), other(mtmd_bitmap_init(width, height, second));
        mtmd_bitmap_set_mergeable(one.get(), true);
        mtmd_bitmap_set_mergeable(other.get(), true);
        return cut(projector, {mtmd_input_part{nullptr, one.get()}, mtmd_input_part{nullptr, other.get()}});
    });
}

mtmd_input_chunks * sublet_projector_cut_text(const sublet_projector * projector, const char * text, size_t length) {
    const mtmd_input_text plain{text, length, /* add_special */ false, /* parse_special */ false};
    return sublet::guard(nullptr, [&] { return cut(projector, {mtmd_input_part{&plain, nullptr}}); });
}

mtmd_input_chunks * sublet_projector_cut_sound(const sublet_projector * projector, const float * samples, size_t count) {
    return sublet::guard(nullptr, [&] { return cut(projector, mtmd::bitmap_ptr(mtmd_bitmap_init_from_audio(count, samples))); });
}

const mtmd_context * sublet_projector_context(const sublet_projector * projector) {
    return projector->context.get();
}

const float * sublet_projector_encode(sublet_projector * projector, const mtmd_input_chunk * chunk,
                                      sublet_placement * placement, bool in_f32) {
    const float * rows = sublet::guard(nullptr, [&]() -> const float * {
        std::optional<sublet::Loan> loan;
        std::optional<sublet::FullPrecision> precision;
        if (placement) loan.emplace(projector->backends.all());
        if (in_f32) precision.emplace(projector->backends.all());
        sublet::Execution execution;
        mtmd_context * context = projector->context.get();
        bool done = false;
        const auto encode = [&] { done = !mtmd_encode_chunk(context, chunk); };
        if (!placement) {
            encode();
        } else if (sublet_placement_window(placement)) {
            projector->backends.stream(placement, encode);
        } else {
            const bool follows = projector->rehearsals.at(mtmd_input_chunk_get_type(chunk)).is_one_stretch;
            follows ? follow_upload(execution, placement) : sublet_placement_await(placement, nullptr, 0);
            encode();
        }
        return done ? mtmd_get_output_embd(context) : nullptr;
    });
    // mtmd waits for the device when it succeeds, but not on every way out.
    if (!rows) projector->backends.synchronize();
    return rows;
}

void sublet_projector_borrow_backend(ggml_backend_dev_t device) {
    sublet::watch_backends(device);
}

bool sublet_projector_rehearse(sublet_projector * projector, const mtmd_input_chunk * chunk, size_t * pool,
                               size_t * least_window) {
    return sublet::guard(false, [&] {
        bool done = false;
        sublet::Rehearsal & seen = projector->rehearsals[mtmd_input_chunk_get_type(chunk)];
        seen = projector->backends.rehearse([&] { done = !mtmd_encode_chunk(projector->context.get(), chunk); });
        *pool = seen.pool;
        *least_window = seen.largest_stage;
        return done;
    });
}
