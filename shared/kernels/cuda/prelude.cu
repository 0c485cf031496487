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

__device__ inline float swiglu(float gate, float up) {
    return __fdividef(gate, 1 + __expf(-gate)) * up;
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

// Writes a thread's eight inputs as the `chunk`-th of `to`. Four neighbours share a scale.
__device__ inline void store_bytes(const ByteRows & to, long long chunk, const float * x) {
    float most = 0, sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) most = fmaxf(most, fabsf(x[i])), sum += x[i];
    most = lane_max<4>(most), sum = lane_sum<4>(sum);
    const unsigned scale = ((__float_as_uint(most * (1.0f / 127)) + 0xffff) & 0xffff0000) | pack_halves(sum / SUM_SHRINK, 0);
    const float factor = most > 1e-30f ? __fdividef(1, __uint_as_float(scale)) : 0;
    unsigned levels[2] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) levels[i / 4] |= (__float2int_rn(x[i] * factor) & 255u) << i % 4 * 8;
    reinterpret_cast<uint2 *>(to.levels)[chunk] = {levels[0], levels[1]};
    if (threadIdx.x % 4 == 0) to.scales[chunk / 4] = scale;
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

// A warp ranks the first `count` of up to OWN * WARP experts, and thread i gets the i-th. A logit's last nine bits give way
// to its index, so that no two keys are equal.
template <int OWN>
__device__ inline int rank_experts(const float * logits, int experts, int count) {
    const int lane = threadIdx.x % WARP;
    unsigned keys[OWN], last = 0, own = ~0u;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        const int expert = i * WARP + lane;
        keys[i] = expert < experts ? (sort_key(__ldcg(logits + expert)) | (MOST_EXPERTS - 1)) - expert : 0;
    }
    for (int rank = 0; rank < count; rank++) {
        // The keys below the last wrap around, and the nearest becomes the greatest.
        unsigned step = 0;
#pragma unroll
        for (int i = 0; i < OWN; i++) step = keys[i] - last > step ? keys[i] - last : step;
        last += __reduce_max_sync(~0u, step);
        if (lane == rank) own = last;
    }
    return ~own % MOST_EXPERTS;
}

__device__ inline int ranked_expert(const float * logits, int experts, int count) {
    return experts <= MOST_EXPERTS / 2 ? rank_experts<MOST_EXPERTS / WARP / 2>(logits, experts, count) : rank_experts<MOST_EXPERTS / WARP>(logits, experts, count);
}

// The softmax over the logits of the first `count` threads, of which the first has the greatest.
__device__ inline float share_of(float logit, int count) {
    const float top = __shfl_sync(~0u, logit, 0), weight = int(threadIdx.x % WARP) < count ? expf(logit - top) : 0;
    return weight / lane_sum(weight);
}
