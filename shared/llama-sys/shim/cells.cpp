#include "cells.hpp"

#include <algorithm>
#include <typeinfo>

#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid.h"

namespace sublet {

// Three private members that have no accessor. Access is not checked in an explicit instantiation.
struct Members {
    const uint32_t llama_kv_cache::*padding;
    std::vector<uint32_t> llama_kv_cache::*search_starts;
    llama_kv_cache * llama_kv_cache::*owner_of_cells;
};
Members members();

template <auto... Member>
struct Reveal {
    friend Members members() { return {Member...}; }
};
template struct Reveal<&llama_kv_cache::n_pad, &llama_kv_cache::v_heads, &llama_kv_cache::other>;

void attend_in_steps_of(llama_memory_i * memory, uint32_t cells) {
    auto * cache = dynamic_cast<llama_kv_cache *>(memory);
    if (auto * hybrid = dynamic_cast<llama_memory_hybrid *>(memory)) cache = hybrid->get_mem_attn();
    if (auto * windowed = dynamic_cast<llama_kv_cache_iswa *>(memory)) cache = windowed->get_base();
    if (cache) const_cast<uint32_t &>(cache->*members().padding) = cells;
}

// The newest cells mostly lie last, so the search runs backwards and stops when none is left.
static bool cut_cells(llama_kv_cache & cache, llama_seq_id sequence, llama_pos position) {
    if (cache.*members().owner_of_cells || cache.get_n_stream() != 1) return cache.seq_rm(sequence, position, -1);
    auto & cells = const_cast<llama_kv_cells &>(cache.get_cells(sequence));
    uint32_t & search_start = (cache.*members().search_starts)[0];
    bool left = cells.seq_pos_max(sequence) >= position;
    for (uint32_t cell = cells.used_max_p1(); left && cell-- > 0;) {
        if (!cells.pos_in(cell, position, INT32_MAX) || !cells.seq_has(cell, sequence)) continue;
        if (cells.seq_rm(cell, sequence)) search_start = std::min(search_start, cell);
        left = cells.seq_pos_max(sequence) >= position;
    }
    return true;
}

bool cut(llama_memory_i * memory, llama_seq_id sequence, llama_pos position) {
    if (!memory) return true;
    // Kinds that derive from these keep more in step, so the type must be the very same.
    if (typeid(*memory) == typeid(llama_kv_cache)) return cut_cells(static_cast<llama_kv_cache &>(*memory), sequence, position);
    if (typeid(*memory) != typeid(llama_memory_hybrid)) return memory->seq_rm(sequence, position, -1);
    auto & hybrid = static_cast<llama_memory_hybrid &>(*memory);
    return hybrid.get_mem_recr()->seq_rm(sequence, position, -1) && cut_cells(*hybrid.get_mem_attn(), sequence, position);
}

}  // namespace sublet
