// The instructions that have no C++ name. Kernels are compiled at start by NVRTC, so they include no header.

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

// Tells the host how much shared memory a kernel's `workspace` takes.
#define WORKSPACE(kernel, ...) extern "C" { __device__ unsigned kernel##_workspace = sizeof(__VA_ARGS__); }

// From Hopper on, a kernel starts while the one before it still runs, and may read nothing but weights until here.
__device__ inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Keeps a value in a register, where the compiler would work it out again at each use.
__device__ inline unsigned held(unsigned value) {
    asm volatile("" : "+r"(value));
    return value;
}

__device__ inline float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline unsigned pack_halves(float low, float high) {
    unsigned packed;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
}

__device__ inline unsigned shared_address(const void * pointer) {
    return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// `held`, for a place in shared memory.
template <class T>
__device__ inline T * held(T * shared) {
    return static_cast<T *>(__cvta_shared_to_generic(held(shared_address(shared))));
}

__device__ inline unsigned shared_word(unsigned address) {
    return *static_cast<const unsigned *>(__cvta_shared_to_generic(address));
}

// Starts a copy of 16 bytes to shared memory. What is not `present` is not read, and arrives as zeros.
__device__ inline void start_copy(void * to, const void * from, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// Waits for the copies of the whole block.
__device__ inline void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// `sum` plus the products of four unsigned bytes with four signed ones.
__device__ inline int mixed_dp4a(unsigned left, int right, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(left), "r"(right));
    return sum;
}

// `__byte_perm`, but a pick with its fourth bit gives that byte's top bit in all eight.
__device__ inline unsigned permute_bytes(unsigned low, unsigned high, unsigned picks) {
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(picks) : "r"(low), "r"(high));
    return picks;
}

// sums (16 x 8) += left (16 x 8) * right (8 x 8)
__device__ inline void multiply_add(float (&sums)[4], uint2 left, unsigned right) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(left.x), "r"(left.y), "r"(right));
}

// sums (16 x 8) += left (16 x 16) * right (16 x 8)
__device__ inline void multiply_add(float (&sums)[4], uint4 left, unsigned right_low, unsigned right_high) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right_low), "r"(right_high));
}

// A launch with too little ends here, before it can give a wrong result.
template <class Workspace>
__device__ inline Workspace & workspace() {
    extern __shared__ uint4 memory[];
    unsigned bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    if (bytes < sizeof(Workspace)) __trap();
    return *reinterpret_cast<Workspace *>(memory);
}

__device__ inline float power_of_two(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

__device__ inline float2 unpack_halves(unsigned packed) {
    float2 pair;
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(pair.x), "=f"(pair.y) : "r"(packed));
    return pair;
}

// One of two halves, twice. An instruction on halves does that for nothing.
__device__ inline unsigned doubled(unsigned pair, int which) {
    unsigned both;
    if (which) asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(both) : "r"(pair));
    else asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(both) : "r"(pair));
    return both;
}

// (levels - zero) * scale, on pairs of halves.
__device__ inline unsigned scale_halves(unsigned levels, unsigned zero, unsigned scale) {
    unsigned result;
    asm("{.reg .b32 level; sub.f16x2 level, %1, %2; mul.f16x2 %0, level, %3;}" : "=r"(result) : "r"(levels), "r"(zero), "r"(scale));
    return result;
}

// The same plus `offset`, with one rounding.
__device__ inline unsigned scale_halves(unsigned levels, unsigned zero, unsigned scale, unsigned offset) {
    unsigned result;
    asm("{.reg .b32 level; sub.f16x2 level, %1, %2; fma.rn.f16x2 %0, level, %3, %4;}" : "=r"(result) : "r"(levels), "r"(zero), "r"(scale), "r"(offset));
    return result;
}

// (word & mask) ^ flip. The compiler makes two instructions of that when both are constants.
__device__ inline unsigned mask_and_flip(unsigned word, unsigned mask, unsigned flip) {
    unsigned result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(flip));
    return result;
}

// `multiply_add` with sums in halves.
__device__ inline void multiply_add(uint2 & sums, uint4 left, unsigned right_low, unsigned right_high) {
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
        : "+r"(sums.x), "+r"(sums.y)
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right_low), "r"(right_high));
}

// sums (16 x 8) += left (16 x 32) * right (32 x 8), of signed bytes.
__device__ inline void multiply_add(int (&sums)[4], uint4 left, unsigned right_low, unsigned right_high) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right_low), "r"(right_high));
}

// start + left (16 x 32) * right (32 x 8), of signed bytes.
__device__ inline void multiply_bytes(int (&sums)[4], uint4 left, unsigned right_low, unsigned right_high, int start) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
        : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right_low), "r"(right_high), "r"(start));
}

// start + left (16 x 16) * right (16 x 8), of signed bytes.
__device__ inline void multiply_bytes(int (&sums)[4], uint2 left, unsigned right, int start) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%7,%7,%7};"
        : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3]) : "r"(left.x), "r"(left.y), "r"(right), "r"(start));
}

// Of an 8 x 8 matrix of halves, of which each thread has two.
__device__ inline unsigned transposed(unsigned pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Four 8 x 8 matrices of halves, or 8 x 16 of bytes. Each thread names one of their 32 rows.
__device__ inline uint4 load_matrices(const uint4 * row) {
    uint4 four;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w) : "r"(shared_address(row)) : "memory");
    return four;
}

__device__ inline void load_transposed(unsigned (&to)[4], const uint4 * row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}

__device__ inline void end_copy_group() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this warp's groups of copies but the last `PENDING`.
template <int PENDING>
__device__ inline void finish_copy_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
    __syncwarp();
}
