// The group that routed.cu computes.
#include <algorithm>
#include <cstring>
#include <optional>

#include "fusion.hpp"

#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace sublet {
namespace {

// Each token's experts are multiplied apart. Beyond this, enough tokens share one for ggml's way to pay.
constexpr int64_t MOST_TOKENS = 48;

constexpr int FORMATS[] = {TYPE_Q3_K, TYPE_Q4_K, TYPE_Q5_K, TYPE_Q6_K, TYPE_IQ3_XXS, TYPE_IQ4_XS};

// The arguments that stay the same from launch to launch, if the kernels can do this product with `parts` matrices in a tile.
std::optional<Routed> half(const Fusion & fusion, ggml_tensor * node, int64_t parts) {
    const ggml_tensor * weights = source(as(node, GGML_OP_MUL_MAT_ID));
    if (!fusion.is_resident(weights) || !ggml_is_contiguous(weights) || !std::count(std::begin(FORMATS), std::end(FORMATS), weights->type)) return {};
    const ggml_tensor * input = node->src[1];
    // Parameters ask for a precision.
    const bool plain = std::all_of(std::begin(node->op_params), std::end(node->op_params), [](int32_t value) { return value == 0; });
    if (!plain || !is_plain(input, ggml_nelements(input)) || input->view_offs % 16 || input->ne[0] * input->ne[1] > MOST_COLUMNS) return {};
    // Rows have an even size, so eight of them start on a multiple of 16 bytes.
    for (int tile_rows = MOST_TILE_ROWS; tile_rows >= 8; tile_rows /= 2) {
        if (weights->ne[1] % tile_rows != 0 || parts * tile_rows * weights->nb[1] > TILE_BYTES) continue;
        Routed a{};
        a.weights = {static_cast<const char *>(weights->data), int64_t(weights->nb[1]), weights->type};
        a.expert_bytes = weights->nb[2];
        a.width = weights->ne[0], a.rows = weights->ne[1], a.tile_rows = tile_rows, a.used = node->ne[1];
        memcpy(a.codebooks.iq3, iq3xxs_grid, sizeof(a.codebooks.iq3));
        memcpy(a.codebooks.iq4, kvalues_iq4nl, sizeof(a.codebooks.iq4));
        return a;
    }
    return {};
}

// A kernel node's sources are the input and the choice.
Routed bound_to(const ggml_tensor & node, Routed a) {
    a.input = floats(node.src[0]), a.output = floats(&node);
    a.chosen = static_cast<const int *>(node.src[1]->data), a.chosen_stride = node.src[1]->nb[1] / sizeof(int);
    return a;
}

// The tensor whose slices along the second dimension `node` adds up, all of them and in order.
ggml_tensor * summed_by(ggml_tensor * node) {
    ggml_tensor * whole = source(as(source(as(node, GGML_OP_ADD), 1), GGML_OP_VIEW));
    if (!whole || node->ne[0] != whole->ne[0] || node->ne[1] != whole->ne[2] || !ggml_is_matrix(node)) return nullptr;
    for (int64_t index = whole->ne[1] - 1; index >= 0; index--, node = source(node)) {
        const ggml_tensor * slice = as(index ? source(as(node, GGML_OP_ADD), 1) : node, GGML_OP_VIEW);
        if (source(slice) != whole || slice->view_offs != index * whole->nb[1] || slice->nb[1] != whole->nb[2]) return nullptr;
    }
    return whole;
}

}  // namespace

// The sum over the chosen experts of down(swiglu(gate(x), up(x))) * share
bool fuse_routed_experts(Fusion & fusion, ggml_tensor * node) {
    const ggml_tensor * weighed = as(summed_by(node), GGML_OP_MUL);
    ggml_tensor * down = as(source(weighed), GGML_OP_MUL_MAT_ID), * shares = source(weighed, 1), * chosen = source(down, 2);
    const ggml_tensor * glu = as(source(down, 1), GGML_OP_GLU);
    if (!glu || ggml_get_glu_op(glu) != GGML_GLU_OP_SWIGLU || glu->op_params[1]) return false;
    const int64_t used = chosen->ne[0], tokens = chosen->ne[1];
    ggml_tensor * gate = glu->src[0], * up = glu->src[1];
    auto gates = half(fusion, gate, 2), first = half(fusion, up, 2), second = half(fusion, down, used);
    if (!gates || !first || !second || tokens > MOST_TOKENS || gates->weights.type != first->weights.type) return false;
    ggml_tensor * input = up->src[1];
    if (gate->src[1] != input || input->ne[1] != 1 || gate->src[2] != chosen || up->src[2] != chosen || shares->ne[0] != 1 ||
        !is_plain(shares, used * tokens)) {
        return false;
    }
    first->gates = gates->weights.data;
    // ggml routes in one kernel only if the choice does not take the place of the router's logits, so these are kept alive.
    ggml_tensor * logits = source(as(source(as(chosen->view_src, GGML_OP_ARGSORT)), GGML_OP_SOFT_MAX));
    ggml_tensor * activations = fusion.add(first->rows * used * tokens, {input, chosen, logits}, [=](const ggml_tensor & node, cuda::Stream stream) {
        launch(stream, "routed_up", {used * tokens, first->rows / first->tile_rows}, ROUTED_THREADS, bound_to(node, *first));
    });
    fusion.replace(node, {activations, chosen, shares}, [=](const ggml_tensor & node, cuda::Stream stream) {
        Routed arguments = bound_to(node, *second);
        arguments.shares = floats(node.src[2]);
        launch(stream, "routed_down", {tokens, second->rows / second->tile_rows}, ROUTED_THREADS, arguments);
    });
    return true;
}

}  // namespace sublet
