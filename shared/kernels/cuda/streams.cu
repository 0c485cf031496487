// The mix of the residual streams for a few tokens, in two launches.

__device__ inline float * parts_of(const StreamMix & a, int token, int stream) {
    return a.parts + (token * STREAMS + stream) * (a.rank + PART_TAIL);
}

__device__ inline float & norm_factor(const StreamMix & a, int token, int stream) {
    return parts_of(a, token, stream)[a.rank + STREAMS];
}

__device__ inline void write_norm_factors(const StreamMix & a, int stream) {
    wait_for_inputs();
    const int end = min(int(blockIdx.y + 1) * PRODUCT_TOKENS, a.tokens);
    for (int token = blockIdx.y * PRODUCT_TOKENS + threadIdx.x / WARP; token < end; token += blockDim.x / WARP) {
        float squares = 0, x[4];
#pragma unroll 8
        for (int at = threadIdx.x % WARP * 4; at < a.width; at += 4 * WARP) {
            load4(x, a.streams + (token * STREAMS + stream) * a.width + at);
            squares += x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
        }
        squares = lane_sum(squares);
        if (threadIdx.x % WARP == 0) norm_factor(a, token, stream) = rsqrtf(squares / a.width + a.epsilon);
    }
}

// Block z is the stream. The first along x finds its norm, and each other has four rows.
KERNEL(PRODUCT_THREADS) mix_down(const StreamMix a) {
    const int stream = blockIdx.z, first = (int(blockIdx.x) - 1) * PRODUCT_ROWS;
    if (first < 0) return write_norm_factors(a, stream);
    const Matrix matrix = first < a.rank ? a.down : a.inject;
    WeightRow rows[PRODUCT_ROWS];
#pragma unroll
    for (int i = 0; i < PRODUCT_ROWS; i++) {
        rows[i] = row_of(matrix, first % a.rank + i);
        rows[i].data += stream * (matrix.row_bytes / STREAMS);
    }
    const int start = stream * a.width;
    const float sum = block_products(rows, a.streams + start, a.width, STREAMS * a.width, a.tokens, a.norm + start);
    const int token = own_token(a.tokens);
    if (token >= 0) parts_of(a, token, stream)[first + threadIdx.x % PRODUCT_ROWS] = sum;
}

// A row's product with all the normed streams, over their number.
__device__ inline float mean_product(const StreamMix & a, int token, int row) {
    float sum = 0;
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) sum += parts_of(a, token, stream)[row] * norm_factor(a, token, stream);
    return sum / STREAMS;
}

// A warp makes one column of the output, from that column's gate in each stream.
KERNEL(MIX_WARPS * WARP) mix_up(const StreamMix a) {
    static_assert(MIX_WARPS * WARP == MOST_RANK && MOST_RANK == 8 * WARP, "a thread has one activation, and eight weights of a row");
    __shared__ float4 activations[PRODUCT_TOKENS][MOST_RANK / 4];
    const int lane = threadIdx.x % WARP, column = blockIdx.x * MIX_WARPS + threadIdx.x / WARP, first = blockIdx.y * PRODUCT_TOKENS;
    float weights[STREAMS][8];
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) load_weights(weights[stream], row_of(a.up, stream * a.width + column), min(8 * lane, a.rank - 8));
    const int own_stream = lane % STREAMS, token = min(first + lane / STREAMS % PRODUCT_TOKENS, a.tokens - 1);
    float normed = a.norm[own_stream * a.width + column];
    wait_for_inputs();
    normed *= a.streams[(token * STREAMS + own_stream) * a.width + column] * norm_factor(a, token, own_stream);
#pragma unroll
    for (int i = 0; i < PRODUCT_TOKENS; i++) {
        const float activation = threadIdx.x < a.rank ? silu(mean_product(a, min(first + i, a.tokens - 1), threadIdx.x)) : 0;
        reinterpret_cast<float *>(activations[i])[threadIdx.x] = activation;
    }
    __syncthreads();

    float gate = 0;
#pragma unroll
    for (int i = 0; i < PRODUCT_TOKENS; i++) {
        float x[8];
        load4(x, &activations[i][2 * lane].x);
        load4(x + 4, &activations[i][2 * lane + 1].x);
#pragma unroll
        for (int stream = 0; stream < STREAMS; stream++) {
            float sum = 0;
#pragma unroll
            for (int j = 0; j < 8; j++) sum += weights[stream][j] * x[j];
            sum = lane_sum(sum);
            if (lane == i * STREAMS + stream) gate = sum;
        }
    }
    const float mixed = lane_sum<STREAMS>(sigmoid(gate) * normed) / STREAMS;
    if (lane >= STREAMS * PRODUCT_TOKENS || first + lane / STREAMS >= a.tokens) return;
    if (own_stream == 0) a.output[token * a.width + column] = mixed;
    if (column == 0 && a.inject.data) a.shares[token * STREAMS + own_stream] = 2 * sigmoid(mean_product(a, token, a.rank + own_stream));
}
