//! What a file says of its video track, by FFprobe, which reads the container and decodes next to nothing.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};

use sublet_domain::Error;
use sublet_llama::PictureSize;
use sublet_readers::{Program, Run};

pub(super) const FORMATS: &str = "MP4, MOV, WebM, MKV or GIF";
pub(super) const SUBJECT: &str = "the video";
/// None of these formats can refer to another file or a URL, as playlists can.
pub(super) const INPUT: [&str; 6] =
    ["-protocol_whitelist", "file", "-format_whitelist", "mov,matroska,gif", "-i", "/dev/stdin"];
const FFPROBE: Program = Program { name: "ffprobe", package: "ffmpeg" };
const ENTRIES: &str = "stream=codec_name,width,height,sample_aspect_ratio,color_transfer,time_base,avg_frame_rate\
                       :stream_side_data=displaymatrix:packet=pts,flags";
/// Nine hours at 30 a second.
const MOST_FRAMES: usize = 1_000_000;
/// What the demuxers of MP4 and of Matroska say at an early end, after which they still succeed.
const CUT_SHORT: [&str; 2] = ["partial file", "ended prematurely"];

pub(super) struct Track {
    /// As a player shows it.
    pub size: PictureSize,
    pub stored_pixels: u64,
    pub orientation: Orientation,
    /// The name of its transfer curve, if that is one for HDR.
    pub hdr: Option<&'static str>,
    /// When each frame is shown, in ticks and in order. There is at least one.
    pub stamps: Vec<i64>,
    /// In seconds.
    pub tick: f64,
    /// The frames a second that the file claims.
    pub stated_rate: Option<f64>,
}

/// What turns a stored frame upright, in this order.
#[derive(Clone, Copy, Default)]
pub(super) struct Orientation {
    pub transposed: bool,
    pub mirrored: bool,
    pub flipped: bool,
}

/// FFprobe's words.
#[derive(Default)]
struct Report {
    stamps: Vec<i64>,
    stream: HashMap<String, String>,
}

pub(super) fn unreadable(cause: &str) -> Error {
    Error::Invalid(format!("cannot read {SUBJECT}: {cause}"))
}

impl Track {
    /// `None` if the file has no video track.
    pub(super) fn of(file: &[u8], max_pixels: u64) -> Result<Option<Self>, Error> {
        if ends_in_a_box(file) {
            return Err(unreadable("it is cut short"));
        }
        let asked = ["-v", "error", "-select_streams", "V:0", "-show_entries", ENTRIES, "-of", "compact"];
        let arguments = [&asked[..], &INPUT].concat();
        let run = Run { program: FFPROBE, arguments: &arguments, beside: &[], subject: SUBJECT, most: u64::MAX };
        let (Report { mut stamps, stream }, complaint) = run.stream(file, Report::read)?;
        if CUT_SHORT.iter().any(|words| complaint.contains(words)) {
            return Err(unreadable("it is cut short"));
        }
        if stream.is_empty() {
            return Ok(None);
        }
        if stamps.len() > MOST_FRAMES {
            return Err(Error::Invalid(format!("the video has more frames than the limit of {MOST_FRAMES}")));
        }
        stamps.sort_unstable();
        stamps.dedup();
        let fact = |name: &str| stream.get(name).map_or("", String::as_str);
        if fact("codec_name") == "unknown" {
            return Err(unreadable("FFmpeg does not know its codec"));
        }
        let side = |name| fact(name).parse::<u32>().ok().filter(|&side| side > 0);
        let sides = side("width").zip(side("height")).filter(|_| !stamps.is_empty());
        let ((width, height), tick) =
            sides.zip(ratio(fact("time_base"))).ok_or_else(|| unreadable("it has no frames"))?;
        let stored_pixels = u64::from(width) * u64::from(height);
        if stored_pixels > max_pixels {
            return Err(Error::Invalid(format!(
                "the video has {width}x{height} pixels, and the limit is {max_pixels} in all"
            )));
        }
        let wideness = ratio(fact("sample_aspect_ratio")).unwrap_or(1.0).clamp(0.25, 4.0);
        let width = ((f64::from(width) * wideness).round() as u32).max(1);
        let orientation = Orientation::of(fact("displaymatrix"));
        let size = orientation.apply(PictureSize { width, height });
        let hdr = ["smpte2084", "arib-std-b67"].into_iter().find(|&curve| curve == fact("color_transfer"));
        let stated_rate = ratio(fact("avg_frame_rate"));
        Ok(Some(Self { size, stored_pixels, orientation, hdr, stamps, tick, stated_rate }))
    }
}

impl Orientation {
    /// From three lines such as `00000000: 0 65536 0`, in which a row says where one of the stored axes points.
    fn of(matrix: &str) -> Self {
        let words = matrix.split("\\n").flat_map(str::split_whitespace);
        match Vec::from_iter(words.filter_map(|word| word.parse::<i32>().ok()))[..] {
            [a, b, _, c, ..] if b.unsigned_abs() > a.unsigned_abs() => {
                Self { transposed: true, mirrored: c < 0, flipped: b < 0 }
            }
            [a, _, _, _, d, ..] => Self { transposed: false, mirrored: a < 0, flipped: d < 0 },
            _ => Self::default(),
        }
    }

    /// The shown size for a stored one, and the reverse.
    pub(super) fn apply(self, size: PictureSize) -> PictureSize {
        if self.transposed { PictureSize { width: size.height, height: size.width } } else { size }
    }
}

impl Report {
    fn read(output: &mut dyn Read) -> io::Result<Self> {
        let (mut report, mut first_key) = (Self::default(), None);
        for line in BufReader::new(output).lines() {
            let line = line?;
            let mut facts = line.split('|').filter_map(|fact| fact.split_once('='));
            if !line.starts_with("packet|") {
                // From FFmpeg 7 on, the names of side data have a prefix.
                let unprefixed = |name: &str| name.rsplit(':').next().unwrap_or(name).to_owned();
                report.stream.extend(facts.map(|(name, value)| (unprefixed(name), value.to_owned())));
            } else if let (Some((_, stamp)), Some((_, flags))) = (facts.next(), facts.next())
                && let Ok(stamp) = stamp.parse::<i64>()
            {
                first_key = first_key.or(flags.contains('K').then_some(stamp));
                // A trimmed file has frames that its edit list discards, or that lack the key frame before them.
                let is_shown = first_key.is_some_and(|key| stamp >= key) && !flags.contains('D');
                report.stamps.extend((is_shown && report.stamps.len() <= MOST_FRAMES).then_some(stamp));
            }
        }
        Ok(report)
    }
}

/// Whether an MP4 or MOV file ends amid its frames or their index. FFmpeg takes a fragmented one for a shorter video.
fn ends_in_a_box(mut file: &[u8]) -> bool {
    while let Some((&[a, b, c, d, ref name @ ..], rest)) = file.split_first_chunk::<8>() {
        let size = match u32::from_be_bytes([a, b, c, d]) {
            1 => rest.first_chunk().map_or(u64::MAX, |&long| u64::from_be_bytes(long)),
            size => size.into(),
        };
        match usize::try_from(size).ok().and_then(|size| file.get(size..)) {
            // A size of zero stands for the rest of the file.
            _ if size < 8 => return false,
            Some(next) => file = next,
            // Anything else may be a trailer that a phone has added.
            None => return matches!(name, b"mdat" | b"moof" | b"moov"),
        }
    }
    false
}

/// `30000/1001` or `4:3`, if it is positive.
fn ratio(text: &str) -> Option<f64> {
    let (over, under) = text.split_once(['/', ':'])?;
    Some(over.parse::<f64>().ok()? / under.parse::<f64>().ok()?).filter(|ratio| ratio.is_finite() && *ratio > 0.0)
}
