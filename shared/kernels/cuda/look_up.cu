// Looks tokens up in an embedding table. Block x is a token, and a thread has a quarter of a block of its row. The module
// is compiled with FORMAT, which is one of formats.cu.

template <class Format>
__device__ inline void look_up_row(const LookUp & a) {
    // Each byte crosses the bus once.
    __shared__ uint4 row[MOST_TABLE_WIDTH / 256 * Format::BYTES / 16 + 2];
    __shared__ SharedGrid<Format> grid;
    const Book book = grid.fetch(a.codebook);
    wait_for_inputs();
    const long long start = a.tokens[blockIdx.x] * a.table.row_bytes;
    const int lead = start % 16, block = threadIdx.x / 4, quarter = threadIdx.x % 4;
    for (int i = threadIdx.x; 16 * i < lead + a.table.row_bytes; i += blockDim.x) start_copy(row + i, a.table.data + start - lead + 16 * i);
    finish_copies();
    const Quarter q{&row[0].x, lead + block * Format::BYTES, quarter};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float * to = a.output + static_cast<long long>(blockIdx.x) * a.width + 256 * block + 16 * Format::place(quarter, i), weights[16];
        decode_run<Format>(weights, q, i, book);
#pragma unroll
        for (int j = 0; j < 16; j += 4) store4(to + j, weights + j);
    }
}

KERNEL(MOST_TABLE_WIDTH / 64) look_up(const __grid_constant__ LookUp a) {
    look_up_row<FORMAT>(a);
}
