//! TIFF, as scanners, faxes and printers write it, which ImageMagick reads with libtiff and Little CMS.

use std::io::Cursor;
use std::ops::Range;

use image::imageops::FilterType;
use image::{DynamicImage, ImageFormat, ImageReader};
use moxcms::ColorProfile;
use sublet_domain::Error;
use sublet_readers::{Program, Run};

use super::metadata;
use super::stored::{Reading, Stored};

const MAGICK: Program = Program { name: "convert", package: "imagemagick" };
/// A fax's pixels are up to about four times as long as they are wide. Other ratios are mistakes of the writer.
const STRETCHES: Range<f64> = 1.02..4.5;

/// The first page, with square pixels.
pub(super) fn read(reading: Reading) -> Result<Stored, Error> {
    let pixels = first_page(reading)?;
    let stretch =
        |side: u32, by: f64| if STRETCHES.contains(&by) { (f64::from(side) * by).round() as u32 } else { side };
    let tallness = metadata::pixel_tallness(reading.file).unwrap_or(1.0);
    let (width, height) = (stretch(pixels.width(), 1.0 / tallness), stretch(pixels.height(), tallness));
    reading.check_size((width, height))?;
    let is_square = (width, height) == (pixels.width(), pixels.height());
    Ok(Stored::plain(if is_square { pixels } else { pixels.resize_exact(width, height, FilterType::Triangle) }))
}

fn first_page(reading: Reading) -> Result<DynamicImage, Error> {
    let srgb = ColorProfile::new_srgb().encode().expect("a built-in profile has an encoding");
    // Naming the coder keeps ImageMagick from trying any other.
    let input = ["-quiet", "tiff:-[0]", "-auto-orient"];
    let labels = true_labels(reading)?;
    let colours = ["-intent", "Perceptual", "-profile", "srgb.icc", "-colorspace", "sRGB"];
    let output = ["-background", "white", "-alpha", "remove", "-strip", "-depth", "8", "ppm:-"];
    let run = Run {
        program: MAGICK,
        arguments: &[&input[..], &labels[..], &colours, &output].concat(),
        beside: &[("srgb.icc", &srgb)],
        subject: reading.subject,
        most: reading.max_bytes(),
    };
    let mut reader = ImageReader::with_format(Cursor::new(run.output(reading.file)?), ImageFormat::Pnm);
    reader.limits(reading.limits());
    reader.decode().map_err(|error| reading.broken(error))
}

/// The options that mend what ImageMagick makes of a file's channels.
fn true_labels(reading: Reading) -> Result<Vec<&'static str>, Error> {
    const YCBCR: u32 = 6;
    const OLD_JPEG: u32 = 6;
    const JPEG: u32 = 7;
    let [compression, colours, extra, subsampling] = metadata::numbers(reading.file, [259, 262, 338, 530]);
    let mut options = Vec::new();
    // An extra channel of no stated meaning is not alpha.
    if extra == Some(0) {
        options.extend(["-alpha", "off"]);
    }
    match (colours, compression, subsampling) {
        // libtiff has converted these already.
        (Some(YCBCR), Some(OLD_JPEG), _) => options.extend(["-set", "colorspace", "sRGB"]),
        (Some(YCBCR), Some(JPEG), _) | (_, _, Some(1)) => {}
        // These would come out scrambled.
        (Some(YCBCR), _, _) => return Err(reading.broken("subsampled YCbCr is supported only with JPEG compression")),
        _ => {}
    }
    Ok(options)
}
