//! A model, from its files.

use sublet_domain::Bytes;
use sublet_ggml::{Architecture, Backend, Error, Gguf, Loader, Loading, ModelSettings, NGRAM_TABLE, Result, Source};

use crate::adapters::AdapterFile;
use crate::header::Header;
use crate::ngrams::NgramTable;
use crate::reader::{Linear, Read, Reader, Refusal};
use crate::sizes::Sizes;
use crate::weights::{Head, Layer, Trunk};

/// What came of opening a file.
pub enum Opened {
    /// This runner takes it.
    Own(Box<Model>),
    /// It has another architecture.
    Foreign,
    /// It has one of this runner's architectures, but is for the stock runner, for this reason.
    Declined(String),
}

/// A model's weights, with its MTP head if one was asked for and found.
pub struct Model {
    pub(crate) backend: Backend,
    pub(crate) sizes: Sizes,
    pub(crate) trunk: Trunk,
    pub(crate) head: Option<Head>,
    pub(crate) ngrams: Option<NgramTable>,
    pub(crate) adapters: usize,
    /// What the weights take of the device.
    pub(crate) on_device: Bytes,
    took_head_file: bool,
    parameters: u64,
    size: Bytes,
}

impl Model {
    /// Loads the weights. `head_file` is taken if it has an MTP head for this model, and its settings ask for that.
    pub fn load(backend: Backend, settings: &ModelSettings, head_file: Option<&ModelSettings>) -> Result<Opened> {
        Self::open(backend, settings, head_file, Loading::Weights)
    }

    /// Places the weights as [`Self::load`] would, but reads and allocates none. It can be checked and measured.
    pub fn unloaded(backend: Backend, settings: &ModelSettings, head_file: Option<&ModelSettings>) -> Result<Opened> {
        Self::open(backend, settings, head_file, Loading::Outline)
    }

    fn open(
        backend: Backend,
        settings: &ModelSettings,
        head_file: Option<&ModelSettings>,
        loading: Loading,
    ) -> Result<Opened> {
        let file = open_file(settings)?;
        let Some(header) = Header::read(&file, settings.rope) else { return Ok(Opened::Foreign) };
        let read = |header| Self::read(backend, &file, &header, settings, head_file, loading);
        match header.map_err(Refusal::Declined).and_then(read) {
            Ok(model) => Ok(Opened::Own(Box::new(model))),
            Err(Refusal::Declined(reason)) if Architecture::of(&file) == Some(Architecture::Qwen4) => {
                Err(refusal(settings, reason))
            }
            Err(Refusal::Declined(reason)) => Ok(Opened::Declined(reason)),
            Err(Refusal::Failed(error)) => Err(error),
        }
    }

    fn read(
        backend: Backend,
        file: &Gguf,
        header: &Header,
        settings: &ModelSettings,
        head_file: Option<&ModelSettings>,
        loading: Loading,
    ) -> Read<Self> {
        let (sizes, layers) = (header.sizes, header.recurrent.len());
        let adapters = settings.adapters.iter().map(|path| AdapterFile::open(path, header.architecture.name()));
        let (adapters, mut loader) = (adapters.collect::<Result<Vec<_>>>()?, Loader::new(backend, settings.load_mode));
        let mut reader = Reader::new(file, layers + header.head_blocks, settings, &adapters, &mut loader)?;
        let trunk = Trunk::read(&mut reader, header)?;
        let ngrams = header.ngrams.as_ref().map(|sizes| reader.ngram_table(sizes)).transpose()?;
        reader.finish(layers)?;

        // No adapter applies to the head: it only guesses.
        let mut read_head = |file: &Gguf, settings: &ModelSettings| match Header::read(file, settings.rope) {
            Some(Ok(header)) if settings.mtp && header.head_blocks == 1 && header.sizes == sizes => {
                let block = header.recurrent.len();
                Head::read(&mut Reader::new(file, block + 1, settings, &[], &mut loader)?, &sizes, block, &trunk)
                    .map(Some)
            }
            _ => Ok(None),
        };
        let lent = head_file.map(|settings| read_head(&open_file(settings)?, settings)).transpose()?.flatten();
        let took_head_file = lent.is_some();
        let head = if took_head_file { lent } else { read_head(file, settings)? };

        let tensors = file.tensors().values();
        let model = Self {
            backend,
            sizes,
            trunk,
            head,
            ngrams,
            adapters: adapters.len(),
            on_device: Bytes(0),
            took_head_file,
            parameters: tensors.clone().map(|source| source.shape.iter().product::<usize>() as u64).sum(),
            size: Bytes::of(tensors.map(Source::bytes).sum()),
        };
        let matrices = model.matrices().into_iter().map(|matrix| &matrix.weights);
        let experts = model.layers(true).filter_map(|layer| layer.mixture()?.kernel(sizes.experts_used));
        sublet_kernels::compile_ahead(backend, &model.trunk.embedding.weights, matrices, experts);
        Ok(Self { on_device: loader.finish(loading)?, ..model })
    }

    /// Every matrix and stack of experts that is multiplied.
    pub(crate) fn matrices(&self) -> Vec<&Linear> {
        let mut matrices: Vec<_> = self.layers(true).flat_map(Layer::matrices).collect();
        matrices.extend(self.trunk.exit.matrices().into_iter().chain([&self.trunk.output]));
        matrices.extend(
            self.head.iter().flat_map(|head| head.exit.matrices().into_iter().chain([&head.join, &head.output])),
        );
        matrices
    }

    /// The trunk's layers, and then the head's if it is wanted.
    pub(crate) fn layers(&self, with_head: bool) -> impl Iterator<Item = &Layer> {
        self.trunk.layers.iter().chain(self.head.as_ref().filter(|_| with_head).map(|head| &head.layer))
    }

    /// The device that it was loaded for.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Whether an MTP head was asked for and found.
    pub fn has_head(&self) -> bool {
        self.head.is_some()
    }

    /// Whether that came from the second file.
    pub fn took_head_file(&self) -> bool {
        self.took_head_file
    }

    /// The width of a final state, and of an image's row.
    pub fn width(&self) -> usize {
        self.sizes.width
    }

    /// The number of logits in a row.
    pub fn vocabulary_size(&self) -> usize {
        self.sizes.vocabulary
    }

    /// The number of weights in its file.
    pub fn parameters(&self) -> u64 {
        self.parameters
    }

    /// Their size.
    pub fn size(&self) -> Bytes {
        self.size
    }
}

fn refusal(settings: &ModelSettings, cause: String) -> Error {
    Error::new(format!("cannot load the model {}", settings.path.display()), cause)
}

fn open_file(settings: &ModelSettings) -> Result<Gguf> {
    let file = Gguf::open(&settings.path, &settings.shards).map_err(|error| {
        let is_first_part = error.step.ends_with(&*settings.path.to_string_lossy());
        refusal(settings, if is_first_part { error.cause } else { error.to_string() })
    })?;
    let Some(part) = file.missing_part() else { return Ok(file) };
    let lacks_table = file.has("qwen4exp.ple.layers") && !file.tensors().contains_key(NGRAM_TABLE);
    let table = if lacks_table {
        format!(", and with it the n-gram table, {NGRAM_TABLE}; --ple may name another file for that")
    } else {
        String::new()
    };
    Err(refusal(settings, format!("its part {} is missing{table}", part.display())))
}
