//! The forward pass. Tensors are `[width, rows]`, with a row for each token. The *residual* is one stream of that width
//! in Qwen3.5, and several side by side in Qwen4.

use sublet_ggml::Tensor;

use crate::ops::{NewCells, Ops, Projections, Queries};
use crate::weights::{Attention, DeltaNet, FeedForward, Head, Layer, Mixer, Ngrams, Trunk};

/// From the tokens' embeddings to their hidden states.
pub(crate) fn trunk<'g>(ops: &Ops<'g>, model: &Trunk, embeddings: Tensor<'g>) -> Tensor<'g> {
    let residual =
        model.layers.iter().fold(ops.in_each_stream(embeddings), |residual, weights| layer(ops, weights, residual));
    ops.hidden(&model.exit, residual)
}

/// As much of the trunk as fills its cache.
pub(crate) fn trunk_cache<'g>(ops: &Ops<'g>, model: &Trunk, embeddings: Tensor<'g>) {
    let (last, others) = model.layers.split_last().expect("a model has layers");
    let residual =
        others.iter().fold(ops.in_each_stream(embeddings), |residual, weights| layer(ops, weights, residual));
    layer_cache(ops, last, residual);
}

/// The MTP head's guess at the tokens' hidden states, from their embeddings and the hidden state before each.
pub(crate) fn head<'g>(ops: &Ops<'g>, head: &Head, embeddings: Tensor<'g>, hidden_before: Tensor<'g>) -> Tensor<'g> {
    let residual = head_input(ops, head, embeddings, hidden_before);
    ops.hidden(&head.exit, layer(ops, &head.layer, residual))
}

/// As much of the head as fills its cache, for tokens that the trunk has read.
pub(crate) fn head_cache<'g>(ops: &Ops<'g>, head: &Head, embeddings: Tensor<'g>, hidden_before: Tensor<'g>) {
    layer_cache(ops, &head.layer, head_input(ops, head, embeddings, hidden_before));
}

/// Each stream is joined with the token by itself.
fn head_input<'g>(ops: &Ops<'g>, head: &Head, embeddings: Tensor<'g>, hidden_before: Tensor<'g>) -> Tensor<'g> {
    let tokens = ops.by_stream(ops.in_each_stream(ops.norm(&head.token_norm, embeddings)));
    let both = tokens.concat(ops.norm(&head.hidden_norm, ops.by_stream(hidden_before)), 0);
    let [width, streams, rows, _] = both.shape();
    ops.linear(&head.join, both.reshape(&[width, streams * rows])).reshape(&hidden_before.shape())
}

fn layer<'g>(ops: &Ops<'g>, layer: &Layer, residual: Tensor<'g>) -> Tensor<'g> {
    let (x, skip) = ops.enter(&layer.mixer_entry, with_ngrams(ops, layer, residual));
    let residual = match &layer.mixer {
        Mixer::Attention(weights) => ops.add_linear(&weights.output, attention(ops, layer.index, weights, x), skip),
        Mixer::DeltaNet(weights) => ops.add_linear(&weights.output, delta_net(ops, layer.index, weights, x), skip),
    };
    let (x, skip) = ops.enter(&layer.feed_forward_entry, residual);
    match &layer.feed_forward {
        FeedForward::Dense(weights) => ops.add_swiglu(weights, x, None, skip),
        FeedForward::Mixture(weights) => ops.add_mixture(weights, x, skip),
    }
}

/// As much of a layer as fills its cache.
fn layer_cache<'g>(ops: &Ops<'g>, layer: &Layer, residual: Tensor<'g>) {
    let (x, _) = ops.enter(&layer.mixer_entry, with_ngrams(ops, layer, residual));
    match &layer.mixer {
        Mixer::Attention(weights) => {
            ops.store(layer.index, new_cells(ops, weights, x, ops.linears([&weights.keys, &weights.values], x)));
        }
        Mixer::DeltaNet(weights) => _ = delta_net(ops, layer.index, weights, x),
    }
}

fn new_cells<'w, 'g>(
    ops: &Ops<'g>,
    weights: &'w Attention,
    x: Tensor<'g>,
    [keys, values]: [Tensor<'g>; 2],
) -> NewCells<'w, 'g> {
    let index = weights.indexer.as_ref().map(|indexer| (ops.linear(&indexer.keys, x), &indexer.key_norm));
    NewCells { keys: (keys, &weights.key_norm), values, index }
}

fn attention<'g>(ops: &Ops<'g>, layer: usize, weights: &Attention, x: Tensor<'g>) -> Tensor<'g> {
    let [queries, keys, values] = ops.linears([&weights.queries, &weights.keys, &weights.values], x);
    let index = weights.indexer.as_ref().map(|indexer| (ops.linear(&indexer.queries, x), &indexer.query_norm));
    let queries = Queries { gated: (queries, &weights.query_norm), index };
    ops.gated_attention(layer, queries, new_cells(ops, weights, x, [keys, values]))
}

fn delta_net<'g>(ops: &Ops<'g>, layer: usize, weights: &DeltaNet, x: Tensor<'g>) -> Tensor<'g> {
    let [mixed, gate, alpha, beta] = ops.linears([&weights.mixed, &weights.gate, &weights.alpha, &weights.beta], x);
    ops.gated_delta_rule(layer, &weights.rule, Projections { mixed, gate, alpha, beta })
}

/// Adds what the n-gram table has for each token, to each stream as far as that agrees with it.
fn with_ngrams<'g>(ops: &Ops<'g>, layer: &Layer, residual: Tensor<'g>) -> Tensor<'g> {
    const LEAST_AGREEMENT: f32 = 1e-6;
    let Some(weights @ Ngrams { key_norm, query_norm, convolution_norm, .. }) = &layer.ngrams else { return residual };
    let [keys, value] = [&weights.keys, &weights.value].map(|matrix| ops.linear(matrix, ops.ngram_rows(matrix)));
    let products = ops.norm(key_norm, ops.by_stream(keys)) * ops.norm(query_norm, ops.by_stream(residual));
    let agreement = products.sum_rows().scale((value.shape()[0] as f32).sqrt().recip());
    let gate = (agreement.abs().at_least(LEAST_AGREEMENT).sqrt() * agreement.sign()).sigmoid();
    let gated = ops.by_stream(ops.in_each_stream(value)) * gate;
    let normed = ops.norm(convolution_norm, gated).reshape(&residual.shape());
    residual + gated.reshape(&residual.shape()) + ops.ngram_convolution(layer.index, weights, normed).silu()
}
