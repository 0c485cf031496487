//! Brings a picture to a size that mtmd scales as the model expects, and that the arena has room for.

use image::{RgbImage, imageops};
use sublet_domain::{Error, TokenCount};
use sublet_llama::{PictureSize, Preprocessor};

use crate::inputs::refusal;

/// Of the long side to the short. Encoders take pictures of 224 pixels a side or more, where this leaves one row.
const LONGEST_RATIO: u32 = 200;

pub(crate) fn fit(pixels: RgbImage, preprocessor: &Preprocessor, largest_piece: TokenCount) -> Result<RgbImage, Error> {
    let size = bounded(size_of_picture(&pixels), preprocessor, largest_piece)?;
    let pixels =
        if size == size_of_picture(&pixels) { pixels } else { imageops::thumbnail(&pixels, size.width, size.height) };
    Ok(match preprocessor.corrected_size(size, largest_piece) {
        // This is the filter that Pillow calls bicubic.
        Some(size) => imageops::resize(&pixels, size.width, size.height, imageops::FilterType::CatmullRom),
        None => pixels,
    })
}

/// mtmd has two ways to go wrong on a strip. It scales it to no thickness at all, or it keeps it one token thick,
/// which can take it past `largest_piece`.
pub(crate) fn bounded(
    size: PictureSize,
    preprocessor: &Preprocessor,
    largest_piece: TokenCount,
) -> Result<PictureSize, Error> {
    let thickened = |width: u32, height: u32| {
        let thinnest = width.max(height).div_ceil(LONGEST_RATIO);
        PictureSize { width: width.max(thinnest), height: height.max(thinnest) }
    };
    let mut size = thickened(size.width, size.height);
    while preprocessor.largest_piece(size).map_err(refusal)? > largest_piece {
        if size.width.max(size.height) == 1 {
            return Err(Error::Invalid(format!("the picture cannot be scaled to {largest_piece} tokens")));
        }
        let shrink = |side: u32| (side * 15 / 16).max(1);
        size = thickened(shrink(size.width), shrink(size.height));
    }
    Ok(size)
}

pub(crate) fn size_of_picture(pixels: &RgbImage) -> PictureSize {
    PictureSize { width: pixels.width(), height: pixels.height() }
}
