// Quantized matrices times a few tokens, on the tensor cores. A block of threads goes through its tiles stripe by stripe,
// and its warps share each stripe's columns. The module is compiled with FORMAT, which is one of formats.cu.

constexpr unsigned MATMUL_WARPS = MATMUL_THREADS / WARP;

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
    Stage<Format> stages[MATMUL_STAGES];
};

// The matrix that has a tile, and that matrix's first tile.
struct Owner {
    int matrix = 0, first = 0;

    __device__ void move_to(int tile, const Matmul & a) {
        while (tile >= a.tile_ends[matrix]) first = a.tile_ends[matrix++];
    }
};

// Copies a block's stripes, one after another. A warp has two rows.
template <class Format>
struct Fetcher {
    static constexpr int STRIPE_BYTES = 8 * Format::BYTES;
    int tile, row_bytes, done = 0;
    Owner owner;
    const char * from = nullptr;

    __device__ void next(Stage<Format> & stage, const Matmul & a) {
        const int row = threadIdx.x / WARP, lane = threadIdx.x % WARP, skipped = 16 * lane - Stage<Format>::lead(row, row_bytes);
        if (tile < a.tile_ends[3]) {
            if (done == 0) {
                owner.move_to(tile, a);
                from = a.weights[owner.matrix] + static_cast<long long>((tile - owner.first) * MATMUL_ROWS + row) * row_bytes + skipped;
            }
            const int left = min(STRIPE_BYTES, row_bytes - done) - skipped;
            const char * lower = from + 8 * row_bytes;
            uint4 * to = &stage.rows[row][lane];
#pragma unroll
            for (int at = 0; 16 * at < STRIPE_BYTES + (Format::BYTES % 16 ? 16 : 0); at += WARP) {
                if (16 * at < left) start_copy(to + at, from + 16 * at), start_copy(to + sizeof stage / 32 + at, lower + 16 * at);
            }
            from += STRIPE_BYTES, done += STRIPE_BYTES;
            if (done >= row_bytes) done = 0, tile += gridDim.x;
        }
        end_copy_group();
    }
};

// Adds up the warps' sums.
template <int RESULTS>
__device__ inline void finish_tile(const float (&sums)[MATMUL_WARPS][RESULTS], int tile, const Owner & owner, const Matmul & a) {
    for (unsigned result = threadIdx.x; result < a.tokens * MATMUL_ROWS; result += MATMUL_THREADS) {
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
    __shared__ Codebook shared_book;
    auto & w = workspace<MatmulSpace<Format, OCTETS>>();
    const unsigned blocks = unsigned(a.width) / 256, stripes = (blocks + 7) / 8, row_bytes = blocks * Format::BYTES;
    Fetcher<Format> fetcher{int(blockIdx.x), int(row_bytes)};
#pragma unroll 1
    for (auto & stage : w.stages) fetcher.next(stage, a);
    const Codebook & book = fetch_codebook<Format>(shared_book, a.codebook);

    // Four neighbours have the same two rows. They take one block's quarters, or, where those would share banks, the same
    // quarter of every other block.
    constexpr bool SPREADS = Format::BYTES % 4 == 2;
    const unsigned warp = threadIdx.x / WARP, row = threadIdx.x % WARP / 4, neighbour = threadIdx.x % 4;
    const unsigned own_block = SPREADS ? 2 * neighbour + warp % 2 : warp, quarter = SPREADS ? warp / 2 : neighbour;
    const unsigned row_start = row * sizeof w.stages[0].rows[0] + Stage<Format>::lead(row, row_bytes);
    // Where the first and the third run's inputs lie in the first stripe. Past the last token, the results are not read.
    const uint4 * inputs[OCTETS][2];
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
        const unsigned token = min(i / 2 * 8 + row, a.tokens - 1u), chunk = 32 * own_block + 2 * Format::place(quarter, i % 2 * 2);
        inputs[i / 2][i % 2] = reinterpret_cast<const uint4 *>(a.input) + chunk_place(token, chunk, stripes * STRIPE / 8);
    }
    wait_for_inputs();

    Owner owner;
    unsigned step = 0;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < a.tile_ends[3]; tile += gridDim.x) {
        float sums[OCTETS][4] = {};
#pragma unroll 1
        for (unsigned stripe = 0; stripe < stripes; stripe++, step++) {
            const auto input = [&](int octet, int i, int eight) {
                return (inputs[octet][i / 2] + stripe * STRIPE)[8 * (2 * Format::place(0, i % 2) + eight)];
            };
            // These arrive while the weights do.
            uint4 early[8];
#pragma unroll
            for (int i = 0; i < 8 * (OCTETS == 1); i++) early[i] = input(0, i / 2, i % 2);
            finish_copy_groups<MATMUL_STAGES - 1>();
            __syncthreads();
            // Past the width, a thread multiplies the last block with zeros.
            const unsigned last = blocks - 1 - 8 * stripe;
            Stage<Format> & stage = w.stages[step % MATMUL_STAGES];
            if (SPREADS || own_block <= last) {
                const int start = row_start + min(own_block, last) * Format::BYTES;
                const HalfQuarter<Format> rows[2] = {Quarter{&stage.rows[0][0].x, start, int(quarter)}, Quarter{&stage.rows[8][0].x, start, int(quarter)}};
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const Widened weights(rows, i, book);
#pragma unroll
                    for (int j = 0; j < 2 * OCTETS; j++) weights.multiply(sums[j / 2], j % 2, OCTETS == 1 ? early[2 * i + j] : input(j / 2, i, j % 2));
                }
            }
#pragma unroll
            for (int i = 0; i < 4 * OCTETS; i++) {
                if (stripe + 1 == stripes) w.sums[warp][(i / 4 * 8 + 2 * neighbour + i % 2) * MATMUL_ROWS + row + i / 2 % 2 * 8] = sums[i / 4][i % 4];
            }
            __syncthreads();
            fetcher.next(stage, a);
        }
        owner.move_to(tile, a);
        finish_tile(w.sums, tile, owner, a);
    }
}

KERNEL(MATMUL_THREADS, MATMUL_BLOCKS) matmul_1(const __grid_constant__ Matmul a) {
    multiply_tiles<FORMAT, 1>(a);
}

KERNEL(MATMUL_THREADS, MATMUL_BLOCKS) matmul_2(const __grid_constant__ Matmul a) {
    multiply_tiles<FORMAT, 2>(a);
}

KERNEL(MATMUL_THREADS, MATMUL_BLOCKS - 1) matmul_4(const __grid_constant__ Matmul a) {
    multiply_tiles<FORMAT, 4>(a);
}
