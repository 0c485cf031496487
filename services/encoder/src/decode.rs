//! From a file's bytes to the upright RGB picture that a viewer would show.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, RgbImage};
use sublet_domain::Error;

use crate::tiff_palette::PaletteTiff;

pub(crate) const FORMATS: &str = "PNG, JPEG, WebP, GIF, BMP or TIFF";
/// JPEG's own limit. mtmd counts a scaled picture's pixels in 32 bits, which a longer strip would overflow.
const LONGEST_SIDE: u32 = 65_535;
/// The widest pixel: four 32-bit channels.
const PIXEL_BYTES: u64 = 16;

/// Decodes `file`, or its first frame, unless its header promises more than `max_pixels`.
pub(crate) fn decode(file: &[u8], max_pixels: u64) -> Result<RgbImage, Error> {
    let format = format_of(file)?;
    let palette = PaletteTiff::of(file);
    let file = palette.as_ref().map_or(file, |palette| &palette.as_grey);
    let broken = |error: ImageError| {
        let name = format!("{format:?}").to_uppercase();
        let cause = error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        Error::Invalid(format!("cannot read the {name} picture: {cause}"))
    };
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    let mut limits = image::Limits::no_limits();
    limits.max_alloc = Some(max_pixels.saturating_mul(PIXEL_BYTES));
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(broken)?;
    check_size(decoder.dimensions(), max_pixels)?;
    if format == ImageFormat::Jpeg && !is_whole_jpeg(file) {
        return Err(Error::Invalid("cannot read the JPEG picture: the file is cut short".into()));
    }
    // Viewers show a picture with damaged metadata as it is stored.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let stored = DynamicImage::from_decoder(decoder).map_err(broken)?;
    let mut picture = DynamicImage::from(match &palette {
        Some(palette) => palette.paint(stored),
        None => over_white(stored),
    });
    picture.apply_orientation(orientation);
    Ok(picture.into_rgb8())
}

fn format_of(file: &[u8]) -> Result<ImageFormat, Error> {
    let refuse = |what: &str| Err(Error::Invalid(format!("the picture is {what}; send {FORMATS}")));
    match (image::guess_format(file), file.get(4..12)) {
        _ if file.is_empty() => refuse("empty"),
        (Ok(format), _) if format.reading_enabled() => Ok(format),
        (_, Some(b"ftypavif" | b"ftypavis")) => refuse("in AVIF format, which is not supported"),
        (_, Some(b"ftypheic" | b"ftypheix" | b"ftyphevc" | b"ftyphevx" | b"ftypmif1" | b"ftypmsf1")) => {
            refuse("in HEIC format, which is not supported")
        }
        (Ok(format), _) => {
            refuse(&format!("in {} format, which is not supported", format!("{format:?}").to_uppercase()))
        }
        (Err(_), _) => refuse("in no known format"),
    }
}

fn check_size((width, height): (u32, u32), max_pixels: u64) -> Result<(), Error> {
    let refuse = |why: String| Err(Error::Invalid(format!("the picture has {width}x{height} pixels, {why}")));
    match u64::from(width) * u64::from(height) {
        0 => refuse("which is none".into()),
        pixels if pixels > max_pixels => refuse(format!("and the limit is {max_pixels} in all")),
        _ if width.max(height) > LONGEST_SIDE => refuse(format!("and the limit is {LONGEST_SIDE} a side")),
        _ => Ok(()),
    }
}

/// The JPEG decoder fills in what is missing with grey. Segments are skipped by their lengths up to the first scan,
/// because the thumbnail in one of them has an end marker of its own.
fn is_whole_jpeg(file: &[u8]) -> bool {
    const START_OF_IMAGE: u8 = 0xd8;
    const END_OF_IMAGE: u8 = 0xd9;
    const START_OF_SCAN: u8 = 0xda;
    let mut rest = file;
    loop {
        rest = match rest {
            [0xff, START_OF_SCAN, scans @ ..] => {
                return scans.windows(2).rev().any(|pair| pair == [0xff, END_OF_IMAGE]);
            }
            [0xff, 0xc0..START_OF_IMAGE | 0xdb..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, after @ ..] => after,
            [] => return false,
        };
    }
}

/// Dropping the alpha channel instead would show whatever colours hide under transparent pixels.
fn over_white(picture: DynamicImage) -> RgbImage {
    if !picture.color().has_alpha() {
        return picture.into_rgb8();
    }
    let picture = picture.into_rgba8();
    let mut flat = RgbImage::new(picture.width(), picture.height());
    for (shown, pixel) in flat.pixels_mut().zip(picture.pixels()) {
        let [red, green, blue, alpha] = pixel.0.map(u32::from);
        shown.0 = [red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
    flat
}

#[cfg(test)]
mod tests {
    use image::{Rgba, RgbaImage};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LIMIT: u64 = 1 << 20;
    const ALL: [ImageFormat; 6] =
        [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif, ImageFormat::Bmp, ImageFormat::Tiff];

    fn saved(picture: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
        let mut file = Cursor::new(Vec::new());
        picture.into().write_to(&mut file, format).unwrap();
        file.into_inner()
    }

    fn gradient(format: ImageFormat) -> Vec<u8> {
        saved(RgbImage::from_fn(24, 16, |x, y| [x as u8 * 10, y as u8 * 15, 90].into()), format)
    }

    #[test]
    fn transparency_shows_white() {
        for (alpha, shown) in [(0, [255, 255, 255]), (128, [127, 177, 255]), (255, [0, 100, 255])] {
            let file = saved(RgbaImage::from_pixel(1, 1, Rgba([0, 100, 255, alpha])), ImageFormat::Png);
            assert_eq!(decode(&file, LIMIT).unwrap().into_raw(), shown);
        }
    }

    #[test]
    fn the_pixel_limit_is_exact_in_every_format() {
        for format in ALL {
            assert_eq!(decode(&gradient(format), 24 * 16).unwrap().dimensions(), (24, 16), "{format:?}");
            let refusal = decode(&gradient(format), 24 * 16 - 1).unwrap_err().to_string();
            assert_eq!(refusal, "the picture has 24x16 pixels, and the limit is 383 in all");
        }
    }

    #[test]
    fn a_file_cut_in_its_pixels_is_refused_in_every_format() {
        for format in ALL {
            let noise = RgbImage::from_fn(64, 64, |x, y| [(x * y * 37) as u8, (x * 91) as u8, (y * 53) as u8].into());
            let file = saved(noise, format);
            assert!(matches!(decode(&file[..file.len() * 3 / 4], LIMIT), Err(Error::Invalid(_))), "{format:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_damaged_file_is_refused_or_read_within_the_limit(
            format in prop::sample::select(&ALL),
            damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..6),
        ) {
            let mut file = gradient(format);
            for (place, byte) in damage {
                *place.get_mut(&mut file) = byte;
            }
            match decode(&file, LIMIT) {
                Ok(picture) => prop_assert!((1..=LIMIT).contains(&(picture.pixels().len() as u64))),
                Err(error) => prop_assert!(matches!(error, Error::Invalid(_))),
            }
        }
    }
}
