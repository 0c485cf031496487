// Where the cells are when each token attends to those that the indexer has picked for it.
//
// Storing sees the pass as it is. To attention and the merge, each row is a sequence of one token, and the table is the
// indexer's: the number of the row's cells less one, and then their *pools*, of four neighbouring cells each. A pool's
// number is sixteen times its page's plus its place there.

constexpr int POOL = 4, PAGE_POOLS = PAGE / POOL;

// Rows have about equally many cells, so each has as many splits.
struct Splits {
    int sequence, first, count;

    __device__ static Splits of_sequence(const PagedAttention & a, int sequence) {
        const int count = a.splits / a.sequences;
        return {sequence, sequence * count, count};
    }

    __device__ static Splits with(const PagedAttention & a, int split) {
        return of_sequence(a, split / (a.splits / a.sequences));
    }
};

__device__ inline uint4 * place_for_query(const PagedAttention & a, int sequence, int token, int head) {
    return prepared_query(a, sequence, token * a.kv_heads * GROUP + head);
}

// Each thread looks up one of its warp's 16 cells.
__device__ inline int entry_for(const int * pools, int cell, int last) {
    return pools[unsigned(min(cell + int(threadIdx.x % 16), last)) / POOL];
}

// The whole warp must ask together.
struct Scattered {
    unsigned long long own;

    __device__ const char * operator()(int cell) const { return reinterpret_cast<const char *>(__shfl_sync(~0u, own, cell)); }
};

__device__ inline Scattered cells_at(const PagedAttention & a, int pool, int, int offset) {
    const int page = pool / PAGE_POOLS, cell = pool % PAGE_POOLS * POOL + threadIdx.x % POOL;
    const char * start = page < a.near_pages ? a.cells + page * a.page_bytes : a.far_cells + (page - a.near_pages) * a.far_page_bytes;
    return {reinterpret_cast<unsigned long long>(start + cell * a.cell_bytes + offset)};
}

struct Staging {
    const int * table;  // [rows][table_stride], as above
    const char * far_cells;
    char * staged;      // one layer's cells of every far page
    unsigned * taken;   // for each of their pools; zero at the start
    long long far_page_bytes;
    int near_pages, cell_bytes, table_stride, rows;
};

// Many tokens pick the same pools, so before a prompt attends, each picked pool in host memory is copied to the card once.
// A thread has one entry of the table, and its warp copies what it was the first to take.
KERNEL(128) paged_stage(const Staging a) {
    const int entry = blockIdx.x * 128 + threadIdx.x, place = entry % a.table_stride, lane = threadIdx.x % WARP;
    wait_for_inputs();
    const bool is_pick = entry < a.rows * a.table_stride && place > 0 && (place - 1) * POOL <= a.table[entry - place];
    const int own = is_pick ? a.table[entry] - a.near_pages * PAGE_POOLS : -1, pool_bytes = POOL * a.cell_bytes;
    for (unsigned left = __ballot_sync(~0u, own >= 0 && !atomicExch(a.taken + own, 1u)); left; left &= left - 1) {
        const int pool = __shfl_sync(~0u, own, __ffs(left) - 1);
        const uint4 * from = reinterpret_cast<const uint4 *>(a.far_cells + pool / PAGE_POOLS * a.far_page_bytes + pool % PAGE_POOLS * pool_bytes);
        uint4 * to = reinterpret_cast<uint4 *>(a.staged + size_t(pool) * pool_bytes);
        for (int piece = lane; piece < pool_bytes / 16; piece += WARP) to[piece] = from[piece];
    }
}
