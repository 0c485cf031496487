//! What a video becomes in a prompt: which frames, at what size, with what text, and in which clips.

use sublet_domain::{Error, Segment, TokenCount, VideoSampling};
use sublet_llama::{PictureSize, Preprocessor};

use super::sampling::{Sample, Timeline};
use super::track::Track;
use crate::fit;
use crate::inputs::refusal;

/// A pass of the model ends where a clip begins, so a clip nearly fills the largest usual micro-batch.
const CLIP_TOKENS: u32 = 2048;
/// The limits of Qwen3-VL's processor: the tokens of a pair, and the pixels of a whole video.
const PAIR_TOKENS: u32 = 768;
const FEWEST_PIXELS: f64 = 4096.0;
/// For other models, a frame has about the pixels that Qwen's would, and a long video fewer frames, not tiny ones.
const PIXELS_OF_A_TOKEN: f64 = 2048.0;
const FRAME_PIXELS: (f64, f64) = (448.0 * 448.0, 1024.0 * 768.0);

pub(super) struct Plan {
    /// Of each frame, upright.
    pub size: PictureSize,
    /// The stamps of the frames to decode, in order.
    pub stamps: Vec<i64>,
    pub clips: Vec<Clip>,
    /// How many pictures one lease encodes: together, no more tokens than the largest picture has.
    pub batch: usize,
}

/// A stretch of a video that is encoded, cached and read as one medium.
#[derive(Default)]
pub(super) struct Clip {
    /// Each picture's frames, one or two, as places in [`Plan::stamps`].
    pub pictures: Vec<Vec<usize>>,
    pub layout: Vec<Segment>,
}

/// One picture to the encoder, and the text before it.
struct Shot {
    text: String,
    frames: Vec<usize>,
}

impl Plan {
    pub(super) fn new(
        track: &Track,
        sampling: VideoSampling,
        preprocessor: &Preprocessor,
        largest_piece: TokenCount,
    ) -> Result<Self, Error> {
        let timeline = Timeline::new(&track.stamps, track.tick, track.stated_rate);
        let (wanted, budget) = (timeline.count(sampling.fps), sampling.max_tokens.0);
        let (size, shots) = match preprocessor.side_of_paired_token() {
            Some(side) => {
                // The processor leaves a pair at least four tokens.
                let count = wanted.min((budget as usize / 4).max(1) * 2);
                // Two frames then have no more pixels than the largest picture, for which the arena is planned.
                let cap = PAIR_TOKENS.min(largest_piece.0 / 2).max(1);
                (paired_size(track.size, count, side, budget, cap), pairs(&timeline.samples(count)))
            }
            None => {
                let (size, tokens) = single_size(track.size, wanted, budget, preprocessor, largest_piece)?;
                let count = wanted.min((budget / tokens).max(1) as usize);
                (size, singles(&timeline.samples(count), sampling.timestamp_interval.as_secs_f64()))
            }
        };

        let mut frames = Vec::from_iter(shots.iter().flat_map(|shot| &shot.frames).copied());
        frames.dedup();
        let picture = preprocessor.layout(size).map_err(refusal)?;
        let mut clips: Vec<Clip> = Vec::new();
        for shot in shots {
            let layout = [preprocessor.layout_of_text(&shot.text).map_err(refusal)?, picture.clone()].concat();
            let mut clip =
                clips.pop_if(|clip| length(&clip.layout) + length(&layout) <= CLIP_TOKENS).unwrap_or_default();
            clip.pictures.push(shot.frames.iter().map(|frame| frames.partition_point(|other| other < frame)).collect());
            clip.layout.extend(layout);
            clips.push(clip);
        }
        let stamps = frames.into_iter().map(|frame| track.stamps[frame]).collect();
        Ok(Self { size, stamps, clips, batch: (largest_piece.0 / length(&picture).max(1)).max(1) as usize })
    }

    pub(super) fn frame_bytes(&self) -> usize {
        self.size.width as usize * self.size.height as usize * 3
    }
}

fn length(layout: &[Segment]) -> u32 {
    layout.iter().map(Segment::tokens).sum::<TokenCount>().0
}

/// A last frame that is left over is its own partner.
fn pairs(samples: &[Sample]) -> Vec<Shot> {
    let shot = |pair: &[Sample]| {
        let (first, second) = (pair[0], pair[pair.len() - 1]);
        let seconds = (first.seconds + second.seconds) / 2.0;
        Shot { text: format!("<{seconds:.1} seconds>"), frames: vec![first.frame, second.frame] }
    };
    samples.chunks(2).map(shot).collect()
}

/// With the words of llama-server. An `interval` of zero gives no timestamps.
fn singles(samples: &[Sample], interval: f64) -> Vec<Shot> {
    let mut due = 0.0;
    let shot = |(index, &Sample { frame, seconds }): (usize, &Sample)| {
        let mut text = String::from(if index == 0 { "Video:" } else { "" });
        if interval > 0.0 && seconds >= due {
            text += &format!("[{}m{:.2}s]", (seconds / 60.0).floor(), seconds % 60.0);
            due = ((seconds / interval).floor() + 1.0) * interval;
        }
        Shot { text, frames: vec![frame] }
    };
    samples.iter().enumerate().map(shot).collect()
}

/// The size that Qwen3-VL's processor gives `count` frames, where a token is `side` pixels wide. A pair has at most
/// `cap` tokens, and all of them `budget`.
fn paired_size(size: PictureSize, count: usize, side: u32, budget: u32, cap: u32) -> PictureSize {
    let (step, padded) = (f64::from(side), count.next_multiple_of(2) as f64);
    let mut sides = [size.width, size.height].map(f64::from);
    let growth = step / sides[0].min(sides[1]);
    if growth > 1.0 {
        sides = sides.map(|side| (side * growth).floor());
    }
    let share = (f64::from(budget) * 2.0 * step * step / count as f64).floor();
    let most = share.min(f64::from(cap) * step * step).max((FEWEST_PIXELS * 1.05).floor()) * count as f64;
    let pixels = |[width, height]: [f64; 2]| padded * height * width;
    let mut tokens = sides.map(|side| (side / step).round_ties_even());
    if pixels(tokens) * step * step > most {
        tokens = sides.map(|side| (side / (pixels(sides) / most).sqrt() / step).floor());
    } else if pixels(tokens) * step * step < FEWEST_PIXELS {
        tokens = sides.map(|side| (side * (FEWEST_PIXELS / pixels(sides)).sqrt() / step).ceil());
    }
    // The processor lets a thin strip pass its limits.
    let cap = cap.min(budget / count.div_ceil(2) as u32).max(1);
    let [width, height] = tokens.map(|tokens| (tokens as u32).max(1));
    let short = width.min(height).min(cap.isqrt());
    let [width, height] =
        if width < height { [short, height.min(cap / short)] } else { [width.min(cap / short), short] };
    PictureSize { width: width * side, height: height * side }
}

/// The largest size at which `count` pictures are within the budget, or else the cheapest; and a picture's tokens.
fn single_size(
    size: PictureSize,
    count: usize,
    budget: u32,
    preprocessor: &Preprocessor,
    largest_piece: TokenCount,
) -> Result<(PictureSize, u32), Error> {
    let (fewest, most) = FRAME_PIXELS;
    let first = (f64::from(budget) * PIXELS_OF_A_TOKEN / count as f64).clamp(fewest, most);
    let mut sizes = Vec::new();
    for pixels in std::iter::successors(Some(first), |&pixels| (pixels > fewest).then(|| fewest.max(pixels * 0.8))) {
        let shrink = (pixels / (f64::from(size.width) * f64::from(size.height))).sqrt().min(1.0);
        let [width, height] = [size.width, size.height].map(|side| ((f64::from(side) * shrink) as u32).max(1));
        let size = fit::bounded(PictureSize { width, height }, preprocessor, largest_piece)?;
        let size = preprocessor.corrected_size(size, largest_piece).unwrap_or(size);
        sizes.push((size, length(&preprocessor.layout(size).map_err(refusal)?).max(1)));
    }
    let affordable = budget / count as u32;
    Ok(sizes.into_iter().min_by_key(|&(_, tokens)| tokens.max(affordable)).expect("the first size is always there"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn pairs_of_any_shape_are_whole_tokens_within_their_cap_and_the_budget(
            [width, height] in [prop_oneof![1..70_u32, 1..9000_u32], prop_oneof![1..70_u32, 1..9000_u32]],
            count in 1..=768_usize,
            spare in prop_oneof![0..50_u32, 0..60_000_u32],
            cap in 1..=PAIR_TOKENS,
        ) {
            let pairs = count.div_ceil(2) as u32;
            let size = paired_size(PictureSize { width, height }, count, 32, pairs + spare, cap);
            let tokens = size.width / 32 * (size.height / 32);
            prop_assert_eq!(size.width * size.height, tokens * 32 * 32);
            prop_assert!((1..=cap).contains(&tokens) && tokens * pairs <= pairs + spare);
        }
    }
}
