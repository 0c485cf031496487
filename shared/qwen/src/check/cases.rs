//! The weights and inputs on which each operation is tried.

use sublet_ggml::{Result, Stored, Type};
use sublet_kernels::{Form, Forms, IndexShape, Random, Screen};

use super::Subject;
use super::trial::{CAPACITY, EXPERT_PASSES, MATMUL_PASSES, MOST_ROWS, NEAR_PAGES, PASSES, SHORT_PASSES, Trial};
use crate::Model;
use crate::cache::Backing;
use crate::ops::{NewCells, Projections, Queries, Setting, Skip, attention, linear};
use crate::reader::Linear;
use crate::sizes::Sizes;
use crate::weights::{DeltaRule, Entry, Experts, Mix, Mixture, Swiglu};

/// How many pools an indexer picks in its trials: fewer than a sequence has pages, and more than attention takes at a time.
const PICKS: [usize; 2] = [2, 24];

impl Model {
    /// The result of each pass. Sparse attention's kernels have some of their pages in host memory.
    pub(super) fn trials(&self, name: &str, subject: Subject<'_>, form: Form) -> Result<Vec<Vec<f32>>> {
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
