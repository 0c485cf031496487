//! The formats that `formats.cu` describes, and their codebooks. ggml exports none, so they are read from blocks that hold
//! each code, with a scale of one.

use std::sync::{Arc, LazyLock};

use sublet_ggml::Type;

use crate::arguments::Codebook;
use crate::module::Module;

/// The kernels take so many weights of a row at a time.
pub(crate) const BLOCK: usize = 256;

const FORMATS: [Type; 14] = [
    Type::Q3_K,
    Type::Q4_K,
    Type::Q5_K,
    Type::Q6_K,
    Type::IQ2_XXS,
    Type::IQ2_XS,
    Type::IQ2_S,
    Type::IQ3_XXS,
    Type::IQ3_S,
    Type::IQ4_XS,
    Type::IQ4_NL,
    Type::MXFP4,
    Type::Q4_0,
    Type::Q8_0,
];

/// Scales as halves. Where the rest of a block is zero, IQ3_XXS takes a quarter of its scale, and IQ2 an eighth.
const ONE: [u8; 2] = [0, 0x3c];
const FOUR: [u8; 2] = [0, 0x44];
const EIGHT: [u8; 2] = [0, 0x48];
/// The byte of a block that has its first code's high bits, in IQ2_S and IQ3_S.
const HIGH_BITS: usize = 66;

/// As `formats.cu` has it.
pub(crate) fn name(kind: Type) -> String {
    kind.to_string().to_uppercase()
}

/// The kernels of `source` for one format, with further macros.
pub(crate) fn module(source: &'static str, kind: Type, defines: impl IntoIterator<Item = String>) -> Arc<Module> {
    let shorter = (!has_grid(kind)).then(|| "GRID_WORDS=1".into());
    Module::variant(source, shorter.into_iter().chain([format!("FORMAT={}", name(kind))]).chain(defines).collect())
}

pub(crate) fn has_grid(kind: Type) -> bool {
    codebook(kind).is_some_and(|book| book.grid != [0; _])
}

/// None for a format that has no kernel.
pub(crate) fn codebook(kind: Type) -> Option<&'static Codebook> {
    static BOOKS: LazyLock<[Codebook; FORMATS.len()]> = LazyLock::new(|| FORMATS.map(read));
    FORMATS.iter().position(|&known| known == kind).map(|index| &BOOKS[index])
}

/// That of a format which has kernels.
pub(crate) fn known_codebook(kind: Type) -> Codebook {
    *codebook(kind).expect("the format has a kernel")
}

/// The first weights of a block that has a scale and one code, whose high bits lie at `high`.
fn weights(kind: Type, scale: &[u8], code: usize, high: usize) -> [u8; 8] {
    let (mut block, mut values) = (vec![0; kind.bytes(kind.block())], vec![0.0; kind.block()]);
    block[..scale.len()].copy_from_slice(scale);
    (block[scale.len()], block[high]) = (code as u8, (code >> 8) as u8);
    kind.decode(&block, &mut values);
    std::array::from_fn(|index| (values[index] as i8).cast_unsigned())
}

fn read(kind: Type) -> Codebook {
    let mut book = Codebook { grid: [0; _], levels: [0; _] };
    let (grid, levels): (&mut [u8], &mut [u8]) =
        (bytemuck::cast_slice_mut(&mut book.grid), bytemuck::cast_slice_mut(&mut book.levels));
    let mut of_nibbles =
        |kind, scale| (0..).zip(&mut *levels).for_each(|(code, level)| *level = weights(kind, scale, code, 3)[0]);
    match kind {
        Type::IQ4_XS | Type::IQ4_NL => of_nibbles(Type::IQ4_NL, &ONE[..]),
        Type::MXFP4 => of_nibbles(kind, &[128]),
        Type::IQ3_XXS | Type::IQ3_S => {
            let (scale, codes) = if kind == Type::IQ3_S { (ONE, 512) } else { (FOUR, 256) };
            for (code, entry) in (0..codes).zip(grid.chunks_mut(4)) {
                entry.copy_from_slice(&weights(kind, &scale, code, HIGH_BITS)[..4]);
            }
        }
        Type::IQ2_XXS | Type::IQ2_XS | Type::IQ2_S => {
            let (codes, high) = match kind {
                Type::IQ2_XXS => (256, 3),
                Type::IQ2_XS => (512, 3),
                _ => (1024, HIGH_BITS),
            };
            let all: Vec<_> = (0..codes).map(|code| weights(kind, &EIGHT, code, high)).collect();
            let magnitudes = Vec::from_iter(std::collections::BTreeSet::from_iter(all.concat()));
            levels[..magnitudes.len()].copy_from_slice(&magnitudes);
            let pick = |weight: u8| magnitudes.partition_point(|&magnitude| magnitude < weight) as u16;
            for (weights, entry) in all.iter().zip(grid.chunks_mut(2)) {
                let picks = (0..8).map(|index| pick(weights[index]) << (index % 4 * 4 + index / 4 * 2));
                entry.copy_from_slice(&picks.sum::<u16>().to_le_bytes());
            }
        }
        _ => {}
    }
    book
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_codebooks_have_the_formats_levels_and_every_code_its_own_entry() {
        let levels = |kind| bytemuck::cast::<_, [i8; 16]>(read(kind).levels);
        assert!(levels(Type::IQ4_XS).is_sorted() && (levels(Type::IQ4_XS)[0], levels(Type::IQ4_XS)[15]) == (-127, 113));
        assert_eq!(levels(Type::MXFP4)[..10], [0, 1, 2, 3, 4, 6, 8, 12, 0, -1]);
        for (kind, codes) in [(Type::IQ2_XXS, 256), (Type::IQ2_XS, 512), (Type::IQ2_S, 1024)] {
            let entries: [u16; 1024] = bytemuck::cast(read(kind).grid);
            assert_eq!(
                (BTreeSet::from_iter(&entries[..codes]).len(), &levels(kind)[..4]),
                (codes, &[8, 25, 43, 0][..])
            );
            // The second code has the greatest magnitude first, and the least in the other places.
            assert_eq!(entries[..2], [0, 2]);
        }
        for (kind, codes, first) in [(Type::IQ3_XXS, 256, 0x0404_0404), (Type::IQ3_S, 512, 0x0101_0101)] {
            let grid = read(kind).grid;
            assert_eq!((BTreeSet::from_iter(&grid[..codes]).len(), grid[0]), (codes, first));
        }
    }
}
