// Finds the blocks of the vocabulary that hold the best logits. A warp makes one result.

KERNEL(256) block_maxima(const BlockMaxima a) {
    const int block = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    wait_for_inputs();
    if (block >= a.blocks) return;
    // fmaxf passes over NaN, so the maxima can always be ranked.
    const float * values = a.input + static_cast<long long>(block) * a.size;
    float best = minus_infinity(), sum = 0;
    for (int i = threadIdx.x % WARP; i < a.size; i += WARP) best = fmaxf(best, values[i]);
    best = lane_max(best);
    for (int i = threadIdx.x % WARP; i < min(a.size, a.row_values - block % a.row_blocks * a.size); i += WARP) sum += expf(values[i] - best);
    sum = lane_sum(sum);
    if (threadIdx.x % WARP == 0) a.output[2 * block] = best, a.output[2 * block + 1] = sum;
}

// A value's place is the number of values ahead of it.
KERNEL(256) ranking(const Ranking a) {
    const int index = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    wait_for_inputs();
    if (index >= a.count) return;
    const float * values = a.values + 2 * blockIdx.y * a.count;
    const float own = values[2 * index];
    int ahead = 0;
#pragma unroll 8
    for (int i = threadIdx.x % WARP; i < a.count; i += WARP) ahead += values[2 * i] > own || (values[2 * i] == own && i < index);
    ahead = __reduce_add_sync(~0u, ahead);
    if (threadIdx.x % WARP == 0) a.order[blockIdx.y * a.count + ahead] = index;
}

// A block does one row. Of equal logits the first wins.
KERNEL(LIKELIEST_THREADS) likeliest(const Likeliest a) {
    __shared__ uint2 found[LIKELIEST_THREADS / WARP];
    const long long start = static_cast<long long>(blockIdx.x) * a.count;
    // A key, and the complement of its index.
    const auto best_of_warp = [](uint2 own) {
        const unsigned key = __reduce_max_sync(~0u, own.x);
        return uint2{key, __reduce_max_sync(~0u, own.x == key ? own.y : 0)};
    };
    wait_for_inputs();
    uint2 best = {0, ~0u};
#pragma unroll 16
    for (int i = threadIdx.x; i < a.count; i += LIKELIEST_THREADS) {
        const unsigned key = sort_key(a.logits[start + i]);
        if (key > best.x) best = {key, ~unsigned(i)};
    }
    found[threadIdx.x / WARP] = best_of_warp(best);
    __syncthreads();
    const unsigned index = ~best_of_warp(found[threadIdx.x % WARP]).y;
    if (threadIdx.x == 0) a.output[blockIdx.x] = a.names ? a.names[start + index] : index;
}
