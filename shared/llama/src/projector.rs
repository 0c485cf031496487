//! The vision encoder (mmproj), with its weights in device memory of its own or moved into an arena for each picture.

use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;

use sublet_domain::{Bytes, Segment, TokenCount};
use sublet_llama_sys as sys;
use sublet_vram::{Arena, Device};

use crate::backend::c_path;
use crate::placement::Placement;
use crate::scaling::{self, EvenRounding};
use crate::{Backend, Error, Model, Picture, Preprocessor, Result};

/// How an mmproj is loaded.
#[derive(Clone, Debug)]
pub struct ProjectorSettings {
    /// The GGUF file.
    pub path: PathBuf,
    /// Threads for work on the CPU.
    pub threads: u32,
    /// Whether to use flash attention. By default, if the device can.
    pub flash_attention: Option<bool>,
    /// The fewest tokens that a picture is scaled to. By default, the file's own limit.
    pub min_tokens: Option<TokenCount>,
    /// The most tokens that a picture is scaled to. By default, the file's own limit.
    pub max_tokens: Option<TokenCount>,
}

/// What a projector needs for its largest picture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProjectorNeeds {
    /// Its weights. Zero if ggml allocated them.
    pub weights: Bytes,
    /// Its graph scratch. Zero if ggml allocated it.
    pub scratch: Bytes,
    /// CUDA's temporary buffers, which lie outside any arena.
    pub pool: Bytes,
    /// The most tokens that it encodes in one piece.
    pub largest_piece: TokenCount,
    /// Whether a piece's tokens attend to later ones in the language model.
    pub bidirectional: bool,
}

/// mtmd's context, which refers to the model's vocabulary.
#[derive(Debug)]
pub(crate) struct Loaded {
    raw: NonNull<sys::sublet_projector>,
    model: Arc<Model>,
    pub(crate) rounding: Option<EvenRounding>,
}

// SAFETY: mtmd lets any thread preprocess at any time, and only the one `Projector` encodes, through `&mut self`.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

/// A loaded mmproj, with its scratch planned for the largest picture.
#[derive(Debug)]
pub struct Projector {
    loaded: Arc<Loaded>,
    placement: Option<Arc<Placement>>,
    needs: ProjectorNeeds,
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

    /// What it would need, found without allocating it on the device.
    pub fn measure(backend: Backend, model: Arc<Model>, settings: &ProjectorSettings) -> Result<ProjectorNeeds> {
        Ok(Self::load(backend, model, settings, Some(sys::SUBLET_WEIGHTS_MEASURED))?.needs)
    }

    fn load(
        backend: Backend,
        model: Arc<Model>,
        settings: &ProjectorSettings,
        weights: Option<sys::sublet_weights>,
    ) -> Result<Self> {
        let path = c_path(&settings.path)?;
        let placement = weights.map(|weights| Arc::new(Placement::new(backend, weights)));
        let _entered = placement.as_ref().map(Placement::enter);
        // SAFETY: the path is terminated, and the model is kept for as long as the projector.
        let raw = unsafe { sys::sublet_projector_load(path.as_ptr(), model.as_ptr(), params(backend, settings)) };
        let raw = NonNull::new(raw).ok_or_else(|| load_error(settings))?;
        // SAFETY: the projector has loaded with a vision encoder, and is not shared yet.
        let rounding = unsafe { scaling::follow_reference(sys::sublet_projector_context(raw.as_ptr())) };
        let loaded = Arc::new(Loaded { raw, model, rounding });
        let mut projector = Self { loaded, placement, needs: Default::default() };
        projector.needs = projector.rehearse_largest_picture()?;
        Ok(projector)
    }

    fn rehearse_largest_picture(&mut self) -> Result<ProjectorNeeds> {
        let preprocessor = self.preprocessor();
        let size = preprocessor.largest_picture()?;
        let picture = preprocessor.prepare(size, &vec![0; size.width as usize * size.height as usize * 3])?;
        let step = "cannot reserve the mmproj's scratch";
        let (piece, largest_piece) =
            picture.pieces().max_by_key(|&(_, tokens)| tokens).ok_or_else(|| Error::new(step, "it makes no tokens"))?;
        let mut pool = 0;
        // SAFETY: the piece lives in `picture`, and `&mut self` rules out another encode.
        if !unsafe { sys::sublet_projector_rehearse(self.loaded.as_ptr(), piece, &mut pool) } {
            return Err(Error::shim(step));
        }
        let is_bidirectional = |segment: &Segment| matches!(segment, Segment::Rows(grid) if grid.bidirectional);
        Ok(ProjectorNeeds {
            weights: self.placement.as_ref().map_or(Bytes(0), |placement| placement.weights()),
            scratch: self.placement.as_ref().map_or(Bytes(0), |placement| placement.peak()),
            pool: Bytes::of(pool),
            largest_piece,
            bidirectional: preprocessor.layout(size)?.iter().any(is_bidirectional),
        })
    }

    /// What it needs for its largest picture.
    pub fn needs(&self) -> ProjectorNeeds {
        self.needs
    }

    /// Its CPU half.
    pub fn preprocessor(&self) -> Preprocessor {
        Preprocessor(Arc::clone(&self.loaded))
    }

    /// Like [`Self::encode`], in an arena that does not hold the weights. They are copied to its start meanwhile, by
    /// another thread: `uploader` runs there, and must call the function that it is given.
    pub fn upload_and_encode(
        &mut self,
        picture: &Picture,
        arena: &Arena,
        uploader: impl FnOnce(&dyn Fn()) + Send,
    ) -> Result<Vec<f32>> {
        let placement = Arc::clone(self.move_to(arena)?);
        // SAFETY: the placement is live.
        unsafe { sys::sublet_placement_lose_weights(placement.as_ptr()) };
        // SAFETY: the placement lies in `arena`, which is mapped until the scope ends, and its weights fit there.
        let upload = || unsafe { sys::sublet_placement_upload(placement.as_ptr()) };
        std::thread::scope(|scope| {
            scope.spawn(|| uploader(&upload));
            self.encode_in_place(picture)
        })
    }

    /// The picture's rows, one piece after another. A movable projector takes the arena that holds its weights, and
    /// a resident one takes none. The device is idle afterwards. After a failure the projector must be dropped.
    pub fn encode(&mut self, picture: &Picture, arena: Option<&Arena>) -> Result<Vec<f32>> {
        assert_eq!(arena.is_some(), self.placement.is_some(), "only a movable projector computes in an arena");
        arena.map(|arena| self.move_to(arena)).transpose()?;
        self.encode_in_place(picture)
    }

    fn encode_in_place(&mut self, picture: &Picture) -> Result<Vec<f32>> {
        let _entered = self.placement.as_ref().map(Placement::enter);
        let placement = self.placement.as_ref().map_or(std::ptr::null_mut(), |placement| placement.as_ptr());
        let width = self.loaded.model.input_width();
        let mut rows = Vec::with_capacity(picture.pieces().map(|(_, tokens)| tokens.get() * width).sum());
        for (piece, tokens) in picture.pieces() {
            // SAFETY: the piece lives in `picture`, the arena is mapped, and `&mut self` rules out another encode.
            let values = unsafe { sys::sublet_projector_encode(self.loaded.as_ptr(), piece, placement) };
            if values.is_null() {
                return Err(Error::shim("cannot encode the picture"));
            }
            // SAFETY: mtmd gives one row a token, and checked at loading that its rows are as wide as the model's.
            rows.extend_from_slice(unsafe { std::slice::from_raw_parts(values, tokens.get() * width) });
        }
        Ok(rows)
    }

    fn move_to(&mut self, arena: &Arena) -> Result<&Arc<Placement>> {
        let placement = self.placement.as_mut().expect("only a movable projector moves");
        if Arc::get_mut(placement).expect("no guard outlives an encode").move_to(arena) {
            return Ok(placement);
        }
        let (needed, size) = (self.needs.weights + self.needs.scratch, arena.region().size);
        Err(Error::new("cannot use the arena", format!("the mmproj needs {needed}, and it holds {size}")))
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
