//! llama.cpp's sampling stages, each of which works on a list of candidates that the caller owns.

use std::ffi::CString;
use std::ptr::NonNull;

use sublet_domain::{SamplerKind, Sampling, Token};
use sublet_llama_sys as sys;

use crate::{Error, Vocabulary};

/// A token that may be chosen. It has the layout of `llama_token_data`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Candidate {
    /// The token.
    pub token: Token,
    /// Its logit, as the stages so far have left it.
    pub logit: f32,
    /// Its probability, once a stage has drawn.
    pub probability: f32,
}

const _: () = assert!(size_of::<Candidate>() == size_of::<sys::llama_token_data>());

/// One stage of sampling, with its memory of earlier tokens and its random numbers.
pub struct Stage {
    raw: NonNull<sys::llama_sampler>,
    /// What it points into.
    _vocabulary: Option<Vocabulary>,
}

// SAFETY: a stage owns all its state, and is bound to no thread.
unsafe impl Send for Stage {}

/// How many of the best tokens Mirostat 1 estimates the distribution's shape from, as in its paper.
const MIROSTAT_ESTIMATE: i32 = 100;

impl Stage {
    /// The stage of `kind`. `seed` is for those that draw. Only `Dry` and `Infill` need the vocabulary.
    pub fn new(kind: SamplerKind, with: &Sampling, seed: u32, vocabulary: Option<&Vocabulary>) -> Result<Self, Error> {
        let keep = with.min_keep as usize;
        // SAFETY: these constructors take plain numbers, of any value.
        Self::own(unsafe {
            match kind {
                SamplerKind::Dry => return Self::dry(with, vocabulary),
                SamplerKind::Infill => return Self::infill(vocabulary),
                // The vocabulary's size matters only to sampling on a device.
                SamplerKind::Penalties => sys::llama_sampler_init_penalties(
                    0,
                    with.repeat_last_n,
                    with.repeat_penalty,
                    with.frequency_penalty,
                    with.presence_penalty,
                ),
                SamplerKind::TopNSigma => sys::llama_sampler_init_top_n_sigma(with.top_n_sigma),
                SamplerKind::TopK => sys::llama_sampler_init_top_k(with.top_k),
                SamplerKind::TypP => sys::llama_sampler_init_typical(with.typical_p, keep),
                SamplerKind::TopP => sys::llama_sampler_init_top_p(with.top_p, keep),
                SamplerKind::MinP => sys::llama_sampler_init_min_p(with.min_p, keep),
                SamplerKind::Xtc => sys::llama_sampler_init_xtc(with.xtc_probability, with.xtc_threshold, keep, seed),
                SamplerKind::Temperature => {
                    sys::llama_sampler_init_temp_ext(with.temperature, with.dynatemp_range, with.dynatemp_exponent)
                }
                SamplerKind::AdaptiveP => {
                    sys::llama_sampler_init_adaptive_p(with.adaptive_target, with.adaptive_decay, seed)
                }
            }
        })
    }

    /// The stage that draws a token by its probability.
    pub fn draw(seed: u32) -> Result<Self, Error> {
        // SAFETY: any seed will do.
        Self::own(unsafe { sys::llama_sampler_init_dist(seed) })
    }

    /// The stage that draws by Mirostat, in the version that `with` names, from a vocabulary of `size` tokens.
    pub fn mirostat(with: &Sampling, seed: u32, size: usize) -> Result<Self, Error> {
        let (tau, eta) = (with.mirostat_tau, with.mirostat_eta);
        // SAFETY: these constructors take plain numbers, of any value.
        Self::own(unsafe {
            match with.mirostat {
                1 => sys::llama_sampler_init_mirostat(size as i32, seed, tau, eta, MIROSTAT_ESTIMATE),
                _ => sys::llama_sampler_init_mirostat_v2(seed, tau, eta),
            }
        })
    }

    fn dry(with: &Sampling, vocabulary: Option<&Vocabulary>) -> Result<Self, Error> {
        let breakers = with.dry_sequence_breakers.iter().filter(|_| vocabulary.is_some());
        let breakers: Vec<_> = breakers.filter_map(|text| CString::new(text.as_str()).ok()).collect();
        let mut pointers: Vec<_> = breakers.iter().map(|text| text.as_ptr()).collect();
        // SAFETY: the strings outlive the call. The vocabulary is read only during it, and only if there are strings.
        let stage = unsafe {
            sys::sublet_dry_new(
                vocabulary.map_or(std::ptr::null(), |vocabulary| vocabulary.as_ptr().cast()),
                with.dry_multiplier,
                with.dry_base,
                with.dry_allowed_length,
                with.dry_penalty_last_n,
                pointers.as_mut_ptr(),
                pointers.len(),
            )
        };
        Self::own(stage.cast())
    }

    fn infill(vocabulary: Option<&Vocabulary>) -> Result<Self, Error> {
        /// llama.cpp's stage aborts on a longer token, and without one that ends a sequence.
        const LONGEST_PIECE: usize = 512;
        let is_bearable = |vocabulary: &&Vocabulary| {
            let mut tokens = (0..vocabulary.size() as i32).map(Token);
            vocabulary.eos().is_some() && tokens.all(|token| vocabulary.piece(token).len() <= LONGEST_PIECE)
        };
        let unfit = || Error::new("the infill sampler cannot be made", "it does not work with this vocabulary");
        let vocabulary = vocabulary.filter(is_bearable).ok_or_else(unfit)?;
        // SAFETY: the stage keeps the vocabulary alive.
        let mut stage = Self::own(unsafe { sys::llama_sampler_init_infill(vocabulary.as_ptr()) })?;
        stage._vocabulary = Some(vocabulary.clone());
        Ok(stage)
    }

    fn own(stage: *mut sys::llama_sampler) -> Result<Self, Error> {
        let raw = NonNull::new(stage).ok_or_else(|| Error::shim("a sampler cannot be made"))?;
        Ok(Self { raw, _vocabulary: None })
    }

    /// Tells the stage that `token` has become part of the text.
    pub fn accept(&mut self, token: Token) {
        // SAFETY: the stage is alive, and none of these kinds looks the token up.
        unsafe { sys::llama_sampler_accept(self.raw.as_ptr(), token.0) }
    }

    /// Runs `stages` in order, leaves the survivors in `candidates`, and returns the place of the one that was drawn.
    /// `sorted` promises that the best come first.
    pub fn apply(stages: &mut [Self], candidates: &mut Vec<Candidate>, sorted: bool) -> Option<usize> {
        let first = candidates.as_mut_ptr();
        let mut list = sys::llama_token_data_array { data: first.cast(), size: candidates.len(), selected: -1, sorted };
        for stage in stages {
            if list.size > 0 {
                // SAFETY: the list lies within the vector. It is not empty, which some stages would abort on.
                unsafe { sys::llama_sampler_apply(stage.raw.as_ptr(), &mut list) };
            }
        }
        // XTC drops the best by moving the list's start.
        let dropped = (list.data.addr() - first.addr()) / size_of::<Candidate>();
        candidates.truncate(dropped + list.size);
        candidates.drain(..dropped);
        usize::try_from(list.selected).ok().filter(|&place| place < candidates.len())
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // SAFETY: the stage is ours, and is not used again.
        unsafe { sys::llama_sampler_free(self.raw.as_ptr()) }
    }
}
