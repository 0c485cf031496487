// Finds a draft's likeliest token while reading a third of the output matrix or less. The screen names each class's best
// token, and only those get their logit from the matrix. The module is compiled with FORMAT, which is one of formats.cu.

// Gives `use` the number and the weights of each run of a token's row, which a warp's threads share. The format must have
// no grid, and read nothing past its block.
template <class Use>
__device__ inline void for_each_run(const Screen & a, int token, Use use) {
    const long long start = token * a.weights.row_bytes;
    const unsigned * row = reinterpret_cast<const unsigned *>(a.weights.data + start / 16 * 16);
    for (int quarter = threadIdx.x % WARP; quarter < a.width / 64; quarter += WARP) {
        const Quarter own{row, int(start % 16) + quarter / 4 * FORMAT::BYTES, quarter % 4};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float weights[16];
            decode_run<FORMAT>(weights, own, i, Book{a.codebook.levels});
            use(quarter / 4 * 16 + FORMAT::place(quarter % 4, i), weights);
        }
    }
}

// A warp fills one slot. A code stands for -3, -1, 1 or 3, and the steps between them lie a row's root mean square apart.
KERNEL(SCREEN_WARPS * WARP) make_screen(const __grid_constant__ Screen a) {
    const int slot = blockIdx.x * SCREEN_WARPS + threadIdx.x / WARP, token = min(slot % a.slots * SCREEN_CLASSES + slot / a.slots, a.vocabulary - 1);
    wait_for_inputs();
    float squares = 0, agreement = 0;
    for_each_run(a, token, [&](int, const float * weights) {
#pragma unroll
        for (int i = 0; i < 16; i++) squares += weights[i] * weights[i];
    });
    squares = lane_sum(squares);
    const float step = sqrtf(squares / a.width);
    for_each_run(a, token, [&](int run, const float * weights) {
        unsigned codes = 0;
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const int code = (weights[i] >= -step) + (weights[i] >= 0) + (weights[i] >= step);
            codes |= unsigned(code) << (i % 4 * 8 + i / 4 * 2), agreement += weights[i] * (2 * code - 3);
        }
        // Of 16 runs, each of four neighbours has every fourth.
        a.codes[(slot / 16 * (a.width / 256) + run / 16) * 256 + slot % 16 * 16 + run % 4 * 4 + run % 16 / 4] = codes;
    });
    // With this scale, the estimate of a row's product with itself is right.
    agreement = lane_sum(agreement);
    if (threadIdx.x % WARP == 0) a.scales[slot] = agreement > 0 ? squares / agreement : 0;
}

// Rounds one input to bytes with one scale, which does not bear on the order, and gives their sum.
__device__ inline int round_to_bytes(uint4 * to, const float * input, int width) {
    float x[4], most = 0;
    int sum = 0;
#pragma unroll 8
    for (int at = threadIdx.x % WARP * 4; at < width; at += 4 * WARP) {
        load4(x, input + at);
        most = fmaxf(fmaxf(fmaxf(most, fabsf(x[0])), fmaxf(fabsf(x[1]), fabsf(x[2]))), fabsf(x[3]));
    }
    const float factor = 127 / lane_max(most);
#pragma unroll 8
    for (int at = threadIdx.x % WARP * 4; at < width; at += 4 * WARP) {
        load4(x, input + at);
        unsigned four = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) four |= (__float2int_rn(x[i] * factor) & 255u) << 8 * i;
        reinterpret_cast<unsigned *>(to)[at / 4] = four, sum = __dp4a(int(four), 0x01010101, sum);
    }
    return __reduce_add_sync(~0u, sum);
}

// A warp has a class, and block y some rows of the input. A block gives the best of its classes' tokens.
KERNEL(SCREEN_WARPS * WARP, 4) screen_classes(const __grid_constant__ Screen a) {
    // All rows in bytes, and later one row in floats, with a gap after each quarter of a block.
    __shared__ union {
        uint4 inputs[SCREEN_ROWS][MOST_SCREEN_WIDTH / 16 + 4];
        float4 floats[MOST_SCREEN_WIDTH / 64 * 17];
    } w;
    __shared__ int input_sums[SCREEN_ROWS];
    __shared__ float2 found[SCREEN_WARPS];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, blocks = a.width / 256, tiles = a.slots / 16;
    const int first = blockIdx.y * SCREEN_ROWS, rows = min(a.rows - first, int(SCREEN_ROWS)), own_class = blockIdx.x * SCREEN_WARPS + warp;
    wait_for_inputs();
    if (warp < rows) input_sums[warp] = round_to_bytes(w.inputs[warp], a.input + (first + warp) * a.width, a.width);
    __syncthreads();

    // A score's key, with its slot in the lowest bits.
    unsigned keys[2] = {};
    for (int tile = 0; tile < tiles; tile++) {
        const uint4 * codes = reinterpret_cast<const uint4 *>(a.codes) + (own_class * tiles + tile) * blocks * 2 * WARP + lane;
        const uint4 * own = w.inputs[min(lane / 4, rows - 1)] + lane % 4;
        const float scales[2] = {a.scales[own_class * a.slots + 16 * tile + lane / 4], a.scales[own_class * a.slots + 16 * tile + lane / 4 + 8]};
        int sums[4] = {};
#pragma unroll 4
        for (int block = 0; block < blocks; block++) {
            const uint4 upper = codes[2 * block * WARP], lower = codes[(2 * block + 1) * WARP];
            const auto multiply = [&](unsigned above, unsigned below, uint4 x) {
                const auto left = [&](int bit) { return uint4{field(above, 2, bit), field(below, 2, bit), field(above, 2, bit + 2), field(below, 2, bit + 2)}; };
                multiply_add(sums, left(0), x.x, x.y), multiply_add(sums, left(4), x.z, x.w);
            };
            multiply(upper.x, lower.x, own[16 * block]), multiply(upper.y, lower.y, own[16 * block + 4]);
            multiply(upper.z, lower.z, own[16 * block + 8]), multiply(upper.w, lower.w, own[16 * block + 12]);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int slot = 16 * tile + lane / 4 + i / 2 * 8, row = min(lane % 4 * 2 + i % 2, rows - 1);
            const unsigned key = (sort_key(scales[i / 2] * (2 * sums[i] - 3 * input_sums[row])) & ~(MOST_SCREEN_SLOTS - 1u)) | slot;
            if (slot * SCREEN_CLASSES + own_class < a.vocabulary && key > keys[i % 2]) keys[i % 2] = key;
        }
    }

    for (int row = 0; row < rows; row++) {
        const unsigned key = __reduce_max_sync(~0u, lane % 4 == row / 2 ? (row % 2 ? keys[1] : keys[0]) : 0);
        const int token = key % MOST_SCREEN_SLOTS * SCREEN_CLASSES + own_class;
        __syncthreads();
#pragma unroll 2
        for (int at = threadIdx.x; at < a.width / 4; at += blockDim.x) w.floats[at + at / 16] = reinterpret_cast<const float4 *>(a.input + (first + row) * a.width)[at];
        __syncthreads();
        float logit = 0;
        for_each_run(a, token, [&](int run, const float * weights) {
            float x[16];
            load8(x, &w.floats[4 * run + run / 4].x), load8(x + 8, &w.floats[4 * run + run / 4 + 2].x);
#pragma unroll
            for (int i = 0; i < 16; i++) logit += weights[i] * x[i];
        });
        logit = lane_sum(logit);
        if (lane == 0) found[warp] = {logit, float(token)};
        __syncthreads();
        float2 best = found[0];
        for (const float2 & other : found) best = other.x > best.x ? other : best;
        if (threadIdx.x == 0) a.output[(first + row) * gridDim.x + blockIdx.x] = best.x, a.output[(a.rows + first + row) * gridDim.x + blockIdx.x] = best.y;
    }
}
