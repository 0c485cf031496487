//! HEIC and AVIF, which libvips and libheif turn into an upright PNG.

use sublet_domain::Error;
use sublet_readers::{Program, Run};

use super::colour;
use super::stored::{Reading, Stored};

const VIPS: Program = Program { name: "vips", package: "libvips-tools" };

pub(super) fn read(reading: Reading) -> Result<Stored, Error> {
    let arguments = &["heifload_source", "[descriptor=0]", ".png[compression=0]", "--access=sequential"];
    let run = Run { program: VIPS, arguments, beside: &[], subject: reading.subject, most: reading.max_bytes() };
    let png = run.output(reading.file)?;
    let Stored { pixels, profile, .. } = super::png::read(Reading { file: &png, ..reading })?;
    // libvips passes on neither a colour space that is given as code points, nor that the colours are premultiplied.
    let meta = inside(reading.file, b"meta").and_then(|meta| meta.get(4..)).unwrap_or_default();
    let properties = inside(meta, b"iprp").and_then(|all| inside(all, b"ipco")).unwrap_or_default();
    let code_points = boxes(properties).find_map(|(kind, content)| match (kind, content) {
        (b"colr", &[b'n', b'c', b'l', b'x', _, primaries, _, transfer, ..]) => Some((primaries, transfer)),
        _ => None,
    });
    Ok(Stored {
        profile: profile
            .or_else(|| code_points.map(|(primaries, transfer)| colour::of_code_points(primaries, transfer))),
        premultiplied: inside(meta, b"iref").and_then(|references| inside(references.get(4..)?, b"prem")).is_some(),
        // The standard has readers ignore the EXIF orientation, which only repeats the turn that has been made.
        ..Stored::plain(pixels)
    })
}

fn inside<'a>(container: &'a [u8], wanted: &[u8; 4]) -> Option<&'a [u8]> {
    boxes(container).find(|(kind, _)| *kind == wanted).map(|(_, content)| content)
}

/// The kind and the content of each box of the ISO base media format.
fn boxes(mut rest: &[u8]) -> impl Iterator<Item = (&[u8; 4], &[u8])> {
    std::iter::from_fn(move || {
        let whole;
        (whole, rest) = rest.split_at_checked(u32::from_be_bytes(*rest.first_chunk()?) as usize)?;
        whole.get(4..)?.split_first_chunk()
    })
}
