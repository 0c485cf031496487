// What comes before and after the experts' products, in any format.

// A warp does one token. Its keys sort as the logits do, and zero marks an expert that is taken or absent.
KERNEL(CHOICE_WARPS * WARP) choose_experts(const Choice a) {
    constexpr int OWN = MOST_EXPERTS / WARP;
    const int token = blockIdx.x * CHOICE_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    wait_for_inputs();
    if (token >= a.tokens) return;
    const float * logits = a.logits + token * a.experts;
    unsigned keys[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        const unsigned key = sort_key(logits[min(i * WARP + lane, a.experts - 1)]);
        keys[i] = i * WARP + lane < a.experts ? key + !key : 0;
    }
    int own_choice = 0;
    for (int rank = 0; rank < a.used; rank++) {
        unsigned best = 0, first = MOST_EXPERTS;
#pragma unroll
        for (int i = 0; i < OWN; i++) best = keys[i] > best ? keys[i] : best;
        best = __reduce_max_sync(~0u, best);
#pragma unroll
        for (int i = OWN - 1; i >= 0; i--) first = keys[i] == best ? i * WARP + lane : first;
        const int expert = ~__reduce_max_sync(~0u, ~first);
#pragma unroll
        for (int i = 0; i < OWN; i++) keys[i] = i * WARP + lane == expert ? 0 : keys[i];
        if (lane == rank) own_choice = expert;
    }
    const float logit = logits[own_choice], top = __shfl_sync(~0u, logit, 0);
    const float weight = lane < a.used ? expf(logit - top) : 0, total = lane_sum(weight);
    if (lane < a.used) a.chosen[token * a.used + lane] = own_choice, a.shares[token * a.used + lane] = weight / total;
}

// The first block sorts the picks by expert, and the others round the input. The order within an expert varies from run to
// run, which no result depends on.
KERNEL(GROUPING_THREADS) group_picks(const Grouping a) {
    __shared__ int counts[MOST_EXPERTS], next[MOST_EXPERTS];
    wait_for_inputs();
    if (blockIdx.x > 0) {
        const int chunk = (blockIdx.x - 1) * GROUPING_THREADS + threadIdx.x;
        if (8 * chunk >= a.input_count) return;
        float x[8];
        load8(x, a.input + 8 * chunk);
        reinterpret_cast<uint4 *>(a.halves)[chunk] = shrunk_halves(x);
        return;
    }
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
        for (int earlier = 0; earlier < expert; earlier++) first += counts[earlier], group += unsigned(counts[earlier] + GROUP_PICKS - 1) / GROUP_PICKS;
        next[expert] = first;
        for (int done = 0; done < counts[expert]; done += GROUP_PICKS) a.groups[group++] = {expert, int(first) + done, min(counts[expert] - done, int(GROUP_PICKS))};
    }
    __syncthreads();
#pragma unroll 8
    for (int pick = threadIdx.x; pick < a.pick_count; pick += GROUPING_THREADS) a.picks[atomicAdd(&next[a.chosen[pick]], 1)] = pick;
}

// Block x is a token.
KERNEL(ROUNDING_THREADS) sum_experts(const ExpertSum a) {
    wait_for_inputs();
    for (int at = threadIdx.x * 8; at < a.width; at += STRIPE) {
        float sums[8] = {};
#pragma unroll 4
        for (long long pick = blockIdx.x * a.used; pick < (blockIdx.x + 1) * a.used; pick++) {
            const uint4 chunk = *reinterpret_cast<const uint4 *>(a.input + pick * a.width + at);
            const unsigned pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
            const float share = a.shares[pick] * SHRINK;
#pragma unroll
            for (int i = 0; i < 4; i++) sums[2 * i] += share * unpack_halves(pairs[i]).x, sums[2 * i + 1] += share * unpack_halves(pairs[i]).y;
        }
        store4(a.output + blockIdx.x * a.width + at, sums), store4(a.output + blockIdx.x * a.width + at + 4, sums + 4);
    }
}
