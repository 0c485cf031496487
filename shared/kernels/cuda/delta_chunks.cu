// The gated delta rule for a prompt, 32 tokens at a time on the tensor cores. With the state S before a chunk, and g the
// decay up to each token:
//
//   written = solved (values - g keys S)
//   output  = g queries S + scores written
//   S       = g[last] S + keys' (remaining written)
//
// `solved` and `scores` do not depend on the state, so a first launch makes them for all chunks at once.

constexpr int CHUNK_OCTETS = CHUNK_TOKENS / 8;

template <int COLUMNS>
using ChunkRows = unsigned short[CHUNK_TOKENS][COLUMNS];

// Adds the products of `left` with columns 16 * step and on of each row.
template <int COLUMNS>
__device__ inline void multiply_rows(float (&sums)[CHUNK_OCTETS][4], uint4 left, const ChunkRows<COLUMNS> & rows, int step) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int octet = 0; octet < CHUNK_OCTETS; octet += 2) {
        const uint4 right = load_matrices(reinterpret_cast<const uint4 *>(rows[8 * (octet + lane / 16) + lane % 8]) + 2 * step + lane / 8 % 2);
        multiply_add(sums[octet], left, right.x, right.y), multiply_add(sums[octet + 1], left, right.z, right.w);
    }
}

// The address that a thread gives for loading 16 rows by 16 columns.
__device__ inline const uint4 * square(const ChunkRows<HEAD + 8> & rows, int down, int across) {
    return reinterpret_cast<const uint4 *>(rows[16 * down + threadIdx.x % 16]) + 2 * across + threadIdx.x % WARP / 16;
}

// Two results of the tensor cores, side by side, as a left operand.
__device__ inline uint4 as_left(const float (&first)[4], const float (&second)[4]) {
    return {pack_halves(first[0], first[1]), pack_halves(first[2], first[3]), pack_halves(second[0], second[1]), pack_halves(second[2], second[3])};
}

// Block x is a chunk, and y a key head. Tokens past the end neither write nor decay.
KERNEL(CHUNK_THREADS) delta_solve(const __grid_constant__ ChunkedRule a) {
    __shared__ __align__(16) ChunkKeys own;
    __shared__ __align__(16) float products[2][CHUNK_TOKENS][CHUNK_TOKENS + 4];
    const DeltaRule & rule = a.rule;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, first = blockIdx.x * CHUNK_TOKENS;
    const long long channels = (2 * rule.key_heads + rule.heads) * HEAD;
    ChunkKeys & kept = a.keys[blockIdx.x * rule.key_heads + blockIdx.y];
    wait_for_inputs();
#pragma unroll
    for (int i = 0; i < 2 * CHUNK_OCTETS; i++) {
        const int token = i / 2 * 8 + threadIdx.x / 16, at = threadIdx.x % 16 * 8, is_key = i % 2;
        float x[2][4] = {};
        const float * from = rule.mixed + (first + token) * channels + (is_key * rule.key_heads + blockIdx.y) * HEAD + at;
        if (first + token < rule.tokens) load4(x[0], from), load4(x[1], from + 4);
        const uint4 halves = as_left(x[0], x[1]);
        *reinterpret_cast<uint4 *>(&(is_key ? own.keys : own.queries)[token][at]) = halves;
        *reinterpret_cast<uint4 *>(&(is_key ? kept.keys : kept.queries)[token][at]) = halves;
    }
    __syncthreads();

    // The keys' products with the keys, and then the queries'.
    float sums[CHUNK_OCTETS][4] = {};
#pragma unroll
    for (int step = 0; step < HEAD / 16; step++) multiply_rows(sums, load_matrices(square(warp < 2 ? own.keys : own.queries, warp % 2, step)), own.keys, step);
#pragma unroll
    for (int i = 0; i < 4 * CHUNK_OCTETS; i++) products[warp / 2][warp % 2 * 16 + lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[i / 4][i % 4];
    __syncthreads();

    // A warp does a value head, and a thread its own token's column of both matrices.
    for (int head = blockIdx.y + warp * rule.key_heads; head < rule.heads; head += CHUNK_THREADS / WARP * rule.key_heads) {
        float log_decay = 0, beta = 0;
        if (first + lane < rule.tokens) {
            log_decay = log_decay_of(rule.alpha[(first + lane) * rule.heads + head] + rule.alpha_bias[head], rule.rate[head]);
            beta = sigmoid(rule.beta[(first + lane) * rule.heads + head]);
        }
        // That from this token on, summed directly: a difference of running sums would cancel badly.
        float since = 0, all = 0, until = 0, column[CHUNK_TOKENS];
        ChunkMix & mix = a.mixes[blockIdx.x * rule.heads + head];
#pragma unroll
        for (int token = 0; token < CHUNK_TOKENS; token++) {
            const float step = __shfl_sync(~0u, log_decay, token);
            all += step, since += token > lane ? step : 0, until = token == lane ? all : until;
            float recalled = 0;
#pragma unroll
            for (int earlier = 0; earlier < token; earlier++) recalled += products[0][token][earlier] * column[earlier];
            column[token] = __shfl_sync(~0u, beta, token) * ((token == lane) - recalled);
            const float decay = token >= lane ? __expf(since) : 0;
            mix.solved[token][lane] = pack_halves(decay * column[token], 0);
            mix.scores[token][lane] = pack_halves(decay * products[1][token][lane], 0);
        }
        mix.decayed[lane] = __expf(until), mix.remaining[lane] = __expf(since);
    }
}

template <class Record>
__device__ inline void fetch_record(Record & to, const Record & from) {
#pragma unroll
    for (int at = 0; at < sizeof to / 16; at += CHUNK_THREADS) {
        if (at + threadIdx.x < sizeof to / 16) start_copy(reinterpret_cast<uint4 *>(&to) + at + threadIdx.x, reinterpret_cast<const uint4 *>(&from) + at + threadIdx.x);
    }
}

// Block y is a head. A warp keeps 16 value columns of its state in the tensor cores' sums, so every matrix here is the
// transpose of that above: a thread has two value columns, and of each octet two keys or tokens.
WORKSPACE(delta_chunks, ChunkStage[2])
KERNEL(CHUNK_THREADS) delta_chunks(const __grid_constant__ ChunkedRule a) {
    auto & stages = workspace<ChunkStage[2]>();
    const DeltaRule & rule = a.rule;
    const int head = blockIdx.y, first_column = head * HEAD + blockIdx.x * CHUNK_COLUMNS;
    // Of a thread's i-th sum: the value column, and the key or token.
    const auto column = [](int i) -> int { return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + i / 2 % 2 * 8; };
    const auto inner = [](int i) -> int { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; };
    const long long channels = (2 * rule.key_heads + rule.heads) * HEAD;
    const auto fetch = [&](int chunk) {
        ChunkStage & stage = stages[chunk % 2];
        fetch_record(stage.keys, a.keys[chunk * rule.key_heads + head % rule.key_heads]);
        fetch_record(stage.mix, a.mixes[chunk * rule.heads + head]);
#pragma unroll
        for (int octet = 0; octet < CHUNK_OCTETS; octet++) {
            const int token = 8 * octet + threadIdx.x / 16, at = threadIdx.x % 16 * 4, wanted = chunk * CHUNK_TOKENS + token;
            const float * values = rule.mixed + min(wanted, rule.tokens - 1) * channels + 2 * rule.key_heads * HEAD + first_column;
            start_copy(&stage.values[token][at], values + at);
        }
    };
    wait_for_inputs();
    fetch(0);
    float state[HEAD / 8][4];
#pragma unroll
    for (int i = 0; i < HEAD / 2; i++) state[i / 4][i % 4] = state_row(rule.state)[(first_column + column(i)) * HEAD + inner(i)];

    for (int first = 0; first < rule.tokens; first += CHUNK_TOKENS) {
        finish_copies();
        if (first + CHUNK_TOKENS < rule.tokens) fetch(first / CHUNK_TOKENS + 1);
        const ChunkStage & stage = stages[first / CHUNK_TOKENS % 2];
        float lacking[CHUNK_OCTETS][4] = {}, written[CHUNK_OCTETS][4] = {}, output[CHUNK_OCTETS][4] = {};
#pragma unroll
        for (int step = 0; step < HEAD / 16; step++) {
            const uint4 left = as_left(state[2 * step], state[2 * step + 1]);
            multiply_rows(lacking, left, stage.keys.keys, step), multiply_rows(output, left, stage.keys.queries, step);
        }
#pragma unroll
        for (int i = 0; i < 4 * CHUNK_OCTETS; i++) {
            lacking[i / 4][i % 4] = stage.values[inner(i)][column(i)] - stage.mix.decayed[inner(i)] * lacking[i / 4][i % 4];
            output[i / 4][i % 4] *= stage.mix.decayed[inner(i)];
        }
#pragma unroll
        for (int step = 0; step < 2; step++) multiply_rows(written, as_left(lacking[2 * step], lacking[2 * step + 1]), stage.mix.solved, step);
#pragma unroll
        for (int step = 0; step < 2; step++) multiply_rows(output, as_left(written[2 * step], written[2 * step + 1]), stage.mix.scores, step);
#pragma unroll
        for (int i = 0; i < 4 * CHUNK_OCTETS; i++) written[i / 4][i % 4] *= stage.mix.remaining[inner(i)];
        const float decay = stage.mix.decayed[CHUNK_TOKENS - 1];
#pragma unroll
        for (int i = 0; i < HEAD / 2; i++) state[i / 4][i % 4] *= decay;
#pragma unroll
        for (int i = 0; i < 2 * HEAD / 16; i++) {
            const int step = i / (HEAD / 16), across = i % (HEAD / 16);
            const uint4 left = as_left(written[2 * step], written[2 * step + 1]);
            unsigned right[4];
            load_transposed(right, square(stage.keys.keys, step, across));
            multiply_add(state[2 * across], left, right[0], right[1]), multiply_add(state[2 * across + 1], left, right[2], right[3]);
        }
        float * outputs = rule.output + static_cast<long long>(first) * rule.heads * HEAD + first_column;
#pragma unroll
        for (int i = 0; i < 4 * CHUNK_OCTETS; i++) {
            if (first + inner(i) < rule.tokens) outputs[inner(i) * rule.heads * HEAD + column(i)] = output[i / 4][i % 4] * rsqrtf(HEAD);
        }
    }
#pragma unroll
    for (int i = 0; i < HEAD / 2; i++) snapshot_row(rule.state, 0)[(first_column + column(i)) * HEAD + inner(i)] = state[i / 4][i % 4];
}
