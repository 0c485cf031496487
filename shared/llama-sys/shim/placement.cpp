// The hook into ggml's private buffer interface. ggml asks a buffer type's alloc_buffer_n for weights and caches,
// and its bare alloc_buffer for graph scratch. Both are replaced for good, and act as before on any thread that has
// not entered a placement.
#include "placement.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "inputs.hpp"

namespace {

// Keeps the scratch behind the weights aligned for every backend.
constexpr size_t PAGE = 4096;

// An upload reports its progress, and lets other copies through, after each piece of this size.
constexpr size_t UPLOAD_PIECE = 32 << 20;

// Weights whose home is a copy in host memory.
struct HostWeights {
    ggml_backend_buffer_ptr copy;
    ggml_backend_buffer_t window = nullptr;
    std::unordered_map<const ggml_tensor *, size_t> offsets;
};

}  // namespace

struct sublet_placement {
    ggml_backend_buffer_type_t type;
    sublet_weights policy;
    char * base = nullptr;
    size_t size = 0;
    size_t scratch_offset = 0;
    bool is_narrowed = false;
    size_t largest_granted = 0;
    std::atomic<size_t> peak{0};
    std::vector<HostWeights> weights;
    std::atomic<size_t> arrived{SIZE_MAX};
    std::mutex arrival_lock;
    std::condition_variable arrival;
    // Where scratch lies until the placement is moved. Each is larger than the one before.
    std::vector<std::pair<void *, size_t>> stand_ins;

    void drop_stand_ins() {
        for (auto [start, length] : stand_ins) munmap(start, length);
        stand_ins.clear();
    }
};

namespace {

// A buffer that owns next to nothing and points into a placement. CUDA knows its buffers by their free_buffer and
// reads their context, so a window is a tiny stock buffer with another size and base.
struct Window {
    sublet_placement * placement;
    ggml_backend_buffer_i stock;
    // Set for weights: their host copy, which is their base while they load.
    void * host_copy;
};

// The state of all threads. free_buffer is not ours, so a window's entry stays until its address is used again or
// its placement is freed.
std::mutex lock;
std::unordered_map<ggml_backend_buffer_type_t, ggml_backend_buffer_type_i> stock_types;
std::unordered_map<ggml_backend_buffer_t, Window> windows;

thread_local sublet_placement * entered = nullptr;

ggml_backend_buffer_type_i stock_of(ggml_backend_buffer_type_t type) {
    std::lock_guard held(lock);
    return stock_types.at(type);
}

Window window_of(ggml_backend_buffer_t buffer) {
    std::lock_guard held(lock);
    const auto found = windows.find(buffer);
    GGML_ASSERT(found != windows.end() && "a buffer was used after its placement was freed");
    return found->second;
}

// On the CPU a context's outputs come from bare alloc_buffer too. Scratch is marked as such right after it is
// allocated, so a window that is used without the mark is something else, and gets memory of its own.
void become_stock(ggml_backend_buffer_t buffer) {
    const auto type = window_of(buffer).placement->type;
    ggml_backend_buffer_ptr real(stock_of(type).alloc_buffer(type, buffer->size));
    GGML_ASSERT(real && "out of memory");
    std::swap(buffer->context, real->context);
    buffer->iface.get_base = real->iface.get_base;
    buffer->iface.clear = real->iface.clear;
    // The CPU's repacking type builds on this one, and has put in accessors of its own.
    if (buffer->buft == type) buffer->iface = real->iface;
}

void * window_base(ggml_backend_buffer_t buffer) {
    const Window window = window_of(buffer);
    const sublet_placement & placement = *window.placement;
    if (window.host_copy) return placement.base ? placement.base : window.host_copy;
    if (buffer->usage != GGML_BACKEND_BUFFER_USAGE_COMPUTE) {
        become_stock(buffer);
        return buffer->iface.get_base(buffer);
    }
    std::lock_guard held(lock);
    return placement.base ? placement.base + placement.scratch_offset : placement.stand_ins.back().first;
}

void window_clear(ggml_backend_buffer_t buffer, uint8_t value) {
    GGML_ASSERT(buffer->usage == GGML_BACKEND_BUFFER_USAGE_ANY && "ggml never clears scratch or weights");
    become_stock(buffer);
    buffer->iface.clear(buffer, value);
}

void scratch_set(ggml_backend_buffer_t buffer, ggml_tensor * tensor, const void * data, size_t offset, size_t size) {
    if (!sublet::queue_input(tensor, data, offset, size)) window_of(buffer).stock.set_tensor(buffer, tensor, data, offset, size);
}

void movable_set(ggml_backend_buffer_t buffer, ggml_tensor * tensor, const void * data, size_t offset, size_t size) {
    const Window window = window_of(buffer);
    if (window.placement->base) return window.stock.set_tensor(buffer, tensor, data, offset, size);
    if (window.placement->policy != SUBLET_WEIGHTS_MEASURED) memcpy((char *) tensor->data + offset, data, size);
}

void movable_get(ggml_backend_buffer_t buffer, const ggml_tensor * tensor, void * data, size_t offset, size_t size) {
    const Window window = window_of(buffer);
    if (!window.placement->base) {
        memcpy(data, (const char *) tensor->data + offset, size);
    } else if (window.host_copy) {
        // The device may not hold this weight just now.
        const size_t start = window.placement->weights.front().offsets.at(tensor->view_src ? tensor->view_src : tensor);
        memcpy(data, (const char *) window.host_copy + start + tensor->view_offs + offset, size);
    } else {
        window.stock.get_tensor(buffer, tensor, data, offset, size);
    }
}

// CUDA's kernels read a quantised row's padding, so it must be zero in the copy that gets uploaded.
ggml_status zero_padding(ggml_backend_buffer_t buffer, ggml_tensor * tensor) {
    if (tensor->view_src) return GGML_STATUS_SUCCESS;
    const size_t used = ggml_nbytes(tensor);
    memset((char *) tensor->data + used, 0, ggml_backend_buffer_get_alloc_size(buffer, tensor) - used);
    return GGML_STATUS_SUCCESS;
}

ggml_backend_buffer_t open_window(sublet_placement & placement, size_t size, void * host_copy) {
    ggml_backend_buffer_t buffer = stock_of(placement.type).alloc_buffer(placement.type, 1);
    if (!buffer) return nullptr;
    {
        std::lock_guard held(lock);
        windows[buffer] = {&placement, buffer->iface, host_copy};
    }
    buffer->size = size;
    buffer->iface.get_base = window_base;
    buffer->iface.clear = window_clear;
    if (host_copy) buffer->iface.init_tensor = zero_padding;
    if (!placement.base) {
        buffer->iface.set_tensor = movable_set;
        buffer->iface.get_tensor = movable_get;
        buffer->iface.set_tensor_2d = nullptr;
        buffer->iface.get_tensor_2d = nullptr;
    } else if (!host_copy && !ggml_backend_buft_is_host(placement.type)) {
        buffer->iface.set_tensor = scratch_set;
    }
    return buffer;
}

bool make_room(sublet_placement & placement, size_t size) {
    std::lock_guard held(lock);
    placement.peak = std::max<size_t>(placement.peak, size);
    if (placement.base && size > placement.size - placement.scratch_offset) return false;
    if (!placement.base && size > placement.largest_granted) {
        void * start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (start == MAP_FAILED) return false;
        placement.stand_ins.emplace_back(start, size);
    }
    placement.largest_granted = std::max(placement.largest_granted, size);
    return true;
}

ggml_backend_buffer_t alloc_scratch(ggml_backend_buffer_type_t type, size_t size) {
    if (!entered || entered->type != type) return stock_of(type).alloc_buffer(type, size);
    return make_room(*entered, size) ? open_window(*entered, size, nullptr) : nullptr;
}

// A copy of a buffer type that lets ggml's own alloc_buffer_n lay out a list, with buffers from elsewhere.
struct ListType : ggml_backend_buffer_type {
    ggml_backend_buffer_type_t real;
};

ggml_backend_buffer_t alloc_stock_list(ggml_backend_buffer_type_t type, size_t size) {
    const auto real = static_cast<ListType *>(type)->real;
    return stock_of(real).alloc_buffer(real, size);
}

ggml_backend_buffer_t alloc_host_list(ggml_backend_buffer_type_t type, size_t size) {
    const bool uploaded = entered->policy == SUBLET_WEIGHTS_MOVABLE;
    const auto pinned = uploaded && type->device ? ggml_backend_dev_host_buffer_type(type->device) : nullptr;
    sublet_placement * placement = sublet_placement_enter(nullptr);
    ggml_backend_buffer_ptr copy(ggml_backend_buft_alloc_buffer(pinned ? pinned : ggml_backend_cpu_buffer_type(), size + PAGE));
    sublet_placement_enter(placement);
    // mtmd does not check for a null buffer, but it does catch exceptions.
    if (!copy) throw std::runtime_error("no host memory for the weights");
    // Host memory is less strictly aligned than a GPU's, and the layout must be the same in both.
    const auto start = GGML_PAD(reinterpret_cast<uintptr_t>(ggml_backend_buffer_get_base(copy.get())), PAGE);
    const auto window = open_window(*placement, size, reinterpret_cast<void *>(start));
    if (!window) throw std::runtime_error("the device is out of memory");
    if (placement->weights.empty()) placement->scratch_offset = GGML_PAD(size, PAGE);
    placement->weights.push_back({std::move(copy), window, {}});
    return window;
}

ggml_backend_buffer_t alloc_list(ggml_backend_buffer_type_t type, ggml_tensor ** tensors, int count) {
    const bool on_host = entered && entered->type == type && entered->policy != SUBLET_WEIGHTS_STOCK;
    ListType list{{stock_of(type), type->device, type->context}, type};
    list.iface.alloc_buffer = on_host ? alloc_host_list : alloc_stock_list;
    const auto buffer = ggml_backend_buft_alloc_buffer_n(&list, tensors, count);
    if (on_host && buffer) {
        HostWeights & weights = entered->weights.back();
        GGML_ASSERT(weights.window == buffer && "the weights were split over several buffers");
        const auto start = (char *) ggml_backend_buffer_get_base(buffer);
        for (int i = 0; i < count; i++) weights.offsets.emplace(tensors[i], (char *) tensors[i]->data - start);
    }
    return buffer;
}

// Copies `size` bytes of the host copy, from `start`, to `offset` in the placement.
void copy_in(const sublet_placement & placement, size_t start, size_t offset, size_t size) {
    const ggml_backend_buffer_t buffer = placement.weights.front().window;
    const Window window = window_of(buffer);
    ggml_tensor all{};
    all.buffer = buffer;
    all.data = placement.base;
    window.stock.set_tensor(buffer, &all, (const char *) window.host_copy + start, offset, size);
}

void hook(ggml_backend_buffer_type_t type) {
    std::lock_guard held(lock);
    if (!stock_types.emplace(type, type->iface).second) return;
    // Lists first: by default they go through alloc_buffer.
    type->iface.alloc_buffer_n = alloc_list;
    type->iface.alloc_buffer = alloc_scratch;
}

}  // namespace

sublet_placement * sublet_placement_new(ggml_backend_dev_t device, sublet_weights weights) try {
    auto placement = new sublet_placement();
    placement->type = ggml_backend_dev_buffer_type(device);
    placement->policy = weights;
    hook(placement->type);
    return placement;
} catch (const std::bad_alloc &) {
    GGML_ABORT("out of memory");
}

void sublet_placement_free(sublet_placement * placement) {
    {
        std::lock_guard held(lock);
        for (auto entry = windows.begin(); entry != windows.end();) {
            entry = entry->second.placement == placement ? windows.erase(entry) : std::next(entry);
        }
    }
    placement->drop_stand_ins();
    delete placement;
}

sublet_placement * sublet_placement_split(sublet_placement * placement) try {
    auto second = new sublet_placement();
    second->type = placement->type;
    second->policy = placement->policy;
    const HostWeights & weights = second->weights.emplace_back(std::move(placement->weights.at(1)));
    second->scratch_offset = GGML_PAD(weights.window->size, PAGE);
    std::lock_guard held(lock);
    windows.at(weights.window).placement = second;
    return second;
} catch (const std::exception & error) {
    GGML_ABORT("%s", error.what());
}

sublet_placement * sublet_placement_enter(sublet_placement * placement) {
    std::swap(entered, placement);
    return placement;
}

bool sublet_placement_move(sublet_placement * placement, void * base, size_t size) {
    std::lock_guard held(lock);
    if (placement->scratch_offset + placement->largest_granted > size) return false;
    placement->base = (char *) base;
    placement->size = size;
    placement->drop_stand_ins();
    if (!placement->weights.empty()) {
        for (auto [tensor, offset] : placement->weights.front().offsets) const_cast<ggml_tensor *>(tensor)->data = placement->base + offset;
    }
    return true;
}

void sublet_placement_lose_weights(sublet_placement * placement) {
    placement->arrived = 0;
}

void sublet_placement_upload(sublet_placement * placement) {
    for (size_t start = 0, end, size = placement->weights.front().window->size; start < size; start = end) {
        end = std::min(size, start + UPLOAD_PIECE);
        copy_in(*placement, start, start, end - start);
        std::lock_guard held(placement->arrival_lock);
        placement->arrived = end == size ? SIZE_MAX : end;
        placement->arrival.notify_all();
    }
}

bool sublet_placement_has_arrived(sublet_placement * placement, const void * start, size_t size) {
    if (!start) return placement->arrived == SIZE_MAX;
    const size_t offset = reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(placement->base);
    return offset >= placement->scratch_offset || offset + size <= placement->arrived;
}

void sublet_placement_await(sublet_placement * placement, const void * start, size_t size) {
    std::unique_lock held(placement->arrival_lock);
    placement->arrival.wait(held, [&] { return sublet_placement_has_arrived(placement, start, size); });
}

void sublet_placement_narrow(sublet_placement * placement, size_t size) {
    placement->scratch_offset = GGML_PAD(size, PAGE);
    placement->is_narrowed = true;
}

size_t sublet_placement_window(const sublet_placement * placement) {
    return placement->is_narrowed ? placement->scratch_offset : 0;
}

void sublet_placement_fetch(sublet_placement * placement, const ggml_tensor * weight, size_t offset) {
    const HostWeights & weights = placement->weights.front();
    // Kernels read a quantised row's padding too.
    copy_in(*placement, weights.offsets.at(weight), offset, ggml_backend_buffer_get_alloc_size(weights.window, weight));
}

void * sublet_placement_base(const sublet_placement * placement) {
    return placement->base;
}

size_t sublet_placement_weights(const sublet_placement * placement) {
    return placement->weights.empty() ? 0 : GGML_PAD(placement->weights.front().window->size, PAGE);
}

size_t sublet_placement_peak(const sublet_placement * placement) {
    return placement->peak;
}
