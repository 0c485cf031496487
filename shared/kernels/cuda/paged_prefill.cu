// Attention of many tokens, by FlashAttention-2's method (Dao, 2023). A warp keeps 16 queries and their results in
// registers. While the block multiplies one tile of cells, it unpacks the next in shared memory and fetches the third.

constexpr int PREFILL_WARPS = 8, PREFILL_CELLS = 32;

// GeForce cards multiply twice as fast into halves. There, a tile's 32 values are summed so, and tiles in floats.
#ifndef HALF_SUMS
#define HALF_SUMS (__CUDA_ARCH__ % 100 != 0 || __CUDA_ARCH__ >= 1200)
#endif

// As in decoding. Sums in halves leave no room to lift the weights.
constexpr float PREFILL_CEILING = HALF_SUMS ? 1 : 15, PREFILL_LIFT = HALF_SUMS ? 0 : 4;

struct Tile {
    uint4 keys[PREFILL_CELLS][OPERAND_PITCH], values[PREFILL_CELLS][PITCH<F16>];
    float4 key_scales[9][8];  // of each block, then the first scores; for four cells that lie eight apart
};

struct PrefillWorkspace {
    Tile tiles[2];
    uint4 quantized[PREFILL_WARPS][8 * PITCH<Q8_0>];
};

// A warp brings eight cells of each tile: the first four warps their keys, the others their values.
struct Feeder {
    int cell, page, offset;

    template <int TYPE>
    __device__ void fetch(const PagedAttention & a, const Share & share, uint4 * to) {
        copy_cells<TYPE, 8>(to, cells_at(a, page, cell, offset), share.cell_end - cell);
        cell += share.splits * PREFILL_CELLS;
        page = share.page_of(cell);
    }

    template <int TYPE>
    __device__ void start(const PagedAttention & a, const Share & share, PrefillWorkspace & w) {
        if (TYPE != F16) fetch<TYPE>(a, share, w.quantized[threadIdx.x / WARP]);
    }

    __device__ void fill_keys(const PagedAttention & a, const Share & share, PrefillWorkspace & w, Tile & tile) {
        const int warp = threadIdx.x / WARP, row = threadIdx.x % WARP / 4, column = threadIdx.x % 4;
        if constexpr (KEY_TYPE == F16) {
            fetch<F16>(a, share, tile.keys[8 * warp]);
        } else {
            finish_copy_groups<0>();
            const KeyLevels levels(w.quantized[warp] + row * PITCH<KEY_TYPE>);
            __syncwarp();
            fetch<KEY_TYPE>(a, share, w.quantized[warp]);
#pragma unroll
            for (int i = 0; i < 16; i++) (&tile.keys[8 * warp + row][i].x)[column] = levels.bytes(i / 2, i % 2);
#pragma unroll
            for (int i = 0; i < 9; i++) {
                if (column == 0) (&tile.key_scales[i][row].x)[warp] = i < 8 ? levels.scale(i % 8) : levels.first_score();
            }
        }
    }

    __device__ void fill_values(const PagedAttention & a, const Share & share, PrefillWorkspace & w, Tile & tile) {
        const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
        if constexpr (VALUE_TYPE == F16) {
            fetch<F16>(a, share, tile.values[warp % 4 * 8]);
        } else {
            finish_copy_groups<0>();
            const Quarter<VALUE_TYPE> quarter(w.quantized[warp] + lane % 8 * PITCH<VALUE_TYPE>, lane / 8);
            __syncwarp();
            fetch<VALUE_TYPE>(a, share, w.quantized[warp]);
#pragma unroll
            for (int i = 0; i < 8; i++) tile.values[warp % 4 * 8 + lane % 8][lane / 8 * 8 + i] = quarter.piece(i);
        }
    }
};

// A warp's two octets of queries, and what they have gathered. Cells are the left operand, as in decoding. So a thread
// has the queries 2 * column and the next of each octet, and every eighth cell or number from its row on.
struct Attender {
    unsigned queries[2][2 * KEY_STEPS];
    float query_scales[2][2], references[2][2], totals[2][2] = {}, sums[HEAD / 16][2][4] = {};

    __device__ Attender(const PagedAttention & a, const Share & share, int first_query) {
        const int row = threadIdx.x % WARP / 4, column = threadIdx.x % 4;
#pragma unroll
        for (int octet = 0; octet < 2; octet++) {
            const unsigned * words = &share.query(a, first_query + 8 * octet + row)->x;
#pragma unroll
            for (int i = 0; i < 2 * KEY_STEPS; i++) queries[octet][i] = words[4 * i + column];
#pragma unroll
            for (int side = 0; side < 2; side++) {
                query_scales[octet][side] = query_scale(share.query(a, first_query + 8 * octet + 2 * column + side));
                references[octet][side] = LOWEST;
            }
        }
    }

    // Scores are indexed by the half of the tile, then by the octet. They still lack the queries' scales.
    __device__ void score(float (&scores)[2][2][4], const Tile & tile) const {
        const int lane = threadIdx.x % WARP;
        const float4 start = BYTE_SCORES ? tile.key_scales[8][lane / 4] : float4{};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float * pairs = scores[0][i / 2] + i % 2, * later = scores[1][i / 2] + i % 2;
            pairs[0] = start.x, pairs[2] = start.y, later[0] = start.z, later[2] = start.w;
        }
#pragma unroll
        for (int step = 0; step < KEY_STEPS; step++) {
            const float4 scales = BYTE_SCORES ? tile.key_scales[step][lane / 4] : float4{};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint4 keys = load_matrices(&tile.keys[16 * half + lane % 16][2 * step + lane / 16]);
#pragma unroll
                for (int octet = 0; octet < 2; octet++) {
                    const unsigned low = queries[octet][2 * step], high = queries[octet][2 * step + 1];
                    if (BYTE_SCORES) add_block(scores[half][octet], keys, low, high, half ? scales.z : scales.x, half ? scales.w : scales.y);
                    else multiply_add(scores[half][octet], keys, low, high);
                }
            }
        }
    }

    // Turns scores into weights, transposed to be right operands.
    __device__ void weigh(unsigned (&weights)[2][2][2], const float (&scores)[2][2][4]) {
        float highest[2][2], excess = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int octet = i / 2, side = i % 2;
            const float * early = scores[0][octet] + side, * late = scores[1][octet] + side;
            highest[octet][side] = fmaxf(fmaxf(early[0], early[2]), fmaxf(late[0], late[2])) * query_scales[octet][side];
            excess = fmaxf(excess, highest[octet][side] - references[octet][side]);
        }
        if (__any_sync(~0u, excess > PREFILL_CEILING)) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int octet = i / 2, side = i % 2;
                const float reference = fmaxf(references[octet][side], lane_max<4>(highest[octet][side]) - PREFILL_LIFT);
                const float fade = power_of_two(references[octet][side] - reference);
                references[octet][side] = reference;
                totals[octet][side] *= fade;
#pragma unroll
                for (auto & sum : sums) sum[octet][side] *= fade, sum[octet][side + 2] *= fade;
            }
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int half = i / 4, octet = i / 2 % 2;
            float pair[2];
#pragma unroll
            for (int side = 0; side < 2; side++) {
                pair[side] = power_of_two(scores[half][octet][i % 2 * 2 + side] * query_scales[octet][side] - references[octet][side]);
                totals[octet][side] += pair[side];
            }
            weights[half][octet][i % 2] = transposed(pack_halves(pair[0], pair[1]));
        }
    }

    __device__ void gather(const unsigned (&weights)[2][2][2], const Tile & tile) {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int step = 0; step < HEAD / 16; step++) {
            uint2 halves[2] = {};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                unsigned four[4];
                load_transposed(four, &tile.values[16 * half + lane / 16 * 8 + lane % 8][2 * step + lane / 8 % 2]);
                const uint4 values = make_uint4(four[0], four[1], four[2], four[3]);
#pragma unroll
                for (int octet = 0; octet < 2; octet++) {
                    if (HALF_SUMS) multiply_add(halves[octet], values, weights[half][octet][0], weights[half][octet][1]);
                    else multiply_add(sums[step][octet], values, weights[half][octet][0], weights[half][octet][1]);
                }
            }
#pragma unroll
            for (int i = 0; i < (HALF_SUMS ? 4 : 0); i++) {
                const float2 pair = unpack_halves(i % 2 ? halves[i / 2].y : halves[i / 2].x);
                sums[step][i / 2][i % 2 * 2] += pair.x, sums[step][i / 2][i % 2 * 2 + 1] += pair.y;
            }
        }
    }

    __device__ void write_parts(const PagedAttention & a, const Share & share, int first_query) const {
        const int row = threadIdx.x % WARP / 4, column = threadIdx.x % 4;
#pragma unroll
        for (int octet = 0; octet < 2; octet++) {
            float factors[2];
#pragma unroll
            for (int side = 0; side < 2; side++) {
                const int query = first_query + 8 * octet + 2 * column + side;
                const float total = lane_sum<4>(totals[octet][side]);
                factors[side] = total > 0 ? __fdividef(1, total) : 0;
                if (row == 0 && query < share.query_end) a.masses[share.part(a, query)] = references[octet][side] + __log2f(total);
            }
            const int query = first_query + 8 * octet + row;
            unsigned * to = reinterpret_cast<unsigned *>(a.parts + share.part(a, query) * HEAD) + column;
#pragma unroll
            for (int piece = 0; piece < HEAD / 8; piece++) {
                const float * sum = sums[piece / 2][octet] + piece % 2 * 2;
                const unsigned pair = transposed(pack_halves(sum[0] * factors[0], sum[1] * factors[1]));
                if (query < share.query_end) to[4 * piece] = pair;
            }
        }
    }
};

KERNEL(PREFILL_WARPS * WARP, 1) paged_prefill(const PagedAttention a) {
    auto & w = workspace<PrefillWorkspace>();
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, row = lane / 4, column = lane % 4;
    const Share share(a);
    if (share.split >= share.splits) return;
    const bool feeds_keys = warp < 4;
    Feeder feeder;
    feeder.cell = share.split * PREFILL_CELLS + warp % 4 * 8;
    feeder.page = share.page_of(feeder.cell);
    feeder.offset = feeds_keys ? key_offset(share.kv_head) : value_offset(a, share.kv_head);
    wait_for_inputs();
    if (feeds_keys) feeder.start<KEY_TYPE>(a, share, w);
    else feeder.start<VALUE_TYPE>(a, share, w);

    const int first_query = share.first_query + 16 * warp;
    const int cell_end = first_query < share.query_end ? share.own_cell(first_query + 15) + 1 : 0;
    Attender attender(a, share, first_query);
    const auto attend = [&](int first, const Tile & tile) {
        float scores[2][2][4];
        attender.score(scores, tile);
        if (first + PREFILL_CELLS - 1 > share.before) {
            const int unseeing = share.first_query_to_see(first + row) - first_query - 2 * column;
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const int query = i / 4 % 2 * 8 + i % 2, cell = i / 8 * 16 + i / 2 % 2 * 8;
                if (query - cell * GROUP < unseeing) scores[i / 8][i / 4 % 2][i % 4] = minus_infinity();
            }
        }
        unsigned weights[2][2][2];
        attender.weigh(weights, scores);
        attender.gather(weights, tile);
    };

    // The first round only fills. Two warps share a tensor core: one unpacks before it multiplies and the other after.
    const int stride = share.splits * PREFILL_CELLS;
    for (int first = share.split * PREFILL_CELLS - stride, stage = 0; first < share.cell_end; first += stride, stage ^= 1) {
        if (feeds_keys) feeder.fill_keys(a, share, w, w.tiles[stage ^ 1]);
        else if (VALUE_TYPE == F16) feeder.fill_values(a, share, w, w.tiles[stage ^ 1]);
        if (first >= 0 && first < cell_end) attend(first, w.tiles[stage]);
        if (!feeds_keys && VALUE_TYPE != F16) feeder.fill_values(a, share, w, w.tiles[stage ^ 1]);
        if ((feeds_keys ? KEY_TYPE : VALUE_TYPE) == F16) finish_copy_groups<0>();
        __syncthreads();
    }
    finish_copy_groups<0>();
    attender.write_parts(a, share, first_query);
}
