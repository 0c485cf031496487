// How mtmd scales a picture for an encoder that takes many sizes.
#pragma once

#include "mtmd.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sublet_scaling {
    // The projector's type as its file names it. It lives as long as the program.
    const char * projector;
    // Both sides become multiples of this many pixels.
    uint32_t step;
    // A smaller picture is enlarged to this area.
    uint32_t least_pixels;
    // For each colour, what is taken off a value between 0 and 1, and what it is then divided by.
    float mean[3], deviation[3];
} sublet_scaling;

// A scaled picture as the encoder takes it: rows of packed RGB floats.
typedef struct sublet_frame {
    float * values;
    uint32_t width, height;
} sublet_frame;

sublet_scaling sublet_scaling_of(const mtmd_context * context);

// From now on mtmd enlarges no picture, and stretches one to its scaled size where it would add black bars.
// No other thread may use the context meanwhile.
void sublet_scaling_take_over(const mtmd_context * context);

// Gives a frame of a chunk that was cut without bytes its values, all zero, for the caller to fill. Null on failure.
sublet_frame sublet_scaling_open_frame(const mtmd_input_chunk * chunk, size_t index);

#ifdef __cplusplus
}
#endif
