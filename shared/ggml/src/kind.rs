//! ggml's number formats.

use std::ffi::CStr;
use std::fmt;

use sublet_llama_sys as sys;

/// A number format that ggml knows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Type(pub(crate) sys::ggml_type);

#[allow(missing_docs)]
impl Type {
    pub const F32: Self = Self(sys::GGML_TYPE_F32);
    pub const F16: Self = Self(sys::GGML_TYPE_F16);
    pub const BF16: Self = Self(sys::GGML_TYPE_BF16);
    pub const I8: Self = Self(sys::GGML_TYPE_I8);
    pub const I32: Self = Self(sys::GGML_TYPE_I32);
    pub const Q4_0: Self = Self(sys::GGML_TYPE_Q4_0);
    pub const Q8_0: Self = Self(sys::GGML_TYPE_Q8_0);
    pub const Q3_K: Self = Self(sys::GGML_TYPE_Q3_K);
    pub const Q4_K: Self = Self(sys::GGML_TYPE_Q4_K);
    pub const Q5_K: Self = Self(sys::GGML_TYPE_Q5_K);
    pub const Q6_K: Self = Self(sys::GGML_TYPE_Q6_K);
    pub const IQ2_XXS: Self = Self(sys::GGML_TYPE_IQ2_XXS);
    pub const IQ2_XS: Self = Self(sys::GGML_TYPE_IQ2_XS);
    pub const IQ2_S: Self = Self(sys::GGML_TYPE_IQ2_S);
    pub const IQ3_S: Self = Self(sys::GGML_TYPE_IQ3_S);
    pub const IQ3_XXS: Self = Self(sys::GGML_TYPE_IQ3_XXS);
    pub const IQ4_NL: Self = Self(sys::GGML_TYPE_IQ4_NL);
    pub const IQ4_XS: Self = Self(sys::GGML_TYPE_IQ4_XS);
    pub const MXFP4: Self = Self(sys::GGML_TYPE_MXFP4);
    pub const NVFP4: Self = Self(sys::GGML_TYPE_NVFP4);
}

impl Type {
    /// The one with this number, if ggml has or still has it.
    pub(crate) fn numbered(number: u32) -> Option<Self> {
        Some(Self(number)).filter(|kind| number < sys::GGML_TYPE_COUNT && kind.block() > 0)
    }

    fn traits(self) -> &'static sys::ggml_type_traits {
        // SAFETY: the type is one of ggml's, whose table is static.
        unsafe { &*sys::ggml_get_type_traits(self.0) }
    }

    /// ggml's number for it.
    pub fn number(self) -> i32 {
        self.0 as i32
    }

    /// How many values share a block.
    pub fn block(self) -> usize {
        self.traits().blck_size as usize
    }

    /// The size of `values` values, which fill whole blocks.
    pub fn bytes(self, values: usize) -> usize {
        values / self.block() * self.traits().type_size
    }

    /// Whether its values come in blocks with a scale.
    pub fn is_quantized(self) -> bool {
        self.traits().is_quantized
    }

    /// Whether it holds real numbers, which [`Self::decode`] can read.
    pub fn is_real(self) -> bool {
        self == Self::F32 || self.traits().to_float.is_some()
    }

    /// Reads `bytes` as the values that they stand for.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert!(values.len().is_multiple_of(self.block()) && bytes.len() == self.bytes(values.len()));
        match self.traits().to_float {
            // SAFETY: both hold as many whole blocks.
            Some(decode) => unsafe { decode(bytes.as_ptr().cast(), values.as_mut_ptr(), values.len() as i64) },
            None => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
        }
    }

    /// Rounds one row of values to this format.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        assert!(values.len().is_multiple_of(self.block()));
        let (mut bytes, importance) = (vec![0_u8; self.bytes(values.len())], vec![1.0; values.len()]);
        let (to, length) = (bytes.as_mut_ptr().cast(), values.len() as i64);
        // SAFETY: all three arrays hold one row.
        unsafe { sys::ggml_quantize_chunk(self.0, values.as_ptr(), to, 0, 1, length, importance.as_ptr()) };
        bytes
    }
}

impl fmt::Display for Type {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: the name is a terminated literal.
        formatter.write_str(&unsafe { CStr::from_ptr(self.traits().type_name) }.to_string_lossy())
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
