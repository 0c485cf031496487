//! The model's weights, by their part in it.

use sublet_ggml::{Place, Stored};
use sublet_kernels::IndexShape;

use crate::header::Header;
use crate::reader::{Linear, Merged, Read, Reader};
use crate::sizes::{NgramSizes, Sizes};

pub(crate) struct Trunk {
    pub embedding: Linear,
    pub layers: Vec<Layer>,
    pub exit: Entry,
    pub output: Linear,
}

/// The MTP head: one more layer, which reads a token and the model's hidden state before it.
pub(crate) struct Head {
    pub token_norm: Stored,
    pub hidden_norm: Stored,
    pub join: Linear,
    pub layer: Layer,
    pub exit: Entry,
    pub output: Linear,
}

pub(crate) struct Layer {
    /// Its number among the caches.
    pub index: usize,
    pub place: Place,
    pub ngrams: Option<Ngrams>,
    pub mixer_entry: Entry,
    pub mixer: Mixer,
    pub feed_forward_entry: Entry,
    pub feed_forward: FeedForward,
}

/// How a block, or the output matrix, reads the residual.
#[derive(Clone)]
pub(crate) enum Entry {
    Norm(Stored),
    Mix(Box<Mix>),
}

/// The mean of several streams, normed and gated.
#[derive(Clone)]
pub(crate) struct Mix {
    /// `[width, streams]`.
    pub norm: Stored,
    /// These two give the gates.
    pub down: Linear,
    pub up: Linear,
    /// Gives each stream's share of a block's output.
    pub inject: Option<Linear>,
}

/// What reads a token's rows of the n-gram table.
pub(crate) struct Ngrams {
    /// One for each stream.
    pub keys: Linear,
    pub value: Linear,
    pub key_norm: Stored,
    pub query_norm: Stored,
    pub convolution_norm: Stored,
    pub taps: Stored,
    /// The tokens from one tap to the next.
    pub dilation: usize,
}

pub(crate) enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

pub(crate) struct Attention {
    /// Each head's query, and then its gate.
    pub queries: Linear,
    pub keys: Linear,
    pub values: Linear,
    pub query_norm: Stored,
    pub key_norm: Stored,
    pub output: Linear,
    pub indexer: Option<Indexer>,
}

pub(crate) struct Indexer {
    pub queries: Linear,
    pub keys: Linear,
    pub query_norm: Stored,
    pub key_norm: Stored,
}

pub(crate) struct DeltaNet {
    /// The queries, keys and values.
    pub mixed: Linear,
    pub gate: Linear,
    pub beta: Linear,
    pub alpha: Linear,
    pub rule: DeltaRule,
    pub output: Linear,
}

/// A delta net's weights between its projections.
pub(crate) struct DeltaRule {
    pub taps: Stored,
    pub alpha_bias: Stored,
    pub rate: Stored,
    pub norm: Stored,
}

pub(crate) enum FeedForward {
    Dense(Swiglu),
    Mixture(Box<Mixture>),
}

pub(crate) struct Mixture {
    pub router: Linear,
    pub routed: Experts,
    pub shared: Swiglu,
    /// Gives the logit of the shared expert's share.
    pub weigher: Linear,
}

pub(crate) struct Swiglu {
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
}

pub(crate) struct Experts {
    /// None if `up` has each expert's gate rows, and then its up rows.
    pub gate: Option<Linear>,
    pub up: Linear,
    pub down: Linear,
}

impl Trunk {
    pub fn read(file: &mut Reader<'_>, Header { sizes, recurrent, ngrams, .. }: &Header) -> Read<Self> {
        const TABLE: &str = "token_embd.weight";
        const OUTPUT: &str = "output.weight";
        let layers = recurrent.iter().enumerate().map(|(index, &recurrent)| {
            let layer = Layer::read(file, sizes, index, index, recurrent)?;
            let ngrams = ngrams.as_ref().filter(|ngrams| ngrams.layer == index);
            Ok(Layer { ngrams: ngrams.map(|ngrams| Ngrams::read(file, sizes, ngrams)).transpose()?, ..layer })
        });
        let (layers, shape) = (layers.collect::<Read<_>>()?, [sizes.width, sizes.vocabulary]);
        file.enter(None);
        Ok(Self {
            layers,
            embedding: file.table(TABLE, shape)?,
            exit: Entry::read(file, sizes, ["output_norm.weight", "output_hc"], false)?,
            output: if file.has(OUTPUT) { file.linear(OUTPUT, &shape)? } else { file.tied(TABLE, shape)? },
        })
    }
}

impl Head {
    /// What it has no copy of is the trunk's. Its copy of the embedding table, if any, is not read.
    pub fn read(file: &mut Reader<'_>, sizes: &Sizes, block: usize, trunk: &Trunk) -> Read<Self> {
        const NORM: &str = "nextn.shared_head_norm.weight";
        const OUTPUT: &str = "nextn.shared_head_head.weight";
        let (layer, width) = (Layer::read(file, sizes, block, trunk.layers.len(), false)?, sizes.width);
        Ok(Self {
            layer,
            token_norm: file.floats("nextn.enorm.weight", &[width])?,
            hidden_norm: file.norm_of_streams("nextn.hnorm.weight", sizes)?,
            join: file.linear("nextn.eh_proj.weight", &[2 * width, width])?,
            exit: if file.has(NORM) || sizes.streams > 1 {
                Entry::read(file, sizes, [NORM, "nextn.hc_head"], false)?
            } else {
                trunk.exit.clone()
            },
            output: if file.has(OUTPUT) {
                file.linear(OUTPUT, &[width, sizes.vocabulary])?
            } else {
                trunk.output.clone()
            },
        })
    }
}

impl Layer {
    fn read(file: &mut Reader<'_>, sizes: &Sizes, block: usize, index: usize, recurrent: bool) -> Read<Self> {
        file.enter(Some(block));
        Ok(Self {
            index,
            place: file.place(),
            ngrams: None,
            mixer_entry: Entry::read(file, sizes, ["attn_norm.weight", "hc_attn"], true)?,
            mixer: if recurrent {
                Mixer::DeltaNet(DeltaNet::read(file, sizes)?)
            } else {
                Mixer::Attention(Attention::read(file, sizes)?)
            },
            feed_forward_entry: Entry::read(file, sizes, ["post_attention_norm.weight", "hc_ffn"], true)?,
            feed_forward: FeedForward::read(file, sizes)?,
        })
    }

    pub fn matrices(&self) -> Vec<&Linear> {
        let mut matrices = [self.mixer_entry.matrices(), self.feed_forward_entry.matrices()].concat();
        matrices.extend(self.ngrams.iter().flat_map(|it| [&it.keys, &it.value]));
        match &self.mixer {
            Mixer::Attention(it) => {
                matrices.extend([&it.queries, &it.keys, &it.values, &it.output]);
                matrices.extend(it.indexer.iter().flat_map(|indexer| [&indexer.queries, &indexer.keys]));
            }
            Mixer::DeltaNet(it) => matrices.extend([&it.mixed, &it.gate, &it.alpha, &it.beta, &it.output]),
        }
        let swiglu = match &self.feed_forward {
            FeedForward::Dense(swiglu) => swiglu,
            FeedForward::Mixture(it) => {
                matrices.extend(it.routed.matrices().into_iter().chain([&it.router]));
                &it.shared
            }
        };
        matrices.extend(swiglu.matrices());
        matrices
    }

    pub fn mixture(&self) -> Option<&Mixture> {
        if let FeedForward::Mixture(mixture) = &self.feed_forward { Some(mixture) } else { None }
    }
}

impl Entry {
    pub fn matrices(&self) -> Vec<&Linear> {
        if let Self::Mix(mix) = self { mix.matrices() } else { Vec::new() }
    }

    /// By the name of a single stream's norm, or the start of the names of a mix.
    fn read(file: &mut Reader<'_>, sizes: &Sizes, [norm, mix]: [&str; 2], injects: bool) -> Read<Self> {
        if sizes.streams == 1 {
            return Ok(Self::Norm(file.floats(norm, &[sizes.width])?));
        }
        let [norm, down, up, inject, both] =
            ["norm", "down", "up", "inject", "down_inject"].map(|part| format!("{mix}_{part}.weight"));
        let (all, rank) = (sizes.residual(), file.length(&up, 0)?);
        let (down, inject) = if injects {
            let [down, inject] =
                file.linears(all, &Merged { name: &both, parts: &[(&down, rank), (&inject, sizes.streams)] })?;
            (down, Some(inject))
        } else {
            (file.linear(&down, &[all, rank])?, None)
        };
        Ok(Self::Mix(Box::new(Mix {
            norm: file.norm_of_streams(&norm, sizes)?,
            down,
            up: file.linear(&up, &[rank, all])?,
            inject,
        })))
    }
}

impl Ngrams {
    fn read(file: &mut Reader<'_>, sizes: &Sizes, ngrams: &NgramSizes) -> Read<Self> {
        let inputs = ngrams.rows.len() * ngrams.row_size;
        Ok(Self {
            keys: file.linear("ple_key.weight", &[inputs, sizes.residual()])?,
            value: file.linear("ple_value.weight", &[inputs, sizes.width])?,
            key_norm: file.norm_of_streams("ple_norm_key.weight", sizes)?,
            query_norm: file.norm_of_streams("ple_norm_query.weight", sizes)?,
            convolution_norm: file.norm_of_streams("ple_norm_conv.weight", sizes)?,
            taps: file.floats_or_halves("ple_conv1d.weight", &[ngrams.taps, sizes.residual()])?,
            dilation: ngrams.multipliers.len(),
        })
    }

    /// How many earlier tokens the convolution reaches.
    pub fn kept(&self) -> usize {
        (self.taps.shape()[0] - 1) * self.dilation
    }
}

impl Attention {
    fn read(file: &mut Reader<'_>, sizes: &Sizes) -> Read<Self> {
        let (inner, cached) = (sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size);
        let parts = &[("attn_q.weight", 2 * inner), ("attn_k.weight", cached), ("attn_v.weight", cached)];
        let [queries, keys, values] = file.linears(sizes.width, &Merged { name: "attn_qkv.weight", parts })?;
        Ok(Self {
            queries,
            keys,
            values,
            query_norm: file.floats("attn_q_norm.weight", &[sizes.head_size])?,
            key_norm: file.floats("attn_k_norm.weight", &[sizes.head_size])?,
            output: file.linear("attn_output.weight", &[inner, sizes.width])?,
            indexer: sizes.indexer.map(|shape| Indexer::read(file, sizes.width, shape)).transpose()?,
        })
    }
}

impl Indexer {
    fn read(file: &mut Reader<'_>, width: usize, IndexShape { heads, size, .. }: IndexShape) -> Read<Self> {
        Ok(Self {
            queries: file.linear("indexer.q_proj.weight", &[width, heads * size])?,
            keys: file.linear("indexer.k_proj.weight", &[width, size])?,
            query_norm: file.floats("indexer.q_norm.weight", &[size])?,
            key_norm: file.floats("indexer.k_norm.weight", &[size])?,
        })
    }
}

impl DeltaNet {
    fn read(file: &mut Reader<'_>, &Sizes { width, delta, .. }: &Sizes) -> Read<Self> {
        let inner = delta.heads * delta.head_size;
        let parts = &[("attn_qkv.weight", delta.channels()), ("attn_gate.weight", inner)];
        let [mixed, gate] = file.linears(width, &Merged { name: "attn_qkv_gate.weight", parts })?;
        let parts = &[("ssm_beta.weight", delta.heads), ("ssm_alpha.weight", delta.heads)];
        let [beta, alpha] = file.linears(width, &Merged { name: "ssm_beta_alpha.weight", parts })?;
        let rule = DeltaRule {
            taps: file.floats("ssm_conv1d.weight", &[delta.taps, delta.channels()])?,
            alpha_bias: file.floats("ssm_dt.bias", &[delta.heads])?,
            rate: file.floats("ssm_a", &[delta.heads])?,
            norm: file.floats("ssm_norm.weight", &[delta.head_size])?,
        };
        Ok(Self { mixed, gate, beta, alpha, rule, output: file.linear("ssm_out.weight", &[inner, width])? })
    }
}

impl FeedForward {
    fn read(file: &mut Reader<'_>, &Sizes { width, experts, .. }: &Sizes) -> Read<Self> {
        const DOWN: &str = "ffn_down_exps.weight";
        const BOTH: &str = "ffn_gate_up_exps.weight";
        if experts == 0 {
            return Ok(Self::Dense(Swiglu::read(file, width, "")?));
        }
        let inner = file.length(DOWN, 0)?;
        let (gate, up) = if file.has(BOTH) {
            (None, file.linear(BOTH, &[width, 2 * inner, experts])?)
        } else {
            let shape = [width, inner, experts];
            (Some(file.linear("ffn_gate_exps.weight", &shape)?), file.linear("ffn_up_exps.weight", &shape)?)
        };
        Ok(Self::Mixture(Box::new(Mixture {
            router: file.linear("ffn_gate_inp.weight", &[width, experts])?,
            routed: Experts { gate, up, down: file.linear(DOWN, &[inner, width, experts])? },
            shared: Swiglu::read(file, width, "_shexp")?,
            weigher: file.linear("ffn_gate_inp_shexp.weight", &[width, 1])?,
        })))
    }
}

impl Swiglu {
    pub fn matrices(&self) -> [&Linear; 3] {
        [&self.gate, &self.up, &self.down]
    }

    fn read(file: &mut Reader<'_>, width: usize, ending: &str) -> Read<Self> {
        let [gate, up, down] = ["gate", "up", "down"].map(|part| format!("ffn_{part}{ending}.weight"));
        let inner = file.length(&down, 0)?;
        Ok(Self {
            gate: file.linear(&gate, &[width, inner])?,
            up: file.linear(&up, &[width, inner])?,
            down: file.linear(&down, &[inner, width])?,
        })
    }
}
