// What the kernels of paged attention share: their argument, and where a cell and a query lie.
//
// The module is compiled with KEY_TYPE and VALUE_TYPE, which are ggml's numbers, and GROUP, the query heads of a KV head.
// A *query* is one head of one token. Those of a sequence and KV head lie together, token by token.
// A *split* is a share of a sequence's cells. Each gives a query a *part* of its result, and that part's *mass*:
// the binary logarithm of its softmax's denominator.

constexpr int WARP = 32, HEAD = 256, PAGE = 64;
enum { F16 = 1, Q4_0 = 2, Q8_0 = 8 };

struct PagedAttention {
    const float * queries;     // [rows][heads][2][HEAD]: a query, then its gate. Null to store only.
    const float * keys;        // [rows][kv_heads][HEAD]
    const float * values;      // [rows][kv_heads][HEAD]
    const float * query_norm;  // [HEAD]
    const float * key_norm;    // [HEAD]
    const int * positions;     // [4][rows]
    const int * table;         // [sequences][table_stride]: the cells before this pass; then pages
    char * cells;              // this layer's cells in page 0
    float * output;            // [rows][heads][HEAD]. Until the merge it holds the prepared queries, 512 bytes apart.
    unsigned short * parts;    // [splits][kv_heads][tokens][GROUP][HEAD], in halves
    float * masses;            // [splits][kv_heads][tokens][GROUP]
    const char * far_cells;    // Sparse attention only: the pages from `near_pages` on, which are in host memory.
    long long page_bytes, far_page_bytes;
    int near_pages, cell_bytes, table_stride;
    int sequences, tokens, kv_heads;
    int block_queries;         // how many one block attends for
    int splits, split_cells;   // the splits of all sequences together; none takes more than one for each `split_cells`
    int rope_dimensions, rope_sections[4];
    float rope_ratio;          // of one frequency to the one before it
    float rope_scaling[5];     // see rope.cu
    float epsilon, scale;
};

// The bytes of one head of one cell, and the 16-byte pieces from one to the next in shared memory. An odd number of
// pieces puts eight cells in different banks.
template <int TYPE> constexpr int HEAD_BYTES = TYPE == F16 ? 2 * HEAD : TYPE == Q8_0 ? HEAD / 32 * 34 : HEAD / 32 * 18;
template <int TYPE> constexpr int PITCH = HEAD_BYTES<TYPE> / 16 | 1;

// Queries are halves for keys in f16. For quantized keys they are bytes, as in llama.cpp, and their scale follows them.
// The tensor cores take 32 bytes of a query and a key at each step.
constexpr bool BYTE_SCORES = KEY_TYPE != F16;
constexpr int KEY_STEPS = BYTE_SCORES ? 8 : 16, OPERAND_PITCH = 2 * KEY_STEPS + 1;

// Below any score, yet finite, so that the difference of two is a number.
constexpr float LOWEST = -1e30f;

__device__ inline float minus_infinity() {
    return __int_as_float(0xff800000);
}

// Over the lanes whose numbers differ only in the bits from FROM up to, but without, TO.
template <int FROM = 1, int TO = WARP>
__device__ inline float lane_sum(float value) {
#pragma unroll
    for (int step = FROM; step < TO; step *= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

template <int FROM = 1, int TO = WARP>
__device__ inline float lane_max(float value) {
#pragma unroll
    for (int step = FROM; step < TO; step *= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
    return value;
}

// One step of a Walsh-Hadamard transform, between a thread's own numbers or between lanes.
__device__ inline void butterfly_within(float (&x)[8], int step) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
        if (i & step) continue;
        const float low = x[i], high = x[i + step];
        x[i] = low + high, x[i + step] = low - high;
    }
}

__device__ inline void butterfly_across(float (&x)[8], int step) {
#pragma unroll
    for (float & own : x) own = __shfl_xor_sync(~0u, own, step) + (threadIdx.x & step ? -own : own);
}

__device__ inline int cells_before(const PagedAttention & a, int sequence) {
    return a.table[sequence * a.table_stride];
}

__device__ inline const int * pages_of(const PagedAttention & a, int sequence) {
    return a.table + sequence * a.table_stride + 1;
}

__device__ inline char * cell_address(const PagedAttention & a, int page, int cell) {
    return a.cells + size_t(unsigned(page)) * a.page_bytes + (cell & (PAGE - 1)) * a.cell_bytes;
}

__device__ inline int key_offset(int kv_head) {
    return kv_head * HEAD_BYTES<KEY_TYPE>;
}

__device__ inline int value_offset(const PagedAttention & a, int kv_head) {
    return key_offset(a.kv_heads) + kv_head * HEAD_BYTES<VALUE_TYPE>;
}

// Counted within its sequence.
__device__ inline int query_index(const PagedAttention & a, int token, int head) {
    return (head / GROUP * a.tokens + token) * GROUP + head % GROUP;
}

// Counted over all: `run` is a sequence for prepared queries, and a split for parts and masses.
__device__ inline size_t query_in(const PagedAttention & a, int run, int query) {
    return unsigned(run * a.kv_heads * a.tokens * GROUP + query);
}

__device__ inline uint4 * prepared_query(const PagedAttention & a, int sequence, int query) {
    return reinterpret_cast<uint4 *>(a.output) + query_in(a, sequence, query) * (HEAD / 8);
}

__device__ inline float query_scale(const uint4 * query) {
    return BYTE_SCORES ? __uint_as_float(query[HEAD / 16].x) : 1;
}

// Where each of a warp's cells lies, if they follow one another.
struct Neighbours {
    const char * first;
    int cell_bytes;

    __device__ const char * operator()(int cell) const { return first + cell * cell_bytes; }
};
