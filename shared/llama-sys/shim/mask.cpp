#include "mask.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <typeinfo>
#include <utility>
#include <vector>

#include "llama-batch.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid.h"

namespace sublet {
namespace {

// Fewer rows gain nothing.
constexpr uint32_t LEAST_ROWS = 64;

// Time, then with M-RoPE the row and column in a picture. A token sees every cell whose place is not after its own.
using Place = std::array<llama_pos, 3>;

// Both are null unless the input is of a kind whose mask covers one plain cache.
std::pair<llm_graph_input_attn_kv *, const llama_kv_cache *> attention_of(llm_graph_input_i & input, llama_memory_i * memory) {
    if (memory && typeid(*memory) == typeid(llama_memory_hybrid) && typeid(input) == typeid(llm_graph_input_mem_hybrid)) {
        return {static_cast<llm_graph_input_mem_hybrid &>(input).get_attn(), static_cast<llama_memory_hybrid *>(memory)->get_mem_attn()};
    }
    if (memory && typeid(*memory) == typeid(llama_kv_cache) && typeid(input) == typeid(llm_graph_input_attn_kv)) {
        return {static_cast<llm_graph_input_attn_kv *>(&input), static_cast<llama_kv_cache *>(memory)};
    }
    return {};
}

std::vector<Place> places_of(const llama_ubatch & ubatch) {
    std::vector<Place> places(ubatch.n_tokens);
    for (size_t i = 0; i < places.size() * (ubatch.is_pos_2d() ? 3 : 1); i++) places[i % places.size()][i / places.size()] = ubatch.pos[i];
    return places;
}

template <typename Value>
void fill_mask(ggml_tensor * mask, Value hidden, const llama_kv_cells & cells, const llama_ubatch & ubatch, const std::vector<Place> & places) {
    std::vector<Value> row(mask->ne[0], hidden);
    std::vector<std::pair<Place, uint32_t>> later;
    for (uint32_t cell = 0; cell < row.size(); cell++) {
        if (cells.is_empty(cell) || !cells.seq_has(cell, ubatch.seq_id[0][0])) continue;
        Place place{cells.pos_get(cell)};
        if (ubatch.is_pos_2d()) place[1] = cells.ext_get(cell).y, place[2] = cells.ext_get(cell).x;
        place <= places[0] ? void(row[cell] = 0) : later.push_back({place, cell});
    }
    std::sort(later.begin(), later.end());
    auto next = later.begin();
    auto * out = static_cast<Value *>(mask->data);
    for (const Place & place : places) {
        for (; next != later.end() && next->first <= place; next++) row[next->second] = 0;
        out = std::copy(row.begin(), row.end(), out);
    }
}

}  // namespace

void fill_input(llm_graph_input_i & input, const llama_context & context, const llama_ubatch & ubatch) {
    const auto [attention, cache] = attention_of(input, context.get_memory());
    ggml_tensor * mask = attention ? attention->self_kq_mask : nullptr;
    const bool plain = mask && mask->buffer && mask->ne[3] == 1 && ubatch.n_seqs_unq == 1 && attention->cparams.causal_attn &&
                       attention->hparams.swa_type == LLAMA_SWA_TYPE_NONE && !attention->hparams.use_alibi;
    const std::vector<Place> places = plain && ubatch.n_tokens >= LEAST_ROWS ? places_of(ubatch) : std::vector<Place>();
    if (places.empty() || !std::is_sorted(places.begin(), places.end())) return input.set_input(&ubatch);
    // llama.cpp fills the rest of the input, and a mask of no cells.
    const int64_t width = std::exchange(mask->ne[0], 0);
    input.set_input(&ubatch);
    mask->ne[0] = width;
    const llama_kv_cells & cells = cache->get_cells(ubatch.seq_id[0][0]);
    if (mask->type == GGML_TYPE_F16) return fill_mask(mask, ggml_fp32_to_fp16(-INFINITY), cells, ubatch, places);
    fill_mask(mask, -INFINITY, cells, ubatch, places);
}

}  // namespace sublet
