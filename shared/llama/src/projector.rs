//! An mmproj's encoders, with their weights in device memory of their own or brought into an arena for each input.

use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;

use sublet_domain::{Bytes, Modality, Segment, TokenCount};
use sublet_ggml::{Placement, c_path};
use sublet_llama_sys as sys;
use sublet_vram::{Arena, Device};

use crate::scaling::{self, Scaling};
use crate::tenant::Tenant;
use crate::{Backend, Error, Model, Prepared, Preprocessor, Result, Rows, TenantNeeds};

/// How an mmproj is loaded.
#[derive(Clone, Debug)]
pub struct ProjectorSettings {
    /// The GGUF file.
    pub path: PathBuf,
    /// Threads for work on the CPU.
    pub threads: u32,
    /// Whether to use flash attention. By default, if the device can.
    pub flash_attention: Option<bool>,
    /// The fewest tokens that a picture is scaled to. By default, the model's own limit.
    pub min_tokens: Option<TokenCount>,
    /// The most tokens that a picture is scaled to. By default, the file's own limit.
    pub max_tokens: Option<TokenCount>,
}

/// mtmd's context, which refers to the model's vocabulary.
#[derive(Debug)]
pub(crate) struct Loaded {
    raw: NonNull<sys::sublet_projector>,
    model: Arc<Model>,
    pub(crate) scaling: Option<Scaling>,
}

// SAFETY: mtmd lets any thread preprocess at any time, and only the one `Projector` encodes, through `&mut self`.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

/// A loaded mmproj, with its scratch planned for the largest inputs.
#[derive(Debug)]
pub struct Projector {
    loaded: Arc<Loaded>,
    tenants: Vec<Tenant>,
    streams: bool,
}

impl Projector {
    /// Loads it as llama.cpp does, with weights and scratch of its own on the device.
    pub fn resident(backend: Backend, model: Arc<Model>, settings: &ProjectorSettings) -> Result<Self> {
        Self::load(backend, model, settings, None)
    }

    /// Loads it into host memory, pinned on a GPU. It computes in an arena: see [`Self::upload_and_encode`].
    pub fn movable(backend: Backend, model: Arc<Model>, settings: &ProjectorSettings) -> Result<Self> {
        Self::load(backend, model, settings, Some(sys::SUBLET_WEIGHTS_MOVABLE))
    }

    /// Like [`Self::movable`], but [`Self::encode`] passes the weights through a window of the arena as it goes.
    pub fn streamed(backend: Backend, model: Arc<Model>, settings: &ProjectorSettings) -> Result<Self> {
        let mut projector = Self::movable(backend, model, settings)?;
        projector.tenants.iter_mut().for_each(Tenant::stream);
        Ok(Self { streams: true, ..projector })
    }

    /// Has this process's movable projectors compute with the decoder's ggml backend, and so with its cuBLAS handle and
    /// pool. Call it before either is loaded, and let them encode only while the decoder is idle.
    pub fn borrow_backend(backend: Backend) {
        // SAFETY: the device lives as long as the process, and nothing is loaded on it yet.
        unsafe { sys::sublet_projector_borrow_backend(backend.raw()) }
    }

    /// What each of its encoders would need, found without allocating it on the device.
    pub fn measure(
        backend: Backend,
        model: Arc<Model>,
        settings: &ProjectorSettings,
    ) -> Result<Vec<(Modality, TenantNeeds)>> {
        let projector = Self::load(backend, model, settings, Some(sys::SUBLET_WEIGHTS_MEASURED))?;
        Ok(projector.tenants.iter().map(|tenant| (tenant.modality, tenant.needs)).collect())
    }

    fn load(
        backend: Backend,
        model: Arc<Model>,
        settings: &ProjectorSettings,
        weights: Option<sys::sublet_weights>,
    ) -> Result<Self> {
        let path = c_path(&settings.path)?;
        let placement = weights.map(|weights| Arc::new(Placement::new(backend, weights)));
        let entered = placement.as_ref().map(Placement::enter);
        // SAFETY: the path is terminated, and the model is kept for as long as the projector.
        let raw = unsafe { sys::sublet_projector_load(path.as_ptr(), model.as_ptr(), params(backend, settings)) };
        drop(entered);
        let raw = NonNull::new(raw).ok_or_else(|| load_error(settings))?;
        // SAFETY: the projector has loaded, and is not shared yet.
        let (sees, hears, scaling) = unsafe {
            let context = sys::sublet_projector_context(raw.as_ptr());
            let sees = sys::mtmd_support_vision(context);
            (
                sees,
                sys::mtmd_support_audio(context),
                sees.then(|| scaling::follow_reference(context, settings.min_tokens)).flatten(),
            )
        };
        // SAFETY: mtmd has loaded one list of weights for vision, then one for audio, and computed nothing.
        let second = placement.as_ref().filter(|_| sees && hears).map(|first| Arc::new(unsafe { first.split() }));
        let modalities = [sees.then_some(Modality::Vision), hears.then_some(Modality::Audio)].into_iter().flatten();
        let tenants = modalities.zip([placement, second]);
        let tenants = tenants.map(|(modality, placement)| Tenant { modality, placement, needs: Default::default() });
        let loaded = Arc::new(Loaded { raw, model, scaling });
        let mut projector = Self { loaded, tenants: tenants.collect(), streams: false };
        (0..projector.tenants.len()).try_for_each(|tenant| projector.rehearse_largest_input(tenant))?;
        Ok(projector)
    }

    fn rehearse_largest_input(&mut self, tenant: usize) -> Result<()> {
        let preprocessor = self.preprocessor();
        let tenant = &mut self.tenants[tenant];
        let input = preprocessor.largest_input(tenant.modality)?;
        let step = "cannot reserve the mmproj's scratch";
        let (piece, largest_piece) =
            input.pieces().max_by_key(|&(_, tokens)| tokens).ok_or_else(|| Error::new(step, "it makes no tokens"))?;
        let _entered = tenant.placement.as_ref().map(Placement::enter);
        let (mut pool, mut least_window) = (0, 0);
        // SAFETY: the piece lives in `input`, and `&mut self` rules out another encode.
        if !unsafe { sys::sublet_projector_rehearse(self.loaded.as_ptr(), piece, &mut pool, &mut least_window) } {
            return Err(Error::shim(step));
        }
        let is_bidirectional = |segment: &Segment| matches!(segment, Segment::Rows(grid) if grid.bidirectional);
        let bidirectional = preprocessor.layout_of(&input)?.iter().any(is_bidirectional);
        tenant.needs = TenantNeeds { pool: Bytes::of(pool), largest_piece, bidirectional, ..Default::default() };
        tenant.measure(Bytes::of(least_window));
        Ok(())
    }

    /// What one of its encoders needs for its largest input. None if it has no such encoder.
    pub fn needs(&self, modality: Modality) -> Option<TenantNeeds> {
        self.tenants.iter().find(|tenant| tenant.modality == modality).map(|tenant| tenant.needs)
    }

    /// Whether its weights pass through a window, once for each piece of an input.
    pub fn streams(&self) -> bool {
        self.streams
    }

    /// Its CPU half.
    pub fn preprocessor(&self) -> Preprocessor {
        Preprocessor(Arc::clone(&self.loaded))
    }

    /// Like [`Self::encode`], in an arena that does not hold the weights. They are copied to its start meanwhile, by
    /// another thread: `uploader` runs there, and must call the function that it is given.
    pub fn upload_and_encode(
        &mut self,
        input: &Prepared,
        arena: &Arena,
        uploader: impl FnOnce(&dyn Fn()) + Send,
    ) -> Result<Rows> {
        assert!(!self.streams, "streamed weights have no room to lie whole");
        let placement = Arc::clone(self.tenant_for(input).move_to(arena)?);
        // SAFETY: the placement is live.
        unsafe { sys::sublet_placement_lose_weights(placement.as_ptr()) };
        // SAFETY: the placement lies in `arena`, which is mapped until the scope ends, and its weights fit there.
        let upload = || unsafe { sys::sublet_placement_upload(placement.as_ptr()) };
        std::thread::scope(|scope| {
            scope.spawn(|| uploader(&upload));
            self.encode_in_place(input, false)
        })
    }

    /// The input's rows, one piece after another. A resident projector takes no arena, and a movable one takes the one
    /// that holds the weights for this kind of input. The device is idle afterwards. After a failure the projector must
    /// be dropped.
    pub fn encode(&mut self, input: &Prepared, arena: Option<&Arena>) -> Result<Rows> {
        let tenant = self.tenant_for(input);
        assert_eq!(arena.is_some(), tenant.placement.is_some(), "only a movable projector computes in an arena");
        arena.map(|arena| tenant.move_to(arena)).transpose()?;
        self.encode_in_place(input, false)
    }

    /// Encodes the last input again, in the same place, with F16 weights multiplied in F32. On a GPU that is several
    /// times slower, and CUDA's pool grows to hold the largest matrix in F32.
    pub fn encode_again_in_f32(&mut self, input: &Prepared) -> Result<Rows> {
        self.encode_in_place(input, true)
    }

    fn encode_in_place(&mut self, input: &Prepared, in_f32: bool) -> Result<Rows> {
        let placement = self.tenant_for(input).placement.as_ref();
        let _entered = placement.map(Placement::enter);
        let placement = placement.map_or(std::ptr::null_mut(), |placement| placement.as_ptr());
        let width = self.loaded.model.input_width();
        let count = input.pieces().map(|(_, tokens)| tokens.get() * width).sum();
        let mut pieces = input.pieces().map(|(piece, tokens)| {
            // SAFETY: the piece lives in `input`, the arena is mapped, and `&mut self` rules out another encode.
            let values = unsafe { sys::sublet_projector_encode(self.loaded.as_ptr(), piece, placement, in_f32) };
            if values.is_null() {
                return Err(Error::shim("the mmproj cannot encode the file"));
            }
            // SAFETY: mtmd gives one row a token, and checked at loading that its rows are as wide as the model's. They
            // are copied below before the next piece is encoded.
            Ok(unsafe { std::slice::from_raw_parts(values, tokens.get() * width) })
        });
        let (first, rows) = std::thread::scope(|scope| {
            let reserving = scope.spawn(move || Rows::reserve(count));
            (pieces.next(), reserving.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let mut rows = rows?;
        for values in first.into_iter().chain(pieces) {
            rows.append(values?);
        }
        Ok(rows)
    }

    fn tenant_for(&mut self, input: &Prepared) -> &mut Tenant {
        let tenant = self.tenants.iter_mut().find(|tenant| tenant.modality == input.modality());
        tenant.expect("mtmd prepares only what it has an encoder for")
    }
}

fn params(backend: Backend, settings: &ProjectorSettings) -> sys::mtmd_context_params {
    let limit = |tokens: Option<TokenCount>| tokens.map_or(-1, |tokens| tokens.0.min(1 << 18).cast_signed());
    sys::mtmd_context_params {
        use_gpu: backend.device() == Device::Cuda,
        device: backend.raw(),
        print_timings: false,
        n_threads: settings.threads.clamp(1, 512).cast_signed(),
        flash_attn_type: match settings.flash_attention {
            None => sys::LLAMA_FLASH_ATTN_TYPE_AUTO,
            Some(true) => sys::LLAMA_FLASH_ATTN_TYPE_ENABLED,
            Some(false) => sys::LLAMA_FLASH_ATTN_TYPE_DISABLED,
        },
        // mtmd's own warm-up plans for a picture that is smaller than the largest.
        warmup: false,
        image_min_tokens: limit(settings.min_tokens),
        image_max_tokens: limit(settings.max_tokens),
        // SAFETY: the call has no preconditions.
        ..unsafe { sys::mtmd_context_params_default() }
    }
}

fn load_error(settings: &ProjectorSettings) -> Error {
    let error = Error::shim(format!("cannot load the mmproj {}", settings.path.display()));
    let widths: Vec<_> = error.cause.split("(n_embd = ").skip(1).filter_map(|rest| rest.split(')').next()).collect();
    match widths[..] {
        [model, mmproj] => Error::new(
            &error.step,
            format!("it belongs to another model: its embeddings are {mmproj} wide, and this model takes {model}"),
        ),
        _ => error,
    }
}

impl Loaded {
    pub(crate) fn as_ptr(&self) -> *mut sys::sublet_projector {
        self.raw.as_ptr()
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: this is the last reference, and freeing a buffer does not look at its placement.
        unsafe { sys::sublet_projector_free(self.as_ptr()) }
    }
}
