//! Changes a sound's rate as it is decoded, so that it is never held whole at its own.

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _};

const CHUNK: usize = 2048;

pub(crate) struct Resampler {
    /// None if the rates are equal.
    filter: Option<Fft<f32>>,
    rates: (u64, u64),
    taken: u64,
    waiting: Vec<f32>,
    output: Vec<f32>,
}

impl Resampler {
    /// Neither rate may be zero.
    pub(crate) fn new(from: u32, to: u32) -> Self {
        let filter = || Fft::new(from as usize, to as usize, CHUNK, 1, FixedSync::Both).expect("no rate is zero");
        let rates = (from.into(), to.into());
        Self { filter: (from != to).then(filter), rates, taken: 0, waiting: Vec::new(), output: Vec::new() }
    }

    /// How many samples it has been given.
    pub(crate) fn taken(&self) -> u64 {
        self.taken
    }

    pub(crate) fn extend(&mut self, samples: impl ExactSizeIterator<Item = f32>) {
        self.taken += samples.len() as u64;
        self.waiting.extend(samples);
        self.work();
    }

    /// The sound, without its last `padding` samples and without the filter's delay.
    pub(crate) fn finish(mut self, padding: u64) -> Vec<f32> {
        let length = (self.taken.saturating_sub(padding) * self.rates.1).div_ceil(self.rates.0) as usize;
        let delay = self.filter.as_ref().map_or(0, Fft::output_delay);
        while self.output.len() < delay + length {
            self.waiting.extend([0.0; CHUNK]);
            self.work();
        }
        self.output[delay..delay + length].to_vec()
    }

    fn work(&mut self) {
        let Some(filter) = &mut self.filter else { return self.output.append(&mut self.waiting) };
        let (takes, gives) = (filter.input_frames_next(), filter.output_frames_next());
        for chunk in self.waiting.chunks_exact(takes) {
            let start = self.output.len();
            self.output.resize(start + gives, 0.0);
            let input = InterleavedSlice::new(chunk, 1, takes).expect("the chunk has that size");
            let mut output = InterleavedSlice::new_mut(&mut self.output[start..], 1, gives).expect("it has grown");
            filter.process_into_buffer(&input, &mut output, None).expect("both have the sizes that it asked for");
        }
        self.waiting.drain(..self.waiting.len() / takes * takes);
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn tone(hertz: f64, rate: u32) -> Vec<f32> {
        (0..rate / 2).map(|index| (TAU * hertz * f64::from(index) / f64::from(rate)).sin() as f32).collect()
    }

    fn resampled(samples: &[f32], rate: u32, packet: usize) -> Vec<f32> {
        let mut resampler = Resampler::new(rate, 16_000);
        samples.chunks(packet).for_each(|packet| resampler.extend(packet.iter().copied()));
        resampler.finish(0)
    }

    #[test]
    fn a_tone_too_high_for_the_new_rate_leaves_no_alias() {
        assert!(resampled(&tone(11_000.0, 44_100), 44_100, 1152)[500..7500].iter().all(|sample| sample.abs() < 0.001));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 48, ..Default::default()
        })]

        #[test]
        fn a_tone_keeps_its_pitch_length_and_place(
            rate in prop_oneof![Just(8000), Just(16_000), Just(44_100), Just(48_000), 4000..200_000u32],
            packet in 1..5000usize,
        ) {
            let (got, wanted) = (resampled(&tone(200.0, rate), rate, packet), tone(200.0, 16_000));
            prop_assert!(got.len().abs_diff(wanted.len()) <= 2);
            // The filter's delay is not a whole number of samples, and half of one moves this tone by 0.04.
            prop_assert!((500..7500).all(|index| (got[index] - wanted[index]).abs() < 0.1));
        }
    }
}
