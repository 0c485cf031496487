// Element-wise steps on large tensors, four floats to a thread. ggml's take any layout, at a fraction of the bandwidth.

// The form with tanh, which is a sigmoid of twice the argument.
__device__ inline float gelu(float x) {
    return x / (1.0f + expf(-1.5957691f * x * (1.0f + 0.044715f * x * x)));
}

KERNEL(256) add_rows(const Addition a) {
    const unsigned at = (blockIdx.x * blockDim.x + threadIdx.x) * 4;
    wait_for_inputs();
    if (at >= a.count) return;
    float left[4], right[4];
    load4(left, a.left + at);
    load4(right, a.right + at % a.right_count);
#pragma unroll
    for (int i = 0; i < 4; i++) left[i] = a.with_gelu ? gelu(left[i] + right[i]) : left[i] + right[i];
    if (a.residual) {
        load4(right, a.residual + at);
#pragma unroll
        for (int i = 0; i < 4; i++) left[i] += right[i];
    }
    store4(a.output + at, left);
}

// A warp takes a row, and finds it in the cache the second and third time.
KERNEL(NORM_ROWS * WARP) layer_norm(const LayerNorm a) {
    const unsigned row = blockIdx.x * NORM_ROWS + threadIdx.x / WARP, first = threadIdx.x % WARP * 4;
    wait_for_inputs();
    if (row >= a.rows) return;
    const float * input = a.input + row * a.width;
    float x[4], sum = 0, squares = 0;
#pragma unroll 4
    for (unsigned at = first; at < a.width; at += WARP * 4) {
        load4(x, input + at);
        sum += (x[0] + x[1]) + (x[2] + x[3]);
    }
    const float mean = lane_sum(sum) / a.width;
    for (unsigned at = first; at < a.width; at += WARP * 4) {
        load4(x, input + at);
#pragma unroll
        for (int i = 0; i < 4; i++) squares += (x[i] - mean) * (x[i] - mean);
    }
    const float scale = rsqrtf(lane_sum(squares) / a.width + a.epsilon);
    for (unsigned at = first; at < a.width; at += WARP * 4) {
        float weight[4], bias[4];
        load4(x, input + at), load4(weight, a.weight + at), load4(bias, a.bias + at);
#pragma unroll
        for (int i = 0; i < 4; i++) x[i] = (x[i] - mean) * scale * weight[i] + bias[i];
        store4(a.output + row * a.width + at, x);
    }
}

// A block takes a token, whose heads share their angles. A pair's two values lie half a head apart.
KERNEL(256) grid_rope(const GridRope a) {
    __shared__ float sines[MOST_GRID_PAIRS], cosines[MOST_GRID_PAIRS];
    const unsigned token = blockIdx.x;
    wait_for_inputs();
    if (const unsigned pair = threadIdx.x; pair < a.pairs) {
        const bool by_row = pair < a.row_pairs;
        const float angle = a.places[by_row ? token : gridDim.x + token] * powf(a.ratio, float(by_row ? pair : pair - a.row_pairs));
        sines[pair] = sinf(angle), cosines[pair] = cosf(angle);
    }
    __syncthreads();
    for (unsigned at = threadIdx.x * 4; at < a.heads * a.pairs; at += blockDim.x * 4) {
        const unsigned head = at / a.pairs, pair = at % a.pairs;
        const float * input = a.input + static_cast<long long>(token) * a.token_stride + head * a.head_stride + pair;
        float * output = a.output + (token * a.heads + head) * 2 * a.pairs + pair;
        float low[4], high[4];
        load4(low, input), load4(high, input + a.pairs);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float sine = sines[pair + i], cosine = cosines[pair + i], x = low[i], y = high[i];
            low[i] = x * cosine - y * sine, high[i] = x * sine + y * cosine;
        }
        store4(output, low), store4(output + a.pairs, high);
    }
}

KERNEL(256) to_halves(const Narrowing a) {
    const unsigned at = (blockIdx.x * blockDim.x + threadIdx.x) * 4, token = at / a.size;
    wait_for_inputs();
    if (token >= a.tokens) return;
    float values[4];
    load4(values, reinterpret_cast<const float *>(own_head(a.input) + token * a.input.token_bytes) + at % a.size);
    unsigned short * head = a.output + (static_cast<long long>(blockIdx.z) * gridDim.y + blockIdx.y) * a.tokens * a.size;
    *reinterpret_cast<uint2 *>(head + at) = make_uint2(pack_halves(values[0], values[1]), pack_halves(values[2], values[3]));
}
