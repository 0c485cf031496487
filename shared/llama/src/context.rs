//! A context of the stock runner: the caches of several sequences, and llama.cpp's own graph to compute on them.

use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;

use sublet_domain::{Bytes, Position, TokenCount};
use sublet_ggml::Stager;
use sublet_llama_sys as sys;
use sublet_vram::Device;

use crate::{CacheTypes, Error, Model, Result, RopeScaling, RopeSettings};

/// The sizes and formats of a context.
#[derive(Clone, Copy, Debug)]
pub struct ContextSettings {
    /// The cache cells, which all sequences share.
    pub cells: TokenCount,
    /// The most rows of a pass.
    pub max_rows: u32,
    /// The number of sequences.
    pub sequences: u32,
    /// The longest draft that a pass verifies, which is also how far a recurrent state can be rolled back.
    pub draft_depth: u32,
    /// Whether a pass may give embeddings. llama.cpp then needs room for the logits of every row.
    pub embeddings: bool,
    /// Whether it gives the score of the model's classification head in their place.
    pub scores: bool,
    /// The caches' formats.
    pub cache: CacheTypes,
    /// How positions are scaled.
    pub rope: RopeSettings,
    /// Whether to use flash attention. By default, if the device can.
    pub flash_attention: Option<bool>,
    /// Threads for generating.
    pub threads: u32,
    /// Threads for reading prompts.
    pub prompt_threads: u32,
}

/// What a context and its model take on their device.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryUse {
    /// The model's weights.
    pub weights: Bytes,
    /// Keys, values and recurrent states.
    pub cache: Bytes,
    /// The largest graph's scratch.
    pub scratch: Bytes,
}

/// llama.cpp cuts a longer pass of an MTP head into pieces, so that its attention mask never sets the arena's size.
const HEAD_MICRO_BATCH: u32 = 512;

/// A context. One thread owns it.
pub struct Context {
    pub(crate) raw: Rc<RawContext>,
    pub(crate) model: Arc<Model>,
    pub(crate) stager: Stager,
    pub(crate) max_outputs: usize,
    pub(crate) threads: u32,
    pub(crate) prompt_threads: u32,
    pub(crate) is_head: bool,
}

/// llama.cpp's context, and what it points into.
pub(crate) struct RawContext {
    pointer: NonNull<sys::llama_context>,
    _model: Arc<Model>,
    _attends_to: Option<Rc<RawContext>>,
}

impl RawContext {
    pub(crate) fn as_ptr(&self) -> *mut sys::llama_context {
        self.pointer.as_ptr()
    }
}

impl Drop for RawContext {
    fn drop(&mut self) {
        // SAFETY: every user holds a reference, so none is left.
        unsafe {
            sys::llama_synchronize(self.as_ptr());
            sys::llama_free(self.as_ptr());
        }
    }
}

impl Context {
    /// A context of the model itself.
    pub fn new(model: Arc<Model>, settings: &ContextSettings) -> Result<Self> {
        let mut params = Self::params(settings);
        params.n_rs_seq = settings.draft_depth;
        let round = settings.sequences * (settings.draft_depth + 1);
        params.n_outputs_max = if settings.embeddings { settings.max_rows.max(round) } else { round };
        let context = Self::create(Arc::clone(&model), params, None)?;
        // Every row of an encoder is an output, and only a context shows that a model is one.
        if !settings.embeddings && !context.is_causal() {
            drop(context);
            return Self::new(model, &ContextSettings { embeddings: true, ..*settings });
        }
        Ok(context)
    }

    /// A context of the model's MTP head.
    pub fn mtp_head(model: Arc<Model>, settings: &ContextSettings) -> Result<Self> {
        Self::create(model, Self::head_params(settings), None)
    }

    /// A context of an assistant, with the `settings` of `target`, whose cache it attends to and never writes.
    pub fn assistant(model: Arc<Model>, target: &Self, settings: &ContextSettings) -> Result<Self> {
        let fits = target.model.architecture() == "gemma4"
            && (model.output_width(), model.vocabulary_size())
                == (target.model.width(), target.model.vocabulary_size());
        if !fits {
            return Err(Error::new("cannot use the assistant", "it belongs to another model"));
        }
        let params = sys::llama_context_params { ctx_other: target.raw.as_ptr(), ..Self::head_params(settings) };
        Self::create(model, params, Some(Rc::clone(&target.raw)))
    }

    fn head_params(settings: &ContextSettings) -> sys::llama_context_params {
        sys::llama_context_params {
            ctx_type: sys::LLAMA_CONTEXT_TYPE_MTP,
            n_ubatch: settings.max_rows.min(HEAD_MICRO_BATCH),
            n_outputs_max: settings.sequences,
            ..Self::params(settings)
        }
    }

    fn params(settings: &ContextSettings) -> sys::llama_context_params {
        // SAFETY: no preconditions.
        let defaults = unsafe { sys::llama_context_default_params() };
        let rope = settings.rope;
        sys::llama_context_params {
            n_ctx: settings.cells.0,
            n_batch: settings.max_rows,
            n_ubatch: settings.max_rows,
            n_seq_max: settings.sequences,
            n_threads: settings.threads.cast_signed(),
            n_threads_batch: settings.prompt_threads.cast_signed(),
            type_k: settings.cache.keys.raw(),
            type_v: settings.cache.values.raw(),
            flash_attn_type: match settings.flash_attention {
                None => sys::LLAMA_FLASH_ATTN_TYPE_AUTO,
                Some(true) => sys::LLAMA_FLASH_ATTN_TYPE_ENABLED,
                Some(false) => sys::LLAMA_FLASH_ATTN_TYPE_DISABLED,
            },
            // States are pooled on the host, so that a text may span several passes.
            pooling_type: if settings.scores { sys::LLAMA_POOLING_TYPE_RANK } else { sys::LLAMA_POOLING_TYPE_NONE },
            // So that the head counts in the graph that is measured.
            embeddings: settings.scores,
            rope_scaling_type: match rope.scaling {
                None => defaults.rope_scaling_type,
                Some(RopeScaling::None) => sys::LLAMA_ROPE_SCALING_TYPE_NONE,
                Some(RopeScaling::Linear) => sys::LLAMA_ROPE_SCALING_TYPE_LINEAR,
                Some(RopeScaling::Yarn) => sys::LLAMA_ROPE_SCALING_TYPE_YARN,
            },
            rope_freq_base: rope.base.unwrap_or(defaults.rope_freq_base),
            rope_freq_scale: rope.scale.unwrap_or(defaults.rope_freq_scale),
            yarn_ext_factor: rope.extrapolation.unwrap_or(defaults.yarn_ext_factor),
            yarn_attn_factor: rope.attention_factor.unwrap_or(defaults.yarn_attn_factor),
            yarn_orig_ctx: rope.original_context.unwrap_or(defaults.yarn_orig_ctx),
            yarn_beta_fast: rope.betas[0].unwrap_or(defaults.yarn_beta_fast),
            yarn_beta_slow: rope.betas[1].unwrap_or(defaults.yarn_beta_slow),
            kv_unified: true,
            swa_full: false,
            ..defaults
        }
    }

    fn create(
        model: Arc<Model>,
        params: sys::llama_context_params,
        attends_to: Option<Rc<RawContext>>,
    ) -> Result<Self> {
        const STEP: &str = "cannot make the model's context";
        // SAFETY: the context will hold all that it points into; llama.cpp catches its own exceptions here.
        let pointer = unsafe { sys::llama_init_from_model(model.as_ptr(), params) };
        let pointer = NonNull::new(pointer).ok_or_else(|| Error::shim(STEP))?;
        let raw = Rc::new(RawContext { pointer, _model: Arc::clone(&model), _attends_to: attends_to });
        // SAFETY: the context is alive.
        if !model.adapters.is_empty() && !unsafe { sys::sublet_context_reserve_for_adapters(raw.as_ptr()) } {
            return Err(Error::shim(STEP));
        }
        Ok(Self {
            raw,
            model,
            stager: Stager::direct(),
            max_outputs: params.n_outputs_max as usize,
            threads: params.n_threads.cast_unsigned(),
            prompt_threads: params.n_threads_batch.cast_unsigned(),
            is_head: params.ctx_type == sys::LLAMA_CONTEXT_TYPE_MTP,
        })
    }

    /// The model.
    pub fn model(&self) -> &Arc<Model> {
        &self.model
    }

    /// What it takes on the model's device, or would take if the model were loaded.
    pub fn memory_use(&self) -> Result<MemoryUse> {
        let mut sizes = sys::sublet_memory_use { weights: 0, cache: 0, scratch: 0 };
        // SAFETY: the context and the device are alive.
        if !unsafe { sys::sublet_context_memory(self.raw.as_ptr(), self.model.backend().raw(), &raw mut sizes) } {
            return Err(Error::shim("cannot measure the context"));
        }
        // On the CPU the buffer for a pass's outputs is asked for as scratch is, so the arena must be as large.
        if self.model.backend().device() == Device::Cpu {
            // SAFETY: the context is alive.
            let rows = unsafe { sys::llama_n_batch(self.raw.as_ptr()) } as usize;
            let floats = self.max_outputs * self.model.vocabulary_size() + rows * self.model.output_width();
            sizes.scratch = sizes.scratch.max(floats * size_of::<f32>());
        }
        Ok(MemoryUse {
            weights: Bytes::of(sizes.weights),
            cache: Bytes::of(sizes.cache),
            scratch: Bytes::of(sizes.scratch),
        })
    }

    /// Whether tokens and a picture's rows may share a pass.
    pub fn mixes_rows(&self) -> bool {
        // SAFETY: the model is alive.
        !self.is_head && unsafe { sys::sublet_model_mixes_rows(self.model.as_ptr()) }
    }

    /// Whether any sequences may share a pass. A model with no attention at all takes only consecutive ones.
    pub fn mixes_any_sequences(&self) -> bool {
        // SAFETY: the model is alive.
        !unsafe { sys::llama_model_is_recurrent(self.model.as_ptr()) }
    }

    /// Whether a prompt can be read in several passes and continued. An encoder such as BERT's has no cache for that.
    pub fn is_causal(&self) -> bool {
        let key = self.model.architecture() + ".attention.causal";
        // SAFETY: the context is alive.
        let has_cache = !unsafe { sys::llama_get_memory(self.raw.as_ptr()) }.is_null();
        has_cache && self.model.metadata(&key).is_none_or(|causal| causal != "false")
    }

    /// Whether rejected drafts can be taken back. Some recurrent architectures keep no earlier states.
    pub fn rolls_back(&self) -> bool {
        // SAFETY: the context is alive.
        !self.model.is_recurrent() || unsafe { sys::llama_n_rs_seq(self.raw.as_ptr()) } > 0
    }

    /// Forgets `sequence` from `position` on. A recurrent state allows that only once after a pass, within its draft.
    pub fn cut(&mut self, sequence: usize, position: Position) -> Result<()> {
        // Some caches are zeroed here, and a pass that lingers would write over that.
        self.settle();
        let sequence = self.sequence(sequence);
        // SAFETY: the context is alive, and has this sequence.
        let cut =
            unsafe { sys::llama_memory_seq_rm(sys::llama_get_memory(self.raw.as_ptr()), sequence, position.0, -1) };
        cut.then_some(())
            .ok_or_else(|| Error::new("cannot cut the cache back", "the recurrent state does not allow it"))
    }

    /// Forgets all of `sequence`.
    pub fn clear(&mut self, sequence: usize) {
        // llama.cpp promises that removing a whole sequence never fails.
        let _ = self.cut(sequence, Position(0));
    }

    /// llama.cpp's number for a sequence. It would abort on one that the context does not have.
    pub(crate) fn sequence(&self, sequence: usize) -> sys::llama_seq_id {
        // SAFETY: the context is alive.
        assert!(sequence < unsafe { sys::llama_n_seq_max(self.raw.as_ptr()) } as usize, "no sequence {sequence}");
        sequence as sys::llama_seq_id
    }
}
