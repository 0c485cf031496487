//! Finds a model's tensors in its file, checks their shapes, and says where each goes.

use std::collections::BTreeSet;
use std::ops::Range;

use regress::Regex;
use sublet_ggml::{Error, Gguf, Loader, ModelSettings, NGRAM_TABLE, Place, Source, Stored, Type, Use};
use sublet_kernels::LookUp;

use crate::adapters::{AdapterFile, Pair};
use crate::ngrams::NgramTable;
use crate::sizes::{NgramSizes, Sizes};

/// Why a file was not read.
pub(crate) enum Refusal {
    /// This runner does not take it. The stock runner may know what this one does not.
    Declined(String),
    Failed(Error),
}

pub(crate) type Read<T> = Result<T, Refusal>;

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A matrix, or a stack of them, with what each adapter adds to it.
#[derive(Clone)]
pub(crate) struct Linear {
    pub weights: Stored,
    pub adapters: Vec<Lora>,
}

/// `b(a(x)) * scale`, times the scale that a request gives the adapter.
#[derive(Clone)]
pub(crate) struct Lora {
    pub adapter: usize,
    pub a: Stored,
    pub b: Stored,
    pub scale: f32,
}

/// A file's name for a matrix, and perhaps another for it and its neighbours as one tensor.
pub(crate) struct Merged<'a> {
    pub name: &'a str,
    /// Each matrix's own name, and its rows.
    pub parts: &'a [(&'a str, usize)],
}

pub(crate) struct Reader<'a> {
    file: &'a Gguf,
    loader: &'a mut Loader,
    adapters: &'a [AdapterFile],
    host_tensors: Vec<Regex>,
    /// The output matrix counts as the block after the last.
    first_on_device: usize,
    blocks: usize,
    /// The block whose tensors are being read.
    block: Option<usize>,
    /// The names that have been asked for, of tensors or of adapters' pairs.
    known: BTreeSet<String>,
}

impl<'a> Reader<'a> {
    pub fn new(
        file: &'a Gguf,
        blocks: usize,
        settings: &ModelSettings,
        adapters: &'a [AdapterFile],
        loader: &'a mut Loader,
    ) -> Read<Self> {
        let pattern = |text: &String| {
            Regex::new(text).map_err(|cause| Error::new(format!("cannot use the pattern {text:?}"), cause))
        };
        let host_tensors = settings.host_tensors.iter().map(pattern).collect::<Result<_, _>>()?;
        let first_on_device = settings.gpu_layers.map_or(0, |layers| (blocks + 1).saturating_sub(layers as usize));
        Ok(Self { file, loader, adapters, host_tensors, first_on_device, blocks, block: None, known: BTreeSet::new() })
    }

    /// Names now refer to this block's tensors, or to those outside all blocks.
    pub fn enter(&mut self, block: Option<usize>) {
        self.block = block;
    }

    /// Where the current block computes and keeps its cache.
    pub fn place(&self) -> Place {
        if self.block.unwrap_or(self.blocks) >= self.first_on_device { Place::Device } else { Place::Host }
    }

    fn place_of(&self, name: &str) -> Place {
        if self.host_tensors.iter().any(|pattern| pattern.find(name).is_some()) { Place::Host } else { self.place() }
    }

    fn full_name(&self, name: &str) -> String {
        self.block.map_or_else(|| name.into(), |block| format!("blk.{block}.{name}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.file.tensors().contains_key(&self.full_name(name))
    }

    /// One length of a tensor's shape.
    pub fn length(&self, name: &str, dimension: usize) -> Read<usize> {
        let name = self.full_name(name);
        let length = self.file.tensors().get(&name).map(|source| source.shape[dimension]).filter(|&length| length > 0);
        length.ok_or_else(|| Refusal::Declined(format!("it lacks {name}")))
    }

    fn source(&mut self, name: &str, shape: &[usize]) -> Read<Source> {
        let source = self.file.tensors().get(name).ok_or_else(|| Refusal::Declined(format!("it lacks {name}")))?;
        if source.shape != padded(shape) {
            return Err(Refusal::Declined(format!("{name} has the shape {:?}, not {shape:?}", source.shape)));
        }
        if !source.kind.is_real() || source.kind == Type::NVFP4 {
            return Err(Refusal::Declined(format!("{name} is in {}", source.kind)));
        }
        self.known.insert(name.into());
        Ok(source.clone())
    }

    /// A small tensor in one of `kinds`, which the file has in `shape`, as `seen`.
    fn small(&mut self, name: &str, [shape, seen]: [&[usize]; 2], kinds: &[Type]) -> Read<Stored> {
        let name = self.full_name(name);
        let mut source = self.source(&name, shape)?;
        if !kinds.contains(&source.kind) {
            return Err(Refusal::Declined(format!("{name} is in {}", source.kind)));
        }
        source.shape = padded(seen);
        let place = self.place_of(&name);
        Ok(self.loader.add(&source, place, Use::Other))
    }

    /// A small tensor in 32-bit floats, such as a norm's.
    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Read<Stored> {
        self.small(name, [shape; 2], &[Type::F32])
    }

    pub fn floats_or_halves(&mut self, name: &str, shape: &[usize]) -> Read<Stored> {
        self.small(name, [shape; 2], &[Type::F32, Type::F16, Type::BF16])
    }

    /// A norm's weights for the whole residual, as `[width, streams]`.
    pub fn norm_of_streams(&mut self, name: &str, sizes: &Sizes) -> Read<Stored> {
        self.small(name, [&[sizes.residual()], &[sizes.width, sizes.streams]], &[Type::F32])
    }

    /// The n-gram table, which is not loaded.
    pub fn ngram_table(&mut self, sizes: &NgramSizes) -> Read<NgramTable> {
        const SCALE: &str = "per_layer_token_embd.scale";
        let refusal = |what: String| Refusal::Declined(format!("its n-gram table, {NGRAM_TABLE}, {what}"));
        let table = self.file.tensors().get(NGRAM_TABLE);
        let table = table.ok_or_else(|| refusal("is missing; give the file that has it with --ple".into()))?;
        let ([size, rows, ..], least) = (table.shape, sizes.rows.iter().map(|rows| rows.end).max().unwrap_or(0));
        if size != sizes.row_size || rows < least {
            return Err(refusal(format!(
                "has {rows} rows of {size}, and the model needs {least} of {}",
                sizes.row_size
            )));
        }
        if let Some(adapter) = self.adapters.iter().find(|adapter| adapter.pairs.contains_key(NGRAM_TABLE)) {
            return Err(adapter.refusal("it changes the n-gram table, which Sublet reads as it is").into());
        }
        self.known.insert(NGRAM_TABLE.into());
        let scale = self.file.tensors().contains_key(SCALE).then(|| self.source(SCALE, &[1])).transpose()?;
        Ok(NgramTable::open(sizes, table, scale.as_ref())?)
    }

    /// A matrix of `[inputs, outputs]`, or a stack of `[inputs, outputs, experts]`.
    pub fn linear(&mut self, name: &str, shape: &[usize]) -> Read<Linear> {
        let name = self.full_name(name);
        let source = self.source(&name, shape)?;
        let (pairs, usage) =
            (self.pairs(&name, shape, None)?, if shape.len() == 3 { Use::Experts } else { Use::Matmul });
        Ok(self.add(&source, pairs, self.place_of(&name), usage))
    }

    /// Matrices with one input. If the file has them as one tensor they are split, so that both kinds of file give the same.
    pub fn linears<const N: usize>(&mut self, inputs: usize, merged: &Merged<'_>) -> Read<[Linear; N]> {
        let (whole_name, whole_shape) =
            (self.full_name(merged.name), [inputs, merged.parts.iter().map(|part| part.1).sum()]);
        let is_merged = !self.has(merged.parts[0].0) && self.has(merged.name);
        let whole = is_merged.then(|| self.source(&whole_name, &whole_shape)).transpose()?;
        let (mut linears, mut start) = (Vec::new(), 0);
        for &(name, outputs) in merged.parts {
            let (name, rows) = (self.full_name(name), start..start + outputs);
            let (source, place) = match &whole {
                Some(whole) => (whole.rows(rows.clone()), self.place_of(&whole_name).max(self.place_of(&name))),
                None => (self.source(&name, &[inputs, outputs])?, self.place_of(&name)),
            };
            let mut pairs = self.pairs(&name, &[inputs, outputs], None)?;
            pairs.append(&mut self.pairs(&whole_name, &whole_shape, Some(rows))?);
            linears.push(self.add(&source, pairs, place, Use::Matmul));
            start += outputs;
        }
        Ok(linears.try_into().unwrap_or_else(|_| unreachable!("one was asked for each part")))
    }

    /// The embedding table, which stays on the host. Its adapters' `a` has a row for each token.
    pub fn table(&mut self, name: &str, [width, tokens]: [usize; 2]) -> Read<Linear> {
        let source = self.source(name, &[width, tokens])?;
        let pairs = self.checked_pairs(name, |rank| [padded(&[rank, tokens]), padded(&[rank, width])])?;
        let usage = if LookUp::takes(source.kind, width) { Use::Pinned } else { Use::Other };
        Ok(self.add(&source, pairs, Place::Host, usage))
    }

    /// The embedding table once more, as the output matrix.
    pub fn tied(&mut self, name: &str, shape: [usize; 2]) -> Read<Linear> {
        let source = self.source(name, &shape)?;
        Ok(self.add(&source, Vec::new(), self.place_of(name), Use::Matmul))
    }

    /// The pairs for a matrix, cut down to some of its `rows`.
    fn pairs(&mut self, name: &str, shape: &[usize], rows: Option<Range<usize>>) -> Read<Vec<(usize, Pair)>> {
        let [inputs, outputs, experts, _] = padded(shape);
        let mut pairs = self.checked_pairs(name, |rank| [[inputs, rank, experts, 1], [rank, outputs, experts, 1]])?;
        for ((_, pair), rows) in pairs.iter_mut().zip(rows.iter().cycle()) {
            pair.b = pair.b.rows(rows.clone());
        }
        Ok(pairs)
    }

    fn checked_pairs(&mut self, name: &str, shapes: impl Fn(usize) -> [[usize; 4]; 2]) -> Read<Vec<(usize, Pair)>> {
        self.known.insert(name.into());
        let pairs =
            self.adapters.iter().enumerate().filter_map(|(index, file)| Some((index, file, file.pairs.get(name)?)));
        let checked = pairs.map(|(index, file, pair)| match [pair.a.shape, pair.b.shape] == shapes(pair.b.shape[0]) {
            true => Ok((index, pair.clone())),
            false => {
                Err(file.refusal(format!("its pair for {name} has another shape; it may be for another model")).into())
            }
        });
        checked.collect()
    }

    fn add(&mut self, source: &Source, pairs: Vec<(usize, Pair)>, place: Place, usage: Use) -> Linear {
        let weights = self.loader.add(source, place, usage);
        let mut half = |source: &Source| self.loader.add(source, place, Use::Other);
        let lora =
            |(adapter, pair): (usize, Pair)| Lora { adapter, a: half(&pair.a), b: half(&pair.b), scale: pair.scale };
        Linear { weights, adapters: pairs.into_iter().map(lora).collect() }
    }

    /// Checks that nothing was left over, other than in the block `unread`: it might change the result.
    pub fn finish(self, unread: usize) -> Read<()> {
        let prefix = format!("blk.{unread}.");
        let is_unknown = |name: &&String| !self.known.contains(*name) && !name.starts_with(&prefix);
        if let Some(name) = self.file.tensors().keys().find(is_unknown) {
            return Err(Refusal::Declined(format!("it has the tensor {name}")));
        }
        for adapter in self.adapters {
            if let Some(name) = adapter.pairs.keys().find(is_unknown) {
                return Err(adapter.refusal(format!("the model has no {name}; it may be for another model")).into());
            }
        }
        Ok(())
    }
}

fn padded(shape: &[usize]) -> [usize; 4] {
    std::array::from_fn(|index| shape.get(index).copied().unwrap_or(1))
}
