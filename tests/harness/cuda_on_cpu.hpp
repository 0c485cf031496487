// Stands in for CUDA and for the kernels' files of instructions, so that a kernel's arithmetic can be tested without a GPU. A block's
// threads are coroutines that take turns at each barrier. It shows nothing about races or speed.
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#define KERNEL(...) extern "C" void
#define WORKSPACE(...)
#define __device__
#define __grid_constant__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

auto min(auto a, auto b) { return a < b ? a : b; }
struct Index { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;
struct alignas(8) float2 { float x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

static ucontext_t scheduler;
static std::vector<ucontext_t> threads;
static std::function<void()> kernel;
// The running thread's number in its block, and each thread's groups of copies that have been started.
static unsigned self;
static std::deque<std::vector<std::function<void()>>> copies[1024];

struct Barrier {
    size_t arrived = 0;
    void wait(size_t count) {
        for (const size_t end = (arrived++ / count + 1) * count; arrived < end;) swapcontext(&threads[self], &scheduler);
    }
};
static Barrier block_barrier, warp_barriers[32];

void __syncthreads() { block_barrier.wait(threads.size()); }

void __syncwarp() { warp_barriers[self / 32].wait(min(32u, unsigned(threads.size()) - self / 32 * 32)); }

bool __syncthreads_or(bool own) {
    static bool offered[1024];
    offered[self] = own, __syncthreads();
    own = std::count(offered, offered + threads.size(), true), __syncthreads();
    return own;
}

// What each thread of the warp offers. Two sets of places take turns.
template <typename T>
const std::array<T, 32> & of_warp(T own) {
    static std::array<T, 32> offered[32][2];
    auto & all = offered[self / 32][warp_barriers[self / 32].arrived / 32 % 2];
    all[self % 32] = own, __syncwarp();
    return all;
}

template <typename T> T __shfl_sync(unsigned, T value, int lane) { return of_warp(value)[lane % 32]; }
template <typename T> T __shfl_xor_sync(unsigned, T value, int step) { return of_warp(value)[self % 32 ^ step]; }
int __shfl_up_sync(unsigned, int value, unsigned step) { return of_warp(value)[self % 32 - (self % 32 >= step) * step]; }
unsigned __reduce_max_sync(unsigned, unsigned value) { return std::ranges::max(of_warp(value)); }

int __reduce_add_sync(unsigned, int value) {
    const auto & all = of_warp(value);
    return std::accumulate(all.begin(), all.end(), 0);
}

unsigned __ballot_sync(unsigned, bool value) { return __reduce_add_sync(0, unsigned(value) << self % 32); }

unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned picked = 0;
    for (int i = 0; i < 4; i++) picked |= ((uint64_t(high) << 32 | low) >> (picks >> 4 * i & 7) * 8 & 255) << 8 * i;
    return picked;
}

unsigned permute_bytes(unsigned low, unsigned high, unsigned picks) {
    unsigned picked = __byte_perm(low, high, picks);
    for (int i = 0; i < 32; i += 8) {
        if (picks >> i / 2 & 8) picked = (picked & ~(255u << i)) | (picked >> (i + 7) & 1) * 255 << i;
    }
    return picked;
}

template <typename Left, typename Right = int8_t>
int byte_products(unsigned left, unsigned right, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += Left(left >> shift) * Right(right >> shift);
    return sum;
}

int __dp4a(int left, int right, int sum) { return byte_products<int8_t>(left, right, sum); }
unsigned __dp4a(unsigned left, unsigned right, unsigned sum) { return byte_products<uint8_t, uint8_t>(left, right, sum); }
int mixed_dp4a(unsigned left, int right, int sum) { return byte_products<uint8_t>(left, right, sum); }
unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) { return (uint64_t(high) << 32 | low) >> shift % 32; }
int __popc(unsigned bits) { return std::popcount(bits); }
int __float2int_rn(float value) { return std::lrint(value); }
auto __ldcg(const auto * from) { return *from; }
float __int_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
float from_half(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
void wait_for_inputs() {}
auto held(auto value) { return value; }
// All shared memory is static here, and so lies near any other such variable.
unsigned shared_address(const void * pointer) { return uintptr_t(pointer) - uintptr_t(&self); }
unsigned shared_word(unsigned address) { return *reinterpret_cast<const unsigned *>(uintptr_t(&self) + int(address)); }
int __ffs(unsigned bits) { return __builtin_ffs(bits); }
int atomicAdd(int * at, int value) { return std::exchange(*at, *at + value); }
unsigned atomicExch(unsigned * at, unsigned value) { return std::exchange(*at, value); }
unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
float2 make_float2(float x, float y) { return {x, y}; }
uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
float rsqrtf(float x) { return 1 / std::sqrt(x); }
float __fdividef(float x, float y) { return x / y; }
#define __float_as_int(value) int(__float_as_uint(value))
#define __uint_as_float __int_as_float
#define __sinf sinf
#define __cosf cosf
#define __expf expf
#define __log2f log2f
#define power_of_two exp2f

unsigned pack_halves(float low, float high) { return std::bit_cast<unsigned>(std::array{_Float16(low), _Float16(high)}); }
float2 unpack_halves(unsigned packed) { return {from_half(packed), from_half(packed >> 16)}; }
unsigned doubled(unsigned pair, int which) { return (pair >> 16 * which & 0xffff) * 0x10001; }
unsigned mask_and_flip(unsigned word, unsigned mask, unsigned flip) { return (word & mask) ^ flip; }

unsigned scale_halves(unsigned levels, unsigned zero, unsigned scale, unsigned offset = 0) {
    const float2 a = unpack_halves(levels), b = unpack_halves(zero), c = unpack_halves(scale), d = unpack_halves(offset);
    return pack_halves((a.x - b.x) * c.x + d.x, (a.y - b.y) * c.y + d.y);
}

// The tensor cores' product. Four neighbouring threads have a row of the left operand, and a column of the right.
template <typename Sum, typename Products>
void tile_product(Sum (&sums)[4], uint4 left, unsigned right_low, unsigned right_high, Products products) {
    const auto & all = of_warp(std::array{left.x, left.y, left.z, left.w, right_low, right_high});
    for (int i = 0; i < 32; i++) {
        const int own = i / 8, part = i % 4, half = i / 4 % 2, column = self % 4 * 2 + own % 2;
        sums[own] += products(all[self % 32 / 4 * 4 + part][2 * half + own / 2], all[4 * column + part][4 + half]);
    }
}

void multiply_add(float (&sums)[4], uint4 left, unsigned right_low, unsigned right_high) {
    tile_product(sums, left, right_low, right_high, [](unsigned a, unsigned b) {
        return from_half(a) * from_half(b) + from_half(a >> 16) * from_half(b >> 16);
    });
}

void multiply_add(int (&sums)[4], uint4 left, unsigned right_low, unsigned right_high) {
    tile_product(sums, left, right_low, right_high, [](int a, int b) { return __dp4a(a, b, 0); });
}

void multiply_bytes(int (&sums)[4], uint4 left, unsigned right_low, unsigned right_high, int start) {
    std::ranges::fill(sums, start), multiply_add(sums, left, right_low, right_high);
}

void multiply_add(float (&sums)[4], uint2 left, unsigned right) { multiply_add(sums, uint4{left.x, left.y}, right, 0); }
void multiply_bytes(int (&sums)[4], uint2 left, unsigned right, int start) { multiply_bytes(sums, uint4{left.x, left.y}, right, 0, start); }

uint4 load_matrices(const uint4 * row) {
    const auto & rows = of_warp(std::bit_cast<std::array<unsigned, 4>>(*row));
    const auto own = [&](int matrix) { return rows[8 * matrix + self % 32 / 4][self % 4]; };
    return {own(0), own(1), own(2), own(3)};
}

void load_transposed(unsigned (&to)[4], const uint4 * row) {
    const auto & rows = of_warp(std::bit_cast<std::array<unsigned short, 8>>(*row));
    for (int i = 0; i < 4; i++) to[i] = rows[8 * i + self % 4 * 2][self % 32 / 4] | rows[8 * i + self % 4 * 2 + 1][self % 32 / 4] << 16;
}

template <class Workspace>
Workspace & workspace() {
    alignas(16) static Workspace memory;
    return memory;
}

// A copy arrives only when it is waited for.
void start_copy(void * to, const void * from, bool present = true) {
    if ((uintptr_t(to) | uintptr_t(from)) % 16) abort();
    copies[self].back().push_back([=] { present ? memcpy(to, from, 16) : memset(to, 0, 16); });
}

void end_copy_group() { copies[self].emplace_back(); }

template <int PENDING>
void finish_copy_groups() {
    for (; copies[self].size() > PENDING + 1; copies[self].pop_front()) {
        for (auto & copy : copies[self].front()) copy();
    }
    __syncwarp();
}

void finish_copies() { end_copy_group(), finish_copy_groups<0>(), __syncthreads(); }

// `function` takes an `Arguments` by value.
template <typename Arguments>
void launch(void (*function)(Arguments), Index grid, Index block, const Arguments & arguments) {
    constexpr size_t STACK = 1 << 16;
    const unsigned count = block.x * block.y * block.z;
    const auto place = [](unsigned at, Index in) { return Index{at % in.x, at / in.x % in.y, at / in.x / in.y}; };
    std::vector<char> stacks(count * STACK);
    threads.resize(count), gridDim = grid, blockDim = block;
    for (unsigned at = 0; at < grid.x * grid.y * grid.z; at++) {
        blockIdx = place(at, grid), block_barrier = {}, std::ranges::fill(warp_barriers, Barrier{});
        std::vector<bool> ended(count);
        kernel = [&] { function(arguments), ended[self] = true; };
        for (unsigned i = 0; i < count; i++) {
            getcontext(&threads[i]);
            threads[i].uc_stack = {&stacks[i * STACK], 0, STACK}, threads[i].uc_link = &scheduler, copies[i].assign(1, {});
            makecontext(&threads[i], [] { kernel(); }, 0);
        }
        while (std::ranges::count(ended, false)) {
            for (self = 0; self < count; self++) {
                if (!ended[self]) threadIdx = place(self, block), swapcontext(&scheduler, &threads[self]);
            }
        }
    }
}

// A number from Python as a field of an argument.
template <typename Field>
void assign(Field & field, double value) {
    if constexpr (std::is_pointer_v<Field>) field = reinterpret_cast<Field>(uintptr_t(value));
    else field = value;
}
