// The groups that products.cu computes.
#include <algorithm>
#include <optional>

#include "fusion.hpp"

namespace sublet {
namespace {

// Beyond these, ggml's kernels have enough work to hide their launches.
constexpr int64_t MOST_TOKENS = 24, MOST_ROWS = 512, MOST_EXPERT_WEIGHTS = 1 << 22;

struct Product {
    Matrix weights;
    ggml_tensor * input;
    int width, rows, tokens;
};

std::optional<Product> product(const Fusion & fusion, ggml_tensor * node) {
    const ggml_tensor * weights = source(as(node, GGML_OP_MUL_MAT));
    // The second parameter is a hint that the product is not to be computed as one.
    if (!fusion.is_resident(weights) || !ggml_is_matrix(weights) || !ggml_is_contiguous(weights) || node->op_params[1]) return {};
    const int type = weights->type;
    const int64_t width = weights->ne[0], tokens = ggml_nrows(node);
    const bool readable = type == TYPE_F32 || type == TYPE_F16 || type == TYPE_BF16 || type == TYPE_Q8_0;
    if (!readable || width % 32 != 0 || tokens > MOST_TOKENS || !is_plain(node->src[1], width * tokens) || node->src[1]->view_offs % 16) return {};
    return Product{{static_cast<const char *>(weights->data), int64_t(weights->nb[1]), type}, node->src[1], int(width), int(weights->ne[1]), int(tokens)};
}

// A thread takes eight columns at a time.
int threads_for(int width) {
    return std::min<int>(PRODUCT_THREADS, blocks_for(width, 8 * 32) * 32);
}

}  // namespace

bool fuse_small_product(Fusion & fusion, ggml_tensor * node) {
    const auto found = product(fusion, node);
    if (!found || found->rows > MOST_ROWS || found->rows % PRODUCT_ROWS != 0) return false;
    fusion.replace(node, {found->input}, [p = *found](const ggml_tensor & node, cuda::Stream stream) {
        launch(stream, "small_product", {p.rows / PRODUCT_ROWS, blocks_for(p.tokens, PRODUCT_TOKENS)}, threads_for(p.width),
               SmallProduct{p.weights, floats(node.src[0]), floats(&node), p.width, p.rows, p.tokens});
    });
    return true;
}

// (routed + down(swiglu(gate(x), up(x))) * sigmoid(weigher(x))) + residual
bool fuse_shared_expert(Fusion & fusion, ggml_tensor * node) {
    ggml_tensor * experts = as(source(as(node, GGML_OP_ADD)), GGML_OP_ADD);
    ggml_tensor * weighed = as(source(experts, 1), GGML_OP_MUL);
    const auto down = product(fusion, source(weighed));
    const auto weigher = product(fusion, input_of(source(weighed, 1), GGML_UNARY_OP_SIGMOID));
    const ggml_tensor * glu = down ? as(down->input, GGML_OP_GLU) : nullptr;
    const auto gate = product(fusion, source(glu)), up = product(fusion, source(glu, 1));
    if (!weigher || !gate || !up || ggml_get_glu_op(glu) != GGML_GLU_OP_SWIGLU || glu->op_params[1]) return false;
    ggml_tensor * routed = experts->src[0], * residual = node->src[1];
    const int64_t results = int64_t(down->rows) * down->tokens;
    if (gate->input != up->input || gate->input != weigher->input || weigher->rows != 1 || down->rows % PRODUCT_ROWS != 0 ||
        int64_t(gate->rows) * gate->width > MOST_EXPERT_WEIGHTS || !is_plain(routed, results) || !is_plain(residual, results)) {
        return false;
    }
    const int64_t tiles = blocks_for(down->tokens, PRODUCT_TOKENS);
    const auto first_half = [=](const ggml_tensor & node, cuda::Stream stream) {
        launch(stream, "expert_up", {gate->rows / 2 + 1, tiles}, threads_for(gate->width),
               ExpertUp{gate->weights, up->weights, weigher->weights, floats(node.src[0]), floats(&node), gate->width, gate->rows, gate->tokens});
    };
    ggml_tensor * activations = fusion.add((gate->rows + EXPERT_TAIL) * gate->tokens, {gate->input}, first_half);
    fusion.replace(node, {activations, routed, residual}, [=](const ggml_tensor & node, cuda::Stream stream) {
        launch(stream, "expert_down", {down->rows / PRODUCT_ROWS, tiles}, threads_for(down->width),
               ExpertDown{down->weights, floats(node.src[0]), floats(node.src[1]), floats(node.src[2]), floats(&node), down->width, down->rows, down->tokens});
    });
    return true;
}

}  // namespace sublet
