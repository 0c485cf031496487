// Rounds a product's input, after the element-wise steps that lead to it.

// The sum over the whole block, in all its threads.
__device__ inline float block_sum(float value) {
    __shared__ float sums[ROUNDING_THREADS / WARP];
    value = lane_sum(value);
    if (threadIdx.x % WARP == 0) sums[threadIdx.x / WARP] = value;
    __syncthreads();
    return lane_sum<ROUNDING_THREADS / WARP>(sums[threadIdx.x % (ROUNDING_THREADS / WARP)]);
}

__device__ inline float dot8(const float * left, const float * right) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) sum += left[i] * right[i];
    return sum;
}

// Gives the factor of the token's norm or weigher.
__device__ inline float round_stripe(const Rounding & a, int stripe, long long token) {
    const int wanted = stripe * STRIPE + threadIdx.x * 8, at = min(wanted, a.width - 8);
    float x[8], factors[8] = {1, 1, 1, 1, 1, 1, 1, 1}, weights[8], others[8], sum = 0, factor = 1;
    if (a.norm || a.head_norm) load8(factors, a.norm ? a.norm + at : a.head_norm + at % HEAD);
    if (a.weigher.data) load_weights(weights, row_of(a.weigher, 0), min(int(threadIdx.x) * 8, a.weighed_width - 8));
    wait_for_inputs();
    load8(x, a.input + token * a.width + at);
    if (a.gate) {
        load8(others, a.gate + token * a.width + at);
#pragma unroll
        for (int i = 0; i < 8; i++) factors[i] *= sigmoid(others[i]) * (a.is_sigmoid ? 1 : others[i]);
    }
    if (a.norm) {
#pragma unroll 4
        for (int start = threadIdx.x * 8; start < a.width; start += STRIPE) {
            load8(others, a.input + token * a.width + start);
            sum += dot8(others, others);
        }
        factor = rsqrtf(block_sum(sum) / a.width + a.epsilon);
    } else if (a.head_norm) {
        factor = rsqrtf(lane_sum<HEAD / 8>(dot8(x, x)) / HEAD + a.epsilon);
    } else if (a.weigher.data) {
        for (int start = threadIdx.x * 8; start < a.weighed_width; start += STRIPE) {
            if (start >= STRIPE) load_weights(weights, row_of(a.weigher, 0), start);
            load8(others, a.weighed + token * a.weighed_width + start);
            sum += dot8(weights, others);
        }
        factor = sigmoid(block_sum(sum));
    }
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] *= factor * factors[i];
    if (a.floats && wanted == at) store4(a.floats + token * a.width + at, x), store4(a.floats + token * a.width + at + 4, x + 4);
    if (a.halves) {
        const unsigned chunks = (a.width + STRIPE - 1) / STRIPE * ROUNDING_THREADS;
        reinterpret_cast<uint4 *>(a.halves)[chunk_place(token, wanted / 8, chunks)] = wanted == at ? shrunk_halves(x) : uint4{};
    } else if (wanted == at) {
        store_bytes(a.bytes, (token * a.width + at) / 8, x);
    }
    return factor;
}

// Block x is a stripe, and y a token.
KERNEL(ROUNDING_THREADS) round_input(const __grid_constant__ Rounding a) {
    round_stripe(a, blockIdx.x, blockIdx.y);
}
