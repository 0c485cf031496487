//! Palette TIFFs, which the `image` crate refuses. Relabelled as grey, they decode to their colour indices.

use image::{DynamicImage, RgbImage};

const PHOTOMETRIC_TAG: usize = 262;
const COLOUR_MAP_TAG: usize = 320;
const GREY: u8 = 1;
const PALETTE: usize = 3;
const ENTRY_BYTES: usize = 12;

/// A palette TIFF, taken apart.
pub(crate) struct PaletteTiff {
    /// The file, labelled as grey.
    pub(crate) as_grey: Vec<u8>,
    colours: Vec<[u8; 3]>,
}

impl PaletteTiff {
    /// `None` for any other file.
    pub(crate) fn of(file: &[u8]) -> Option<Self> {
        let big_endian = match file.get(..4)? {
            b"II*\0" => false,
            b"MM\0*" => true,
            _ => return None,
        };
        let number = |at: usize, length: usize| {
            let bytes = file.get(at..at + length)?.iter();
            let append = |number: usize, &byte: &u8| number << 8 | usize::from(byte);
            Some(if big_endian { bytes.fold(0, append) } else { bytes.rfold(0, append) })
        };
        // An entry of the directory is a tag, a type, a count, and the value or its place.
        let directory = number(4, 4)?;
        let entries = (0..number(directory, 2)?).map(|index| directory + 2 + index * ENTRY_BYTES);
        let entry = |tag| entries.clone().find(|&at| number(at, 2) == Some(tag));
        let label = entry(PHOTOMETRIC_TAG).map(|at| at + 8).filter(|&at| number(at, 2) == Some(PALETTE))?;
        // The map holds all reds, all greens and all blues, in 16 bits each.
        let map = entry(COLOUR_MAP_TAG)?;
        let (count, start) = (Some(number(map + 4, 4)? / 3).filter(|n| (2..=256).contains(n))?, number(map + 8, 4)?);
        let level = |channel, index| number(start + 2 * (channel * count + index), 2).map(|level| (level >> 8) as u8);
        let colours = (0..count).map(|i| Some([level(0, i)?, level(1, i)?, level(2, i)?])).collect::<Option<_>>()?;
        let mut as_grey = file.to_vec();
        as_grey[label + usize::from(big_endian)] = GREY;
        Some(Self { as_grey, colours })
    }

    /// The picture, from the grey one. Indices of fewer than eight bits were stretched to the range of a byte.
    pub(crate) fn paint(&self, grey: DynamicImage) -> RgbImage {
        let grey = grey.into_luma8();
        let last = self.colours.len() - 1;
        RgbImage::from_fn(grey.width(), grey.height(), |x, y| {
            self.colours[usize::from(grey[(x, y)][0]) * last / 255].into()
        })
    }
}
