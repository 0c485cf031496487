// What all kernels use.

constexpr int WARP = 32;

__device__ inline float minus_infinity() {
    return __int_as_float(0xff800000);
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

__device__ inline void load8(float * to, const float * from) {
    load4(to, from), load4(to + 4, from + 4);
}

// Eight inputs for the tensor cores.
__device__ inline uint4 shrunk_halves(const float * x) {
    const auto pair = [&](int i) { return pack_halves(x[i] / SHRINK, x[i + 1] / SHRINK); };
    return {pair(0), pair(2), pair(4), pair(6)};
}

// Where a token's chunk lies in a matmul's input of so many chunks. An octet's chunks are neighbours, in an order that
// gives the four quarters that are read together different banks.
__device__ inline unsigned chunk_place(unsigned token, unsigned chunk, unsigned chunks) {
    return (token / 8 * chunks + chunk) * 8 + (token % 8 ^ ((chunk >> 3 ^ chunk >> 6) & 3) * 2);
}

// Sorts as the float does.
__device__ inline unsigned sort_key(float value) {
    const unsigned bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}
