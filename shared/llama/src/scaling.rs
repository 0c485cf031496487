//! Where mtmd scales a picture otherwise than the model's own processor in Transformers, and what is done about it.

use std::ffi::CStr;

use sublet_llama_sys as sys;

use crate::PictureSize;

/// Qwen's processor stretches a picture to whole tokens, and rounds a side that ends in half a token to an even count.
const QWEN: [&CStr; 3] = [c"qwen2vl_merger", c"qwen2.5vl_merger", c"qwen3vl_merger"];
/// Gemma 4's stretches it too.
const GEMMA: [&CStr; 2] = [c"gemma4v", c"gemma4uv"];

/// The sizes that Qwen's processor scales to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EvenRounding {
    step: u32,
    least_pixels: u32,
    most_pixels: u32,
}

/// Stops mtmd from adding black bars that the model was not trained with. Gives the rounding that mtmd lacks, if any.
///
/// # Safety
/// `context` is live, has a vision encoder, and is used by no other thread.
pub(crate) unsafe fn follow_reference(context: *const sys::mtmd_context) -> Option<EvenRounding> {
    // SAFETY: by the caller's promise; the name is a C string that is never freed.
    unsafe {
        let sys::sublet_scaling { projector, step, least_pixels, most_pixels } = sys::sublet_scaling_of(context);
        let projector = CStr::from_ptr(projector);
        if QWEN.contains(&projector) || GEMMA.contains(&projector) {
            sys::sublet_scaling_stretch(context);
        }
        (QWEN.contains(&projector) && step > 0).then_some(EvenRounding { step, least_pixels, most_pixels })
    }
}

impl EvenRounding {
    /// The size that a picture should get, if mtmd, which rounds halves up, might give it another.
    pub(crate) fn correction(self, size: PictureSize) -> Option<PictureSize> {
        let (step, sides) = (f64::from(self.step), [size.width, size.height].map(f64::from));
        let rounded = |round: fn(f64) -> f64| sides.map(|side| round(side / step).max(1.0) * step);
        let mut even = rounded(f64::round_ties_even);
        // Above the limit, both work from the sides as they were.
        if even == rounded(f64::round) || even[0] * even[1] > f64::from(self.most_pixels) {
            return None;
        }
        if even[0] * even[1] < f64::from(self.least_pixels) {
            let growth = (f64::from(self.least_pixels) / (sides[0] * sides[1])).sqrt();
            even = sides.map(|side| (side * growth / step).ceil() * step);
        }
        let fits = even[0] * even[1] <= f64::from(self.most_pixels);
        fits.then_some(PictureSize { width: even[0] as u32, height: even[1] as u32 })
    }
}
