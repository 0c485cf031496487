//! Decodes the frames of a plan with FFmpeg: scaled, upright and in sRGB.

use std::io::Read;

use sublet_domain::Error;
use sublet_readers::{Program, Run, cores};

use super::plan::Plan;
use super::track::{INPUT, SUBJECT, Track, unreadable};

const FFMPEG: Program = Program { name: "ffmpeg", package: "ffmpeg" };
/// Each thread holds frames of its own, so larger frames get fewer threads.
const PIXELS_OF_ALL_THREADS: u64 = 128_000_000;
/// The bicubic filter of Pillow and torchvision, with no loss of colour on the way.
const BICUBIC: &str = "flags=bicubic+accurate_rnd+full_chroma_int+full_chroma_inp:param0=0:param1=0.5";

/// Hands each frame to `take` as it comes, as packed RGB.
pub(super) fn decode(
    file: &[u8],
    track: &Track,
    plan: &Plan,
    mut take: impl FnMut(bytes::Bytes) + Send,
) -> Result<(), Error> {
    let (wanted, frame_bytes) = (plan.stamps.len(), plan.frame_bytes());
    let threads = (PIXELS_OF_ALL_THREADS / track.stored_pixels).clamp(1, cores() as u64).to_string();
    let (filters, count) = (filters(track, plan), wanted.to_string());
    // Stamps stay as FFprobe saw them, and the filters keep their state when a recorded window changes its size.
    let input = ["-nostdin", "-v", "error", "-copyts", "-noautorotate", "-reinit_filter", "0", "-threads", &threads];
    let frames = ["-map", "0:V:0", "-filter_threads", &threads, "-vf", &filters, "-fps_mode", "passthrough"];
    let output = ["-frames:v", &count, "-threads", "1", "-pix_fmt", "rgb24", "-f", "rawvideo", "pipe:1"];
    let arguments = [&input[..], &INPUT, &frames, &output].concat();
    let most = (wanted * frame_bytes) as u64;
    let run = Run { program: FFMPEG, arguments: &arguments, beside: &[], subject: SUBJECT, most };
    let ((given, last), _) = run.stream(file, |output| {
        let (mut given, mut last) = (0, None);
        loop {
            let mut frame = Vec::with_capacity(frame_bytes);
            if Read::take(&mut *output, frame_bytes as u64).read_to_end(&mut frame)? < frame_bytes {
                return Ok((given, last));
            }
            given += 1;
            take(last.insert(bytes::Bytes::from(frame)).clone());
        }
    })?;
    match (wanted - given, last) {
        (0, _) => {}
        // A recording that was stopped may end in a packet that holds no frame.
        (1, Some(last)) => take(last),
        _ => {
            return Err(unreadable(&format!(
                "it is damaged, and gave {given} of the {wanted} frames that were wanted"
            )));
        }
    }
    Ok(())
}

/// Only the chosen frames are scaled, and only scaled ones are turned or tone-mapped.
fn filters(track: &Track, plan: &Plan) -> String {
    let (size, turn) = (track.orientation.apply(plan.size), track.orientation);
    let mut filters = format!("select='{}',scale={}:{}:{BICUBIC}", selection(&plan.stamps), size.width, size.height);
    if let Some(curve) = track.hdr {
        // HDR's white of paper is at 203 nits. Möbius's curve bends only what is near or above it.
        filters += &format!(",format=yuv444p12,zscale=tin={curve}:pin=bt2020:min=bt2020nc:t=linear:p=bt709:npl=203");
        filters += ",format=gbrpf32le,tonemap=mobius:param=0.7:desat=0,zscale=t=iec61966-2-1,format=gbrp";
    }
    filters += ",format=rgb24";
    let turns = [(turn.transposed, ",transpose=cclock_flip"), (turn.mirrored, ",hflip"), (turn.flipped, ",vflip")];
    filters.extend(turns.into_iter().filter_map(|(is_needed, filter)| is_needed.then_some(filter)));
    filters
}

/// True for the first frame at or after each stamp. It is a binary search, since FFmpeg limits an expression's depth.
fn selection(stamps: &[i64]) -> String {
    match stamps.split_at(stamps.len() / 2) {
        ([], only) => format!("gte(pts,{0})*not(gte(prev_pts,{0}))", only[0]),
        (earlier, later) => format!("if(lt(pts,{}),{},{})", later[0], selection(earlier), selection(later)),
    }
}
