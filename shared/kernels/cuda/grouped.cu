// The routed experts of a prompt, on the tensor cores. Block y is a group, and each of its warps has 16 rows of both
// matrices, which it multiplies with all the group's picks. The module is compiled with FORMAT, which is one of formats.cu.

template <class Format>
struct GroupSpace {
    // A block of weights lies as far past a multiple of 16 bytes as it does on the device.
    static constexpr int CHUNKS = (Format::BYTES % 16 ? (Format::BYTES + 29) / 16 : Format::BYTES / 16) | 1;

    uint4 inputs[GROUP_PICKS][32];
    // A warp's even rows come before its odd ones, so that a thread's two results are neighbours. The host adds a chunk.
    uint4 weights[GROUP_WARPS][2 * GROUP_WARP_ROWS][CHUNKS];
};

// Gives the chunks that eight neighbours read together different banks.
__device__ inline unsigned input_place(unsigned pick, unsigned chunk) {
    return chunk ^ (chunk >> 3) * 2 ^ pick % 2;
}

template <class Format, bool IS_FIRST>
__device__ inline void multiply_group(const Grouped & a) {
    using Space = GroupSpace<Format>;
    constexpr int OCTETS = GROUP_PICKS / 8, STEP = 2;
    __shared__ Codebook shared_book;
    __shared__ int picks[GROUP_PICKS], input_starts[GROUP_PICKS];
    const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, pair = lane / 4, quarter = lane % 4;
    Space & w = workspace<Space>();
    wait_for_inputs();
    const Group group = a.groups[blockIdx.y];
    if (group.count == 0) return;
    const Codebook & book = fetch_codebook<Format>(shared_book, a.codebook);
    for (int i = threadIdx.x; i < group.count; i += blockDim.x) {
        picks[i] = a.picks[group.first + i];
        input_starts[i] = (IS_FIRST ? picks[i] / a.used : picks[i]) * (a.width / 8);
    }
    // Sixteen rows have a multiple of 16 bytes, so both matrices' rows are misaligned alike.
    const int blocks = a.width / 256, row_bytes = blocks * Format::BYTES, first_row = (blockIdx.x * GROUP_WARPS + warp) * GROUP_WARP_ROWS;
    const long long start = group.expert * a.expert_bytes + first_row * row_bytes;
    const auto lead = [](int at) { return Format::BYTES % 16 ? at & 15 : 0; };

    float sums[2][OCTETS][4] = {};
#pragma unroll 1
    for (int block = 0; block < blocks; block++) {
        __syncthreads();
        // Two neighbours copy a row of each matrix.
        const int slot = lane / 2, from = (slot % 8 * 2 + slot / 8) * row_bytes + block * Format::BYTES, left = lead(from) + Format::BYTES - lane % 2 * 16;
#pragma unroll
        for (int m = 0; m < 2; m++) {
            const char * first = a.weights[m] + start + (from - lead(from) + lane % 2 * 16);
            uint4 * to = w.weights[warp][m * GROUP_WARP_ROWS + slot] + lane % 2;
#pragma unroll
            for (int chunk = 0; chunk < Space::CHUNKS; chunk += 2) {
                if (16 * chunk < left) start_copy(to + chunk, first + 16 * chunk);
            }
        }
#pragma unroll 4
        for (int pick = warp; pick < group.count; pick += GROUP_WARPS) {
            start_copy(&w.inputs[pick][input_place(pick, lane)], reinterpret_cast<const uint4 *>(a.input) + (input_starts[pick] + 32 * block + lane));
        }
        finish_copies();
        const auto own = [&](int m, int odd) {
            return Quarter{&w.weights[warp][m * GROUP_WARP_ROWS + 8 * odd + pair][0].x, lead((2 * pair + odd) * row_bytes + block * Format::BYTES), int(quarter)};
        };
        const HalfQuarter<Format> rows[2][2] = {{own(0, 0), own(0, 1)}, {own(1, 0), own(1, 1)}};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const Widened weights[2] = {{rows[0], i, book}, {rows[1], i, book}};
            // Picks past the count give results that nobody reads.
#pragma unroll
            for (int first = 0; first < OCTETS; first += STEP) {
                if (first > 0 && 8 * first >= group.count) break;
#pragma unroll
                for (int step = 0; step < 2 * STEP; step++) {
                    const int octet = first + step % STEP, eight = step / STEP;
                    const uint4 inputs = w.inputs[8 * octet + pair][input_place(pair, 2 * Format::place(quarter, i) + eight)];
                    weights[0].multiply(sums[0][octet], eight, inputs), weights[1].multiply(sums[1][octet], eight, inputs);
                }
            }
        }
    }

#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
        const int pick = i / 2 * 8 + 2 * quarter + i % 2;
        if (pick >= group.count) break;
        const auto sum = [&](int m, int odd) { return sums[m][i / 2][2 * odd + i % 2]; };
        const auto gate = [&](int m, int odd) { return __fdividef(sum(m, odd), 1 + __expf(-sum(m, odd) * SHRINK)); };
        const bool is_both = IS_FIRST && a.which == BOTH;
        unsigned * output = reinterpret_cast<unsigned *>(a.output) + static_cast<long long>(picks[pick]) * (is_both ? a.rows / 2 : a.rows) + first_row / 2 + pair;
        if (is_both) {
            output[0] = pack_halves(gate(0, 0) * SHRINK * sum(1, 0), gate(0, 1) * SHRINK * sum(1, 1));
            continue;
        }
#pragma unroll
        for (int m = 0; m < 2; m++) {
            unsigned & to = output[m * a.rows / 2];
            if (!IS_FIRST) to = pack_halves(sum(m, 0), sum(m, 1));
            else if (a.which == GATE_ALONE) to = pack_halves(gate(m, 0), gate(m, 1));
            else to = pack_halves(unpack_halves(to).x * SHRINK * sum(m, 0), unpack_halves(to).y * SHRINK * sum(m, 1));
        }
    }
}

KERNEL(GROUP_WARPS * WARP, 3) grouped_up(const __grid_constant__ Grouped a) {
    multiply_group<FORMAT, true>(a);
}

KERNEL(GROUP_WARPS * WARP, 3) grouped_down(const __grid_constant__ Grouped a) {
    multiply_group<FORMAT, false>(a);
}
