//! Which frames the model sees. At a steady frame rate, they are those that Qwen3-VL's processor takes.

const FEWEST: usize = 4;
const MOST: usize = 768;

/// A frame, and the time in the video that it stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sample {
    pub frame: usize,
    pub seconds: f64,
}

/// When a video's frames are shown.
pub(super) struct Timeline {
    /// In seconds, from zero.
    times: Vec<f64>,
    /// The frames a second, unless they vary.
    rate: Option<f64>,
}

impl Timeline {
    /// `stamps` rise, and are not empty.
    pub(super) fn new(stamps: &[i64], tick: f64, stated_rate: Option<f64>) -> Self {
        let times = Vec::from_iter(stamps.iter().map(|stamp| stamp.abs_diff(stamps[0]) as f64 * tick));
        let gaps = times.len() - 1;
        let mean_rate = if gaps == 0 { 1.0 } else { gaps as f64 / times[gaps] };
        let holds =
            |rate: &f64| times.iter().enumerate().all(|(frame, time)| (time * rate - frame as f64).abs() < 0.25);
        Self { rate: stated_rate.into_iter().chain([mean_rate]).find(holds), times }
    }

    /// How many samples `fps` a second make. Zero asks for every frame.
    pub(super) fn count(&self, fps: f64) -> usize {
        let frames = self.times.len();
        let bounded = |seconds: f64| ((seconds * fps) as usize).clamp(FEWEST, MOST);
        match self.rate {
            _ if fps == 0.0 => frames.min(MOST),
            Some(rate) => bounded(frames as f64 / rate).min(frames),
            None => bounded(self.times[frames - 1]),
        }
    }

    /// `count` samples, evenly from the first frame to the last. A frame that stays long may be in several.
    pub(super) fn samples(&self, count: usize) -> Vec<Sample> {
        let last = self.times.len() - 1;
        let along = |end: f64, index: usize| match index {
            0 => 0.0,
            _ if index == count - 1 => end,
            _ => index as f64 * (end / (count - 1) as f64),
        };
        let sample = |index| match self.rate {
            Some(rate) => {
                let frame = along(last as f64, index).round_ties_even();
                Sample { frame: frame as usize, seconds: frame / rate }
            }
            None => {
                let seconds = along(self.times[last], index);
                Sample { frame: self.times.partition_point(|&time| time <= seconds) - 1, seconds }
            }
        };
        (0..count).map(sample).collect()
    }
}
