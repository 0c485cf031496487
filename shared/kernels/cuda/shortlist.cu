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
