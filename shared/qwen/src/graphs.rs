//! Joins passes of the model and its head into one graph.

use sublet_ggml::{Graph, Handle, Tensor, Type};
use sublet_kernels::Screen;

use crate::ops::attention::GATHERED_TOKENS;
use crate::ops::{Feeds, Ops, Setting};
use crate::shape::{Output, Passes, Shape};
use crate::{Model, forward};

/// Where a graph takes its inputs and leaves its results.
pub(crate) struct Ports {
    /// The tokens, or their embeddings.
    pub input: Handle,
    /// One for each pass.
    pub feeds: Vec<Feeds>,
    /// `[1 + drafts, sequences]`: each sequence's last token, and then its draft.
    pub drafted: Option<Handle>,
    pub states: Option<Handle>,
    pub logits: Option<LogitPorts>,
}

/// See [`crate::ops::shortlist::Shortlist`].
#[derive(Clone, Copy)]
pub(crate) struct LogitPorts {
    pub all: Handle,
    pub order: Handle,
    pub kept: Handle,
    pub masses: Handle,
}

impl Model {
    /// No pass of this shape has more tensors.
    pub(crate) fn most_tensors(&self, shape: &Shape, layers: usize, attending: usize) -> usize {
        // An adapter adds four nodes to each of a layer's matrices, and plain forms have some for each part of a pass.
        let per_layer =
            160 + 96 * self.adapters + 2 * self.sizes.experts_used + 24 * shape.sequences + 8 * shape.snapshots();
        let Some(indexer) = self.sizes.indexer else { return layers * per_layer };
        let runs = shape.spans.len() * shape.tokens.div_ceil(GATHERED_TOKENS);
        let indexing = 64 + 2 * indexer.pool + (64 + 2 * indexer.heads) * runs + 8 * shape.sequences.pow(2);
        let ngrams = self.ngrams.as_ref().map_or(0, |table| 64 + 4 * table.sizes.taps);
        layers * (per_layer + 64) + attending * indexing + ngrams
    }

    pub(crate) fn graph(&self, setting: Setting<'_>, screen: Option<&Screen>, passes: &Passes) -> (Graph, Ports) {
        let (layers, attending) = (self.trunk.layers.len() + 2, setting.cache.attending().count());
        let drafts = passes.drafts.iter().map(|shape| self.most_tensors(shape, 2, 1));
        let tensors = drafts.chain(passes.model.iter().map(|shape| self.most_tensors(shape, layers, attending))).sum();
        let (graph, table) = (Graph::new(self.backend, tensors), &self.trunk.embedding.weights);
        let rows = passes.shapes().next().expect("a graph has a pass").rows();
        let mut input = match passes.reads_tokens {
            true => graph.input(Type::I32, &[1, rows]),
            false => graph.input(Type::F32, &[self.sizes.width, rows]),
        };
        let mut ports = Ports { input: input.handle(), feeds: Vec::new(), drafted: None, states: None, logits: None };
        let mut last = input;
        for shape in &passes.drafts {
            let ops = Ops::new(&graph, setting, shape);
            last = self.guess(&ops, screen, ops.embeddings(table, last)).reshape(&[1, rows]);
            input = input.concat(last, 0).schedule();
            ports.feeds.push(ops.finish());
        }
        ports.drafted = (!passes.drafts.is_empty()).then(|| input.output());
        if let Some(shape) = &passes.model {
            let ops = Ops::new(&graph, setting, shape);
            let embeddings = if passes.reads_tokens { ops.embeddings(table, input) } else { input };
            if let Some(hidden) = self.reading(&ops, setting, shape.output, embeddings) {
                self.add_outputs(&ops, shape, hidden, &mut ports);
            }
            ports.feeds.push(ops.finish());
        }
        (graph, ports)
    }

    /// The head's guess at each sequence's next token.
    fn guess<'g>(&self, ops: &Ops<'g>, screen: Option<&Screen>, embeddings: Tensor<'g>) -> Tensor<'g> {
        let head = self.head.as_ref().expect("only a model with a head drafts");
        let hidden = forward::head(ops, head, embeddings, ops.kept_hidden());
        ops.keep_hidden(hidden);
        let state = ops.final_state(&head.exit, hidden);
        match screen.map(|screen| screen.candidates(state)) {
            Some(candidates) => ops.likeliest(candidates.narrow(2, 0, 1), Some(candidates.narrow(2, 1, 1)), true),
            None => ops.likeliest(ops.linear(&head.output, state), None, head.output.weights.backend().is_gpu()),
        }
    }

    /// Fills the caches, and gives the hidden states if anything needs them.
    fn reading<'g>(
        &self,
        ops: &Ops<'g>,
        setting: Setting<'_>,
        output: Output,
        embeddings: Tensor<'g>,
    ) -> Option<Tensor<'g>> {
        let head = self.head.as_ref().filter(|_| setting.cache.hidden.is_some());
        if head.is_none() && output == Output::Nothing {
            forward::trunk_cache(ops, &self.trunk, embeddings);
            return None;
        }
        let hidden = forward::trunk(ops, &self.trunk, embeddings);
        if let Some(head) = head {
            forward::head_cache(ops, head, embeddings, ops.hidden_before(hidden.schedule()));
            ops.keep_hidden(hidden);
        }
        Some(hidden)
    }

    fn add_outputs<'g>(&self, ops: &Ops<'g>, shape: &Shape, hidden: Tensor<'g>, ports: &mut Ports) {
        let (exit, output) = (&self.trunk.exit, &self.trunk.output);
        let read = match shape.output {
            Output::Every => Some(hidden),
            Output::Last => Some(hidden.narrow(1, shape.rows() - 1, 1)),
            Output::Nothing | Output::Embeddings => None,
        };
        ports.logits = read.map(|hidden| {
            let logits = ops.linear(output, ops.final_state(exit, hidden));
            let shortlist = ops.shortlist(logits, output.weights.backend().is_gpu());
            let [masses, all, order, kept] =
                [shortlist.masses, logits, shortlist.order, shortlist.kept].map(Tensor::output);
            LogitPorts { all, order, kept, masses }
        });
        ports.states = (shape.output == Output::Embeddings).then(|| ops.final_state(exit, hidden).output());
    }
}
