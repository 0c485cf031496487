// A gated delta net's convolution and rule. Its gated norm is a step of rounding.cu.

// Block z is a sequence.
__device__ inline const float * state_row(const State & state) {
    return state.rows + state.from[blockIdx.z] * state.stride;
}

__device__ inline float * snapshot_row(const State & state, int snapshot) {
    return state.rows + state.to[snapshot * gridDim.z + blockIdx.z] * state.stride;
}

__device__ inline float log_decay_of(float alpha, float rate) {
    return rate * (alpha > 20.0f ? alpha : logf(1.0f + expf(alpha)));
}

// The causal convolution, SiLU, and the L2 norm of queries and keys. A warp does one head of one token.
KERNEL(WARP * CONVOLUTION_TOKENS) delta_convolution(const __grid_constant__ Convolution a) {
    constexpr int KEPT = TAPS - 1;
    const int warp = threadIdx.x / WARP, channel = blockIdx.x * HEAD + threadIdx.x % WARP * 4;
    const int token = blockIdx.y * CONVOLUTION_TOKENS + warp, sequence = blockIdx.z;
    float weights[4][TAPS], earlier[4 * KEPT] = {};
#pragma unroll
    for (int c = 0; c < 4; c++) load4(weights[c], a.weights + (channel + c) * TAPS);
    wait_for_inputs();
    if (blockIdx.y == 0) {
        // The state may be overwritten below, so the one block that needs it reads all of it first.
#pragma unroll
        for (int i = 0; i < KEPT; i++) load4(earlier + 4 * i, state_row(a.state) + channel * KEPT + 4 * i);
        __syncthreads();
    }
    const long long start = static_cast<long long>(sequence) * a.tokens * a.channels + channel;
    const auto read = [&](float * to, int at) {
        if (at >= 0) return load4(to, a.input + start + static_cast<long long>(at) * a.channels);
#pragma unroll
        for (int c = 0; c < 4; c++) to[c] = at == -1 ? earlier[c * KEPT + 2] : at == -2 ? earlier[c * KEPT + 1] : earlier[c * KEPT];
    };
    float x[4];
    if (token < a.tokens) {
        float y[4] = {}, squares = 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) {
            read(x, token - KEPT + tap);
#pragma unroll
            for (int c = 0; c < 4; c++) y[c] += x[c] * weights[c][tap];
        }
#pragma unroll
        for (int c = 0; c < 4; c++) y[c] = silu(y[c]), squares += y[c] * y[c];
        const float scale = blockIdx.x < a.normed_heads ? rsqrtf(lane_sum(squares) + a.epsilon) : 1.0f;
#pragma unroll
        for (int c = 0; c < 4; c++) y[c] *= scale;
        store4(a.output + start + static_cast<long long>(token) * a.channels, y);
    }
    for (int snapshot = warp; blockIdx.y == 0 && snapshot < a.state.snapshot_count; snapshot += CONVOLUTION_TOKENS) {
        float kept[4 * KEPT];
#pragma unroll
        for (int i = 0; i < KEPT; i++) {
            read(x, a.tokens - snapshot - KEPT + i);
#pragma unroll
            for (int c = 0; c < 4; c++) kept[c * KEPT + i] = x[c];
        }
#pragma unroll
        for (int i = 0; i < KEPT; i++) store4(snapshot_row(a.state, snapshot) + channel * KEPT + 4 * i, kept + 4 * i);
    }
}

// The recurrence. A block has STATE_COLUMNS columns of one head's state in registers: eight threads share two columns.
// A thread writes the elements that it has read, so a snapshot may lie where the state came from.
KERNEL(HEAD) delta_rule(const __grid_constant__ DeltaRule a) {
    constexpr int CHUNK = 16, SHARERS = 8, OWN = HEAD / SHARERS;
    struct Chunk {
        float queries[CHUNK][HEAD], keys[CHUNK][HEAD], values[CHUNK][STATE_COLUMNS], decay[CHUNK], beta[CHUNK];
    };
    __shared__ __align__(16) Chunk chunks[2];
    const int head = blockIdx.y, sequence = blockIdx.z, channels = (2 * a.key_heads + a.heads) * HEAD;
    const int pair = threadIdx.x / SHARERS * 2, column = blockIdx.x * STATE_COLUMNS + pair, row = threadIdx.x % SHARERS * 4;
    const long long first_token = static_cast<long long>(sequence) * a.tokens;
    const int in_state = (head * HEAD + column) * HEAD + row;
    const float alpha_bias = a.alpha_bias[head], rate = a.rate[head];
    // An earlier pass has written it.
    float state[2][OWN];
#pragma unroll
    for (int i = 0; i < 2 * OWN; i += 4) {
        load4(&state[i / OWN][i % OWN], state_row(a.state) + in_state + i / OWN * HEAD + i % OWN * SHARERS);
    }
    wait_for_inputs();

    float alpha = 0, beta = 0;
    const auto fetch = [&](Chunk & chunk, int start) {
        const int count = min(CHUNK, a.tokens - start);
        const float * mixed = a.mixed + (first_token + start) * channels;
        for (int i = threadIdx.x; i < count * HEAD / 4; i += HEAD) {
            const int token = i / (HEAD / 4), at = i % (HEAD / 4) * 4;
            const float * query = mixed + token * channels + head % a.key_heads * HEAD + at;
            start_copy(&chunk.queries[token][at], query);
            start_copy(&chunk.keys[token][at], query + a.key_heads * HEAD);
            const int value = (2 * a.key_heads + head) * HEAD + blockIdx.x * STATE_COLUMNS + at;
            if (at < STATE_COLUMNS) start_copy(&chunk.values[token][at], mixed + token * channels + value);
        }
        if (static_cast<int>(threadIdx.x) < count) {
            const long long at = (first_token + start + threadIdx.x) * a.heads + head;
            alpha = a.alpha[at], beta = a.beta[at];
        }
    };
    fetch(chunks[0], 0);
    for (int start = 0; start < a.tokens; start += CHUNK) {
        Chunk & chunk = chunks[start / CHUNK % 2];
        if (threadIdx.x < CHUNK) {
            chunk.decay[threadIdx.x] = expf(log_decay_of(alpha + alpha_bias, rate));
            chunk.beta[threadIdx.x] = sigmoid(beta);
        }
        finish_copies();
        fetch(chunks[(start / CHUNK + 1) % 2], start + CHUNK);
        float * output = a.output + ((first_token + start) * a.heads + head) * HEAD + column;
        const auto step = [&](int token) {
            float key[OWN], query[OWN], result[2];
#pragma unroll
            for (int i = 0; i < OWN; i += 4) {
                load4(key + i, &chunk.keys[token][row + i * SHARERS]);
                load4(query + i, &chunk.queries[token][row + i * SHARERS]);
            }
            const float decay = chunk.decay[token];
#pragma unroll
            for (int c = 0; c < 2; c++) {
                float recalled[2] = {}, answer[2] = {};
#pragma unroll
                for (int i = 0; i < OWN; i++) state[c][i] *= decay, recalled[i % 2] += state[c][i] * key[i];
                const float delta = (chunk.values[token][pair + c] - lane_sum<SHARERS>(recalled[0] + recalled[1])) * chunk.beta[token];
#pragma unroll
                for (int i = 0; i < OWN; i++) state[c][i] += key[i] * delta, answer[i % 2] += state[c][i] * query[i];
                result[c] = lane_sum<SHARERS>(answer[0] + answer[1]) * rsqrtf(HEAD);
            }
            if (row == 0) *reinterpret_cast<float2 *>(output + token * a.heads * HEAD) = make_float2(result[0], result[1]);
        };
        if (start + CHUNK + a.state.snapshot_count <= a.tokens) {
            // With no branch between them, one token's result is summed while the next is already under way.
#pragma unroll
            for (int token = 0; token < CHUNK; token++) step(token);
            continue;
        }
        for (int token = 0; token < min(CHUNK, a.tokens - start); token++) {
            step(token);
            const int snapshot = a.tokens - 1 - start - token;
            if (snapshot < a.state.snapshot_count) {
                float * to = snapshot_row(a.state, snapshot) + in_state;
#pragma unroll
                for (int i = 0; i < 2 * OWN; i += 4) store4(to + i / OWN * HEAD + i % OWN * SHARERS, &state[i / OWN][i % OWN]);
            }
        }
    }
}
