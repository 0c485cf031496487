// Where the cells are when every token attends to all before it. paged_sparse.cu is the other choice.

// The splits of one sequence. The host does not know the lengths, so they are dealt here: one to each sequence, and the
// rest by length.
struct Splits {
    int sequence, first, count;

    // Those of the first sequence for which `wanted` holds, or else of the last.
    template <class Wanted>
    __device__ Splits(const PagedAttention & a, Wanted wanted) {
        int total = 0;
        for (int i = 0; i < a.sequences; i++) total += cells_before(a, i) + a.tokens;
        const float per_cell = __fdividef(a.splits - a.sequences + 0.5f, total);
#pragma unroll 1
        for (sequence = first = 0;; sequence++, first += count) {
            const int cells = cells_before(a, sequence) + a.tokens;
            count = 1 + min(int(cells * per_cell), (cells - 1) / a.split_cells);
            if (wanted(*this) || sequence == a.sequences - 1) break;
        }
    }

    __device__ static Splits of_sequence(const PagedAttention & a, int sequence) {
        return Splits(a, [=](const Splits & splits) { return splits.sequence == sequence; });
    }

    __device__ static Splits with(const PagedAttention & a, int split) {
        return Splits(a, [=](const Splits & splits) { return split < splits.first + splits.count; });
    }
};

__device__ inline uint4 * place_for_query(const PagedAttention & a, int sequence, int token, int head) {
    return prepared_query(a, sequence, query_index(a, token, head));
}

// The table's entry for a warp's cells from `cell` on. Past `last`, it is that of `last`.
__device__ inline int entry_for(const int * pages, int cell, int last) {
    return pages[unsigned(min(cell, last)) / PAGE];
}

// Byte `offset` of each of those cells.
__device__ inline Neighbours cells_at(const PagedAttention & a, int page, int cell, int offset) {
    return {cell_address(a, page, cell) + offset, a.cell_bytes};
}
