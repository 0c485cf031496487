//! Reads the hyperparameters in a file's header, and checks them.

use sublet_ggml::{Architecture, Gguf, Rope, RopeScaling, RopeSettings};
use sublet_kernels::IndexShape;

use crate::sizes::{DeltaSizes, NgramSizes, PAGE, Sizes};

/// What a header says of the model.
pub(crate) struct Header {
    pub architecture: Architecture,
    pub sizes: Sizes,
    /// For each layer of the trunk: whether it is a delta net.
    pub recurrent: Vec<bool>,
    /// The blocks of the MTP head, which follow the trunk.
    pub head_blocks: usize,
    pub ngrams: Option<NgramSizes>,
}

/// No real size comes near this, and products of two stay far from overflow.
const LARGEST: i64 = 1 << 24;
const MOST_LAYERS: usize = 256;
/// Of streams, an indexer's heads, a convolution's taps and an n-gram's tokens.
const FEW: usize = 64;

/// Why this runner cannot take a file.
type Checked<T> = Result<T, String>;

fn require(holds: bool, what: &str) -> Checked<()> {
    if holds { Ok(()) } else { Err(format!("it has {what}")) }
}

/// The keys of one architecture.
#[derive(Clone, Copy)]
struct Keys<'a>(&'a Gguf, Architecture);

impl Keys<'_> {
    fn full(self, name: &str) -> String {
        format!("{}.{name}", self.1.name())
    }

    fn lacks(self, name: &str) -> String {
        format!("its header lacks {}", self.full(name))
    }

    fn integers(self, name: &str) -> Option<Vec<i64>> {
        self.0.integers(&self.full(name))
    }

    fn float(self, name: &str) -> Option<f32> {
        self.0.float(&self.full(name))
    }

    /// A size may be given for each layer, with zero where a layer has no such part.
    fn optional(self, name: &str) -> Checked<Option<usize>> {
        let mut values = self.integers(name).unwrap_or_default();
        values.retain(|&value| value != 0);
        values.dedup();
        match values[..] {
            [] => Ok(None),
            [value @ 1..=LARGEST] => Ok(Some(value as usize)),
            _ => Err(format!("its {} is not one size for all layers", self.full(name))),
        }
    }

    fn size(self, name: &str) -> Checked<usize> {
        self.optional(name)?.ok_or_else(|| self.lacks(name))
    }

    /// The first `count` values of a list.
    fn list(self, name: &str, count: usize) -> Checked<Vec<u64>> {
        let values = self.integers(name).filter(|values| values.len() >= count).ok_or_else(|| self.lacks(name))?;
        Ok(values.into_iter().take(count).map(i64::cast_unsigned).collect())
    }
}

impl Header {
    /// None for another architecture.
    pub fn read(file: &Gguf, rope: RopeSettings) -> Option<Checked<Self>> {
        Architecture::of(file).map(|architecture| Self::parse(Keys(file, architecture), rope))
    }

    fn parse(keys: Keys<'_>, rope: RopeSettings) -> Checked<Self> {
        let (sizes, blocks) = (sizes(keys, rope)?, keys.size("block_count")?);
        require(keys.0.integer(&keys.full("attention.causal")) != Some(0), "attention to later tokens")?;
        let head_blocks = keys.optional("nextn_predict_layers")?.unwrap_or(0);
        require(head_blocks <= 1 && head_blocks < blocks && blocks <= MOST_LAYERS, "an unusual number of blocks")?;
        let interval = keys.optional("full_attention_interval")?.unwrap_or(4);
        let listed = keys.integers("attention.recurrent_layers");
        let is_recurrent = |layer: usize| match &listed {
            Some(listed) => listed.get(layer).or(listed.last()).is_some_and(|&flag| flag != 0),
            None => !(layer + 1).is_multiple_of(interval),
        };
        let recurrent: Vec<_> = (0..blocks - head_blocks).map(is_recurrent).collect();
        let ngrams = ngrams(keys, &recurrent)?;
        Ok(Self { architecture: keys.1, sizes, recurrent, head_blocks, ngrams })
    }
}

fn sizes(keys: Keys<'_>, settings: RopeSettings) -> Checked<Sizes> {
    let (width, heads) = (keys.size("embedding_length")?, keys.size("attention.head_count")?);
    let head_size = keys.optional("attention.key_length")?.unwrap_or(width / heads);
    let (is_moe, is_qwen4) = (keys.1 != Architecture::Qwen35, keys.1 == Architecture::Qwen4);
    let rope = rope(keys, head_size, settings)?;
    let sizes = Sizes {
        width,
        streams: if is_qwen4 { keys.size("hyper_connection.count")? } else { 1 },
        vocabulary: keys.0.tensors().get("token_embd.weight").ok_or("it lacks token_embd.weight")?.shape[1],
        epsilon: keys.float("attention.layer_norm_rms_epsilon").ok_or("its header lacks the norms' epsilon")?,
        heads,
        kv_heads: keys.optional("attention.head_count_kv")?.unwrap_or(heads),
        head_size,
        rope,
        indexer: is_qwen4.then(|| indexer(keys, rope)).transpose()?,
        delta: DeltaSizes {
            head_size: keys.size("ssm.state_size")?,
            key_heads: keys.size("ssm.group_count")?,
            heads: keys.size("ssm.time_step_rank")?,
            taps: keys.size("ssm.conv_kernel")?,
            is_sigmoid: is_qwen4,
        },
        experts: if is_moe { keys.size("expert_count")? } else { 0 },
        experts_used: if is_moe { keys.size("expert_used_count")? } else { 0 },
    };
    let (delta, square) = (sizes.delta, keys.optional("attention.value_length")?.unwrap_or(head_size) == head_size);
    require(square && head_size > 0 && head_size.is_multiple_of(64), "attention heads of an unusual size")?;
    let even = heads.is_multiple_of(sizes.kv_heads) && delta.heads.is_multiple_of(delta.key_heads);
    require(even, "uneven groups of heads")?;
    require(delta.taps > 1 && keys.size("ssm.inner_size")? == delta.heads * delta.head_size, "an unusual delta net")?;
    require(sizes.experts_used <= sizes.experts && sizes.vocabulary > 0 && sizes.epsilon >= 0.0, "impossible sizes")?;
    require(!is_qwen4 || (2..=FEW).contains(&sizes.streams), "an unusual number of residual streams")?;
    Ok(sizes)
}

/// Lays `settings` over the file's values, as llama.cpp does.
fn rope(keys: Keys<'_>, head_size: usize, settings: RopeSettings) -> Checked<Rope> {
    let sections = keys.integers("rope.dimension_sections").unwrap_or_default();
    require(sections.iter().all(|section| (0..LARGEST).contains(section)), "odd sections of positions")?;
    let sections: [i32; 4] = std::array::from_fn(|index| sections.get(index).map_or(0, |&pairs| pairs as i32));
    let dimensions = keys.optional("rope.dimension_count")?.unwrap_or(head_size);
    let turns = dimensions.is_multiple_of(2) && dimensions <= head_size && sections[..3] != [0; 3];
    require(turns && sections.iter().sum::<i32>() as usize <= head_size, "odd sections of positions")?;
    let own_scaling = match keys.0.text(&keys.full("rope.scaling.type")).as_deref() {
        Some("none") => RopeScaling::None,
        None | Some("linear") => RopeScaling::Linear,
        Some("yarn") => RopeScaling::Yarn,
        Some(_) => return Err("it has an unusual scaling of positions".into()),
    };
    let scaling = settings.scaling.unwrap_or(own_scaling);
    let factor = keys.float("rope.scaling.factor").or(keys.float("rope.scale_linear")).filter(|&factor| factor != 0.0);
    let scale = settings.scale.or(factor.map(f32::recip)).filter(|_| scaling != RopeScaling::None).unwrap_or(1.0);
    require(scale.is_normal() && scale > 0.0, "an impossible scaling of positions")?;
    let extrapolation = settings.extrapolation.unwrap_or(f32::from(scaling == RopeScaling::Yarn));
    let attention_factor = match extrapolation {
        0.0 => settings.attention_factor.unwrap_or(1.0),
        // YaRN's own factor is the only one, and it never shrinks a value.
        _ => (1.0 - 0.1 * scale.max(1.0).ln()).recip(),
    };
    let own_context = keys.optional("rope.scaling.original_context_length")?.or(keys.optional("context_length")?);
    Ok(Rope {
        dimensions,
        sections,
        base: settings.base.or(keys.float("rope.freq_base")).unwrap_or(10_000.0),
        scale,
        extrapolation,
        attention_factor: attention_factor * keys.float("rope.scaling.attn_factor").unwrap_or(1.0),
        original_context: settings.original_context.unwrap_or(own_context.unwrap_or(1) as u32),
        betas: [settings.betas[0].unwrap_or(32.0), settings.betas[1].unwrap_or(1.0)],
    })
}

fn indexer(keys: Keys<'_>, rope: Rope) -> Checked<IndexShape> {
    let (heads, size) = (keys.size("attention.indexer.head_count")?, keys.size("attention.indexer.key_length")?);
    let (pool, cells) = (keys.size("attention.compress_ratios")?, keys.size("attention.indexer.top_k")?);
    let rotates = size.is_multiple_of(2) && size >= rope.dimensions.max(rope.sections.iter().sum::<i32>() as usize);
    let pools = pool > 1 && PAGE.is_multiple_of(pool) && cells.is_multiple_of(pool);
    require(rotates && pools && heads <= FEW, "an unusual indexer")?;
    Ok(IndexShape { heads, size, pool, picks: cells / pool })
}

fn ngrams(keys: Keys<'_>, recurrent: &[bool]) -> Checked<Option<NgramSizes>> {
    let layer = match keys.integers("ple.layers").unwrap_or_default()[..] {
        [] => return Ok(None),
        [layer] if keys.1 == Architecture::Qwen4 && recurrent.get(layer as usize) == Some(&true) => layer as usize,
        _ => return Err("it has n-grams elsewhere than before one delta net".into()),
    };
    let (length, taps) = (keys.size("ple.ngram_size")?, keys.size("ple.conv_kernel")?);
    require((2..=FEW).contains(&length) && (2..=FEW).contains(&taps), "unusual n-grams")?;
    let heads = (length - 1) * keys.size("ple.heads_per_ngram")?;
    let rows = keys.list("ple.head_offsets", heads)?.into_iter().zip(keys.list("ple.head_vocab_sizes", heads)?);
    let rows: Vec<_> = rows.map(|(start, count)| start as usize..start.saturating_add(count) as usize).collect();
    require(rows.iter().all(|rows| !rows.is_empty()), "an n-gram head with no rows")?;
    let end_token = keys.list("ple.eos_token_id", 1)?[0];
    Ok(Some(NgramSizes {
        layer,
        taps,
        row_size: keys.size("embedding_length_per_layer_input")?,
        multipliers: keys.list("ple.layer_multipliers", length)?,
        rows,
        end_token,
        image_token: keys.optional("ple.image_token_id")?.map_or(end_token, |token| token as u64),
    }))
}
