//! From a file's bytes to one channel of samples at the mmproj's rate, through FFmpeg.

use std::time::Duration;

use sublet_domain::Error;
use sublet_readers::{Program, Run};

pub(crate) const FORMATS: &str = "WAV, MP3, FLAC, Ogg, Opus, M4A, AAC, WebM, AIFF, CAF or AMR";
/// None of these can refer to another file or a URL, as playlists can.
const DEMUXERS: &str = "wav,mp3,flac,ogg,mov,aac,matroska,aiff,caf,amr";
const FFMPEG: Program = Program { name: "ffmpeg", package: "ffmpeg" };
/// The most that FFmpeg mixes.
const CHANNELS: usize = 64;

/// The name of a sound's format, by its first bytes. Taggers put ID3 before FLAC and AAC too.
pub(crate) fn format_of(file: &[u8]) -> Option<&'static str> {
    Some(match file {
        [b'R', b'I' | b'F', b'F' | b'6', _, _, _, _, _, b'W', b'A', b'V', b'E', ..] => "WAV",
        [b'f', b'L', b'a', b'C', ..] => "FLAC",
        [b'O', b'g', b'g', b'S', ..] => "Ogg",
        [0x1a, 0x45, 0xdf, 0xa3, ..] => "WebM",
        [b'F', b'O', b'R', b'M', _, _, _, _, b'A', b'I', b'F', ..] => "AIFF",
        [b'c', b'a', b'f', b'f', ..] => "CAF",
        [b'#', b'!', b'A', b'M', b'R', ..] => "AMR",
        [_, _, _, _, b'f', b't', b'y', b'p', ..] if !crate::decode::is_picture(file) => "M4A",
        [b'I', b'D', b'3', ..] => "MP3",
        // Eleven bits mark a frame, and two give its layer, which for AAC is none.
        [0xff, second, ..] if second & 0xf6 == 0xf0 => "AAC",
        [0xff, second, ..] if matches!(second & 0xe6, 0xe2 | 0xe4) => "MP3",
        _ => return None,
    })
}

/// The mean of the channels, `rate` times a second. Decoding stops as soon as the sound is longer than `longest`.
pub(crate) fn decode(file: bytes::Bytes, format: &str, rate: u32, longest: Duration) -> Result<Vec<f32>, Error> {
    let subject = format!("the {format} sound");
    // With `<`, the gains of the channels that exist are scaled to a sum of one.
    let channels = Vec::from_iter((0..CHANNELS).map(|channel| format!("c{channel}"))).join("+");
    let filters = format!("aformat=flt,pan=mono|c0<{channels},aresample={rate}:filter_size=128");
    let input = ["-protocol_whitelist", "file", "-format_whitelist", DEMUXERS, "-threads", "1", "-i", "/dev/stdin"];
    let output = ["-map", "0:a:0", "-filter_threads", "1", "-af", &filters, "-f", "f32le", "pipe:1"];
    let arguments = [&["-nostdin", "-v", "error"][..], &input, &output].concat();
    let most = longest.as_secs() * u64::from(rate) * size_of::<f32>() as u64;
    let bytes = Run { program: FFMPEG, arguments: &arguments, beside: &[], subject: &subject, most }.output(&file)?;
    if bytes.len() as u64 > most {
        return Err(Error::Invalid(format!("the sound is longer than the limit of {} s", longest.as_secs())));
    }
    let samples = Vec::from_iter(bytes.as_chunks().0.iter().map(|&sample| f32::from_le_bytes(sample)));
    let cause = match () {
        () if samples.is_empty() => "it has no samples",
        () if !samples.iter().all(|sample| sample.is_finite()) => "it has samples that are not numbers",
        () => return Ok(samples),
    };
    Err(Error::Invalid(format!("cannot read {subject}: {cause}")))
}
