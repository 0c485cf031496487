//! Where mtmd scales a picture otherwise than the model's own processor in Transformers, and what is done about it.

use std::ffi::CStr;

use sublet_domain::TokenCount;
use sublet_llama_sys as sys;

use crate::PictureSize;
use crate::bicubic::Levels;

/// The fewest tokens that the processor of Qwen3-VL and later makes of a picture.
const QWEN_LEAST: f64 = 64.0;
/// The tokens that Gemma 4's processor fills by default.
const GEMMA_BUDGET: f64 = 280.0;

/// How a model's processor brings a picture to whole tokens, with a bicubic filter. Areas are in tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scaling {
    /// The pixels of a token's side.
    step: f64,
    round: fn(f64) -> f64,
    least: f64,
    /// Rounds the sides of a picture that has grown to `least`: up for a minimum, down for a budget.
    round_grown: fn(f64) -> f64,
    /// Whether a video is pairs of frames with a timestamp before each, as from Qwen3-VL on.
    pairs_frames: bool,
    mean: [f32; 3],
    deviation: [f32; 3],
}

/// For the models whose processors are known, stops mtmd from enlarging pictures and from adding black bars. Gives the
/// scaling that must then come before it. `least` is the user's minimum.
///
/// # Safety
/// `context` is live, has a vision encoder, and is used by no other thread.
pub(crate) unsafe fn follow_reference(context: *const sys::mtmd_context, least: Option<TokenCount>) -> Option<Scaling> {
    // SAFETY: by the caller's promise.
    let sys::sublet_scaling { projector, step, least_pixels, mean, deviation } =
        unsafe { sys::sublet_scaling_of(context) };
    let step = f64::from(step.max(1));
    // SAFETY: the name is a C string that is never freed.
    let projector = unsafe { CStr::from_ptr(projector) }.to_bytes();
    let pairs_frames = projector == b"qwen3vl_merger";
    let mtmd = Scaling {
        step,
        round: f64::round,
        least: f64::from(least_pixels) / (step * step),
        round_grown: f64::ceil,
        pairs_frames,
        mean,
        deviation,
    };
    let scaling = match (projector, least) {
        (b"qwen3vl_merger", None) => Scaling { round: f64::round_ties_even, least: QWEN_LEAST, ..mtmd },
        (b"qwen2vl_merger" | b"qwen2.5vl_merger" | b"qwen3vl_merger", _) => {
            Scaling { round: f64::round_ties_even, ..mtmd }
        }
        (b"gemma4v" | b"gemma4uv", None) => Scaling { least: GEMMA_BUDGET, round_grown: f64::floor, ..mtmd },
        (b"gemma4v" | b"gemma4uv", Some(_)) => mtmd,
        _ => return None,
    };
    // SAFETY: by the caller's promise.
    unsafe { sys::sublet_scaling_take_over(context) };
    Some(scaling)
}

impl Scaling {
    pub(crate) fn levels(self) -> Levels {
        let level = |colour: usize, byte: usize| (byte as f32 / 255.0 - self.mean[colour]) / self.deviation[colour];
        [0, 1, 2].map(|colour| std::array::from_fn(|byte| level(colour, byte)))
    }

    pub(crate) fn side_of_paired_token(self) -> Option<u32> {
        self.pairs_frames.then_some(self.step as u32)
    }

    /// The size that a picture should get, within `most` tokens, if mtmd would give it another.
    pub(crate) fn correction(self, size: PictureSize, most: TokenCount) -> Option<PictureSize> {
        let (sides, most) = ([size.width, size.height].map(f64::from), f64::from(most.0));
        let area = |[width, height]: [f64; 2]| width * height;
        let rounded = |round: fn(f64) -> f64| sides.map(|side| round(side / self.step).max(1.0));
        let grown = |tokens: f64, round: fn(f64) -> f64| {
            let growth = (tokens * self.step * self.step / area(sides)).sqrt();
            sides.map(|side| round(side * growth / self.step).clamp(1.0, most))
        };
        let mut wanted = rounded(self.round);
        // mtmd shrinks a larger picture as the processors do.
        if area(wanted) > most {
            return None;
        }
        if area(wanted) < self.least {
            wanted = grown(self.least, self.round_grown);
        }
        if area(wanted) > most {
            wanted = grown(most, f64::floor);
        }
        let [width, height] = wanted.map(|tokens| (tokens * self.step) as u32);
        (wanted != rounded(f64::round)).then_some(PictureSize { width, height })
    }
}
