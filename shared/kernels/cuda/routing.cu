// What comes before and after the experts' products, in any format.

// The first blocks along x have the router's rows and the weigher's, and each later one rounds a stripe of a token.
KERNEL(PRODUCT_THREADS) route(const __grid_constant__ Routing a) {
    static_assert(int(PRODUCT_THREADS) == ROUNDING_THREADS);
    const int first = blockIdx.x * PRODUCT_ROWS, later = int(blockIdx.x) - a.experts / PRODUCT_ROWS - 1;
    if (later >= 0) {
        const int token = blockIdx.y * PRODUCT_TOKENS + later % PRODUCT_TOKENS;
        if (token >= a.tokens) return wait_for_inputs();
        const float factor = round_stripe(a.rounding, later / PRODUCT_TOKENS, token);
        if (later < PRODUCT_TOKENS && threadIdx.x == 0) a.routes[token * (a.experts + 2) + a.experts + 1] = factor;
        return;
    }
    WeightRow rows[PRODUCT_ROWS];
#pragma unroll
    for (int i = 0; i < PRODUCT_ROWS; i++) rows[i] = first + i < a.experts ? row_of(a.router, first + i) : row_of(a.weigher, 0);
    const float sum = block_products(rows, a.rounding.input, a.rounding.width, a.rounding.width, a.tokens, a.rounding.norm);
    const int token = own_token(a.tokens), row = first + threadIdx.x % PRODUCT_ROWS;
    if (token >= 0 && row <= a.experts) a.routes[token * (a.experts + 2) + row] = sum;
}

// A warp does one token.
KERNEL(CHOICE_WARPS * WARP) choose_experts(const Choice a) {
    const int token = blockIdx.x * CHOICE_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    wait_for_inputs();
    if (token >= a.tokens) return;
    const float * logits = a.logits + token * a.experts;
    const int expert = ranked_expert(logits, a.experts, a.used);
    const float share = share_of(logits[expert], a.used);
    if (lane < a.used) a.chosen[token * a.used + lane] = expert, a.shares[token * a.used + lane] = share;
}

// One block sorts the picks by expert. The order within an expert varies from run to run, which no result depends on.
KERNEL(GROUPING_THREADS) group_picks(const Grouping a) {
    __shared__ int counts[MOST_EXPERTS], next[MOST_EXPERTS];
    wait_for_inputs();
    const int expert = threadIdx.x;
    if (expert < MOST_EXPERTS) counts[expert] = 0;
    for (int group = threadIdx.x; group < a.group_count; group += GROUPING_THREADS) a.groups[group] = {};
    __syncthreads();
#pragma unroll 8
    for (int pick = threadIdx.x; pick < a.pick_count; pick += GROUPING_THREADS) atomicAdd(&counts[a.chosen[pick]], 1);
    __syncthreads();
    if (expert < MOST_EXPERTS && counts[expert]) {
        unsigned first = 0, group = 0;
#pragma unroll 8
        for (int earlier = 0; earlier < expert; earlier++) first += counts[earlier], group += unsigned(counts[earlier] + TILE_TOKENS - 1) / TILE_TOKENS;
        next[expert] = first;
        for (int done = 0; done < counts[expert]; done += TILE_TOKENS) a.groups[group++] = {expert, int(first) + done, min(counts[expert] - done, int(TILE_TOKENS))};
    }
    __syncthreads();
#pragma unroll 8
    for (int pick = threadIdx.x; pick < a.pick_count; pick += GROUPING_THREADS) a.picks[atomicAdd(&next[a.chosen[pick]], 1)] = pick;
}

__device__ inline void load_shrunk(float * to, const unsigned short * from) {
    const uint4 chunk = *reinterpret_cast<const uint4 *>(from);
    const unsigned pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int i = 0; i < 4; i++) to[2 * i] = SHRINK * unpack_halves(pairs[i]).x, to[2 * i + 1] = SHRINK * unpack_halves(pairs[i]).y;
}

KERNEL(ROUNDING_THREADS) gate_picks(const Gating a) {
    const long long chunk = blockIdx.x * ROUNDING_THREADS + threadIdx.x;
    wait_for_inputs();
    if (chunk >= a.chunks) return;
    float gates[8], x[8];
    load_shrunk(gates, a.input + 8 * chunk), load_shrunk(x, a.input + 8 * (a.chunks + chunk));
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = swiglu(gates[i], x[i]);
    store_bytes(a.output, chunk, x);
}

// Block x is a token.
KERNEL(ROUNDING_THREADS) sum_experts(const ExpertSum a) {
    wait_for_inputs();
    for (int at = threadIdx.x * 8; at < a.width; at += STRIPE) {
        float sums[8] = {};
#pragma unroll 4
        for (long long pick = blockIdx.x * a.used; pick < (blockIdx.x + 1) * a.used; pick++) {
            float x[8];
            load_shrunk(x, a.input + pick * a.width + at);
#pragma unroll
            for (int i = 0; i < 8; i++) sums[i] += a.shares[pick] * x[i];
        }
        store4(a.output + blockIdx.x * a.width + at, sums), store4(a.output + blockIdx.x * a.width + at + 4, sums + 4);
    }
}
