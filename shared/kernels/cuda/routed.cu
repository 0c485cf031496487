// The routed experts of a few tokens, in two launches. A block copies its tile of weights in one go, and rounds its inputs
// to 8 bits while it waits. ggml's kernels read weights piecemeal, and above eight tokens visit every expert.
//
// The module is compiled with FORMAT, which is one of formats.cu.

constexpr int ROUTED_WARPS = ROUTED_THREADS / WARP;

struct Workspace {
    alignas(16) unsigned tile[TILE_BYTES / 4 + 4];
    alignas(16) unsigned levels[MOST_COLUMNS / 4];
    float scales[MOST_COLUMNS / 32];
    float sums[MOST_COLUMNS / STRIPE][2 * MOST_TILE_ROWS];
    Codebook codebook;
};

// `THREADS` neighbours start to copy this block's rows of one expert into a part of the tile.
template <int THREADS>
__device__ inline void fetch_part(Workspace & w, const Routed & a, int part, const char * experts, int expert) {
    const int bytes = a.tile_rows * int(a.weights.row_bytes);
    const char * from = experts + expert * a.expert_bytes + blockIdx.y * bytes;
    for (int at = threadIdx.x % THREADS * 16; at < bytes; at += THREADS * 16) start_copy(w.tile + (part * bytes + at) / 4, from + at);
}

// Every 32 inputs share a scale. `shares`, if given, has a factor for each `width` of them.
__device__ inline void round_inputs(Workspace & w, const float * input, int columns, const float * shares, int width) {
    for (int at = threadIdx.x * 8; at < columns; at += ROUTED_THREADS * 8) {
        float x[8], most = 0;
        load4(x, input + at);
        load4(x + 4, input + at + 4);
        const float share = shares ? shares[at / width] : 1.0f;
#pragma unroll
        for (int i = 0; i < 8; i++) most = fmaxf(most, fabsf(x[i]));
        most = lane_max<4>(most);
        const float factor = most > 0 ? 127 / most : 0;
        unsigned packed[2] = {};
#pragma unroll
        for (int i = 0; i < 8; i++) packed[i / 4] |= (__float2int_rn(x[i] * factor) & 255u) << i % 4 * 8;
        w.levels[at / 4] = packed[0], w.levels[at / 4 + 1] = packed[1];
        w.scales[at / 32] = most * (1.0f / 127) * share;
    }
}

// A quarter's inputs: each run's levels, their sum and their scale.
struct Inputs {
    int levels[4][4], sums[4];
    float scales[4];
};

template <typename Format>
__device__ inline float quarter_product(const Quarter & q, const Inputs & x, const Codebook & book) {
    const Scales own = Format::scales(q);
    float sum = 0;
#pragma unroll
    for (int first = 0; first < 4; first += Format::ALIKE) {
        int whole = 0, inputs = 0;
#pragma unroll
        for (int i = first; i < first + Format::ALIKE; i++) {
            const Run run = Format::run(q, i, book);
            int part = 0;
#pragma unroll
            for (int w = 0; w < 4; w++) part = Format::IS_SIGNED ? __dp4a(int(run.words[w]), x.levels[i][w], part) : mixed_dp4a(run.words[w], x.levels[i][w], part);
            whole += part >> Format::shift(i), inputs += x.sums[i];
        }
        sum += x.scales[first] * own.scales[first / Format::ALIKE] * (whole - Format::ZERO * inputs);
        if (Format::HAS_OFFSET) sum += x.scales[first] * inputs * own.offsets[first / Format::ALIKE];
    }
    return sum;
}

// A thread keeps its 64 inputs for all its rows. Columns past the width go on in the tile's next part.
template <typename Format>
__device__ inline void multiply_rows(Workspace & w, const Routed & a, const Codebook & book, int rows, int columns) {
    const int stripes = (columns + STRIPE - 1) / STRIPE, warp = threadIdx.x / WARP, stripe = warp % stripes, step = ROUTED_WARPS / stripes;
    if (warp >= step * stripes) return;
    const int wanted = stripe * WARP + threadIdx.x % WARP, quarter = wanted % 4, block = min(wanted / 4, columns / 256 - 1);
    Inputs x{};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int run = block * 16 + Format::place(quarter, i);
        const uint4 levels = reinterpret_cast<const uint4 *>(w.levels)[run];
        x.levels[i][0] = levels.x, x.levels[i][1] = levels.y, x.levels[i][2] = levels.z, x.levels[i][3] = levels.w;
        x.scales[i] = wanted < columns / 64 ? w.scales[run / 2] : 0;
#pragma unroll
        for (int four = 0; four < 4; four++) x.sums[i] = __dp4a(0x01010101, x.levels[i][four], x.sums[i]);
    }
    const int blocks = a.width / 256, first = block / blocks * a.tile_rows * blocks + block % blocks;
#pragma unroll 1
    for (int row = warp / stripes; row < rows; row += step) {
        const float sum = lane_sum(quarter_product<Format>({w.tile, (first + row * blocks) * Format::BYTES, quarter}, x, book));
        if (threadIdx.x % WARP == 0) w.sums[stripe][row] = sum;
    }
}

template <typename Format>
__device__ inline void multiply(Workspace & w, const Routed & a, const Codebook & book, int rows, int columns) {
    finish_copies();
    multiply_rows<Format>(w, a, book, rows, columns);
    __syncthreads();
}

__device__ inline float row_sum(const Workspace & w, int row, int columns) {
    float sum = 0;
    for (int stripe = 0; stripe * STRIPE < columns; stripe++) sum += w.sums[stripe][row];
    return sum;
}

// Block x is one expert of one token, and y a tile. Tokens that share an expert so read it at about the same time, from L2.
template <typename Format>
__device__ inline void first_half(const Routed & a) {
    __shared__ Workspace w;
    const int token = blockIdx.x / a.used, part = threadIdx.x / (ROUTED_THREADS / 2);
    const Codebook & book = fetch_codebook<Format>(w.codebook, a.codebook);
    wait_for_inputs();
    fetch_part<ROUTED_THREADS / 2>(w, a, part, part ? a.weights.data : a.gates, a.chosen[blockIdx.x]);
    round_inputs(w, a.input + token * a.width, a.width, nullptr, a.width);
    multiply<Format>(w, a, book, 2 * a.tile_rows, a.width);
    if (threadIdx.x >= a.tile_rows) return;
    const float first = row_sum(w, threadIdx.x, a.width), second = row_sum(w, a.tile_rows + threadIdx.x, a.width);
    float * output = a.output + blockIdx.x * a.rows * (a.which == BOTH ? 1 : 2) + blockIdx.y * a.tile_rows + threadIdx.x;
    if (a.which == BOTH) output[0] = silu(first) * second;
    else if (a.which == GATE_ALONE) output[0] = silu(first), output[a.rows] = silu(second);
    else output[0] *= first, output[a.rows] *= second;
}

// Block x is a token. It must follow the first half, which has waited for the router, so that the copy can start at once.
template <typename Format>
__device__ inline void second_half(const Routed & a) {
    __shared__ Workspace w;
    const int token = blockIdx.x, columns = a.used * a.width;
    for (int part = threadIdx.x / WARP; part < a.used; part += ROUTED_WARPS) {
        fetch_part<WARP>(w, a, part, a.weights.data, __ldcg(a.chosen + token * a.used + part));
    }
    const Codebook & book = fetch_codebook<Format>(w.codebook, a.codebook);
    wait_for_inputs();
    round_inputs(w, a.input + token * columns, columns, a.shares + token * a.used, a.width);
    multiply<Format>(w, a, book, a.tile_rows, columns);
    if (const int row = threadIdx.x; row < a.tile_rows) a.output[token * a.rows + blockIdx.y * a.tile_rows + row] = row_sum(w, row, columns);
}

KERNEL(ROUTED_THREADS, 4) routed_up(const __grid_constant__ Routed a) {
    first_half<FORMAT>(a);
}

KERNEL(ROUTED_THREADS, 4) routed_down(const __grid_constant__ Routed a) {
    second_half<FORMAT>(a);
}
