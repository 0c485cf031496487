//! The middle and the spread of a measure's runs.

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    /// In the order of the runs.
    pub samples: Vec<f64>,
}

impl Summary {
    /// None if there are no samples.
    pub fn of(samples: Vec<f64>) -> Option<Self> {
        let mut sorted = samples.clone();
        sorted.sort_by(f64::total_cmp);
        let (min, max) = (*sorted.first()?, *sorted.last()?);
        let median = sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2]);
        Some(Self { median, min, max, samples })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_even_count_takes_the_mean_of_the_middle_two() {
        let samples = vec![9.0, 1.0, 100.0, 2.0];
        assert_eq!(Summary::of(samples.clone()), Some(Summary { median: 5.5, min: 1.0, max: 100.0, samples }));
        assert_eq!(Summary::of(vec![]), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn half_of_the_samples_lie_on_each_side_of_the_median(samples in prop::collection::vec(0.0..1e6f64, 1..20)) {
            let Summary { median, min, max, .. } = Summary::of(samples.clone()).unwrap();
            let count = |low, high| samples.iter().filter(|sample| (low..=high).contains(*sample)).count();
            prop_assert!(2 * count(min, median) >= samples.len() && 2 * count(median, max) >= samples.len());
            prop_assert_eq!(count(min, max), samples.len());
            prop_assert!(samples.contains(&min) && samples.contains(&max));
        }
    }
}
