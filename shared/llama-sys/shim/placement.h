// Placement: makes ggml put graph scratch, and the encoder's weights, in memory that we choose.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

// A block of a device's memory, and the buffers that ggml was given in it. Until it is moved somewhere it lies in
// host memory that is never touched unless written to, which is enough to measure. It must outlive their use.
typedef struct sublet_placement sublet_placement;

// What becomes of tensor lists (weights and caches) that are allocated while a placement is entered.
typedef enum sublet_weights {
    // ggml allocates them as usual.
    SUBLET_WEIGHTS_STOCK,
    // They load into pinned host memory. The first list moves with the placement, in front of the scratch; see
    // sublet_placement_split for the second.
    SUBLET_WEIGHTS_MOVABLE,
    // They are laid out like movable ones, but their values may be dropped.
    SUBLET_WEIGHTS_MEASURED,
} sublet_weights;

sublet_placement * sublet_placement_new(ggml_backend_dev_t device, sublet_weights weights);
void sublet_placement_free(sublet_placement * placement);

// A new placement that takes over the second list of weights, which must exist. Neither may have scratch yet.
sublet_placement * sublet_placement_split(sublet_placement * placement);

// Makes `placement` (or none) catch this thread's allocations, and returns the one that did before.
sublet_placement * sublet_placement_enter(sublet_placement * placement);

// Moves the placement to `base`, without touching the memory there. Graphs must be allocated anew afterwards.
// Fails if what it has handed out does not fit in `size`.
bool sublet_placement_move(sublet_placement * placement, void * base, size_t size);

// Notes that the movable weights are not where the placement lies. Until they are uploaded, waiting for them blocks.
void sublet_placement_lose_weights(sublet_placement * placement);

// Copies them there, front to back, and waits. Another thread may meanwhile compute with those that have arrived.
void sublet_placement_upload(sublet_placement * placement);

// Whether the `size` bytes at `start` are in place. Memory outside the movable weights always is.
bool sublet_placement_has_arrived(sublet_placement * placement, const void * start, size_t size);

// Waits until they are, or until all weights are if `start` is null.
void sublet_placement_await(sublet_placement * placement, const void * start, size_t size);

// Leaves the weights only `size` bytes in front of the scratch, through which they are streamed. Call it before a move.
void sublet_placement_narrow(sublet_placement * placement, size_t size);

// The size of that window, or zero if the weights have room to lie whole.
size_t sublet_placement_window(const sublet_placement * placement);

// Copies one weight to `offset` in the window, and waits.
void sublet_placement_fetch(sublet_placement * placement, const struct ggml_tensor * weight, size_t offset);

// Where the placement was last moved.
void * sublet_placement_base(const sublet_placement * placement);

// The room that the movable weights take when whole.
size_t sublet_placement_weights(const sublet_placement * placement);

// The largest scratch that was asked for, whether it fitted or not.
size_t sublet_placement_peak(const sublet_placement * placement);

#ifdef __cplusplus
}
#endif
