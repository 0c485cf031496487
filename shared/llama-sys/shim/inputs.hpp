// ggml copies each of a pass's dozen inputs to the GPU by itself, and waits for it. Here the small ones are queued with the
// computation that reads them.
#pragma once

#include "ggml-backend.h"

namespace sublet {

// While it lives, this thread's small inputs to `backend` wait for its next computation.
class QueuedInputs {
public:
    explicit QueuedInputs(ggml_backend_t backend);
    QueuedInputs(const QueuedInputs &) = delete;
    ~QueuedInputs();
};

// Whether such a write to scratch has been queued.
bool queue_input(ggml_tensor * tensor, const void * data, size_t offset, size_t size);

}  // namespace sublet
