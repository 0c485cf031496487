#include "scaling.h"

#include <algorithm>

#include "clip-model.h"
#include "error.hpp"

namespace {

// The start of mtmd_image_tokens, which is defined in no header.
struct ImageTokens {
    uint32_t columns, rows, position_type, image_index, temporal_merge;
    clip_image_f32_batch frames;
};

}  // namespace

// mtmd_context is defined in no header. In the pinned version its first member is the vision encoder.
static const clip_ctx * vision_of(const mtmd_context * context) {
    return *reinterpret_cast<clip_ctx * const *>(context);
}

sublet_scaling sublet_scaling_of(const mtmd_context * context) {
    const clip_hparams & sizes = *clip_get_hparams(vision_of(context));
    const auto name = PROJECTOR_TYPE_NAMES.find(clip_get_projector_type(vision_of(context)));
    const auto count = [](int value) { return static_cast<uint32_t>(std::max(value, 0)); };
    const float * mean = sizes.image_mean, * deviation = sizes.image_std;
    return {name == PROJECTOR_TYPE_NAMES.end() ? "" : name->second.c_str(), count(sizes.patch_size * sizes.n_merge),
            count(sizes.image_min_pixels), {mean[0], mean[1], mean[2]}, {deviation[0], deviation[1], deviation[2]}};
}

void sublet_scaling_take_over(const mtmd_context * context) {
    clip_hparams & sizes = *const_cast<clip_hparams *>(clip_get_hparams(vision_of(context)));
    sizes.image_resize_pad = PAD_NONE;
    sizes.image_min_pixels = 1;
}

sublet_frame sublet_scaling_open_frame(const mtmd_input_chunk * chunk, size_t index) {
    return sublet::guard(sublet_frame{}, [&] {
        const auto * tokens = reinterpret_cast<const ImageTokens *>(mtmd_input_chunk_get_tokens_image(chunk));
        clip_image_f32 & frame = const_cast<ImageTokens *>(tokens)->frames.entries.at(index);
        frame.set_size(frame.get_size(), /* is_placeholder */ false, /* is_audio */ false);
        return sublet_frame{const_cast<float *>(frame.get_ro_buf().data()), uint32_t(frame.nx()), uint32_t(frame.ny())};
    });
}
