//! A language model's weights and facts.

use std::ffi::{CStr, CString, c_void};
use std::path::Path;
use std::ptr::{NonNull, null, null_mut};

use sublet_domain::{Bytes, TokenCount};
use sublet_ggml::{Architecture, Gguf, c_path};
use sublet_llama_sys as sys;
use sublet_vram::Device;

use crate::{Backend, Error, LoadMode, ModelSettings, Result};

/// Fails with one line for a file that llama.cpp would abort on, or refuse without naming the cause.
fn header(path: &Path) -> Result<(Gguf, Option<Architecture>)> {
    let step = || format!("cannot load the model {}", path.display());
    let header = Gguf::open_part(path).map_err(|error| Error::new(step(), error.cause))?;
    let architecture = Architecture::of(&header);
    Ok((header, architecture))
}

/// A loaded model.
#[derive(Debug)]
pub struct Model {
    raw: NonNull<sys::llama_model>,
    backend: Backend,
    /// llama.cpp frees them with the model.
    pub(crate) adapters: Vec<NonNull<sys::llama_adapter_lora>>,
    /// llama.cpp keeps pointers to both.
    _host_tensors: (Vec<CString>, Vec<sys::llama_model_tensor_buft_override>),
}

// SAFETY: a model does not change once loaded, and llama.cpp lets many threads read it.
unsafe impl Send for Model {}
// SAFETY: as above.
unsafe impl Sync for Model {}

impl Model {
    /// Loads the weights.
    pub fn load(backend: Backend, settings: &ModelSettings) -> Result<Self> {
        Self::open(backend, settings, true)
    }

    /// Places the weights as [`Self::load`] would, but reads and allocates none. Its contexts can only be measured.
    pub fn unloaded(backend: Backend, settings: &ModelSettings) -> Result<Self> {
        Self::open(backend, settings, false)
    }

    /// The vocabulary and the hyperparameters, and nothing on any GPU. Of a file that our own runner reads only the header
    /// counts, since llama.cpp may not know its tensors: its size and its number of weights are then zero.
    pub fn outline(backend: Backend, path: impl AsRef<Path>) -> Result<Self> {
        unsafe extern "C" fn no_values(_: *mut sys::ggml_tensor, _: *mut c_void) {}

        let path = path.as_ref();
        let (header, Some(_)) = header(path)? else {
            return Self::unloaded(
                backend,
                &ModelSettings { path: path.into(), gpu_layers: Some(0), ..Default::default() },
            );
        };
        let mut no_devices = [null_mut()];
        // SAFETY: the list ends in a null entry, it and the header are only read during the call, and llama.cpp catches
        // its own exceptions here.
        let raw = unsafe {
            let defaults = sys::llama_model_default_params();
            // Without a file, llama.cpp aborts on a tensor that it would skip, such as those of an unwanted MTP head.
            let (devices, no_alloc, load_mtp) = (no_devices.as_mut_ptr(), true, true);
            let params = sys::llama_model_params { devices, no_alloc, load_mtp, ..defaults };
            sys::llama_model_init_from_user(header.as_ptr(), Some(no_values), null_mut(), params)
        };
        let raw = NonNull::new(raw).ok_or_else(|| Error::shim(format!("cannot load the model {}", path.display())))?;
        Ok(Self { raw, backend, adapters: Vec::new(), _host_tensors: Default::default() })
    }

    fn open(backend: Backend, settings: &ModelSettings, with_weights: bool) -> Result<Self> {
        let step = format!("cannot load the model {}", settings.path.display());
        if header(&settings.path)?.1 == Some(Architecture::Qwen4) {
            return Err(Error::new(step, "qwen4exp runs only on Sublet's own runner, and drafts only as an MTP head"));
        }
        if !settings.shards.is_empty() {
            return Err(Error::new(step, "only Sublet's own runner reads the files of --ple"));
        }
        let path = c_path(&settings.path)?;
        let patterns = settings.host_tensors.iter().map(|pattern| CString::new(pattern.as_str()));
        let patterns =
            patterns.collect::<std::result::Result<Vec<_>, _>>().map_err(|cause| Error::new(&step, cause))?;
        // SAFETY: neither function has preconditions.
        let (mut params, host) = unsafe { (sys::llama_model_default_params(), sys::ggml_backend_cpu_buffer_type()) };
        let overrides = patterns.iter().map(|pattern| (pattern.as_ptr(), host)).chain([(null(), null_mut())]);
        let overrides: Vec<_> =
            overrides.map(|(pattern, buft)| sys::llama_model_tensor_buft_override { pattern, buft }).collect();

        let on_gpu = backend.device() == Device::Cuda && (with_weights || settings.gpu_layers != Some(0));
        let mut devices = [if on_gpu { backend.raw() } else { null_mut() }, null_mut()];
        params.devices = devices.as_mut_ptr();
        params.tensor_buft_overrides = overrides.as_ptr();
        params.n_gpu_layers = settings.gpu_layers.map_or(-1, |layers| layers.min(1 << 20).cast_signed());
        params.load_mtp = settings.mtp;
        params.no_alloc = !with_weights;
        params.load_mode = match settings.load_mode {
            _ if !with_weights => sys::LLAMA_LOAD_MODE_NONE,
            LoadMode::Auto => sys::LLAMA_LOAD_MODE_AUTO,
            LoadMode::Read => sys::LLAMA_LOAD_MODE_NONE,
            LoadMode::Map => sys::LLAMA_LOAD_MODE_MMAP,
            LoadMode::Lock => sys::LLAMA_LOAD_MODE_MLOCK,
            LoadMode::MapAndLock => sys::LLAMA_LOAD_MODE_MMAP_MLOCK,
            LoadMode::Direct => sys::LLAMA_LOAD_MODE_DIRECT_IO,
        };
        // SAFETY: both lists end in a null entry; the devices are read during the call, and the overrides are kept.
        let raw = unsafe { sys::sublet_model_load(path.as_ptr(), params) };
        let raw = NonNull::new(raw).ok_or_else(|| Error::shim(step))?;
        let mut model = Self { raw, backend, adapters: Vec::new(), _host_tensors: (patterns, overrides) };
        settings.adapters.iter().try_for_each(|path| model.load_adapter(path))?;
        Ok(model)
    }

    fn load_adapter(&mut self, path: &Path) -> Result<()> {
        let step = format!("cannot load the adapter {}", path.display());
        // SAFETY: the path is terminated, nothing else uses the model yet, and llama.cpp catches its own exceptions.
        let adapter = unsafe { sys::llama_adapter_lora_init(self.as_ptr(), c_path(path)?.as_ptr()) };
        let adapter = NonNull::new(adapter).ok_or_else(|| Error::shim(&step))?;
        // SAFETY: the adapter lives as long as the model.
        if unsafe { sys::llama_adapter_get_alora_n_invocation_tokens(adapter.as_ptr()) } > 0 {
            return Err(Error::new(step, "it is an activated LoRA, which Sublet does not run"));
        }
        self.adapters.push(adapter);
        Ok(())
    }

    /// llama.cpp's handle, valid while `self` lives.
    pub fn as_ptr(&self) -> *mut sys::llama_model {
        self.raw.as_ptr()
    }

    /// The device that it was loaded for.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    fn fact<T>(&self, getter: unsafe extern "C" fn(*const sys::llama_model) -> T) -> T {
        // SAFETY: the getters passed here only read the model, which is alive.
        unsafe { getter(self.as_ptr()) }
    }

    /// The width of a hidden state.
    pub fn width(&self) -> usize {
        self.fact(sys::llama_model_n_embd) as usize
    }

    /// The width of a row of a picture's embeddings.
    pub fn input_width(&self) -> usize {
        self.fact(sys::llama_model_n_embd_inp) as usize
    }

    /// The width of the states that come out of it.
    pub fn output_width(&self) -> usize {
        self.fact(sys::llama_model_n_embd_out) as usize
    }

    /// The number of layers that may have experts: none in a dense model.
    pub fn expert_layers(&self) -> u32 {
        let experts = self.metadata(&format!("{}.expert_count", self.architecture()));
        if experts.is_some_and(|count| count != "0") { self.fact(sys::llama_model_n_layer).cast_unsigned() } else { 0 }
    }

    /// The number of logits in a row.
    pub fn vocabulary_size(&self) -> usize {
        // SAFETY: the vocabulary lives as long as the model.
        unsafe { sys::llama_vocab_n_tokens(self.fact(sys::llama_model_get_vocab)) as usize }
    }

    /// The context that it was trained for.
    pub fn trained_context(&self) -> TokenCount {
        TokenCount(self.fact(sys::llama_model_n_ctx_train).cast_unsigned())
    }

    /// Whether a context of this size is longer than the one that the model had before it was extended. With LongRoPE,
    /// llama.cpp then rotates every key by other factors.
    pub fn is_extended_by(&self, context: TokenCount) -> bool {
        /// llama.cpp rounds a context up to a multiple of this.
        const PADDING: u32 = 256;
        let original = self.metadata(&format!("{}.rope.scaling.original_context_length", self.architecture()));
        let original = original.and_then(|length| length.parse().ok()).unwrap_or(self.trained_context().0);
        context.0.next_multiple_of(PADDING) > original
    }

    /// The number of weights.
    pub fn parameters(&self) -> u64 {
        self.fact(sys::llama_model_n_params)
    }

    /// The size of the weights.
    pub fn size(&self) -> Bytes {
        Bytes(self.fact(sys::llama_model_size))
    }

    /// Whether an MTP head was asked for and found.
    pub fn has_mtp_head(&self) -> bool {
        self.fact(sys::sublet_model_has_mtp_head)
    }

    /// llama.cpp's name for its architecture.
    pub fn architecture(&self) -> String {
        self.metadata("general.architecture").unwrap_or_default()
    }

    /// Whether it is Gemma's assistant: a head in a file of its own, which attends to another model's cache.
    pub fn is_assistant(&self) -> bool {
        self.architecture() == "gemma4-assistant"
    }

    /// Whether a picture's rows have places in height and width, and so take fewer positions than cells.
    pub(crate) fn has_mrope(&self) -> bool {
        matches!(self.fact(sys::llama_model_rope_type), sys::LLAMA_ROPE_TYPE_MROPE | sys::LLAMA_ROPE_TYPE_IMROPE)
    }

    /// Whether some layers keep a recurrent state, which cannot be cut back.
    pub fn is_recurrent(&self) -> bool {
        self.fact(sys::llama_model_is_recurrent) || self.fact(sys::llama_model_is_hybrid)
    }

    /// Whether a cache cannot be cut back anywhere, because some layers are recurrent or have a sliding window.
    pub fn is_irreversible(&self) -> bool {
        self.is_recurrent() || self.fact(sys::llama_model_n_swa) > 0
    }

    /// A scalar of the file's header, as text.
    pub fn metadata(&self, key: &str) -> Option<String> {
        let key = CString::new(key).ok()?;
        let read = |buffer: &mut [u8]| {
            // SAFETY: llama.cpp writes at most `buffer.len()` bytes, and returns the whole length.
            unsafe {
                sys::llama_model_meta_val_str(self.as_ptr(), key.as_ptr(), buffer.as_mut_ptr().cast(), buffer.len())
            }
        };
        let mut buffer = vec![0; usize::try_from(read(&mut [0])).ok()? + 1];
        read(&mut buffer);
        Some(CStr::from_bytes_until_nul(&buffer).ok()?.to_string_lossy().into_owned())
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        // SAFETY: whatever uses the model holds an `Arc` of it, so nothing does any more.
        unsafe { sys::llama_model_free(self.as_ptr()) }
    }
}
