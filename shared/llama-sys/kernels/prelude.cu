// What all kernels use. They are compiled at start by NVRTC, so they include no header.

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)

constexpr int WARP = 32;

// From Hopper on, a kernel starts while the one before it still runs, and may read nothing but weights until here.
__device__ inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline float minus_infinity() {
    return __int_as_float(0xff800000);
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

// The head and batch of this block.
__device__ inline const char * own_head(const Strided & tensor) {
    return tensor.data + blockIdx.y * tensor.head_bytes + blockIdx.z * tensor.batch_bytes;
}

__device__ inline float sigmoid(float x) {
    return 1.0f / (1.0f + expf(-x));
}

__device__ inline float silu(float x) {
    return x / (1.0f + expf(-x));
}

// The sum over each group of `LANES` neighbouring threads, in all of them.
template <int LANES = WARP>
__device__ inline float lane_sum(float value) {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

template <int LANES = WARP>
__device__ inline float lane_max(float value) {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
    return value;
}

__device__ inline void load4(float * to, const float * from) {
    const float4 four = *reinterpret_cast<const float4 *>(from);
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
}

__device__ inline void store4(float * to, const float * from) {
    *reinterpret_cast<float4 *>(to) = make_float4(from[0], from[1], from[2], from[3]);
}

__device__ inline unsigned shared_address(const void * pointer) {
    return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 bytes to shared memory.
__device__ inline void start_copy(void * to, const void * from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Waits for the copies of the whole block.
__device__ inline void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}
