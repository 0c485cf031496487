//! The self-check. Each kernel that a model would use runs against its plain form, on random weights with the sizes and
//! formats of the model's own.

mod cases;
mod trial;

use std::collections::BTreeMap;

use sublet_ggml::{CacheTypes, Place, Result, Stored};
use sublet_kernels::{Forms, HostMatmul, IndexShape, LookUp, Matmul, Rounded, Screen, SmallMatmul};

use self::trial::CAPACITY;
use crate::Model;
use crate::cache::{Backing, Cache, Capacity, Keeps};
use crate::ops::{attention, delta_net, embedding, linear, shortlist};
use crate::weights::{Entry, Mix, Mixer, Mixture};

/// An operation, with the weights of one place where the model has it.
#[derive(Clone, Copy)]
enum Subject<'a> {
    Attention(CacheTypes, Place),
    DeltaNet(Place),
    Norm(&'a Stored),
    Matmul(&'a Stored),
    SmallMatmul(&'a Stored),
    HostMatmul(&'a Stored),
    Routed(&'a Mixture),
    Embeddings(&'a Stored),
    Mix(&'a Mix),
    Shortlist,
    Screen(&'a Stored),
}

impl Model {
    /// Which form each operation is to have. The model's weights are not read.
    pub fn self_check(&self, cache: CacheTypes, head_cache: CacheTypes, flash_attention: Option<bool>) -> Forms {
        let mut subjects = BTreeMap::new();
        for (name, subject) in self.subjects(cache, head_cache) {
            // One place where a kernel fits stands for all with the same formats.
            let known: &mut Option<_> = subjects.entry(name).or_default();
            let allowed = flash_attention != Some(false) || !matches!(subject, Subject::Attention(..));
            *known = known.or_else(|| (allowed && self.has_kernel(subject)).then_some(subject));
        }
        let mut forms = Forms::default();
        for (name, subject) in subjects {
            forms.check(self.backend, &name, subject.is_some(), |form| {
                subject.map_or(Ok(Vec::new()), |subject| self.trials(&name, subject, form))
            });
        }
        forms
    }

    fn subjects(&self, cache: CacheTypes, head_cache: CacheTypes) -> Vec<(String, Subject<'_>)> {
        let (table, used) = (&self.trunk.embedding.weights, self.sizes.experts_used);
        let mut subjects =
            vec![(shortlist::NAME.into(), Subject::Shortlist), (embedding::name(table), Subject::Embeddings(table))];
        subjects.extend(self.head.iter().map(|head| (shortlist::SCREEN.into(), Subject::Screen(&head.output.weights))));
        for layer in self.layers(true) {
            subjects.push(match &layer.mixer {
                Mixer::Attention(_) => {
                    let types = if layer.index < self.trunk.layers.len() { cache } else { head_cache };
                    (attention::name(&self.sizes, types), Subject::Attention(types, layer.place))
                }
                Mixer::DeltaNet(_) => (delta_net::NAME.into(), Subject::DeltaNet(layer.place)),
            });
            subjects.extend(layer.mixture().map(|mixture| (mixture.name(used), Subject::Routed(mixture))));
        }
        let entries = self.layers(true).flat_map(|layer| [&layer.mixer_entry, &layer.feed_forward_entry]);
        let entries = entries.chain([&self.trunk.exit]).chain(self.head.as_ref().map(|head| &head.exit));
        subjects.extend(entries.map(|entry| match entry {
            Entry::Norm(weights) => (linear::NORM.into(), Subject::Norm(weights)),
            Entry::Mix(mix) => (mix.name(), Subject::Mix(mix)),
        }));
        let matrices = self.matrices().into_iter().map(|matrix| &matrix.weights).filter(|it| it.shape()[2] == 1);
        subjects.extend(matrices.map(|weights| {
            let subject = match weights {
                _ if Matmul::takes(weights) => Subject::Matmul(weights),
                _ if HostMatmul::takes(self.backend, weights) => Subject::HostMatmul(weights),
                _ => Subject::SmallMatmul(weights),
            };
            (linear::name(weights), subject)
        }));
        subjects
    }

    /// A cache of one layer, if the subject keeps anything.
    fn trial_cache(&self, subject: Subject<'_>, far_pages: usize, backing: &Backing) -> Result<Cache> {
        let (sizes, is_head) = (&self.sizes, false);
        let layer = match subject {
            Subject::Attention(types, place) => {
                Some(Keeps { place, cells: Some(types), state: sizes.indexer.map_or(0, IndexShape::window), is_head })
            }
            Subject::DeltaNet(place) => Some(Keeps { place, cells: None, state: sizes.delta.state(), is_head }),
            _ => None,
        };
        Cache::new(self.backend, sizes, layer.as_slice(), Capacity { far_pages, ..CAPACITY }, backing)
    }

    fn has_kernel(&self, subject: Subject<'_>) -> bool {
        if !self.backend.is_gpu() {
            return matches!(subject, Subject::HostMatmul(_));
        }
        let Ok(cache) = self.trial_cache(subject, 0, &Backing::Pretended) else { return false };
        match subject {
            // If the card cannot run them, the trial says so.
            Subject::Attention(..) => !matches!(attention::kernels(&cache, 0, &self.sizes), Ok(None)),
            Subject::DeltaNet(_) => delta_net::kernel(cache.state(0), self.sizes.delta).is_some(),
            Subject::SmallMatmul(weights) => SmallMatmul::new(weights).is_some(),
            Subject::Routed(weights) => weights.kernel(self.sizes.experts_used).is_some(),
            Subject::Norm(weights) => weights.backend().is_gpu() && Rounded::takes(self.sizes.width),
            Subject::Matmul(_) | Subject::HostMatmul(_) => true,
            Subject::Embeddings(table) => LookUp::takes(table.kind(), self.sizes.width),
            Subject::Screen(weights) => Screen::size(weights).is_some(),
            Subject::Mix(mix) => mix.kernel().is_some(),
            Subject::Shortlist => self.trunk.output.weights.backend().is_gpu(),
        }
    }
}
