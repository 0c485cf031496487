// What a block that attends has to do. Block x is a KV head and a run of queries, the longest first. Block y is the
// split, which takes every `splits`-th tile of its sequence's cells. All this comes from the table, which the kernel
// before does not write, so it need not wait.
struct Share {
    const int * pages;
    int sequence, kv_head, split, splits;
    int first_query, query_end;  // among those of this sequence and KV head
    int before, cell_end;        // the cell of the pass's first token, and the first that no query here sees

    __device__ Share(const PagedAttention & a) {
        const Splits own = Splits::with(a, blockIdx.y);
        sequence = own.sequence, split = blockIdx.y - own.first, splits = own.count;
        pages = pages_of(a, sequence), before = cells_before(a, sequence);
        kv_head = blockIdx.x % a.kv_heads;
        first_query = (gridDim.x - 1 - blockIdx.x) / a.kv_heads * a.block_queries;
        query_end = min(first_query + a.block_queries, a.tokens * GROUP);
        cell_end = own_cell(query_end - 1) + 1;
    }

    __device__ int own_cell(int query) const { return before + unsigned(query) / GROUP; }
    __device__ int first_query_to_see(int cell) const { return (cell - before) * GROUP; }
    __device__ int page_of(int cell) const { return entry_for(pages, cell, cell_end - 1); }

    // Past the end, the last one is repeated.
    __device__ const uint4 * query(const PagedAttention & a, int index) const {
        return prepared_query(a, sequence, kv_head * a.tokens * GROUP + min(index, query_end - 1));
    }

    __device__ size_t part(const PagedAttention & a, int query) const {
        return query_in(a, blockIdx.y, kv_head * a.tokens * GROUP + query);
    }
};
