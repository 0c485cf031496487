//! Rotary positions, and their scaling for longer contexts, with llama.cpp's meanings.

use sublet_llama_sys as sys;

/// Interleaved M-RoPE: each rotated pair takes its angle from the position in time, height or width.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// How many of a head's values are rotated.
    pub dimensions: usize,
    /// How many pairs follow each kind of position.
    pub sections: [i32; 4],
    /// The base of the frequencies.
    pub base: f32,
    /// What the frequencies are multiplied by.
    pub scale: f32,
    /// How far YaRN exempts the high frequencies from that: zero for linear scaling, and one for YaRN.
    pub extrapolation: f32,
    /// What the rotated values are multiplied by, beside YaRN's own factor.
    pub attention_factor: f32,
    /// The context before scaling.
    pub original_context: u32,
    /// A pair that turns more often than the first of these in that context is exempt, and below the second it is not.
    pub betas: [f32; 2],
}

impl Rope {
    /// The scaling as a kernel applies it: the scale, the extrapolation, the last pair that is wholly exempt, how much
    /// less each further pair is, and the whole factor of the rotated values.
    pub fn scaling(&self) -> [f32; 5] {
        let (dimensions, context, [fast, slow]) = (self.dimensions as i32, self.original_context as i32, self.betas);
        let mut ramp = [0.0; 2];
        // SAFETY: it only computes, and writes two floats.
        unsafe { sys::ggml_rope_yarn_corr_dims(dimensions, context, self.base, fast, slow, ramp.as_mut_ptr()) };
        let magnitude = if self.extrapolation == 0.0 { 1.0 } else { 1.0 - 0.1 * self.scale.ln() };
        let slope = (ramp[1] - ramp[0]).max(0.001).recip();
        [self.scale, self.extrapolation, ramp[0], slope, magnitude * self.attention_factor]
    }
}

/// A vision tower's RoPE: each pair of a head takes its angle from a patch's row or from its column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GridRope {
    /// So many pairs follow the row, and the rest the column.
    pub row_pairs: usize,
    /// The base of the frequencies, which start anew for the column.
    pub base: f32,
}

/// How positions are scaled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeScaling {
    /// Not at all.
    None,
    /// All frequencies alike.
    Linear,
    /// The low frequencies.
    Yarn,
}

/// What is to differ from the model's file. The fields are those of [`Rope`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct RopeSettings {
    pub scaling: Option<RopeScaling>,
    pub base: Option<f32>,
    pub scale: Option<f32>,
    pub extrapolation: Option<f32>,
    pub attention_factor: Option<f32>,
    pub original_context: Option<u32>,
    pub betas: [Option<f32>; 2],
}
