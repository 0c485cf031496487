// Quantized matrices times a few tokens, on the tensor cores. A block of threads goes through its tiles stripe by stripe,
// and its warps share each stripe's columns. The module is compiled with FORMAT, which is one of formats.cu.

constexpr unsigned MATMUL_WARPS = MATMUL_THREADS / WARP;

// A quarter of one row, in halves.
template <class Format>
struct HalfQuarter {
    Quarter q;
    unsigned scales[4], offsets[4];

    __device__ HalfQuarter(const Quarter & q) : q(q) {
        if constexpr (Format::HAS_OFFSET) {
            const auto [both, four] = Format::factors(q);
            const unsigned two_scales = scale_halves(__byte_perm(four, 0x64, 0x4140), 0x64006400, doubled(both, 0));
            const unsigned two_offsets = scale_halves(__byte_perm(four, 0x64, 0x4342), 0x64006400, doubled(both, 1));
#pragma unroll
            for (int i = 0; i < 2; i++) scales[i] = doubled(two_scales, i), offsets[i] = doubled(two_offsets, i);
        } else {
            const Scales all = Format::scales(q);
#pragma unroll
            for (int i = 0; i < 4 / Format::ALIKE; i++) scales[i] = pack_halves(all.scales[i], all.scales[i]);
        }
    }

    // The weights of a run, in pairs.
    __device__ void widen(unsigned (&to)[8], int i, const Book & book) const {
        // Under this byte, a level is the half that is 1024 >> shift more.
        const unsigned above = 0x64 - 4 * Format::shift(i), zero = 0x10001 * (above << 8 | (Format::IS_SIGNED ? 128 : Format::ZERO << Format::shift(i)));
        const Run run = Format::run(q, i, book);
#pragma unroll
        for (int pair = 0; pair < 8; pair++) {
            const unsigned levels = __byte_perm(run.words[pair / 2] ^ (Format::IS_SIGNED ? 0x80808080 : 0), above, pair % 2 ? 0x4342 : 0x4140);
            const int own = i / Format::ALIKE;
            to[pair] = Format::HAS_OFFSET ? scale_halves(levels, zero, scales[own], offsets[own]) : scale_halves(levels, zero, scales[own]);
        }
    }
};

// A run of two rows: the left operands of four products.
struct Widened {
    unsigned upper[8], lower[8];

    template <class Format>
    __device__ Widened(const HalfQuarter<Format> (&rows)[2], int i, const Book & book) {
        rows[0].widen(upper, i, book), rows[1].widen(lower, i, book);
    }

    // With a token's first or second eight inputs of the run.
    __device__ void multiply(float (&sums)[4], int eight, uint4 inputs) const {
        const auto four = [&](int at) { return uint4{upper[at], lower[at], upper[at + 1], lower[at + 1]}; };
        multiply_add(sums, four(4 * eight), inputs.x, inputs.y);
        multiply_add(sums, four(4 * eight + 2), inputs.z, inputs.w);
    }
};

template <class Format>
struct Stage {
    // A row's stripe lies as far past a multiple of 16 bytes as it does on the device. Its stride gives rows different banks.
    uint4 rows[MATMUL_ROWS][(Format::BYTES / 2 + 1) | 1];

    // That is the same in every tile and stripe, and eight rows on.
    __device__ static unsigned lead(unsigned row, unsigned row_bytes) { return Format::BYTES % 16 ? row * row_bytes % 16 : 0; }
};

template <class Format, int OCTETS>
struct MatmulSpace {
    float sums[MATMUL_WARPS][8 * OCTETS * MATMUL_ROWS];
    Stage<Format> stages[2];
    SharedGrid<Format> grid;
};

// The matrix that has a tile, and that matrix's first tile.
struct Owner {
    int matrix = 0, first = 0;

    __device__ Owner(int tile, const Matmul & a) {
#pragma unroll
        for (int i = 0; i < 3; i++) {
            if (tile >= a.tile_ends[i]) matrix = i + 1, first = a.tile_ends[i];
        }
    }
};

// Copies a block's stripes, one after another. Half a warp has a row.
template <class Format>
struct Fetcher {
    static constexpr int STRIPE_BYTES = 8 * Format::BYTES;
    const unsigned row_bytes, stripes;
    uint4 * const place;
    const char * from;
    // What is left of its row: the stripes, and the bytes from `from` on.
    int tile, stripes_left, left;

    __device__ Fetcher(Stage<Format> & first, unsigned blocks, const Matmul & a)
        : row_bytes(blocks * Format::BYTES), stripes((blocks + 7) / 8), place(held(&first.rows[threadIdx.x / 16][threadIdx.x % 16])) {
        begin(blockIdx.x, a);
    }

    __device__ void begin(int next, const Matmul & a) {
        const Owner owner(next, a);
        const int row = threadIdx.x / 16, skipped = 16 * (threadIdx.x % 16) - Stage<Format>::lead(row, row_bytes);
        from = a.weights[owner.matrix] + static_cast<long long>((next - owner.first) * MATMUL_ROWS + row) * row_bytes + skipped;
        tile = next, stripes_left = stripes, left = next < a.tile_ends[3] ? row_bytes - skipped : 0;
    }

    // Into the stage that lies so many chunks after the first.
    __device__ void next(unsigned stage, const Matmul & a) {
        constexpr int CHUNKS = STRIPE_BYTES / 16 + (Format::BYTES % 16 != 0);
#pragma unroll
        for (int at = 0; at < CHUNKS; at += 16) {
            if (16 * at < left && (at + 16 <= CHUNKS || threadIdx.x % 16 < CHUNKS % 16)) start_copy(place + stage + at, from + 16 * at);
        }
        end_copy_group();
        from += STRIPE_BYTES, left -= STRIPE_BYTES;
        if (--stripes_left == 0) begin(tile + gridDim.x, a);
    }
};

// Adds up the warps' sums.
template <int RESULTS>
__device__ inline void finish_tile(const float (&sums)[MATMUL_WARPS][RESULTS], int tile, const Matmul & a) {
    for (unsigned result = threadIdx.x; result < a.tokens * MATMUL_ROWS; result += MATMUL_THREADS) {
        const Owner owner(tile, a);
        const unsigned tiles_before = owner.first * a.tokens + result / MATMUL_ROWS * (a.tile_ends[owner.matrix] - owner.first) + tile - owner.first;
        const unsigned at = tiles_before * MATMUL_ROWS + result % MATMUL_ROWS;
        const float added = (a.addends[0] ? a.addends[0][at] : 0) + (a.addends[1] ? a.addends[1][at] : 0);
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < MATMUL_WARPS; warp++) sum += sums[warp][result];
        a.output[at] = sum * SHRINK + added;
    }
}

template <class Format, int OCTETS>
__device__ inline void multiply_tiles(const Matmul & a) {
    constexpr unsigned STAGE_CHUNKS = sizeof(Stage<Format>) / 16;
    auto & w = workspace<MatmulSpace<Format, OCTETS>>();
    const unsigned blocks = unsigned(a.width) / 256, stripes = (blocks + 7) / 8;
    Fetcher<Format> fetcher(w.stages[0], blocks, a);
#pragma unroll 1
    for (unsigned stage = 0; stage <= STAGE_CHUNKS; stage += STAGE_CHUNKS) fetcher.next(stage, a);
    const Book book = w.grid.fetch(a.codebook);

    // Four neighbours have the same two rows. They take one block's quarters, or, where those would share banks, the same
    // quarter of every other block.
    constexpr bool SPREADS = Format::BYTES % 4 == 2;
    const unsigned warp = threadIdx.x / WARP, row = threadIdx.x % WARP / 4, neighbour = threadIdx.x % 4;
    const unsigned own_block = SPREADS ? 2 * neighbour + warp % 2 : warp, quarter = held(SPREADS ? warp / 2 : neighbour);
    const uint4 * const own_row = held(w.stages[0].rows[row] + (SPREADS ? 0 : own_block * Format::BYTES / 16));
    const unsigned lead = Stage<Format>::lead(row, blocks * Format::BYTES) + (SPREADS ? 0 : own_block * Format::BYTES % 16);
    // Where the first and the third run's inputs lie in the first stripe. Past the last token, the results are not read.
    unsigned inputs[OCTETS][2];
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
        const unsigned token = min(i / 2 * 8 + row, a.tokens - 1u), chunk = 32 * own_block + 2 * Format::place(quarter, i % 2 * 2);
        inputs[i / 2][i % 2] = held(chunk_place(token, chunk, stripes * STRIPE / 8));
    }
    wait_for_inputs();

    unsigned stage = 0;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < a.tile_ends[3]; tile += gridDim.x) {
        float sums[OCTETS][4] = {};
        const uint4 * stripe = reinterpret_cast<const uint4 *>(a.input);
        // The last block, counted from the stripe's first.
#pragma unroll 1
        for (int last = blocks - 1; last >= 0; last -= 8, stripe += STRIPE, stage ^= STAGE_CHUNKS) {
            const auto input = [&](int octet, int i, int eight) { return (stripe + inputs[octet][i / 2])[8 * (2 * Format::place(0, i % 2) + eight)]; };
            // These arrive while the weights do.
            uint4 early[8];
#pragma unroll
            for (int i = 0; i < 8 * (OCTETS == 1); i++) early[i] = input(0, i / 2, i % 2);
            finish_copy_groups<1>();
            __syncthreads();
            // Past the width, a thread multiplies the last block with zeros.
            if (SPREADS || own_block <= last) {
                const int start = lead + (SPREADS ? min(own_block, unsigned(last)) * Format::BYTES : 0);
                const HalfQuarter<Format> rows[2] = {Quarter{&own_row[stage].x, start, int(quarter)}, Quarter{&own_row[stage + STAGE_CHUNKS / 2].x, start, int(quarter)}};
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const Widened weights(rows, i, book);
#pragma unroll
                    for (int j = 0; j < 2 * OCTETS; j++) weights.multiply(sums[j / 2], j % 2, OCTETS == 1 ? early[2 * i + j] : input(j / 2, i, j % 2));
                }
            }
            if (last < 8) {
#pragma unroll
                for (int i = 0; i < 4 * OCTETS; i++) w.sums[warp][(i / 4 * 8 + 2 * neighbour + i % 2) * MATMUL_ROWS + row + i / 2 % 2 * 8] = sums[i / 4][i % 4];
            }
            __syncthreads();
            fetcher.next(stage, a);
        }
        finish_tile(w.sums, tile, a);
    }
}

WORKSPACE(matmul_1, MatmulSpace<FORMAT, 1>)
KERNEL(MATMUL_THREADS, MATMUL_BLOCKS) matmul_1(const __grid_constant__ Matmul a) {
    multiply_tiles<FORMAT, 1>(a);
}

WORKSPACE(matmul_2, MatmulSpace<FORMAT, 2>)
KERNEL(MATMUL_THREADS, MATMUL_BLOCKS) matmul_2(const __grid_constant__ Matmul a) {
    multiply_tiles<FORMAT, 2>(a);
}

WORKSPACE(matmul_4, MatmulSpace<FORMAT, 4>)
KERNEL(MATMUL_THREADS, MATMUL_BLOCKS - 1) matmul_4(const __grid_constant__ Matmul a) {
    multiply_tiles<FORMAT, 4>(a);
}
