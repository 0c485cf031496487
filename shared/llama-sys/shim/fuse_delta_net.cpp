// The group that delta_net.cu computes: a gated delta net layer of Qwen3.5, between its projections.
#include <cmath>

#include "fusion.hpp"
#include "ggml-impl.h"

namespace sublet {
namespace {

// A state as the graph reads and writes it.
struct StateUse {
    State state{};
    ggml_tensor * read = nullptr;  // the index into the cache if `state.rows` is set, or else the gathered rows
    std::vector<ggml_tensor *> writes;

    // llama.cpp gathers the states first, since one sequence's may lie where another's will be written. A lone sequence
    // can do without.
    bool find_source(const Fusion & fusion, ggml_tensor * rows) {
        ggml_tensor * gather = as(rows->view_src, GGML_OP_GET_ROWS);
        if (!gather || rows->view_offs != 0 || !ggml_is_contiguous(rows) || !fusion.is_resident(gather->src[0])) return false;
        const bool alone = gather->ne[1] == 1;
        state.rows = alone ? floats(gather->src[0]) : nullptr;
        read = alone ? gather->src[1] : gather;
        return is_plain(gather->src[0], ggml_nelements(gather->src[0]));
    }

    bool add_snapshot(int64_t index, float * destination) {
        if (index >= MAX_SNAPSHOTS) return false;
        state.snapshots[index] = destination;
        state.snapshot_count = std::max<int>(state.snapshot_count, index + 1);
        return true;
    }
};

State placed(State state, const ggml_tensor * read) {
    if (state.rows) {
        state.row_of = static_cast<const int *>(read->data);
    } else {
        state.rows = floats(read);
    }
    return state;
}

// The input of scale(rms_norm(x), 1 / sqrt(HEAD)), which is an L2 norm.
ggml_tensor * l2_input(ggml_tensor * node, float & epsilon) {
    ggml_tensor * norm = as(source(as(node, GGML_OP_SCALE)), GGML_OP_RMS_NORM);
    if (!norm || ggml_get_op_params_f32(node, 0) != 1.0f / sqrtf(HEAD) || ggml_get_op_params_f32(node, 1) != 0) return nullptr;
    epsilon = ggml_get_op_params_f32(norm, 0) * HEAD;
    return norm->src[0];
}

bool is_heads_of(const ggml_tensor * view, const ggml_tensor * mixed, int64_t first_head) {
    return view && view->view_src == mixed && view->ne[0] == HEAD && view->nb[1] == HEAD * sizeof(float) && view->nb[2] == mixed->nb[1] &&
           view->view_offs == first_head * view->nb[1];
}

}  // namespace

bool fuse_delta_net(Fusion & fusion, ggml_tensor * node) {
    ggml_tensor * weighted = as(source(as(node, GGML_OP_MUL)), GGML_OP_MUL);
    ggml_tensor * norm = as(source(weighted), GGML_OP_RMS_NORM);
    ggml_tensor * result = as(source(norm), GGML_OP_VIEW);
    ggml_tensor * rule = result ? as(result->view_src, GGML_OP_GATED_DELTA_NET) : nullptr;
    if (!rule || result->view_offs != 0 || result->ne[0] != HEAD) return false;
    const int heads = result->ne[1], tokens = result->ne[2], sequences = result->ne[3], key_heads = rule->src[0]->ne[1];
    const int channels = (2 * key_heads + heads) * HEAD;
    const int64_t rows = int64_t(tokens) * sequences;

    float epsilon = 0;
    ggml_tensor * mixed = rule->src[2]->view_src;
    ggml_tensor * convolution = as(input_of(mixed, GGML_UNARY_OP_SILU), GGML_OP_SSM_CONV);
    ggml_tensor * window = as(source(convolution), GGML_OP_CONCAT);
    if (!window || !is_heads_of(l2_input(rule->src[0], epsilon), mixed, 0) || !is_heads_of(l2_input(rule->src[1], epsilon), mixed, key_heads) ||
        !is_heads_of(rule->src[2], mixed, 2 * key_heads)) {
        return false;
    }
    ggml_tensor * projected = source(as(window->src[1], GGML_OP_TRANSPOSE));
    ggml_tensor * log_decay = as(unreshaped(rule->src[3]), GGML_OP_MUL);
    ggml_tensor * biased = as(input_of(source(log_decay), GGML_UNARY_OP_SOFTPLUS), GGML_OP_ADD);
    ggml_tensor * alpha = source(biased), * beta = input_of(rule->src[4], GGML_UNARY_OP_SIGMOID);
    ggml_tensor * gate = input_of(node->src[1], GGML_UNARY_OP_SILU);
    const auto weights = [&](const ggml_tensor * tensor, int64_t elements) {
        return fusion.is_resident(tensor) && is_plain(tensor, elements) ? floats(tensor) : nullptr;
    };
    const float * taps = weights(convolution->src[1], channels * TAPS), * norm_weights = weights(weighted->src[1], HEAD);
    const float * alpha_bias = weights(source(biased, 1), heads), * rate = weights(source(log_decay, 1), heads);
    StateUse window_state, rule_state;
    if (!taps || !norm_weights || !alpha_bias || !rate || !is_plain(projected, rows * channels) || !is_plain(alpha, rows * heads) ||
        !is_plain(beta, rows * heads) || !is_plain(gate, rows * heads * HEAD) || !window_state.find_source(fusion, window->src[0]) ||
        !rule_state.find_source(fusion, rule->src[5])) {
        return false;
    }

    for (ggml_tensor * write : fusion.cache_writes) {
        if (write->src[0]->view_src == window) {
            window_state.writes.push_back(write);
            // A window that starts at column 0 is the state before the pass, which is never gone back to.
            const int64_t column = write->src[0]->view_offs / sizeof(float);
            if (column > 0 && !window_state.add_snapshot(tokens - column, floats(write))) return false;
        } else if (write->src[0]->view_src == rule) {
            rule_state.writes.push_back(write);
            for (int64_t i = 0; i < write->ne[2]; i++) {
                if (!rule_state.add_snapshot(i, floats(write) + i * write->nb[2] / sizeof(float))) return false;
            }
        }
    }
    for (const StateUse * use : {&window_state, &rule_state}) {
        for (ggml_tensor * write : use->writes) write->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
    }

    const auto convolve = [=, state = window_state.state](const ggml_tensor & node, cuda::Stream stream) {
        launch(stream, "delta_convolution", {channels / HEAD, blocks_for(tokens, CONVOLUTION_TOKENS), sequences}, 32 * CONVOLUTION_TOKENS,
               Convolution{placed(state, node.src[1]), floats(node.src[0]), taps, floats(&node), channels, tokens, 2 * key_heads, epsilon});
    };
    const auto recur = [=, state = rule_state.state](const ggml_tensor & node, cuda::Stream stream) {
        launch(stream, "delta_rule", {HEAD / STATE_COLUMNS, heads, sequences}, HEAD,
               DeltaRule{placed(state, node.src[1]), floats(node.src[0]), floats(node.src[2]), floats(node.src[3]), alpha_bias, rate, floats(&node),
                         heads, key_heads, tokens});
    };
    const auto normalize = [=, epsilon = ggml_get_op_params_f32(norm, 0)](const ggml_tensor & node, cuda::Stream stream) {
        launch(stream, "gated_norm", {blocks_for(rows * heads, 8)}, 8 * 32,
               GatedNorm{floats(node.src[0]), floats(node.src[1]), norm_weights, floats(&node), int(rows * heads), epsilon});
    };
    ggml_tensor * convolved = fusion.add(rows * channels, {projected, window_state.read}, convolve);
    ggml_tensor * recalled = fusion.add(rows * heads * HEAD, {convolved, rule_state.read, alpha, beta}, recur);
    fusion.replace(node, {recalled, gate}, normalize);
    return true;
}

}  // namespace sublet
