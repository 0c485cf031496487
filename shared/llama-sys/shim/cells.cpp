#include "cells.hpp"

#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid.h"

namespace sublet {

// The padding is private, and has no setter. Access is not checked in an explicit instantiation.
const uint32_t llama_kv_cache::*padding_member();

template <const uint32_t llama_kv_cache::*Member>
struct Reveal {
    friend const uint32_t llama_kv_cache::*padding_member() { return Member; }
};
template struct Reveal<&llama_kv_cache::n_pad>;

void attend_in_steps_of(llama_memory_i * memory, uint32_t cells) {
    auto * cache = dynamic_cast<llama_kv_cache *>(memory);
    if (auto * hybrid = dynamic_cast<llama_memory_hybrid *>(memory)) cache = hybrid->get_mem_attn();
    if (auto * windowed = dynamic_cast<llama_kv_cache_iswa *>(memory)) cache = windowed->get_base();
    if (cache) const_cast<uint32_t &>(cache->*padding_member()) = cells;
}

}  // namespace sublet
