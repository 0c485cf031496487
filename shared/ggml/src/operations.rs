//! ggml's operations, as methods of [`Tensor`]. Dimensions count from the innermost.

use std::ops::{Add, Div, Mul, Sub};

use sublet_llama_sys as sys;

use crate::node::lengths;
use crate::{GridRope, Rope, Tensor, Type};

/// Calls a function of ggml's that makes a node from the tensor and further arguments.
macro_rules! node {
    ($function:ident($tensor:expr $(, $argument:expr)*)) => {{
        let graph = $tensor.graph;
        // SAFETY: the graph keeps every tensor that is passed alive, and ggml checks their shapes.
        graph.wrap(unsafe { sys::$function(graph.records.as_ptr(), $tensor.raw $(, $argument)*) })
    }};
}

impl Add for Tensor<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        node!(ggml_add(self, other.raw))
    }
}

impl Sub for Tensor<'_> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        node!(ggml_sub(self, other.raw))
    }
}

impl Mul for Tensor<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        node!(ggml_mul(self, other.raw))
    }
}

impl Div for Tensor<'_> {
    type Output = Self;

    fn div(self, other: Self) -> Self {
        node!(ggml_div(self, other.raw))
    }
}

/// Layout.
impl Tensor<'_> {
    /// The same values in another shape. They are copied if they are not contiguous.
    pub fn reshape(self, shape: &[usize]) -> Self {
        let [a, b, c, d] = lengths(shape);
        if self.is_contiguous() {
            node!(ggml_reshape_4d(self, a, b, c, d))
        } else {
            node!(ggml_cont_4d(self, a, b, c, d))
        }
    }

    /// The same values in order, with no gaps.
    pub fn contiguous(self) -> Self {
        if self.is_contiguous() { self } else { node!(ggml_cont(self)) }
    }

    /// A view with two dimensions exchanged.
    pub fn swap(self, first: usize, second: usize) -> Self {
        let mut axes = [0, 1, 2, 3];
        axes.swap(first, second);
        node!(ggml_permute(self, axes[0], axes[1], axes[2], axes[3]))
    }

    /// A copy in another number format.
    pub fn cast(self, kind: Type) -> Self {
        node!(ggml_cast(self, kind.0))
    }

    /// It, and then `other`, along a dimension.
    pub fn concat(self, other: Self, dimension: i32) -> Self {
        node!(ggml_concat(self, other.raw, dimension))
    }

    /// Repeated until it has this shape.
    pub fn repeat(self, shape: &[usize]) -> Self {
        let [a, b, c, d] = lengths(shape);
        node!(ggml_repeat_4d(self, a, b, c, d))
    }

    /// With `count` zeros after each row.
    pub fn pad(self, count: usize) -> Self {
        if count == 0 { self } else { node!(ggml_pad(self, count as i32, 0, 0, 0)) }
    }

    /// The rows that `indices` names, as floats unless they are integers.
    pub fn rows(self, indices: Self) -> Self {
        node!(ggml_get_rows(self, indices.raw))
    }

    /// Overwrites the rows that `indices` names, in its own format.
    pub fn set_rows(self, indices: Self, rows: Self) -> Self {
        // ggml checks the extent as if rows could not overlap, so it is shown only the first.
        let (first, count) = (self.view(&self.shape()[..1], &[], 0), self.0.ne[1]);
        let result = node!(ggml_set_rows(first, rows.raw, indices.raw));
        for tensor in [first.raw, result.raw] {
            // SAFETY: both records are fresh, and take on the extent of `self`.
            unsafe { ((*tensor).ne[1], (*tensor).nb) = (count, self.0.nb) };
        }
        result
    }
}

/// Arithmetic.
impl Tensor<'_> {
    /// The product of each of its rows with each row of `input`.
    pub fn matmul(self, input: Self) -> Self {
        node!(ggml_mul_mat(self, input.raw))
    }

    /// The same for a stack of matrices, of which `chosen` names some for each token.
    pub fn expert_matmul(self, input: Self, chosen: Self) -> Self {
        node!(ggml_mul_mat_id(self, input.raw, chosen.raw))
    }

    /// Has this product, or this attention, sum in 32 bits.
    pub fn precise(self) -> Self {
        // SAFETY: the record is alive, and ggml ignores other operations.
        unsafe { sys::ggml_prec_set_acc(self.raw, sys::GGML_PREC_F32) };
        self
    }

    /// The Hadamard transform of each run of values as long as a row of `matrix`, which is that transform's.
    pub fn hadamard(self, matrix: Self) -> Self {
        let size = matrix.shape()[0];
        let product = matrix.matmul(self.reshape(&[size, self.elements() / size]));
        // SAFETY: the record is alive, and is a product.
        unsafe { sys::ggml_mul_mat_set_hint(product.raw, sys::GGML_HINT_SRC0_IS_HADAMARD) };
        product.reshape(&self.shape())
    }

    /// Times `factor`.
    pub fn scale(self, factor: f32) -> Self {
        node!(ggml_scale(self, factor))
    }

    /// No less than `floor`.
    pub fn at_least(self, floor: f32) -> Self {
        node!(ggml_clamp(self, floor, f32::INFINITY))
    }

    /// Each row over the root of its mean square.
    pub fn rms_norm(self, epsilon: f32) -> Self {
        node!(ggml_rms_norm(self, epsilon))
    }

    /// Each row less its mean, over its deviation.
    pub fn layer_norm(self, epsilon: f32) -> Self {
        node!(ggml_norm(self, epsilon))
    }

    /// GELU in the form with tanh.
    pub fn gelu(self) -> Self {
        node!(ggml_gelu(self))
    }

    /// Zero in place of what is negative.
    pub fn relu(self) -> Self {
        node!(ggml_relu(self))
    }

    /// Its magnitude.
    pub fn abs(self) -> Self {
        node!(ggml_abs(self))
    }

    /// -1, 0 or 1.
    pub fn sign(self) -> Self {
        node!(ggml_sgn(self))
    }

    /// `e` to its power.
    pub fn exp(self) -> Self {
        node!(ggml_exp(self))
    }

    /// Its square root.
    pub fn sqrt(self) -> Self {
        node!(ggml_sqrt(self))
    }

    /// The logistic function.
    pub fn sigmoid(self) -> Self {
        node!(ggml_sigmoid(self))
    }

    /// `x * sigmoid(x)`.
    pub fn silu(self) -> Self {
        node!(ggml_silu(self))
    }

    /// `ln(1 + exp(x))`.
    pub fn softplus(self) -> Self {
        node!(ggml_softplus(self))
    }

    /// `silu(self) * up`.
    pub fn swiglu(self, up: Self) -> Self {
        node!(ggml_swiglu_split(self, up.raw))
    }

    /// The softmax of each row.
    pub fn softmax(self) -> Self {
        node!(ggml_soft_max(self))
    }

    /// The softmax of each row, after scaling it and adding `mask`.
    pub fn masked_softmax(self, mask: Self, scale: f32) -> Self {
        node!(ggml_soft_max_ext(self, mask.raw, scale, 0.0))
    }

    /// The sum of each row.
    pub fn sum_rows(self) -> Self {
        node!(ggml_sum_rows(self))
    }

    /// The maximum of each run of `size` values.
    pub fn block_maxima(self, size: usize) -> Self {
        node!(ggml_pool_1d(self, sys::GGML_OP_POOL_MAX, size as i32, size as i32, 0))
    }

    /// The index of each row's greatest value. On a GPU it is negative if the row has only NaNs.
    pub fn argmax(self) -> Self {
        node!(ggml_argmax(self))
    }

    /// The indices of each row's values, from the greatest down.
    pub fn ranking(self) -> Self {
        node!(ggml_argsort(self, sys::GGML_SORT_ORDER_DESC))
    }

    /// The first `count` of those.
    pub fn top(self, count: usize) -> Self {
        node!(ggml_argsort_top_k(self, count as i32))
    }

    /// The same in no order, which is quicker for long rows.
    pub fn top_unordered(self, count: usize) -> Self {
        node!(ggml_top_k(self, count as i32))
    }
}

/// Residual streams, of `[width, streams, tokens]`.
impl Tensor<'_> {
    /// The mean over the streams, each value weighted by the sigmoid of its gate.
    pub fn gated_mean(self, gates: Self) -> Self {
        node!(ggml_dsv4_hc_pre_gated(self, gates.raw, (self.shape()[1] as f32).recip()))
    }

    /// Each stream plus its share of `update`, for `[width, tokens]` and `[streams, tokens]`.
    pub fn add_shares(self, update: Self, shares: Self) -> Self {
        node!(ggml_dsv4_hc_post(update, self.raw, shares.raw, std::ptr::null_mut()))
    }
}

/// Mixing tokens.
impl Tensor<'_> {
    /// Rotates heads of `[size, heads, tokens]` by `positions` of `[4 * tokens]`.
    pub fn rope(self, positions: Self, rope: Rope) -> Self {
        let (mut sections, dimensions) = (rope.sections, rope.dimensions as i32);
        let (sections, mode, none) = (sections.as_mut_ptr(), sys::LLAMA_ROPE_TYPE_IMROPE, std::ptr::null_mut());
        node!(ggml_rope_multi(
            self,
            positions.raw,
            none,
            dimensions,
            sections,
            mode,
            rope.original_context as i32,
            rope.base,
            rope.scale,
            rope.extrapolation,
            rope.attention_factor,
            rope.betas[0],
            rope.betas[1]
        ))
    }

    /// The same as a vision tower does it. `positions` starts with each token's row, and then its column.
    pub fn grid_rope(self, positions: Self, rope: GridRope) -> Self {
        let (pairs, row_pairs) = (self.shape()[0] as i32 / 2, rope.row_pairs as i32);
        let mut sections = [row_pairs, pairs - row_pairs, row_pairs, pairs - row_pairs];
        let (sections, mode, none) = (sections.as_mut_ptr(), sys::LLAMA_ROPE_TYPE_VISION, std::ptr::null_mut());
        node!(ggml_rope_multi(
            self,
            positions.raw,
            none,
            pairs,
            sections,
            mode,
            32768,
            rope.base,
            1.0,
            0.0,
            1.0,
            32.0,
            1.0
        ))
    }

    /// Attention of queries `[size, tokens, heads]` to `[size, cells, kv heads]`, as `[size, heads, tokens]`.
    pub fn flash_attention(self, keys: Self, values: Self, mask: Option<Self>, scale: f32) -> Self {
        let mask = mask.map_or(std::ptr::null_mut(), |mask| mask.raw);
        node!(ggml_flash_attn_ext(self, keys.raw, values.raw, mask, scale, 0.0, 0.0)).precise()
    }

    /// The convolution of each channel of `[tokens, channels, sequences]` with its `taps`.
    pub fn convolve(self, taps: Self) -> Self {
        node!(ggml_ssm_conv(self, taps.raw))
    }

    /// The gated delta rule, for these queries. Its result is the outputs, and then the last `snapshots` states from the
    /// latest back.
    pub fn delta_rule(self, [keys, values, log_decay, beta]: [Self; 4], state: Self, snapshots: usize) -> Self {
        node!(ggml_gated_delta_net(self, keys.raw, values.raw, log_decay.raw, beta.raw, state.raw, snapshots as i64))
    }
}
