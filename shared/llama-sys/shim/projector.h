// The vision and audio encoders: mtmd's calls that can throw, and a run that computes nothing.
#pragma once

#include "mtmd.h"
#include "placement.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sublet_projector sublet_projector;

// `params.device` must be set, for the CPU too. Null on failure.
sublet_projector * sublet_projector_load(const char * path, const struct llama_model * model,
                                         struct mtmd_context_params params);
void sublet_projector_free(sublet_projector * projector);

// Scales and cuts one picture of packed RGB bytes. Without bytes the chunks have their sizes, but cannot be encoded.
// Any thread may call this at any time. Null on failure.
mtmd_input_chunks * sublet_projector_cut(const sublet_projector * projector, uint32_t width, uint32_t height,
                                         const unsigned char * rgb);

// The same for two frames of a video, which the encoder takes as one temporal patch.
mtmd_input_chunks * sublet_projector_cut_pair(const sublet_projector * projector, uint32_t width, uint32_t height,
                                              const unsigned char * first, const unsigned char * second);

// The same for a text, in which no control token counts.
mtmd_input_chunks * sublet_projector_cut_text(const sublet_projector * projector, const char * text, size_t length);

// The same for one sound, of at least two samples at the mmproj's rate.
mtmd_input_chunks * sublet_projector_cut_sound(const sublet_projector * projector, const float * samples, size_t count);

const mtmd_context * sublet_projector_context(const sublet_projector * projector);

// The chunk's rows, valid until the next call. The device is idle afterwards. Null on failure.
// `placement` is that of movable weights, which may still be arriving or be streamed, or null.
// With `in_f32`, products with F16 weights are taken in F32.
const float * sublet_projector_encode(sublet_projector * projector, const mtmd_input_chunk * chunk,
                                      sublet_placement * placement, bool in_f32);

// Has projectors with movable weights compute with the oldest other backend that is started on `device` from now on.
void sublet_projector_borrow_backend(ggml_backend_dev_t device);

// Allocates the chunk's scratch and computes nothing. `pool` gets the size of CUDA's temporary buffers for it, and
// `least_window` that of the smallest window that its weights can be streamed through.
bool sublet_projector_rehearse(sublet_projector * projector, const mtmd_input_chunk * chunk, size_t * pool,
                               size_t * least_window);

#ifdef __cplusplus
}
#endif
