// A vision encoder's attention, on the tensor cores. ggml has no such kernel for heads of 72, and without grouped queries
// it does not overlap loading with computing. The method is FlashAttention-2's (Dao, 2023).

__device__ inline uint4 joined(const unsigned (&four)[4]) {
    return {four[0], four[1], four[2], four[3]};
}

// A warp has two tiles of 16 queries. Of each, a thread has rows `lane / 4` and eight further, and two of every 8 columns.
template <int SIZE>
__device__ inline void attend(const Attention & a) {
    // Rows of 11 x 16 bytes fall into different banks, and have room for the zeros that pad a head to 16s.
    constexpr int KEYS = 64, PITCH = 11, STEPS = (SIZE + 15) / 16, PIECES = SIZE / 8;
    __shared__ uint4 keys[2][KEYS][PITCH], values[2][KEYS][PITCH];
    const int lane = threadIdx.x % WARP, column = lane % 4 * 2;
    const int first_row = blockIdx.x * ATTENTION_QUERIES + threadIdx.x / WARP * 32 + lane / 4;
    keys[threadIdx.x / KEYS][threadIdx.x % KEYS][PIECES] = make_uint4(0, 0, 0, 0);
    wait_for_inputs();

    const char * all_keys = own_head(a.keys), * all_values = own_head(a.values);
    const auto fetch = [&](int stage, int start) {
#pragma unroll
        for (int i = threadIdx.x; i < KEYS * PIECES; i += ATTENTION_THREADS) {
            const int row = i / PIECES, piece = i % PIECES, key = min(start + row, a.key_count - 1);
            start_copy(&keys[stage][row][piece], all_keys + key * a.keys.token_bytes + piece * 16);
            start_copy(&values[stage][row][piece], all_values + key * a.values.token_bytes + piece * 16);
        }
    };
    fetch(0, 0);

    unsigned queries[2][STEPS][4];
    const float scale = a.scale * 1.4426950409f;  // so that the softmax can use powers of two
#pragma unroll
    for (int i = 0; i < 2 * STEPS * 4; i++) {
        const int tile = i / (STEPS * 4), step = i / 4 % STEPS, part = i % 4;
        const int row = min(first_row + tile * 16 + part % 2 * 8, a.query_count - 1), at = step * 16 + part / 2 * 8;
        const float * query = reinterpret_cast<const float *>(own_head(a.queries) + row * a.queries.token_bytes) + at + column;
        queries[tile][step][part] = at < SIZE ? pack_halves(query[0] * scale, query[1] * scale) : 0;
    }

    float sums[2][PIECES][4] = {}, totals[2][2] = {};
    float highest[2][2] = {{minus_infinity(), minus_infinity()}, {minus_infinity(), minus_infinity()}};
    for (int start = 0, stage = 0; start < a.key_count; start += KEYS, stage ^= 1) {
        finish_copies();
        if (start + KEYS < a.key_count) fetch(stage ^ 1, start + KEYS);

        float scores[2][KEYS / 8][4] = {};
#pragma unroll
        for (int i = 0; i < STEPS * KEYS / 16; i++) {
            const int step = i / (KEYS / 16), group = i % (KEYS / 16);
            const uint4 right = load_matrices(&keys[stage][group * 16 + lane / 16 * 8 + lane % 8][step * 2 + lane / 8 % 2]);
#pragma unroll
            for (int tile = 0; tile < 2; tile++) {
                multiply_add(scores[tile][group * 2], joined(queries[tile][step]), right.x, right.y);
                multiply_add(scores[tile][group * 2 + 1], joined(queries[tile][step]), right.z, right.w);
            }
        }
        if (start + KEYS > a.key_count) {
#pragma unroll
            for (int i = 0; i < KEYS; i++) {
                if (start + i / 4 % 8 * 8 + column + i % 2 >= a.key_count) scores[i / 32][i / 4 % 8][i % 4] = minus_infinity();
            }
        }

        unsigned weights[2][KEYS / 16][4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int tile = i / 2, half = i % 2;
            float high = highest[tile][half];
#pragma unroll
            for (int j = 0; j < KEYS / 4; j++) high = fmaxf(high, scores[tile][j / 2][half * 2 + j % 2]);
            high = lane_max<4>(high);
            const float fade = power_of_two(highest[tile][half] - high);
            highest[tile][half] = high;
            totals[tile][half] *= fade;
#pragma unroll
            for (int j = 0; j < 2 * PIECES; j++) sums[tile][j / 2][half * 2 + j % 2] *= fade;
#pragma unroll
            for (int j = 0; j < KEYS / 8; j++) {
                const float first = power_of_two(scores[tile][j][half * 2] - high);
                const float second = power_of_two(scores[tile][j][half * 2 + 1] - high);
                totals[tile][half] += first + second;
                weights[tile][j / 2][j % 2 * 2 + half] = pack_halves(first, second);
            }
        }

#pragma unroll
        for (int i = 0; i < KEYS / 32 * PIECES; i++) {
            const int group = i / PIECES, piece = i % PIECES;
            unsigned right[4];
            load_transposed(right, &values[stage][group * 32 + lane][piece]);
#pragma unroll
            for (int j = 0; j < 4; j++) multiply_add(sums[j % 2][piece], joined(weights[j % 2][group * 2 + j / 2]), right[j / 2 * 2], right[j / 2 * 2 + 1]);
        }
    }

#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int tile = i / 2, half = i % 2, row = first_row + tile * 16 + half * 8;
        const float share = 1.0f / lane_sum<4>(totals[tile][half]);
        float * output = a.output + ((static_cast<long long>(blockIdx.z) * a.query_count + row) * gridDim.y + blockIdx.y) * SIZE + column;
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++) {
            const float * sum = sums[tile][piece] + half * 2;
            if (row < a.query_count) *reinterpret_cast<float2 *>(output + piece * 8) = make_float2(sum[0] * share, sum[1] * share);
        }
    }
}

KERNEL(ATTENTION_THREADS) attention_64(const Attention a) {
    attend<64>(a);
}

KERNEL(ATTENTION_THREADS) attention_72(const Attention a) {
    attend<72>(a);
}
