// The experts of a few tokens, in two launches after `route`. Each warp finds its own expert, and streams some of its rows
// through a ring of copies, with the inputs in registers. ggml's kernels read weights piecemeal, and above eight tokens
// visit every expert.
//
// A module serves one half. It is compiled with that half's FORMAT, the shared expert's SHARED_FORMAT, which has no grid,
// the BLOCKS of a row, and a token's SLOTS.

// Two steps of the largest format, and the word that a format may read past them.
struct Ring {
    uint4 chunks[2 * 8 * Q8_0::BYTES / 16 + 1];
};

// A quarter's inputs: each run's levels, their sum and their scale.
template <class Format>
struct Inputs {
    int levels[4][4], sums[4];
    float scales[4];

    // Past the row's end, a thread multiplies the last block with nothing.
    __device__ void load(const ByteRows & row, int block, int blocks) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int run = min(block, blocks - 1) * 16 + Format::place(threadIdx.x % 4, i);
            const uint4 four = reinterpret_cast<const uint4 *>(row.levels)[run];
            levels[i][0] = four.x, levels[i][1] = four.y, levels[i][2] = four.z, levels[i][3] = four.w;
            scales[i] = block < blocks ? __uint_as_float(row.scales[run / 2]) : 0, sums[i] = 0;
#pragma unroll
            for (int w = 0; w < 4; w++) sums[i] = __dp4a(0x01010101, levels[i][w], sums[i]);
        }
    }

    __device__ float times(const Quarter & q, const Book & book) const {
        const Scales own = Format::scales(q);
        float sum = 0;
#pragma unroll
        for (int first = 0; first < 4; first += Format::ALIKE) {
            int whole = 0, inputs = 0;
#pragma unroll
            for (int each = 0; each < Format::ALIKE; each++) {
                const int i = first + each;
                const Run run = Format::run(q, i, book);
                int part = 0;
#pragma unroll
                for (int w = 0; w < 4; w++) part = Format::IS_SIGNED ? __dp4a(int(run.words[w]), levels[i][w], part) : mixed_dp4a(run.words[w], levels[i][w], part);
                whole += part >> Format::shift(i), inputs += sums[i];
            }
            sum += scales[first] * own.scales[first / Format::ALIKE] * (whole - Format::ZERO * inputs);
            if (Format::HAS_OFFSET) sum += scales[first] * inputs * own.offsets[first / Format::ALIKE];
        }
        return sum;
    }
};

// A warp's rows of one matrix. In a *step* it takes up to eight blocks: a stripe of a row, or several short rows.
template <class Format, int ROW_BLOCKS>
struct RowStream {
    static constexpr unsigned LANES = ROW_BLOCKS > 4 ? 32 : ROW_BLOCKS > 2 ? 16 : 4 * ROW_BLOCKS, STEP_ROWS = WARP / LANES;
    static constexpr unsigned STRIPES = (ROW_BLOCKS + 7) / 8, ROW_BYTES = ROW_BLOCKS * Format::BYTES, ROWS_BYTES = STEP_ROWS * ROW_BYTES;
    static constexpr unsigned STEP_BYTES = STRIPES > 1 ? 8 * Format::BYTES : ROWS_BYTES, CHUNKS = ROWS_BYTES % 16 ? (STEP_BYTES + 29) / 16 : STEP_BYTES / 16;
    static constexpr unsigned STAGES = (sizeof(Ring) / 16 - 1) / CHUNKS < 8 ? (sizeof(Ring) / 16 - 1) / CHUNKS : 8;

    Ring & ring;
    const char * first;
    unsigned rows;

    __device__ const char * address(unsigned step) const { return first + (step / STRIPES * ROWS_BYTES + step % STRIPES * STEP_BYTES); }
    __device__ unsigned lead(unsigned step) const { return ROWS_BYTES % 16 ? reinterpret_cast<unsigned long long>(address(step)) % 16 : 0; }

    __device__ void fetch(unsigned step, unsigned stage) const {
        const int lane = threadIdx.x % WARP, bytes = lead(step) + min(STEP_BYTES, ROWS_BYTES - step % STRIPES * STEP_BYTES);
        const char * from = address(step) - lead(step) + 16 * lane;
#pragma unroll
        for (int at = 0; at < CHUNKS; at += WARP) {
            if (step < rows / STEP_ROWS * STRIPES && 16 * (at + lane) < bytes) start_copy(ring.chunks + stage * CHUNKS + at + lane, from + 16 * at);
        }
        end_copy_group();
    }

    __device__ void start() const {
#pragma unroll
        for (unsigned step = 0; step < STAGES; step++) fetch(step, step);
    }

    // Writes each row's product with `input`, times `factor`.
    __device__ void multiply(const ByteRows & input, const Book & book, float factor, float * output) const {
        const unsigned own_row = threadIdx.x % WARP / LANES, own_block = threadIdx.x % LANES / 4;
        Inputs<Format> x;
        if (STRIPES == 1) x.load(input, own_block, ROW_BLOCKS);
#pragma unroll 1
        for (unsigned row = 0, step = 0, stage = 0; row < rows; row += STEP_ROWS) {
            float sum = 0;
#pragma unroll 1
            for (unsigned stripe = 0; stripe < STRIPES; stripe++, step++) {
                if (STRIPES > 1) x.load(input, 8 * stripe + own_block, ROW_BLOCKS);
                finish_copy_groups<STAGES - 1>();
                const int start = lead(step) + own_row * ROW_BYTES + min(own_block, ROW_BLOCKS - 1 - 8 * stripe) * Format::BYTES;
                sum += x.times({&ring.chunks[stage * CHUNKS].x, start, int(threadIdx.x % 4)}, book);
                __syncwarp();
                fetch(step + STAGES, stage);
                stage = stage + 1 == STAGES ? 0 : stage + 1;
            }
            sum = lane_sum<LANES>(sum);
            if (threadIdx.x % LANES == 0) output[row + own_row] = factor * sum;
        }
    }
};

// Some rows of a slot's matrix, in whichever format that has.
template <class Format, class Shared, int ROW_BLOCKS>
struct SlotRows {
    bool is_shared;
    RowStream<Format, ROW_BLOCKS> routed;
    RowStream<Shared, ROW_BLOCKS> shared;

    __device__ SlotRows(Ring & ring, const Routed & a, int slot, int expert, int matrix, int first_row)
        : is_shared(slot == a.used),
          routed{ring, (is_shared ? a.shared[matrix] + first_row * shared.ROW_BYTES : a.weights[matrix] + expert * a.expert_bytes + first_row * routed.ROW_BYTES),
                 unsigned(first_row < a.rows ? min(a.part_rows, a.rows - first_row) : 0)},
          shared{ring, routed.first, routed.rows} {
        is_shared ? shared.start() : routed.start();
    }

    __device__ void multiply(const Routed & a, const ByteRows & input, const Book & book, float factor, float * output) const {
        is_shared ? shared.multiply(input, Book{a.shared_levels}, factor, output) : routed.multiply(input, book, factor, output);
    }
};

template <class Format>
struct FirstSpace {
    SharedGrid<Format, 32 << 10> grid;
    Ring rings[ROUTED_WARPS];
};

// The warps of all blocks share out the parts of the slots' matrices. Tokens with the same expert read it at about the same
// time, from L2.
template <class Format, class Shared, int ROW_BLOCKS>
__device__ inline void first_half(const Routed & a) {
    auto & w = workspace<FirstSpace<Format>>();
    const int warp = threadIdx.x / WARP, own = warp * gridDim.x + blockIdx.x, all = a.tokens * a.slots * a.matrices;
    const int first_row = own / all * a.part_rows, matrix = own % a.matrices, pick = own % all / a.matrices, token = pick / a.slots, slot = pick % a.slots;
    wait_for_inputs();
    const int ranked = ranked_expert(a.routes + token * (a.experts + 2), a.experts, slot < a.used ? slot + 1 : 0);
    const SlotRows<Format, Shared, ROW_BLOCKS> rows(w.rings[warp], a, slot, __shfl_sync(~0u, ranked, slot), matrix, first_row);
    const Book book = w.grid.fetch(a.codebook);
    if (Format::CODES) __syncthreads();
    const ByteRows input = {a.input.levels + token * ROW_BLOCKS * 64, a.input.scales + token * ROW_BLOCKS * 8};
    rows.multiply(a, input, book, 1, a.raised + (2 * pick + matrix) * a.rows + first_row);
}

template <class Format, int ROW_BLOCKS>
struct SecondSpace {
    SharedGrid<Format, 16 << 10> grid;
    struct {
        Ring ring;
        unsigned levels[64 * ROW_BLOCKS], scales[8 * ROW_BLOCKS];
        float sums[MOST_SUMMED_ROWS];
    } slots[SLOTS];
};

// Block x is a token, y some rows, and a warp is a slot. It must follow the first half, which has waited for the routes, so
// that the copies can start at once.
template <class Format, class Shared, int ROW_BLOCKS>
__device__ inline void second_half(const Routed & a) {
    constexpr int INNER = 256 * ROW_BLOCKS;
    auto & w = workspace<SecondSpace<Format, ROW_BLOCKS>>();
    const int token = blockIdx.x, first_row = blockIdx.y * a.part_rows, slot = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const float * route = a.routes + token * (a.experts + 2);
    const int ranked = ranked_expert(route, a.experts, a.used);
    auto & own = w.slots[slot];
    const SlotRows<Format, Shared, ROW_BLOCKS> rows(own.ring, a, slot, __shfl_sync(~0u, ranked, slot), 0, first_row);
    const float logit = __ldcg(route + (rows.is_shared ? a.experts : ranked)) * __ldcg(route + a.experts + 1);
    const float share = rows.is_shared ? sigmoid(logit) : __shfl_sync(~0u, share_of(logit, a.used), slot);
    const Book book = w.grid.fetch(a.codebook);
    wait_for_inputs();
    const ByteRows input = {own.levels, own.scales};
#pragma unroll 2
    for (int chunk = lane; chunk < INNER / 8; chunk += WARP) {
        const float * raised = a.raised + (token * a.slots + slot) * 2 * INNER + 8 * chunk;
        float gates[8], x[8];
        load8(gates, raised), load8(x, raised + INNER);
#pragma unroll
        for (int i = 0; i < 8; i++) x[i] = swiglu(gates[i], x[i]);
        store_bytes(input, chunk, x);
    }
    const int row = threadIdx.x, at = token * a.rows + first_row + row;
    const bool has_row = row < int(rows.routed.rows);
    float sum = has_row && a.addend ? a.addend[at] : 0, experts = 0;
    __syncthreads();
    rows.multiply(a, input, book, share, own.sums);
    __syncthreads();
    if (!has_row) return;
    for (int each = 0; each < a.slots; each++) experts += w.slots[each].sums[row];
    a.output[at] = sum + experts;
}

WORKSPACE(routed_down, SecondSpace<FORMAT, BLOCKS>)
KERNEL(SLOTS * WARP, 2) routed_down(const __grid_constant__ Routed a) {
    second_half<FORMAT, SHARED_FORMAT, BLOCKS>(a);
}

WORKSPACE(routed_up, FirstSpace<FORMAT>)
KERNEL(ROUTED_WARPS * WARP, 2) routed_up(const __grid_constant__ Routed a) {
    first_half<FORMAT, SHARED_FORMAT, BLOCKS>(a);
}
