// Stands in for CUDA and for kernels/instructions.cu, so that a kernel's arithmetic can be tested without a GPU. A block's
// threads are coroutines that take turns at each barrier. It shows nothing about races or speed.
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define KERNEL(...) extern "C" void
#define __device__
#define __grid_constant__
#define __shared__ static

using std::min;
struct Index { unsigned x, y, z; } threadIdx, blockIdx;
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

static ucontext_t scheduler;
static std::vector<ucontext_t> threads;
static std::function<void()> kernel;
static std::vector<std::function<void()>> copies;

struct Barrier {
    size_t arrived = 0;
    void wait(size_t count) {
        for (const size_t end = (arrived++ / count + 1) * count; arrived < end;) swapcontext(&threads[threadIdx.x], &scheduler);
    }
};
static Barrier block_barrier, warp_barriers[32];

void __syncthreads() { block_barrier.wait(threads.size()); }

float __shfl_xor_sync(unsigned, float value, int step) {
    static float offered[1024];
    offered[threadIdx.x] = value;
    warp_barriers[threadIdx.x / 32].wait(32);
    value = offered[threadIdx.x ^ step];
    warp_barriers[threadIdx.x / 32].wait(32);
    return value;
}

unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned picked = 0;
    for (int i = 0; i < 4; i++) picked |= ((uint64_t(high) << 32 | low) >> (picks >> 4 * i & 7) * 8 & 255) << 8 * i;
    return picked;
}

template <typename Left>
int byte_products(unsigned left, unsigned right, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += Left(left >> shift) * int8_t(right >> shift);
    return sum;
}

int __dp4a(int left, int right, int sum) { return byte_products<int8_t>(left, right, sum); }
int mixed_dp4a(unsigned left, int right, int sum) { return byte_products<uint8_t>(left, right, sum); }
unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) { return (uint64_t(high) << 32 | low) >> shift % 32; }
int __popc(unsigned bits) { return std::popcount(bits); }
int __float2int_rn(float value) { return std::lrint(value); }
int __ldcg(const int * from) { return *from; }
float __int_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
float from_half(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
void wait_for_inputs() {}

void start_copy(void * to, const void * from) {
    if ((uintptr_t(to) | uintptr_t(from)) % 16) abort();
    copies.push_back([=] { memcpy(to, from, 16); });
}

void finish_copies() {
    for (; !copies.empty(); copies.pop_back()) copies.back()();
    __syncthreads();
}

// `function` takes an `Arguments` by value.
template <typename Arguments>
void launch(void (*function)(Arguments), unsigned x, unsigned y, unsigned count, const Arguments & arguments) {
    constexpr size_t STACK = 1 << 16;
    std::vector<char> stacks(count * STACK);
    threads.resize(count);
    for (unsigned block = 0; block < x * y; block++) {
        blockIdx = {block % x, block / x, 0};
        std::vector<bool> ended(count);
        kernel = [&] { function(arguments), ended[threadIdx.x] = true; };
        for (unsigned i = 0; i < count; i++) {
            getcontext(&threads[i]);
            threads[i].uc_stack = {&stacks[i * STACK], 0, STACK}, threads[i].uc_link = &scheduler;
            makecontext(&threads[i], [] { kernel(); }, 0);
        }
        while (std::ranges::count(ended, false)) {
            for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++) {
                if (!ended[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
            }
        }
    }
}
