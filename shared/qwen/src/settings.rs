//! A runner's settings, and the memory that it takes.

use sublet_domain::Bytes;
use sublet_ggml::{CacheTypes, Computer, Error, Place, Result, Stored};
use sublet_kernels::{Forms, PagedAttention, Screen};

use crate::Model;
use crate::cache::{Backing, Cache, Capacity, Keeps, cell_bytes};
use crate::ops::{Setting, shortlist};
use crate::shape::{Output, Passes, Shape};
use crate::sizes::{PAGE, Sizes};
use crate::weights::{Layer, Mixer};

/// A runner's sizes and formats.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The pages that all conversations share.
    pub pages: usize,
    /// How many of them lie in pinned host memory. See [`Model::far_page_bytes`].
    pub far_pages: usize,
    /// The conversations that have a recurrent state on the device.
    pub slots: usize,
    /// The most rows of a pass.
    pub max_rows: usize,
    /// The longest draft that a pass verifies.
    pub draft_depth: usize,
    /// Whether the MTP head drafts.
    pub head: bool,
    /// Whether it may have a copy of its output matrix in two bits, with which a draft reads less.
    pub screens: bool,
    /// Whether a pass may give embeddings.
    pub embeddings: bool,
    /// The formats of the model's cells.
    pub cache: CacheTypes,
    /// Those of the head's.
    pub head_cache: CacheTypes,
    /// Whether to use flash attention, as by default.
    pub flash_attention: Option<bool>,
    /// Threads for decoding.
    pub threads: u32,
    /// Threads for prefill.
    pub prompt_threads: u32,
    /// What the self-check found.
    pub forms: Forms,
}

/// What a model and its runner take of their device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// The weights, with the head's, its screen and the adapters'.
    pub weights: Bytes,
    /// The pages on the device.
    pub pool: Bytes,
    /// The part of that which is the head's.
    pub head_share: Bytes,
    /// The recurrent states, and the indexers' keys.
    pub states: Bytes,
    /// The largest graph's scratch.
    pub scratch: Bytes,
}

impl Settings {
    /// A slot has a row of states for each token of a round, so that any draft can be taken back.
    pub(crate) fn rows_per_slot(&self) -> usize {
        self.draft_depth + 1
    }

    /// The indexer's reach for a pass that ends at a cell. Rounds are recorded, so theirs serves any length.
    pub(crate) fn reach(&self, sizes: &Sizes, output: Output, end: usize) -> usize {
        const LEAST: usize = 512;
        match sizes.indexer {
            None => 0,
            Some(_) if output == Output::Every => self.pages,
            Some(_) => end.div_ceil(PAGE).next_power_of_two().max(LEAST).min(self.pages),
        }
    }

    pub(crate) fn setting<'a>(&'a self, model: &'a Model, cache: &'a Cache) -> Setting<'a> {
        Setting { sizes: &model.sizes, forms: &self.forms, cache, flash_attention: self.flash_attention != Some(false) }
    }
}

impl Model {
    pub(crate) fn cache(&self, settings: &Settings, backing: &Backing) -> Result<Cache> {
        let head = self.head.as_ref().filter(|_| settings.head);
        let types = [Some(settings.cache), head.map(|_| settings.head_cache)];
        if settings.flash_attention == Some(false)
            && types.iter().flatten().any(|types| types.values.kind().is_quantized())
        {
            return Err(Error::new("cannot make the model's cache", "quantized values need flash attention"));
        }
        let written_at_once = settings.max_rows.div_ceil(PAGE) + 2 * settings.slots;
        if settings.far_pages > 0
            && (settings.far_pages + written_at_once > settings.pages || self.far_page_bytes(settings).is_none())
        {
            return Err(Error::new("cannot make the model's cache", "so many of its pages cannot lie in host memory"));
        }
        let keeps = |layer: &Layer| {
            let (place, is_head) = (layer.place, layer.index == self.trunk.layers.len());
            let ngrams = layer.ngrams.as_ref().map_or(0, |ngrams| ngrams.kept() * self.sizes.residual());
            let (cells, state) = match layer.mixer {
                Mixer::DeltaNet(_) => (None, self.sizes.delta.state() + ngrams),
                Mixer::Attention(_) => (types[usize::from(is_head)], self.sizes.indexer.map_or(0, |it| it.window())),
            };
            Keeps { place, cells, state, is_head }
        };
        let ngram = self.ngrams.as_ref().map_or(1, |table| table.sizes.multipliers.len());
        let capacity = Capacity {
            pages: settings.pages,
            far_pages: settings.far_pages,
            state_rows: settings.slots * settings.rows_per_slot(),
            // While it drafts, the head keeps its own guess at a hidden state for each slot.
            guess_rows: settings.slots,
            trail: self.sizes.indexer.map_or(1, |indexer| indexer.pool).max(ngram) - 1,
        };
        Cache::new(self.backend, &self.sizes, &Vec::from_iter(self.layers(settings.head).map(keeps)), capacity, backing)
    }

    /// The matrix that gets a screen, if any does.
    pub(crate) fn screened(&self, settings: &Settings) -> Option<&Stored> {
        let is_wanted = settings.head && settings.screens && settings.forms.has_kernel(shortlist::SCREEN);
        self.head
            .as_ref()
            .map(|head| &head.output.weights)
            .filter(|weights| is_wanted && Screen::size(weights).is_some())
    }

    /// What a page takes of host memory, if pages can lie there: only the kernels of sparse attention read so few cells.
    pub fn far_page_bytes(&self, settings: &Settings) -> Option<Bytes> {
        let cache = self.cache(&Settings { pages: 1, far_pages: 0, ..settings.clone() }, &Backing::Pretended).ok()?;
        let is_sparse = self.sizes.indexer.is_some() && !settings.setting(self, &cache).has_plain_attention();
        cache.device_pool().filter(|_| is_sparse).map(|pool| Bytes::of(pool.strides()[1]))
    }

    /// What a runner with these settings would take. It allocates nothing.
    pub fn measure(&self, settings: &Settings) -> Result<Needs> {
        let (cache, computer) = (self.cache(settings, &Backing::Pretended)?, Computer::new(self.backend)?);
        let (setting, span) = (settings.setting(self, &cache), self.sizes.span(settings.pages * PAGE));
        let round = (Output::Every, settings.slots, settings.rows_per_slot());
        let mut passes = vec![(Output::Last, 1, settings.max_rows), round];
        passes.extend(settings.embeddings.then_some((Output::Embeddings, 1, settings.max_rows)));
        let mut scratch = Bytes(0);
        for (output, sequences, tokens) in passes {
            let spans = vec![span; if setting.has_plain_attention() { sequences } else { 0 }];
            let shape = Shape {
                output,
                sequences,
                tokens,
                spans,
                reach: settings.reach(&self.sizes, output, settings.pages * PAGE),
                shortlist: usize::MAX / 2,
                scales: vec![1.0; self.adapters],
            };
            let depth = if output == Output::Every && cache.hidden.is_some() { settings.draft_depth } else { 0 };
            let drafts = vec![Shape { tokens: 1, ..shape.clone() }; depth];
            let passes = Passes { drafts, model: Some(shape), reads_tokens: depth > 0 };
            scratch = scratch.max(computer.measure(self.graph(setting, None, &passes).0)?);
        }
        // How many ways attention's kernels split a pass jumps with its length, so a shorter one may take more.
        let splits = Bytes::of(if setting.has_attention_kernel() && self.sizes.indexer.is_none() {
            PagedAttention::MOST_PART_BYTES
        } else {
            0
        });
        let head = self
            .head
            .as_ref()
            .filter(|head| settings.head && (head.layer.place == Place::Device || !self.backend.is_gpu()));
        Ok(Needs {
            weights: self.on_device + Bytes::of(self.screened(settings).and_then(Screen::size).unwrap_or(0)),
            pool: cache.pool_bytes,
            head_share: Bytes::of(head.map_or(0, |_| {
                (settings.pages - settings.far_pages) * PAGE * cell_bytes(&self.sizes, settings.head_cache)
            })),
            states: cache.other_bytes,
            scratch: scratch + splits + self.layout_slack(settings.max_rows, scratch),
        })
    }

    /// ggml lays each graph out anew, and a smaller one may leave more holes between its activations. What grows with the
    /// context is a few large tensors, which leave few.
    fn layout_slack(&self, rows: usize, scratch: Bytes) -> Bytes {
        const HOLES_PER_ELEMENT: usize = 32;
        Bytes::of((scratch.get() / 4).min(rows * self.sizes.residual() * HOLES_PER_ELEMENT + scratch.get() / 16))
            + Bytes::mib(1)
    }
}
