//! ggml's own tensor record, read safely, and the context that owns such records.

use std::ptr::NonNull;

use sublet_llama_sys as sys;

use crate::{GridRope, Type};

/// A tensor's description.
#[repr(transparent)]
pub struct Node(pub(crate) sys::ggml_tensor);

/// The operations of ggml's that a kernel of ours may stand in for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// Attention with this scale, and with no mask, sinks, position bias or soft cap.
    OpenAttention(f32),
    /// A sum of two tensors.
    Add,
    /// A product of two tensors, value by value.
    Multiply,
    /// Each row less its mean, over its deviation, with this epsilon.
    LayerNorm(f32),
    /// GELU in the form with tanh.
    Gelu,
    /// A vision tower's rotation of whole heads, with no scaling.
    GridRope(GridRope),
    /// A copy into another layout or type.
    Copy,
    /// Anything else.
    Other,
}

impl Node {
    /// # Safety
    /// The tensor and its sources live for `'a`, and nothing changes them meanwhile.
    pub(crate) unsafe fn at<'a>(raw: *const sys::ggml_tensor) -> &'a Self {
        // SAFETY: by the caller's promise, and the representation is the same.
        unsafe { &*raw.cast() }
    }

    /// Its number format.
    pub fn kind(&self) -> Type {
        Type(self.0.type_)
    }

    /// Its lengths, the innermost first.
    pub fn shape(&self) -> [usize; 4] {
        self.0.ne.map(|length| length as usize)
    }

    /// The bytes between two neighbours along each dimension.
    pub fn strides(&self) -> [usize; 4] {
        self.0.nb
    }

    /// The number of its values.
    pub fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    /// The bytes from its first value to the end of its last.
    pub fn bytes(&self) -> usize {
        // SAFETY: it only reads the record.
        unsafe { sys::ggml_nbytes(&raw const self.0) }
    }

    /// Whether its values lie in order, with no gaps.
    pub fn is_contiguous(&self) -> bool {
        // SAFETY: it only reads the record.
        unsafe { sys::ggml_is_contiguous(&raw const self.0) }
    }

    /// Where its values lie, in its device's memory. Zero until it is allocated.
    pub fn address(&self) -> usize {
        self.0.data as usize
    }

    /// One of the tensors that it is computed from.
    pub fn source(&self, index: usize) -> &Self {
        let source = NonNull::new(self.0.src[index]).expect("the operation has this source");
        // SAFETY: sources live as long as the tensor.
        unsafe { Self::at(source.as_ptr()) }
    }

    /// What computes it.
    pub fn operation(&self) -> Operation {
        let sys::ggml_tensor { op, op_params, src, .. } = &self.0;
        let float = |index: usize| f32::from_bits(op_params[index].cast_unsigned());
        match *op {
            sys::GGML_OP_FLASH_ATTN_EXT if src[3].is_null() && src[4].is_null() && op_params[1..3] == [0, 0] => {
                Operation::OpenAttention(float(0))
            }
            sys::GGML_OP_ADD => Operation::Add,
            sys::GGML_OP_MUL => Operation::Multiply,
            sys::GGML_OP_NORM => Operation::LayerNorm(float(0)),
            sys::GGML_OP_UNARY if op_params[0].cast_unsigned() == sys::GGML_UNARY_OP_GELU => Operation::Gelu,
            sys::GGML_OP_ROPE => {
                let [_, pairs, mode, .., row_pairs, column_pairs, _, _, offset] = *op_params;
                let is_plain = src[2].is_null() && offset == 0 && [6, 7, 8].map(float) == [1.0, 0.0, 1.0];
                let is_whole = pairs == row_pairs + column_pairs && i64::from(2 * pairs) == self.0.ne[0];
                if mode == sys::LLAMA_ROPE_TYPE_VISION && is_plain && is_whole {
                    Operation::GridRope(GridRope { row_pairs: row_pairs as usize, base: float(5) })
                } else {
                    Operation::Other
                }
            }
            sys::GGML_OP_CPY => Operation::Copy,
            _ => Operation::Other,
        }
    }
}

/// Room for tensor records, whose values lie elsewhere.
pub(crate) struct Records(NonNull<sys::ggml_context>);

impl Records {
    pub(crate) fn new(tensors: usize, extra_bytes: usize) -> Self {
        // SAFETY: neither function has preconditions.
        let raw = unsafe {
            let mem_size = tensors * sys::ggml_tensor_overhead() + extra_bytes;
            sys::ggml_init(sys::ggml_init_params { mem_size, mem_buffer: std::ptr::null_mut(), no_alloc: true })
        };
        Self(NonNull::new(raw).expect("ggml aborts if it has no memory"))
    }

    pub(crate) fn as_ptr(&self) -> *mut sys::ggml_context {
        self.0.as_ptr()
    }

    /// A record with no values yet. No other thread may use the context meanwhile.
    pub(crate) fn tensor(&self, kind: Type, shape: &[usize]) -> *mut sys::ggml_tensor {
        // SAFETY: the context is alive, and the shape has four lengths.
        unsafe { sys::ggml_new_tensor(self.as_ptr(), kind.0, 4, lengths(shape).as_ptr()) }
    }
}

impl Drop for Records {
    fn drop(&mut self) {
        // SAFETY: whatever points into the context keeps its owner alive.
        unsafe { sys::ggml_free(self.as_ptr()) }
    }
}

/// A shape of up to four dimensions, as ggml takes it.
pub(crate) fn lengths(shape: &[usize]) -> [i64; 4] {
    assert!(shape.len() <= 4);
    std::array::from_fn(|index| shape.get(index).map_or(1, |&length| length as i64))
}
