// Products of small matrices with a few tokens. For these, ggml's quantize-then-multiply spends its time on launches.

struct WeightRow {
    const char * data;
    int type;
};

__device__ inline WeightRow row_of(const Matrix & matrix, int row) {
    return {matrix.data + row * matrix.row_bytes, matrix.type};
}

// Eight weights, from a multiple of eight on.
__device__ inline void load_weights(float * to, WeightRow row, int start) {
    if (row.type == TYPE_F32) {
        load4(to, reinterpret_cast<const float *>(row.data) + start);
        load4(to + 4, reinterpret_cast<const float *>(row.data) + start + 4);
    } else if (row.type == TYPE_Q8_0) {
        // A block is a half-precision scale and 32 bytes, so it is aligned to two bytes only.
        const unsigned short * block = reinterpret_cast<const unsigned short *>(row.data) + start / 32 * 17;
        const float scale = from_half(block[0]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const unsigned short pair = block[1 + start % 32 / 2 + i];
            to[2 * i] = scale * static_cast<signed char>(pair & 0xff);
            to[2 * i + 1] = scale * static_cast<signed char>(pair >> 8);
        }
    } else {
        const uint4 packed = *reinterpret_cast<const uint4 *>(row.data + 2 * start);
        const unsigned words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const unsigned bits = words[i / 2] >> (i % 2 * 16) & 0xffff;
            to[i] = row.type == TYPE_F16 ? from_half(bits) : __uint_as_float(bits << 16);
        }
    }
}

// Multiplies the rows with this block's tokens. Thread `token * PRODUCT_ROWS + row` of the first warp gets that result.
// Each column may have a factor.
__device__ inline float block_products(const WeightRow * rows, const float * input, int width, int stride, int tokens, const float * factors = nullptr) {
    constexpr int RESULTS = PRODUCT_ROWS * PRODUCT_TOKENS;
    __shared__ float partial[PRODUCT_THREADS / WARP][RESULTS];
    float sums[RESULTS] = {};
    for (int start = threadIdx.x * 8; start < width; start += blockDim.x * 8) {
        float weights[PRODUCT_ROWS][8];
#pragma unroll
        for (int row = 0; row < PRODUCT_ROWS; row++) load_weights(weights[row], rows[row], start);
        if (factors) {
#pragma unroll
            for (int i = 0; i < 8 * PRODUCT_ROWS; i++) weights[i / 8][i % 8] *= factors[start + i % 8];
        }
        wait_for_inputs();
#pragma unroll
        for (int token = 0; token < PRODUCT_TOKENS; token++) {
            const float * from = input + min(blockIdx.y * PRODUCT_TOKENS + token, tokens - 1) * stride + start;
            float x[8];
            load4(x, from);
            load4(x + 4, from + 4);
#pragma unroll
            for (int i = 0; i < 8 * PRODUCT_ROWS; i++) sums[token * PRODUCT_ROWS + i / 8] += weights[i / 8][i % 8] * x[i % 8];
        }
    }
    wait_for_inputs();
#pragma unroll
    for (int i = 0; i < RESULTS; i++) {
        const float sum = lane_sum(sums[i]);
        if (threadIdx.x % WARP == 0) partial[threadIdx.x / WARP][i] = sum;
    }
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < blockDim.x / WARP; warp++) total += partial[warp][threadIdx.x % RESULTS];
    return total;
}

// The token whose result this thread has, or -1.
__device__ inline int own_token(int tokens) {
    const int token = blockIdx.y * PRODUCT_TOKENS + threadIdx.x / PRODUCT_ROWS;
    return threadIdx.x < PRODUCT_ROWS * PRODUCT_TOKENS && token < tokens ? token : -1;
}

KERNEL(PRODUCT_THREADS) small_product(const SmallProduct a) {
    WeightRow rows[PRODUCT_ROWS];
#pragma unroll
    for (int row = 0; row < PRODUCT_ROWS; row++) rows[row] = row_of(a.weights, blockIdx.x * PRODUCT_ROWS + row);
    const float sum = block_products(rows, a.input, a.width, a.width, a.tokens);
    const int token = own_token(a.tokens);
    if (token >= 0) a.output[token * a.rows + blockIdx.x * PRODUCT_ROWS + threadIdx.x % PRODUCT_ROWS] = sum;
}
