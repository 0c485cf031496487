//! Counts times by their size.

use std::time::Duration;

use sublet_proto::v1;

/// In seconds: from a token on a GPU to a long prompt on a CPU.
const BOUNDS: [f64; 22] = [
    0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 5.0,
    10.0, 30.0, 100.0, 300.0,
];

#[derive(Default)]
pub struct Histogram {
    /// The times up to each bound that are above the one before, and last those above all.
    buckets: [u64; BOUNDS.len() + 1],
    sum: Duration,
}

impl Histogram {
    pub fn add(&mut self, time: Duration) {
        self.buckets[BOUNDS.partition_point(|&bound| bound < time.as_secs_f64())] += 1;
        self.sum += time;
    }
}

impl From<&Histogram> for v1::Histogram {
    fn from(histogram: &Histogram) -> Self {
        let up_to = |bound: usize| histogram.buckets[..=bound].iter().sum();
        Self {
            bounds: BOUNDS.to_vec(),
            counts: (0..BOUNDS.len()).map(up_to).collect(),
            count: up_to(BOUNDS.len()),
            sum: histogram.sum.as_secs_f64(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn each_bound_counts_the_times_that_are_no_longer(millis in prop::collection::vec(prop_oneof![0..30u64, 0..400_000u64], 0..50)) {
            let times: Vec<_> = millis.into_iter().map(Duration::from_millis).collect();
            let mut histogram = Histogram::default();
            times.iter().for_each(|&time| histogram.add(time));

            let shown = v1::Histogram::from(&histogram);
            prop_assert_eq!(shown.count, times.len() as u64);
            for (bound, count) in shown.bounds.into_iter().zip(shown.counts) {
                prop_assert_eq!(count, times.iter().filter(|time| time.as_secs_f64() <= bound).count() as u64);
            }
        }
    }
}
