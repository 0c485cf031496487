// Quantized matrices, or experts, times a prompt. The tensor cores multiply bytes, at which a GeForce card is four times as
// fast as at halves. A block has a tile of rows and tokens, and takes half a block of weights in each *step*: it unpacks
// them, and then each warp multiplies a *band* of 32 rows with every other *unit* of 16 tokens. The module is compiled
// with FORMAT, which is one of formats.cu.

constexpr int STEP_CHUNKS = 8, WARP_UNITS = TILE_TOKENS / 32;

// A sum that starts from these bits is the float BIAS plus that integer, which saves a slow conversion.
constexpr int BIAS_BITS = 0x4b400000;
constexpr float BIAS = 12582912;

// A quarter for the tensor cores, which take signed bytes. Unsigned levels move to the top of their bytes, with MIDDLE as
// their zero. The offsets are for the sums that `ByteRows` has.
template <class Format>
struct SignedQuarter : Scales {
    Quarter q;

    __device__ SignedQuarter(const Quarter & q) : Scales(Format::scales(q)), q(q) {
#pragma unroll
        for (int i = 0; i < 4 / Format::ALIKE; i++) offsets[i] = SUM_SHRINK * (offsets[i] + Format::MIDDLE * scales[i]), scales[i] *= Format::MIDDLE / 128.0f;
    }

    __device__ uint4 run(int i, const Book & book) const {
        const Run run = Format::run(q, i, book);
        // A value that the compiler does not know shares an instruction with the mask before it. Blocks are flat.
        const unsigned flip = Format::IS_SIGNED ? 0 : blockDim.z * 0x80808080;
        const auto of = [&](int w) { return run.words[w] * (128 / Format::MIDDLE >> Format::shift(i)) ^ flip; };
        return {of(0), of(1), of(2), of(3)};
    }
};

// A row's *place* is such that a thread's four results are neighbours.
__device__ inline unsigned row_at(unsigned place) {
    return place / 32 * 32 + place % 8 * 4 + place % 32 / 8;
}

// Rows have an odd number of chunks, so that eight of them use all banks.
template <class Format>
struct TileSpace {
    // By place. A block lies as far past a multiple of 16 bytes as it does on the device.
    uint4 packed[TILE_ROWS][chunks_of(Format::BYTES) | 1];
    // By place: a step's signed levels, and the block's eight offsets in halves.
    uint4 levels[TILE_ROWS][STEP_CHUNKS + 1];
    // For this step and the next: the levels, and their four scales.
    uint4 inputs[2][TILE_TOKENS][STEP_CHUNKS + 1];
    // Those of the inputs that each offset multiplies.
    uint4 input_sums[Format::HAS_OFFSET ? TILE_TOKENS : 1];
    // Each in the order in which a thread needs four.
    float scales[STEP_CHUNKS / Format::ALIKE][TILE_ROWS], input_scales[4][TILE_TOKENS];
    // Where each token's input begins among the scales, and its row of the output.
    unsigned sources[TILE_TOKENS], targets[TILE_TOKENS];
    SharedGrid<Format, 16 << 10> grid;
};

// A block's share of the work.
template <class Format>
struct Tile {
    TileSpace<Format> & w;
    const char * weights;
    unsigned row_bytes, rows, tokens;

    // Rows past the matrix's end, and tokens past the last, give results that nobody reads.
    __device__ unsigned offset(unsigned row, int block) const { return row * row_bytes + block * Format::BYTES; }
    // A tile begins at a multiple of 16 bytes.
    __device__ static int lead(unsigned offset) { return Format::BYTES % 16 ? offset % 16 : 0; }

    // Eight neighbours copy four rows, here and below.
    __device__ void fetch_weights(int block) const {
        const unsigned row = threadIdx.x / 8 * 4, own = threadIdx.x % 8;
        if (row >= rows) return;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const unsigned start = offset(row + i, block);
            const char * from = weights + (start - lead(start) + 16 * own);
            uint4 * to = &w.packed[row / 32 * 32 + row % 32 / 4][own] + i * 8 * (sizeof w.packed[0] / 16);
#pragma unroll
            for (int chunk = 0; chunk < chunks_of(Format::BYTES); chunk += 8) {
                if (16 * int(chunk + own) < lead(start) + Format::BYTES) start_copy(to + chunk, from + 16 * chunk);
            }
        }
    }

    __device__ void fetch_inputs(const ByteRows & input, int step) const {
        const unsigned token = threadIdx.x / 8 * 4, own = threadIdx.x % 8;
        if (token >= tokens) return;
        const uint4 four = reinterpret_cast<const uint4 *>(w.sources)[token / 4];
        const unsigned sources[4] = {four.x, four.y, four.z, four.w};
        const uint4 * from = reinterpret_cast<const uint4 *>(input.levels) + (STEP_CHUNKS * step + own);
        auto * to = &w.inputs[step % 2][token];
#pragma unroll
        for (int i = 0; i < 4; i++) start_copy(&to[i][own], from + 2ull * sources[i]);
        if (own < 4) start_copy(&to[own][STEP_CHUNKS], input.scales + (w.sources[token + own] + 4 * step));
    }

    // A thread has a quarter.
    __device__ void unpack_weights(int step, const Book & book) const {
        const unsigned place = threadIdx.x / WARP * 16 + threadIdx.x % 16, own = threadIdx.x / 16 % 2, index = step % 2 * 2 + own;
        const SignedQuarter<Format> quarter({&w.packed[place][0].x, lead(offset(row_at(place), step / 2)), int(index)});
        const uint4 runs[4] = {quarter.run(0, book), quarter.run(1, book), quarter.run(2, book), quarter.run(3, book)};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            w.levels[place][Format::place(own, i)] = runs[i];
            if (i % Format::ALIKE == 0) w.scales[Format::place(own, i) / Format::ALIKE][row_at(place)] = quarter.scales[i / Format::ALIKE];
        }
        if (Format::HAS_OFFSET) (&w.levels[place][STEP_CHUNKS].x)[index] = pack_halves(quarter.offsets[0], quarter.offsets[1]);
    }

    __device__ void unpack_input_scales(int step) const {
        const unsigned token = threadIdx.x, at = token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
        if (token >= tokens) return;
        const uint4 four = w.inputs[step % 2][token][STEP_CHUNKS];
        const unsigned words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; i++) w.input_scales[i][at] = __uint_as_float(words[i]);
        if (Format::HAS_OFFSET) reinterpret_cast<uint2 *>(w.input_sums)[2 * token + step % 2] = {__byte_perm(four.x, four.y, 0x5410), __byte_perm(four.z, four.w, 0x5410)};
    }
};

// A warp's results: by unit, half of the band, and octet.
template <class Format>
struct Band {
    const unsigned lane = threadIdx.x % WARP, first_row = threadIdx.x / WARP % 4 * 32, first_token = threadIdx.x / WARP / 4 * 16;
    float sums[WARP_UNITS][2][2][4] = {};

    template <int UNITS>
    __device__ void multiply(const TileSpace<Format> & w, int step) {
        constexpr int ROW_CHUNKS = STEP_CHUNKS + 1, RUNS = 2 / Format::ALIKE;
        const uint4 * weights = held(&w.levels[first_row + lane % 16][lane / 16]);
        const uint4 * inputs = held(&w.inputs[step % 2][first_token + lane / 16 * 8 + lane % 8][lane / 8 % 2]);
        const float * weights_scales = held(&w.scales[0][first_row + lane / 4 * 4]), * inputs_scales = held(&w.input_scales[0][first_token + lane % 4 * 4]);
        // The registers hold only one group of 32 columns.
#pragma unroll 1
        for (int group = 0; group < 4; group++, weights += 2, inputs += 2, weights_scales += RUNS * TILE_ROWS, inputs_scales += TILE_TOKENS) {
            // A format with a scale for each run has two.
            float scales[2][4] = {}, unbias[4];
#pragma unroll
            for (int run = 0; run < RUNS; run++) load4(scales[run], weights_scales + run * TILE_ROWS);
#pragma unroll
            for (int row = 0; row < 4; row++) unbias[row] = -BIAS * (RUNS == 2 ? scales[0][row] + scales[1][row] : scales[0][row]);
            const uint4 left[2] = {load_matrices(weights), load_matrices(weights + 16 * ROW_CHUNKS)};
#pragma unroll
            for (int unit = 0; unit < UNITS; unit++) {
                const uint4 right = load_matrices(inputs + 32 * unit * ROW_CHUNKS);
                float input_scales[4];
                load4(input_scales, inputs_scales + 32 * unit);
#pragma unroll
                for (int part = 0; part < 4; part++) {
                    const int half = part % 2, octet = part / 2;
                    const unsigned low = octet ? right.z : right.x, high = octet ? right.w : right.y;
                    int whole[2][4];
                    if (Format::ALIKE == 2) multiply_bytes(whole[0], left[half], low, high, BIAS_BITS);
                    else multiply_bytes(whole[0], {left[half].x, left[half].y}, low, BIAS_BITS), multiply_bytes(whole[1], {left[half].z, left[half].w}, high, BIAS_BITS);
#pragma unroll
                    for (int i = 0; i < 4; i++) {
                        const int row = 2 * half + i / 2;
                        float scaled = fmaf(__int_as_float(whole[0][i]), scales[0][row], unbias[row]);
                        if (Format::ALIKE == 1) scaled = fmaf(__int_as_float(whole[1][i]), scales[1][row], scaled);
                        sums[unit][half][octet][i] += scaled * input_scales[2 * octet + i % 2];
                    }
                }
            }
        }
    }

    // Those of a whole block, times the sums of their inputs.
    __device__ void add_offsets(const TileSpace<Format> & w, int units) {
        const uint4 left = load_matrices(&w.levels[first_row + lane][STEP_CHUNKS]);
#pragma unroll
        for (int pair = 0; pair < WARP_UNITS; pair += 2) {
            if (pair >= units) break;
            const uint4 right = load_matrices(&w.input_sums[first_token + 32 * (pair + lane / 16) + lane % 16]);
            const unsigned octets[4] = {right.x, right.y, right.z, right.w};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                multiply_add(sums[pair + i / 2][0][i % 2], {left.x, left.y}, octets[i]), multiply_add(sums[pair + i / 2][1][i % 2], {left.z, left.w}, octets[i]);
            }
        }
    }

    // `start` is the tile's first row in the output, whose tokens lie `stride` apart.
    __device__ void store(const Tile<Format> & tile, const Tiled & a, long long start, int stride) const {
        const unsigned row = first_row + lane / 4 * 4;
#pragma unroll
        for (int i = 0; i < 4 * WARP_UNITS; i++) {
            const int unit = i / 4, octet = i / 2 % 2, token = first_token + 32 * unit + 8 * octet + lane % 4 * 2 + i % 2;
            if (token >= tile.tokens || row >= tile.rows) break;
            const long long at = start + static_cast<long long>(tile.w.targets[token]) * stride + row;
            float four[4], added[2][4] = {};
#pragma unroll
            for (int j = 0; j < 4; j++) four[j] = sums[unit][j / 2][octet][j % 2 * 2 + i % 2];
            if (a.groups) {
                reinterpret_cast<uint2 *>(a.output)[at / 4] = {pack_halves(four[0] / SHRINK, four[1] / SHRINK), pack_halves(four[2] / SHRINK, four[3] / SHRINK)};
                continue;
            }
#pragma unroll
            for (int j = 0; j < 2; j++) {
                if (a.addends[j]) load4(added[j], a.addends[j] + at);
            }
#pragma unroll
            for (int j = 0; j < 4; j++) four[j] += added[0][j] + added[1][j];
            store4(a.output + at, four);
        }
    }
};

// Blocks along x share what is the larger to read: a matrix's rows, or a group's inputs.
template <class Format>
__device__ inline void multiply_tile(const Tiled & a) {
    auto & w = workspace<TileSpace<Format>>();
    int first_row = (a.groups ? blockIdx.x : blockIdx.y) * TILE_ROWS, matrix = 0, rows_before = 0;
    for (; first_row >= a.rows[matrix]; rows_before += a.rows[matrix++]) first_row -= (a.rows[matrix] + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS;
    wait_for_inputs();
    const int first_token = blockIdx.x * a.tile_tokens, blocks = a.width / 256;
    const Group group = a.groups ? a.groups[blockIdx.y] : Group{0, first_token, min(a.tile_tokens, a.tokens - first_token)};
    if (group.count == 0) return;
    const unsigned row_bytes = blocks * Format::BYTES;
    const char * weights = a.weights[matrix] + group.expert * a.expert_bytes + static_cast<long long>(first_row) * row_bytes;
    const Tile<Format> tile{w, weights, row_bytes, unsigned(a.rows[matrix] - first_row), unsigned(group.count)};
    tile.fetch_weights(0);
    const Book book = w.grid.fetch(a.codebook);
    if (threadIdx.x < TILE_TOKENS) {
        const int own = group.first + min(int(threadIdx.x), group.count - 1), target = a.groups ? a.picks[own] : own;
        w.targets[threadIdx.x] = target, w.sources[threadIdx.x] = target / a.picks_per_input * (a.width / 32);
    }
    __syncthreads();
    tile.fetch_inputs(a.input, 0);

    Band<Format> band;
    const int units = (group.count - int(band.first_token) + 31) / 32;
#pragma unroll 1
    for (int step = 0; step < 2 * blocks; step++) {
        finish_copies();
        if (step + 1 < 2 * blocks) tile.fetch_inputs(a.input, step + 1);
        tile.unpack_weights(step, book), tile.unpack_input_scales(step);
        __syncthreads();
        if (step / 2 + 1 < blocks && step % 2) tile.fetch_weights(step / 2 + 1);
        if (units == 4) band.template multiply<4>(w, step);
        else if (units == 3) band.template multiply<3>(w, step);
        else if (units == 2) band.template multiply<2>(w, step);
        else if (units == 1) band.template multiply<1>(w, step);
        if (Format::HAS_OFFSET && step % 2) band.add_offsets(w, units);
    }
    band.store(tile, a, static_cast<long long>(rows_before) * a.tokens + first_row, a.rows[matrix]);
}

WORKSPACE(tiled, TileSpace<FORMAT>)
KERNEL(TILE_THREADS, 2) tiled(const __grid_constant__ Tiled a) {
    multiply_tile<FORMAT>(a);
}
