//! The steps in AVX2, and with the byte products that later CPUs have. A lane has a row, so that a block's sum needs no
//! adding across lanes. All sets give the same bits.

use std::arch::x86_64::*;
use std::array::from_fn;

use bytemuck::{cast, pod_read_unaligned};

use super::{BLOCK, BLOCK_BYTES, Input, PANEL_ROWS, Panel, Put, Steps};

/// The tokens whose sums fit in registers.
const TOKENS: usize = 4;

pub(super) fn usable_steps() -> Vec<Steps> {
    let has_avx2 =
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
    let has_avx512 = is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512vl");
    let all = [
        (has_avx512, Steps { round, pack: pack::<true>, multiply: in_avx512_vnni }),
        (is_x86_feature_detected!("avxvnni"), Steps { round, pack: pack::<true>, multiply: in_avx_vnni }),
        (true, Steps { round, pack: pack::<false>, multiply: in_avx2 }),
    ];
    all.into_iter().filter_map(|(is_usable, steps)| (has_avx2 && is_usable).then_some(steps)).collect()
}

#[target_feature(enable = "avx2,f16c")]
fn round(values: &[f32], inputs: &mut [Input]) {
    for (values, input) in values.as_chunks::<BLOCK>().0.iter().zip(inputs) {
        // Without their signs, floats are ordered as their bits are.
        let most = f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())));
        let factor = _mm256_set1_ps(if most == 0.0 { 0.0 } else { 127.0 / most });
        let words = cast::<_, [__m256; 4]>(*values).map(|eight| _mm256_cvtps_epi32(_mm256_mul_ps(eight, factor)));
        let levels = cast::<_, [i32; BLOCK]>(words).map(|level| level as i8);
        let scale = _mm_cvtph_ps(_mm_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm_set_ss(most / 127.0)));
        let correction = -128 * levels.iter().map(|&level| i32::from(level)).sum::<i32>();
        *input = Input { levels: cast(levels), scale: _mm_cvtss_f32(scale), correction };
    }
}

#[target_feature(enable = "avx2,f16c")]
fn pack<const UNSIGNED: bool>(rows: &[u8], panels: &mut [Panel]) {
    let (blocks, flip) = (panels.len(), _mm256_set1_epi8(if UNSIGNED { i8::MIN } else { 0 }));
    let each: [_; PANEL_ROWS] = from_fn(|row| &rows.as_chunks::<BLOCK_BYTES>().0[row * blocks..][..blocks]);
    for (block, panel) in panels.iter_mut().enumerate() {
        // The CPU does not foresee eight short streams, so the next panel's rows are asked for in order.
        let ahead = rows.as_ptr_range().end.wrapping_add(block * PANEL_ROWS * BLOCK_BYTES);
        for line in 0..(PANEL_ROWS * BLOCK_BYTES).div_ceil(64) {
            _mm_prefetch::<_MM_HINT_T1>(ahead.wrapping_add(64 * line).cast());
        }
        let scales: [_; PANEL_ROWS] = from_fn(|row| pod_read_unaligned::<u16>(&each[row][block][..2]));
        panel.scales = cast(_mm256_cvtph_ps(cast(scales)));
        for (half, levels) in panel.levels.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let sixteen = |row: usize| pod_read_unaligned(&each[row][block][2 + 16 * half..][..16]);
            let both = |row| _mm256_xor_si256(_mm256_set_m128i(sixteen(row + 4), sixteen(row)), flip);
            let (a, b, c, d) = (both(0), both(1), both(2), both(3));
            let (low, high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let (other_low, other_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            *levels = cast([
                _mm256_unpacklo_epi64(low, other_low),
                _mm256_unpackhi_epi64(low, other_low),
                _mm256_unpacklo_epi64(high, other_high),
                _mm256_unpackhi_epi64(high, other_high),
            ]);
        }
    }
}

/// `$add` adds each lane's four products of weights and inputs to a sum, which begins at `$start`.
macro_rules! multiply {
    ($name:ident, $features:literal, |$input:pat_param| $start:expr, |$sum:ident, $weights:ident, $inputs:ident| $add:expr) => {
        #[target_feature(enable = $features)]
        fn $name(panels: &[Panel], inputs: &[Input], blocks: usize, put: Put<'_>) {
            #[target_feature(enable = $features)]
            fn tile<const N: usize>(panels: &[Panel], inputs: &[Input]) -> [__m256; TOKENS] {
                let tokens: [_; N] = from_fn(|token| &inputs[token * panels.len()..][..panels.len()]);
                let mut results = [_mm256_setzero_ps(); TOKENS];
                for (block, panel) in panels.iter().enumerate() {
                    for (result, token) in results.iter_mut().zip(tokens) {
                        let (input, $input) = (&token[block], &token[block]);
                        let mut $sum = _mm256_set1_epi32($start);
                        for four in 0..BLOCK / 4 {
                            let ($weights, $inputs) = (cast(panel.levels[four]), _mm256_set1_epi32(input.levels[four]));
                            $sum = $add;
                        }
                        let scales = _mm256_mul_ps(cast(panel.scales), _mm256_set1_ps(input.scale));
                        *result = _mm256_fmadd_ps(_mm256_cvtepi32_ps($sum), scales, *result);
                    }
                }
                results
            }

            for (group, inputs) in inputs.chunks(TOKENS * blocks).enumerate() {
                let tokens = inputs.len() / blocks;
                for (index, panels) in panels.chunks(blocks).enumerate() {
                    let results = match tokens {
                        1 => tile::<1>(panels, inputs),
                        2 => tile::<2>(panels, inputs),
                        3 => tile::<3>(panels, inputs),
                        _ => tile::<TOKENS>(panels, inputs),
                    };
                    (0..tokens).for_each(|token| put(group * TOKENS + token, index, cast(results[token])));
                }
            }
        }
    };
}

multiply!(in_avx512_vnni, "avx512vnni,avx512vl", |input| input.correction, |sum, weights, inputs| {
    _mm256_dpbusd_epi32(sum, weights, inputs)
});
multiply!(in_avx_vnni, "avxvnni,fma", |input| input.correction, |sum, weights, inputs| {
    _mm256_dpbusd_avx_epi32(sum, weights, inputs)
});
// With 128 added to the weights, a pair of products would not fit in 16 bits. So their signs go to the inputs.
multiply!(in_avx2, "avx2,fma", |_| 0, |sum, weights, inputs| {
    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
    _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
});
