// Attention of a few tokens. Cells are the tensor cores' left operand and eight queries the right, so little is padding,
// and each cell is unpacked once, in registers. For scores a warp has 16 cells; for results it has blocks of every value.

constexpr int DECODE_WARPS = 4, DECODE_CELLS = 16 * DECODE_WARPS, WARP_BLOCKS = 8 / DECODE_WARPS;

// A weight is 2^(score - reference). The reference moves only when a weight would pass 2^CEILING, and then makes the
// greatest 2^LIFT. So most tiles need neither a maximum nor rescaling, and small weights stay normal halves.
constexpr float DECODE_CEILING = 15, DECODE_LIFT = 4;

template <int OCTETS>
struct DecodeWorkspace {
    uint4 keys[DECODE_CELLS][PITCH<KEY_TYPE>], values[DECODE_CELLS][PITCH<VALUE_TYPE>];
    uint4 queries[OCTETS * 8][OPERAND_PITCH];
    uint4 weights[OCTETS][DECODE_CELLS];
    float by_warp[DECODE_WARPS][OCTETS * 8];
};

// The scores of a warp's 16 keys. It calls `release` once it has read them.
template <int OCTETS, class Release>
__device__ inline void score_keys(float (&scores)[OCTETS][4], const DecodeWorkspace<OCTETS> & w, Release release) {
    const int first = threadIdx.x / WARP * 16, lane = threadIdx.x % WARP;
    const auto two_steps_of_queries = [&](int octet, int step) {
        return load_matrices(&w.queries[8 * octet + lane % 8][2 * step + lane / 8]);
    };
    if constexpr (BYTE_SCORES) {
        const KeyLevels near(w.keys[first + lane / 4]), far(w.keys[first + lane / 4 + 8]);
        release();
#pragma unroll
        for (auto & four : scores) four[0] = four[1] = near.first_score(), four[2] = four[3] = far.first_score();
        const auto keys = [&](int step) { return make_uint4(near.bytes(step, 0), far.bytes(step, 0), near.bytes(step, 1), far.bytes(step, 1)); };
#pragma unroll
        for (int step = 0; step < KEY_STEPS; step += 2) {
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) {
                const uint4 queries = two_steps_of_queries(octet, step);
                add_block(scores[octet], keys(step), queries.x, queries.y, near.scale(step), far.scale(step));
                add_block(scores[octet], keys(step + 1), queries.z, queries.w, near.scale(step + 1), far.scale(step + 1));
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * OCTETS; i++) {
            const float scale = query_scale(w.queries[i / 2 * 8 + lane % 4 * 2 + i % 2]);
            scores[i / 2][i % 2] *= scale, scores[i / 2][i % 2 + 2] *= scale;
        }
    } else {
#pragma unroll
        for (int step = 0; step < KEY_STEPS; step += 2) {
            const uint4 * keys = &w.keys[first + lane % 16][2 * step + lane / 16];
            const uint4 early = load_matrices(keys), late = load_matrices(keys + 2);
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) {
                const uint4 queries = two_steps_of_queries(octet, step);
                multiply_add(scores[octet], early, queries.x, queries.y);
                multiply_add(scores[octet], late, queries.z, queries.w);
            }
        }
        release();
    }
}

// One block of 32 cells' values, transposed: `to[i][j]` is the thread's number j, of two of the cells from 8 * i on.
// Matrices begin on 16 bytes and quantized block b begins 2 * b bytes later, so a thread picks from two neighbours.
__device__ inline void widen_values(unsigned (&to)[4][4], const uint4 * head, int block) {
    constexpr int STRIDE = HEAD_BYTES<VALUE_TYPE> / 128, MATRICES = STRIDE + (VALUE_TYPE != F16);
    const int lane = threadIdx.x % WARP;
    unsigned matrices[4][4];
#pragma unroll
    for (int j = 0; j < MATRICES; j++) load_transposed(matrices[j], head + block * STRIDE + j);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if constexpr (VALUE_TYPE == F16) {
#pragma unroll
            for (int j = 0; j < 4; j++) to[i][j] = matrices[j][i];
        } else {
            const unsigned scale = __shfl_sync(~0u, matrices[0][i], 4 * block + lane % 4);
            const unsigned first = lane / 4 > block ? matrices[0][i] : matrices[1][i];
            if constexpr (VALUE_TYPE == Q4_0) {
                to[i][0] = widen_low_nibbles(first, scale), to[i][1] = widen_low_nibbles(first >> 8, scale);
                to[i][2] = widen_high_nibbles(first, scale), to[i][3] = widen_high_nibbles(first >> 8, scale);
            } else {
                const unsigned second = lane / 4 > block ? matrices[1][i] : matrices[2][i];
                to[i][0] = widen_bytes(first, scale), to[i][1] = widen_bytes(first >> 8, scale);
                to[i][2] = widen_bytes(second, scale), to[i][3] = widen_bytes(second >> 8, scale);
            }
        }
    }
}

// Writes the thread's numbers 2 * j and 2 * j + 1 of a block to their places.
__device__ inline void write_pair(unsigned short * part, int block, int j, unsigned pair) {
    const int row = threadIdx.x % WARP / 4;
    part += 32 * block + 16 * j;
    if (VALUE_TYPE == F16) part[row] = pair, part[row + 8] = pair >> 16;
    else reinterpret_cast<unsigned *>(part)[(row - block - 1) & 7] = pair;
}

// A block has so many *octets*, or runs of eight queries. Of each a thread has 2 * column and the next.
template <int OCTETS>
__device__ inline void decode(const PagedAttention & a) {
    auto & w = workspace<DecodeWorkspace<OCTETS>>();
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, row = lane / 4, column = lane % 4;
    const Share share(a);
    if (share.split >= share.splits) return;
    const int stride = share.splits * DECODE_CELLS;
    int first = share.split * DECODE_CELLS + 16 * warp;
    int page = share.page_of(first), next_page = share.page_of(first + stride);
    wait_for_inputs();

    const auto fetch_keys = [&](int cell) {
        copy_cells<KEY_TYPE, 16>(w.keys[16 * warp], cells_at(a, page, cell, key_offset(share.kv_head)), share.cell_end - cell);
    };
    const auto fetch_values = [&](int cell) {
        copy_cells<VALUE_TYPE, 16>(w.values[16 * warp], cells_at(a, page, cell, value_offset(a, share.kv_head)), share.cell_end - cell);
    };
#pragma unroll
    for (int query = warp; query < 8 * OCTETS; query += DECODE_WARPS) {
        if (lane < OPERAND_PITCH) start_copy(&w.queries[query][lane], share.query(a, share.first_query + query) + lane);
    }
    fetch_keys(first);
    fetch_values(first);
    finish_copy_groups<1>();
    __syncthreads();

    float sums[WARP_BLOCKS][2][OCTETS][4] = {}, totals[OCTETS][2] = {}, references[OCTETS][2];
#pragma unroll
    for (auto & pair : references) pair[0] = pair[1] = LOWEST;

    for (; first - 16 * warp < share.cell_end; first += stride) {
        page = next_page;
        finish_copy_groups<1>();
        float scores[OCTETS][4] = {};
        score_keys(scores, w, [&] { __syncwarp(), fetch_keys(first + stride); });
        next_page = share.page_of(first + 2 * stride);
        if (first + 15 > share.before) {
            const int unseeing = share.first_query_to_see(first + row) - share.first_query - 2 * column;
#pragma unroll
            for (int i = 0; i < 4 * OCTETS; i++) {
                if (i / 4 * 8 + i % 2 - i % 4 / 2 * 8 * GROUP < unseeing) scores[i / 4][i % 4] = minus_infinity();
            }
        }

        float added[OCTETS][2];
        const auto weigh = [&] {
            float greatest = 0;
#pragma unroll
            for (int i = 0; i < 2 * OCTETS; i++) {
                const int octet = i / 2, half = i % 2;
                const float left = scores[octet][2 * half] - references[octet][0];
                const float right = scores[octet][2 * half + 1] - references[octet][1];
                const float2 weights = make_float2(power_of_two(left), power_of_two(right));
                greatest = fmaxf(greatest, fmaxf(left, right));
                added[octet][0] = half ? added[octet][0] + weights.x : weights.x;
                added[octet][1] = half ? added[octet][1] + weights.y : weights.y;
                reinterpret_cast<unsigned *>(&w.weights[octet][16 * warp + 8 * half])[lane] = pack_halves(weights.x, weights.y);
            }
            return greatest;
        };
        const bool too_great = weigh() > DECODE_CEILING;
        finish_copy_groups<1>();
        if (__syncthreads_or(too_great)) {
#pragma unroll
            for (int i = 0; i < 2 * OCTETS; i++) {
                const float highest = lane_max<4>(fmaxf(scores[i / 2][i % 2], scores[i / 2][i % 2 + 2]));
                if (row == 0) w.by_warp[warp][i / 2 * 8 + 2 * column + i % 2] = highest;
            }
            __syncthreads();
#pragma unroll
            for (int i = 0; i < 2 * OCTETS; i++) {
                const int octet = i / 2, side = i % 2;
                float highest = LOWEST;
#pragma unroll
                for (auto & other : w.by_warp) highest = fmaxf(highest, other[8 * octet + 2 * column + side]);
                const float reference = fmaxf(references[octet][side], highest - DECODE_LIFT);
                const float fade = power_of_two(references[octet][side] - reference);
                references[octet][side] = reference;
                totals[octet][side] *= fade;
#pragma unroll
                for (int j = 0; j < 4 * WARP_BLOCKS; j++) sums[j / 4][j / 2 % 2][octet][j % 2 * 2 + side] *= fade;
            }
            weigh();
            __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < 2 * OCTETS; i++) totals[i / 2][i % 2] += added[i / 2][i % 2];

#pragma unroll
        for (int cell = 0; cell < DECODE_CELLS; cell += 32) {
            unsigned weights[OCTETS][4], values[4][4];
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) load_transposed(weights[octet], &w.weights[octet][cell + lane]);
#pragma unroll
            for (int block = 0; block < WARP_BLOCKS; block++) {
                widen_values(values, w.values[cell + lane], warp * WARP_BLOCKS + block);
#pragma unroll
                for (int i = 0; i < 4 * OCTETS; i++) {
                    const int k = i / (2 * OCTETS) * 2, j = i / OCTETS % 2, octet = i % OCTETS;
                    const uint4 left = make_uint4(values[k][2 * j], values[k][2 * j + 1], values[k + 1][2 * j], values[k + 1][2 * j + 1]);
                    multiply_add(sums[block][j][octet], left, weights[octet][k], weights[octet][k + 1]);
                }
            }
        }
        __syncthreads();
        fetch_values(first + stride);
    }

#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
        const float total = lane_sum<4>(totals[i / 2][i % 2]);
        if (row == 0) w.by_warp[warp][i / 2 * 8 + 2 * column + i % 2] = total;
    }
    finish_copy_groups<0>();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
        const int octet = i / 2, side = i % 2, own = 8 * octet + 2 * column + side;
        if (share.first_query + own >= share.query_end) continue;
        float total = 0;
#pragma unroll
        for (auto & other : w.by_warp) total += other[own];
        const float factor = total > 0 ? __fdividef(1, total) : 0;
        const size_t part = share.part(a, share.first_query + own);
#pragma unroll
        for (int j = 0; j < 2 * WARP_BLOCKS; j++) {
            const float * sum = sums[j / 2][j % 2][octet] + side;
            write_pair(a.parts + part * HEAD, warp * WARP_BLOCKS + j / 2, j % 2, pack_halves(sum[0] * factor, sum[2] * factor));
        }
        if (warp == 0 && row == 0) a.masses[part] = references[octet][side] + __log2f(total);
    }
}

KERNEL(DECODE_WARPS * WARP, 2) paged_decode_1(const PagedAttention a) {
    decode<1>(a);
}

KERNEL(DECODE_WARPS * WARP, 2) paged_decode_2(const PagedAttention a) {
    decode<2>(a);
}

KERNEL(DECODE_WARPS * WARP, 2) paged_decode_3(const PagedAttention a) {
    decode<3>(a);
}

KERNEL(DECODE_WARPS * WARP, 2) paged_decode_4(const PagedAttention a) {
    decode<4>(a);
}
