//! The self-check. Each kernel that a model would use runs against its plain form, on random weights with the sizes and
//! formats of the model's own.

mod trial;

use std::collections::BTreeMap;

use sublet_ggml::{CacheTypes, Place, Result, Stored, Type};
use sublet_kernels::{Form, Forms, HostMatmul, IndexShape, LookUp, Matmul, Random, Rounded, Screen, SmallMatmul};

use self::trial::{CAPACITY, EXPERT_PASSES, MATMUL_PASSES, MOST_ROWS, NEAR_PAGES, PASSES, SHORT_PASSES, Trial};
use crate::Model;
use crate::cache::{Backing, Cache, Capacity, Keeps};
use crate::ops::{NewCells, Projections, Queries, Setting, Skip, attention, delta_net, embedding, linear, shortlist};
use crate::reader::Linear;
use crate::sizes::Sizes;
use crate::weights::{DeltaRule, Entry, Experts, Mix, Mixer, Mixture, Swiglu};

/// How many pools an indexer picks in its trials: fewer than a sequence has pages, and more than attention takes at a time.
const PICKS: [usize; 2] = [2, 24];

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

    /// The result of each pass. Sparse attention's kernels have some of their pages in host memory.
    fn trials(&self, name: &str, subject: Subject<'_>, form: Form) -> Result<Vec<Vec<f32>>> {
        let (Subject::Attention(..), Some(indexer)) = (subject, self.sizes.indexer) else {
            return self.trial(name, subject, form, &self.sizes, 0);
        };
        let far_pages = if form == Form::Kernel { CAPACITY.pages - NEAR_PAGES } else { 0 };
        let sizes = PICKS.map(|picks| Sizes { indexer: Some(IndexShape { picks, ..indexer }), ..self.sizes });
        let results = sizes.iter().map(|sizes| self.trial(name, subject, form, sizes, far_pages));
        Ok(results.collect::<Result<Vec<_>>>()?.concat())
    }

    fn trial(
        &self,
        name: &str,
        subject: Subject<'_>,
        form: Form,
        sizes: &Sizes,
        far_pages: usize,
    ) -> Result<Vec<Vec<f32>>> {
        let (cache, mut random) = (self.trial_cache(subject, far_pages, &Backing::Own)?, Random::new(self.backend));
        let forms = if form == Form::Kernel { Forms::only(&[name, linear::NORM]) } else { Forms::default() };
        let setting = Setting { sizes, forms: &forms, cache: &cache, flash_attention: true };
        let (delta, mut trial) = (sizes.delta, Trial::new(self, name, setting)?);
        let mut activations = |width: usize| random.floats(&[width, 2 * MOST_ROWS]);
        match subject {
            Subject::Attention(..) => {
                attention::kernels(&cache, 0, sizes)?;
                let (index_heads, index_size) = sizes.indexer.map_or((1, 1), |indexer| (indexer.heads, indexer.size));
                let [queries, keys, values] =
                    [2 * sizes.heads, sizes.kv_heads, sizes.kv_heads].map(|heads| activations(heads * sizes.head_size));
                let [index_queries, index_keys] = [index_heads, 1].map(|heads| activations(heads * index_size));
                let norms = [sizes.head_size, sizes.head_size, index_size, index_size];
                let norms = norms
                    .iter()
                    .map(|&size| random.between(Type::F32, &[size], 0.5, 2.0))
                    .collect::<Result<Vec<_>>>()?;
                // A kernel must not let a cell that nobody has written reach a result.
                for span in (0..CAPACITY.pages as u32).flat_map(|page| cache.page(page)) {
                    span.tensor.write(span.bytes.start, &vec![0xff; span.bytes.len()]);
                }
                let inputs = [queries?, keys?, values?, index_queries?, index_keys?];
                trial.run(&PASSES, inputs, |ops, [queries, keys, values, index_queries, index_keys]| {
                    let queries = Queries {
                        gated: (queries, &norms[0]),
                        index: sizes.indexer.map(|_| (index_queries, &norms[2])),
                    };
                    let new = NewCells {
                        keys: (keys, &norms[1]),
                        values,
                        index: sizes.indexer.map(|_| (index_keys, &norms[3])),
                    };
                    ops.gated_attention(0, queries, new)
                })
            }
            Subject::DeltaNet(_) => {
                let [mixed, gate, alpha, beta] =
                    [delta.channels(), delta.heads * delta.head_size, delta.heads, delta.heads].map(activations);
                let rule = DeltaRule {
                    taps: random.weights(Type::F32, &[delta.taps, delta.channels()])?,
                    alpha_bias: random.floats(&[delta.heads])?,
                    rate: random.between(Type::F32, &[delta.heads], -0.2, -0.01)?,
                    norm: random.between(Type::F32, &[delta.head_size], 0.5, 2.0)?,
                };
                trial.run(&PASSES, [mixed?, gate?, alpha?, beta?], |ops, [mixed, gate, alpha, beta]| {
                    ops.gated_delta_rule(0, &rule, Projections { mixed, gate, alpha, beta })
                })
            }
            Subject::SmallMatmul(weights) => {
                let (x, matrix) = (activations(weights.shape()[0])?, like(&mut random, weights, 1)?);
                trial.run(&SHORT_PASSES, [x], |ops, [x]| ops.linear(&matrix, x))
            }
            Subject::HostMatmul(weights) => {
                let width = weights.shape()[0];
                // It has as many rows as give it the subject's name.
                let (x, matrix) =
                    (activations(width)?, drawn(&mut random, weights.kind(), &[width, weights.shape()[1].min(520)])?);
                trial.run(&MATMUL_PASSES, [x], |ops, [x]| ops.linear(&matrix, x))
            }
            Subject::Routed(weights) => {
                let (experts, width) = (sizes.experts.min(sizes.experts_used + 3), sizes.width);
                // What is only added must not drown the experts' part.
                let inputs = [activations(width)?, random.between(Type::F32, &[width, 2 * MOST_ROWS], -0.1, 0.1)?];
                let entry = Entry::Norm(random.between(Type::F32, &[width], 0.5, 2.0)?);
                // Its logits lie so far apart that the last expert, which a near tie may decide, adds little.
                let (kind, bound) = (weights.router.weights.kind(), (10.0 / width as f32).sqrt());
                let router =
                    Linear { weights: random.between(kind, &[width, experts], -bound, bound)?, adapters: Vec::new() };
                let mut like = |matrix: &Linear, experts| like(&mut random, &matrix.weights, experts);
                let (Experts { gate, up, down }, shared) = (&weights.routed, &weights.shared);
                let gate = gate.as_ref().map(|gate| like(gate, experts)).transpose()?;
                let mixture = Mixture {
                    router,
                    routed: Experts { gate, up: like(up, experts)?, down: like(down, experts)? },
                    shared: Swiglu {
                        gate: like(&shared.gate, 1)?,
                        up: like(&shared.up, 1)?,
                        down: like(&shared.down, 1)?,
                    },
                    weigher: like(&weights.weigher, 1)?,
                };
                trial.run(&EXPERT_PASSES, inputs, |ops, [x, residual]| {
                    let (normed, skip) = ops.enter(&entry, residual);
                    ops.add_mixture(&mixture, if sizes.streams == 1 { normed } else { x }, skip)
                })
            }
            Subject::Embeddings(table) => {
                const ROWS: usize = 64;
                let (table, tokens) =
                    (random.weights(table.kind(), &[sizes.width, ROWS])?, random.integers(9, ROWS as u32)?);
                trial.run(&SHORT_PASSES[..1], [], |ops, []| ops.embeddings(&table, ops.stored(&tokens)))
            }
            Subject::Norm(weights) => {
                let x = activations(sizes.width)?;
                let entry = Entry::Norm(random.between(Type::F32, &weights.shape(), 0.5, 2.0)?);
                trial.run(&SHORT_PASSES, [x], |ops, [x]| ops.enter(&entry, x).0)
            }
            Subject::Matmul(weights) => {
                // A shared expert has every step that the kernels can take with a product. One so wide gives a block
                // several tiles, and a tile several stripes.
                const INNER: usize = 4096;
                let (width, kind) = (weights.shape()[0], weights.kind());
                let x = activations(width)?;
                // What is only added must not drown the expert's own part.
                let [routed, stream] = [(); 2].map(|()| random.between(Type::F32, &[width, 2 * MOST_ROWS], -0.3, 0.3));
                let shapes =
                    [(kind, [width, INNER]), (kind, [width, INNER]), (kind, [INNER, width]), (Type::F32, [width, 1])];
                let [gate, up, down, weigher] = shapes.map(|(kind, shape)| drawn(&mut random, kind, &shape));
                let (expert, weigher) = (Swiglu { gate: gate?, up: up?, down: down? }, weigher?);
                trial.run(&MATMUL_PASSES, [x, routed?, stream?], |ops, [x, routed, stream]| {
                    ops.add_swiglu(&expert, x, Some((&weigher, routed)), Skip { residual: stream, shares: None })
                })
            }
            Subject::Mix(mix) => {
                let (residual, norm) =
                    (activations(sizes.residual())?, random.between(Type::F32, &mix.norm.shape(), 0.5, 2.0)?);
                let mut matrix = |matrix: &Linear| like(&mut random, &matrix.weights, 1);
                let (down, up, inject) =
                    (matrix(&mix.down)?, matrix(&mix.up)?, mix.inject.as_ref().map(matrix).transpose()?);
                let entry = Entry::Mix(Box::new(Mix { norm, down, up, inject }));
                trial.run(&SHORT_PASSES, [residual], |ops, [residual]| {
                    let (x, Skip { shares, .. }) = ops.enter(&entry, residual);
                    // The shares are few, and must weigh as much as the rest.
                    shares.map_or(x, |shares| x.concat(shares.scale(8.0), 0))
                })
            }
            Subject::Screen(weights) => {
                let matrix = drawn(&mut random, weights.kind(), &[sizes.width, Screen::LEAST_VOCABULARY + 48])?;
                let ((inputs, tokens), screen) =
                    (favouring_rows(&mut random, &matrix.weights)?, Screen::new(&matrix.weights)?);
                // The expected token, which is all but the likeliest.
                trial.run(&SHORT_PASSES, [inputs], |ops, [x]| {
                    if form == Form::Plain {
                        return (ops.linear(&matrix, x).softmax() * ops.stored(&tokens)).sum_rows();
                    }
                    screen.filling(x.graph()).schedule();
                    let candidates = screen.candidates(x);
                    (candidates.narrow(2, 0, 1).softmax() * candidates.narrow(2, 1, 1)).sum_rows()
                })
            }
            Subject::Shortlist => {
                // Equal maxima may be ranked either way.
                let (distinct, usual) =
                    (random.distinct(&[sizes.vocabulary, 8])?, random.floats(&[sizes.vocabulary, 8])?);
                let ranked =
                    trial.run(&SHORT_PASSES, [distinct.clone()], |ops, [logits]| ops.shortlist(logits, true).kept)?;
                let summed = trial.run(&SHORT_PASSES, [usual], |ops, [logits]| ops.shortlist(logits, true).masses)?;
                let best = trial.run(&SHORT_PASSES, [distinct], |ops, [logits]| {
                    ops.likeliest(logits, None, true).cast(Type::F32)
                })?;
                Ok([ranked, summed, best].concat())
            }
        }
    }
}

/// Inputs that each give one row of a matrix by far the greatest product, and the numbers of all its rows.
fn favouring_rows(random: &mut Random, weights: &Stored) -> Result<(Stored, Stored)> {
    const INPUTS: usize = 8;
    let ([width, rows, ..], row_bytes) = (weights.shape(), weights.strides()[1]);
    let (inputs, numbers) = (random.floats(&[width, INPUTS])?, random.floats(&[rows])?);
    let write = |tensor: &Stored, first, values: Vec<f32>| {
        tensor.write(Type::F32.bytes(first), &Vec::from_iter(values.into_iter().flat_map(f32::to_ne_bytes)));
    };
    write(&numbers, 0, (0..rows).map(|row| row as f32).collect());
    for input in 0..INPUTS {
        let (mut bytes, mut values) = (vec![0; row_bytes], vec![0.0; width]);
        weights.read((rows - 1 - input * (rows / 9)) * row_bytes, &mut bytes);
        weights.kind().decode(&bytes, &mut values);
        write(&inputs, input * width, values.into_iter().map(|value| 100.0 * value).collect());
    }
    Ok((inputs, numbers))
}

/// Random weights in the format of `weights`, with so many experts.
fn like(random: &mut Random, weights: &Stored, experts: usize) -> Result<Linear> {
    let [inputs, outputs, ..] = weights.shape();
    drawn(random, weights.kind(), &[inputs, outputs, experts])
}

fn drawn(random: &mut Random, kind: Type, shape: &[usize]) -> Result<Linear> {
    Ok(Linear { weights: random.weights(kind, shape)?, adapters: Vec::new() })
}
