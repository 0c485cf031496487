// Writes a pass's keys and values to their cells, and prepares its queries. A warp has one head of one row, and a thread
// one number of each of its eight blocks.
//
// Like llama.cpp, it multiplies what will be quantized by Sylvester's Hadamard matrix over the root of its size, which
// spreads outliers and is its own inverse. Quantized keys, and with them the queries, are rotated as whole heads of 256;
// quantized values in runs of 64. The two are decided apart, and f16 is never rotated.

constexpr int STORE_WARPS = 4;

template <int SIZE>
__device__ inline void rotate(float (&x)[8]) {
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) butterfly_across(x, step);
#pragma unroll
    for (int step = 1; step < SIZE / WARP; step *= 2) butterfly_within(x, step);
#pragma unroll
    for (float & own : x) own *= SIZE == 256 ? 1.0f / 16 : 1.0f / 8;
}

__device__ inline void norm_and_rope(const PagedAttention & a, int row, const float (&weights)[8], float (&x)[8]) {
    __shared__ float heads[STORE_WARPS][HEAD];
    float * head = heads[threadIdx.x / WARP];
    const int lane = threadIdx.x % WARP, pairs = a.rope_dimensions / 2, rows = a.sequences * a.tokens;
    float angle = rope_angle(a, a.positions + row, rows, lane), squares = 0;
#pragma unroll
    for (float own : x) squares += own * own;
    const float factor = rsqrtf(lane_sum(squares) / HEAD + a.epsilon);
#pragma unroll
    for (int i = 0; i < 8; i++) head[i * WARP + lane] = x[i] * factor * weights[i];
    __syncwarp();
#pragma unroll 1
    for (int pair = lane; pair < pairs; pair += WARP) {
        if (pair != lane) angle = rope_angle(a, a.positions + row, rows, pair);
        const float low = head[pair], high = head[pair + pairs], magnitude = a.rope_scaling[ROPE_MAGNITUDE];
        const float sine = magnitude * __sinf(angle), cosine = magnitude * __cosf(angle);
        head[pair] = low * cosine - high * sine, head[pair + pairs] = low * sine + high * cosine;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = head[i * WARP + lane];
}

// Rounds as ggml's set_rows does.
template <int TYPE>
__device__ inline void write_head(void * to, const float (&x)[8]) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        unsigned char * block = static_cast<unsigned char *>(to) + i * HEAD_BYTES<TYPE> / 8;
        if constexpr (TYPE == F16) {
            reinterpret_cast<unsigned short *>(block)[lane] = pack_halves(x[i], 0);
        } else {
            const unsigned size = __float_as_uint(fabsf(x[i])), largest = __reduce_max_sync(~0u, size);
            const float scale = TYPE == Q8_0 ? __uint_as_float(largest) / 127
                                             : __shfl_sync(~0u, x[i], __ffs(__ballot_sync(~0u, size == largest)) - 1) / -8;
            const float level = x[i] * (scale ? 1 / scale : 0);
            if (lane == 0) *reinterpret_cast<unsigned short *>(block) = pack_halves(scale, 0);
            if constexpr (TYPE == Q8_0) {
                block[2 + lane] = int(roundf(level));
            } else {
                const int low = min(15, int(level + 8.5f)), high = __shfl_xor_sync(~0u, low, 16);
                if (lane < 16) block[2 + lane] = low | high << 4;
            }
        }
    }
}

// The rotation has left no outliers, so one scale serves the whole head.
__device__ inline void write_query_bytes(uint4 * to, const float (&x)[8]) {
    const int lane = threadIdx.x % WARP;
    float largest = 1e-20f;
#pragma unroll
    for (float own : x) largest = fmaxf(largest, fabsf(own));
    const float scale = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(largest))) / 127, factor = 1 / scale;
#pragma unroll
    for (int i = 0; i < 8; i++) reinterpret_cast<signed char *>(to)[i * WARP + lane] = int(rintf(x[i] * factor));
    // The rotation has spread a NaN to every number, and bytes would hide it.
    if (lane == 0) to[HEAD / 16].x = __float_as_uint(scale / (KEY_TYPE == Q4_0 ? 16 : 1) + 0 * x[0]);
}

// Block x is the row. Its warps, counted along y, have the keys, then the values, then any queries.
KERNEL(STORE_WARPS * WARP) paged_store(const PagedAttention a) {
    const int row = blockIdx.x, job = blockIdx.y * STORE_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int heads = a.queries ? a.kv_heads * GROUP : 0;
    const bool is_key = job < a.kv_heads, is_query = job >= 2 * a.kv_heads;
    const int head = job - (is_key ? 0 : is_query ? 2 : 1) * a.kv_heads;
    const bool is_idle = is_query && head >= heads;
    float weights[8], x[8];
#pragma unroll
    for (int i = 0; i < 8; i++) weights[i] = (is_query && !is_idle ? a.query_norm : a.key_norm)[i * WARP + lane];
    wait_for_inputs();
    if (is_idle) return;

    const float * input = is_query ? a.queries + (size_t(row) * heads + head) * 2 * HEAD
                                   : (is_key ? a.keys : a.values) + (size_t(row) * a.kv_heads + head) * HEAD;
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = input[i * WARP + lane];
    const int sequence = row / a.tokens, token = row % a.tokens, index = cells_before(a, sequence) + token;
    char * cell = cell_address(a, pages_of(a, sequence)[index / PAGE], index);

    if (is_key || is_query) {
        norm_and_rope(a, row, weights, x);
        if (KEY_TYPE != F16) rotate<256>(x);
    } else {
        if (VALUE_TYPE != F16) rotate<64>(x);
        // The pass's earlier tokens give this value a weight of zero, which hides it only if it is finite as a half.
#pragma unroll
        for (float & own : x) own = fminf(fmaxf(own, -65000.0f), 65000.0f);
    }

    if (is_query) {
#pragma unroll
        for (float & own : x) own *= a.scale * 1.4426950409f;  // so that the softmax can use powers of two
        uint4 * query = place_for_query(a, sequence, token, head);
        if (BYTE_SCORES) write_query_bytes(query, x);
        else write_head<F16>(query, x);
    } else if (KEY_TYPE == VALUE_TYPE || is_key) {
        write_head<KEY_TYPE>(cell + (is_key ? key_offset(head) : value_offset(a, head)), x);
    } else {
        write_head<VALUE_TYPE>(cell + value_offset(a, head), x);
    }
}
