//! The operations that the model names. Each has a plain form, made of ggml's public operations, and some have a kernel.
//! Which one runs follows from the [`Forms`] and the weights, and for matrices from the number of rows.

pub(crate) mod attention;
pub(crate) mod delta_net;
pub(crate) mod embedding;
pub(crate) mod experts;
mod hidden;
mod indexer;
pub(crate) mod linear;
pub(crate) mod shortlist;
mod streams;
mod windows;

use std::cell::{OnceCell, RefCell};

pub(crate) use attention::{NewCells, Queries};
pub(crate) use delta_net::Projections;
pub(crate) use streams::Skip;
use sublet_ggml::{Computer, Graph, Handle, Program, Result, Stored, Tensor};
use sublet_kernels::{Forms, Rounded};

use crate::cache::Cache;
use crate::feed::{Feed, Inputs};
use crate::index_feed::{IndexFeed, IndexInputs};
use crate::reader::Linear;
use crate::sequence::Sequence;
use crate::shape::Shape;
use crate::sizes::Sizes;

/// Heads, with the weights of their norm.
type Normed<'a, 'g> = (Tensor<'g>, &'a Stored);

/// What all graphs of a runner share.
#[derive(Clone, Copy)]
pub(crate) struct Setting<'a> {
    pub sizes: &'a Sizes,
    pub forms: &'a Forms,
    pub cache: &'a Cache,
    /// Whether plain attention is ggml's fused one.
    pub flash_attention: bool,
}

/// Builds one graph.
pub(crate) struct Ops<'g> {
    graph: &'g Graph,
    setting: Setting<'g>,
    shape: &'g Shape,
    inputs: Inputs<'g>,
    index_inputs: Option<IndexInputs<'g>>,
    ngram_rows: OnceCell<Tensor<'g>>,
    /// Tensors that have a copy for the matmul's kernels.
    rounded: RefCell<Vec<(Tensor<'g>, Rounded<'g>)>>,
}

/// The inputs that its operations have asked for.
pub(crate) struct Feeds {
    feed: Feed,
    index: Option<IndexFeed>,
    pub ngram_rows: Option<Handle>,
}

impl Feeds {
    /// Writes all but the n-grams' rows. The pages that the graph writes must be open for that.
    pub fn write(
        &self,
        computer: &mut Computer,
        program: &Program,
        shape: &Shape,
        sequences: &[Sequence<'_>],
        cache: &Cache,
    ) -> Result<()> {
        self.feed.write(computer, program, shape, sequences, cache)?;
        self.index.iter().try_for_each(|index| index.write(computer, program, shape, sequences))
    }
}

/// For an operation's name.
fn formats(matrices: &[&Linear]) -> String {
    let mut kinds: Vec<_> = matrices.iter().map(|matrix| matrix.weights.kind().to_string()).collect();
    kinds.dedup();
    kinds.join(" and ")
}

impl<'g> Ops<'g> {
    pub fn new(graph: &'g Graph, setting: Setting<'g>, shape: &'g Shape) -> Self {
        let (inputs, pages) = (Inputs::new(graph, shape, setting.cache.pages), setting.cache.pages);
        let index_inputs = setting.sizes.indexer.map(|sizes| IndexInputs::new(graph, shape, sizes, pages));
        Self { graph, setting, shape, inputs, index_inputs, ngram_rows: OnceCell::new(), rounded: RefCell::default() }
    }

    pub fn finish(self) -> Feeds {
        let (feed, index) = (self.inputs.finish(), self.index_inputs.map(IndexInputs::finish));
        Feeds { feed, index, ngram_rows: self.ngram_rows.get().map(|rows| rows.handle()) }
    }

    /// The kernels know nothing of adapters.
    fn may_use_kernel(&self, name: &str, matrices: &[&Linear]) -> bool {
        self.setting.forms.has_kernel(name) && !self.is_adapted(matrices)
    }

    pub fn stored(&self, tensor: &Stored) -> Tensor<'g> {
        self.graph.stored(tensor)
    }

    /// The RMS norm of each row, weighted.
    pub fn norm(&self, weights: &Stored, x: Tensor<'g>) -> Tensor<'g> {
        x.rms_norm(self.setting.sizes.epsilon) * self.stored(weights)
    }
}
