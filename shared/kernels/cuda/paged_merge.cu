// Sums each query's parts by their masses, undoes the values' rotation, and applies the gate.
// A *team* of eight threads has a run of 64 numbers, which is what the rotation mixes.

constexpr int MERGE_WARPS = 4, MERGE_TEAMS = MERGE_WARPS * 4;

// A thread's eight numbers and their denominator, all over 2^reference.
struct Sum {
    float reference, total, numbers[8];

    __device__ void refer_to(float higher) {
        const float fade = power_of_two(reference - higher);
        reference = higher, total *= fade;
#pragma unroll
        for (float & number : numbers) number *= fade;
    }

    __device__ void add(uint4 part, float mass) {
        const float weight = power_of_two(mass - reference);
        const unsigned words[4] = {part.x, part.y, part.z, part.w};
        total += weight;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 pair = unpack_halves(words[i]);
            numbers[2 * i] += weight * pair.x, numbers[2 * i + 1] += weight * pair.y;
        }
    }

    __device__ void add_teams_of_warp() {
        refer_to(lane_max<8>(reference));
        total = lane_sum<8>(total);
#pragma unroll
        for (float & number : numbers) number = lane_sum<8>(number);
    }
};

// A block has blockDim.z runs. The parts of each are shared by blockDim.y teams: one, a warp's, or all.
KERNEL(MERGE_WARPS * WARP) paged_merge(const PagedAttention a) {
    const int heads = a.kv_heads * GROUP, runs = a.sequences * a.tokens * heads * 4;
    const int own = blockIdx.x * blockDim.z + threadIdx.z, run = min(own, runs - 1);
    const int head = run / 4, row = head / heads, sequence = row / a.tokens, at = run % 4 * 64 + threadIdx.x * 8;
    // The kernel before writes neither the gates nor the table.
    const float4 * gates = reinterpret_cast<const float4 *>(a.queries + (2 * size_t(head) + 1) * HEAD + at);
    const float4 gate[2] = {gates[0], gates[1]};
    const Splits splits = Splits::of_sequence(a, sequence);
    const int query = query_index(a, row % a.tokens, head % heads);
    wait_for_inputs();

    // The loads of a batch are in flight together.
    constexpr int BATCH = 7;
    Sum sum = {LOWEST};
#pragma unroll 1
    for (int first = threadIdx.y; first < splits.count; first += BATCH * blockDim.y) {
        uint4 parts[BATCH] = {};
        float masses[BATCH], highest = sum.reference;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int split = first + i * blockDim.y;
            const size_t part = query_in(a, splits.first + split, query);
            if (split < splits.count) parts[i] = *reinterpret_cast<const uint4 *>(a.parts + part * HEAD + at);
            masses[i] = split < splits.count ? a.masses[part] : minus_infinity();
        }
#pragma unroll
        for (float mass : masses) highest = fmaxf(highest, mass);
        sum.refer_to(highest);
#pragma unroll
        for (int i = 0; i < BATCH; i++) sum.add(parts[i], masses[i]);
    }

    if (blockDim.y > 1) sum.add_teams_of_warp();
    if (blockDim.y == MERGE_TEAMS) {
        __shared__ Sum by_warp[MERGE_WARPS][8];
        if (threadIdx.y % 4 == 0) by_warp[threadIdx.y / 4][threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.y >= 4) return;
        sum = by_warp[threadIdx.y][threadIdx.x];
        sum.add_teams_of_warp();
    }
    if (VALUE_TYPE != F16) {
#pragma unroll
        for (int step = 1; step < 8; step *= 2) butterfly_within(sum.numbers, step), butterfly_across(sum.numbers, step);
        sum.total *= 8;
    }
    if (own >= runs || threadIdx.y > 0) return;
    const auto gated = [&](float number, float gate) { return __fdividef(number, sum.total) * __fdividef(1, 1 + __expf(-gate)); };
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const float * four = sum.numbers + 4 * i;
        reinterpret_cast<float4 *>(a.output + size_t(head) * HEAD + at)[i] =
            make_float4(gated(four[0], gate[i].x), gated(four[1], gate[i].y), gated(four[2], gate[i].z), gated(four[3], gate[i].w));
    }
}
