//! From a file's bytes to one channel of samples at the mmproj's rate.

use std::fmt::Display;
use std::io::{Cursor, ErrorKind};
use std::ops::RangeInclusive;
use std::time::Duration;

use sublet_domain::Error;
use symphonia::core::codecs::audio::AudioDecoderOptions;
use symphonia::core::errors::Error as ReadError;
use symphonia::core::formats::TrackType;
use symphonia::core::formats::probe::Hint;
use symphonia::core::io::MediaSourceStream;

use crate::resample::Resampler;

pub(crate) const FORMATS: &str = "WAV, MP3 or FLAC";
/// A resampler's memory grows with the rate that a header claims.
const RATES: RangeInclusive<u32> = 1_000..=768_000;

/// The first frames of an MP3 that was cut from a longer one refer to data that is gone.
const BAD_FRAMES_IN_A_ROW: u32 = 20;

/// The name of a sound's format, by its first bytes. Taggers put ID3 before FLAC too.
pub(crate) fn format_of(file: &[u8]) -> Option<&'static str> {
    match file {
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'A', b'V', b'E', ..] => Some("WAV"),
        [b'f', b'L', b'a', b'C', ..] => Some("FLAC"),
        [b'I', b'D', b'3', ..] => Some("MP3"),
        // Eleven bits that mark a frame, and two that say layer III.
        [0xff, second, ..] if second & 0xe6 == 0xe2 => Some("MP3"),
        _ => None,
    }
}

/// The mean of the channels, `rate` times a second. Decoding stops as soon as the sound is longer than `longest`.
pub(crate) fn decode(file: bytes::Bytes, format: &str, rate: u32, longest: Duration) -> Result<Vec<f32>, Error> {
    let refuse = |cause: &dyn Display| Error::Invalid(format!("cannot read the {format} sound: {cause}"));
    let broken = |error: ReadError| refuse(&error);
    let file = if format == "WAV" { with_true_lengths(file) } else { file };
    let source = MediaSourceStream::new(Box::new(Cursor::new(file)), Default::default());
    let probe = symphonia::default::get_probe();
    let mut reader = probe.probe(&Hint::new(), source, Default::default(), Default::default()).map_err(broken)?;
    let track = reader.default_track(TrackType::Audio);
    let [mut delay, padding] =
        track.map_or([0; 2], |it| [it.delay, it.padding].map(|frames| frames.unwrap_or(0) as usize));
    let track = track.and_then(|track| track.codec_params.as_ref()?.audio());
    let track = track.ok_or_else(|| refuse(&"it has no audio track"))?;
    let own_rate = track.sample_rate.filter(|rate| RATES.contains(rate));
    let own_rate =
        own_rate.ok_or_else(|| refuse(&format!("its rate must be from {} to {} Hz", RATES.start(), RATES.end())))?;
    // Symphonia's own trimming ends a sound at the length in its header, which for joined MP3s is that of the first.
    let options = AudioDecoderOptions::default().gapless(false);
    let mut decoder = symphonia::default::get_codecs().make_audio_decoder(track, &options).map_err(broken)?;

    let mut resampler = Resampler::new(own_rate, rate);
    let (mut interleaved, mut bad_frames) = (Vec::new(), 0);
    loop {
        let packet = match reader.next_packet() {
            Ok(Some(packet)) => packet,
            Ok(None) => break,
            Err(ReadError::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
            Err(error) => return Err(broken(error)),
        };
        let frames = match decoder.decode(&packet) {
            Ok(frames) => frames,
            Err(ReadError::DecodeError(_)) if format == "MP3" && bad_frames < BAD_FRAMES_IN_A_ROW => {
                bad_frames += 1;
                continue;
            }
            Err(error) => return Err(broken(error)),
        };
        bad_frames = 0;
        frames.copy_to_vec_interleaved::<f32>(&mut interleaved);
        if !interleaved.iter().all(|sample| sample.is_finite()) {
            return Err(refuse(&"it has samples that are not numbers"));
        }
        let channels = frames.num_planes().max(1);
        let frames = interleaved.chunks_exact(channels).skip(delay);
        delay = delay.saturating_sub(interleaved.len() / channels);
        resampler.extend(frames.map(|frame| frame.iter().sum::<f32>() / channels as f32));
        if resampler.taken() > longest.as_secs() * u64::from(own_rate) {
            return Err(Error::Invalid(format!("the sound is longer than the limit of {} s", longest.as_secs())));
        }
    }
    Some(resampler.finish(padding as u64))
        .filter(|samples| !samples.is_empty())
        .ok_or_else(|| refuse(&"it has no samples"))
}

/// A recorder that writes to a pipe, or is stopped, leaves zero or some large number for the lengths in a WAV's header.
fn with_true_lengths(file: bytes::Bytes) -> bytes::Bytes {
    let mut chunk = 12;
    while let Some((name, &[a, b, c, d])) = file.get(chunk..chunk + 8).map(|head| head.split_at(4)) {
        let (stated, rest) = (u32::from_le_bytes([a, b, c, d]) as usize, file.len() - chunk - 8);
        if name == b"data" {
            let length = if (1..=rest).contains(&stated) { stated } else { rest };
            let mut mended = file[..chunk + 8 + length].to_vec();
            mended[4..8].copy_from_slice(&((chunk + length) as u32).to_le_bytes());
            mended[chunk + 4..chunk + 8].copy_from_slice(&(length as u32).to_le_bytes());
            return mended.into();
        }
        chunk += 8 + stated.next_multiple_of(2);
    }
    file
}
