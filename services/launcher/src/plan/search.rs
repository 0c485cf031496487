//! Chooses the sizes that the user left open: the most context, and then the most speed. It measures nothing itself.

use sublet_decoder::Sizes;
use sublet_domain::{Bytes, TokenCount};

/// llama.cpp pads its cache to a multiple of this.
pub const STEP: u32 = 256;

/// What may be chosen. Each list runs from the smallest to the fastest, and has one entry if the user chose.
#[derive(Clone, Debug)]
pub struct Options {
    pub least_context: TokenCount,
    pub most_context: TokenCount,
    pub micro_batches: Vec<u32>,
    pub draft_depths: Vec<u32>,
    pub slots: Vec<u32>,
}

impl Options {
    /// The sizes that take the least memory with this context.
    pub fn leanest(&self, context: TokenCount) -> Sizes {
        Sizes {
            context,
            host_context: TokenCount(0),
            micro_batch: self.micro_batches[0],
            draft_depth: self.draft_depths[0],
            slots: self.slots[0],
            screens: false,
        }
    }

    pub fn fastest(&self) -> Sizes {
        let last = |list: &[u32]| list[list.len() - 1];
        let (micro_batch, draft_depth, slots) =
            (last(&self.micro_batches), last(&self.draft_depths), last(&self.slots));
        Sizes { micro_batch, draft_depth, slots, ..self.leanest(self.most_context) }
    }
}

/// The best sizes whose `cost` is within `budget`, if any are. The result's own cost has always been checked.
pub fn choose(options: &Options, budget: Bytes, cost: &mut impl FnMut(Sizes) -> Bytes) -> Option<Sizes> {
    if cost(options.fastest()) <= budget {
        return Some(options.fastest());
    }
    let mut sizes = options.leanest(largest_context(options, budget, cost)?);

    // What is left goes first to what speeds up a single user: prompts, then replies. More slots come last.
    let mut raise = |values: &[u32], with: fn(Sizes, u32) -> Sizes| {
        let mut faster = values[1..].iter().rev().map(|value| with(sizes, *value));
        sizes = faster.find(|faster| cost(*faster) <= budget).unwrap_or(sizes);
    };
    raise(&options.micro_batches, |sizes, micro_batch| Sizes { micro_batch, ..sizes });
    raise(&options.draft_depths, |sizes, draft_depth| Sizes { draft_depth, ..sizes });
    raise(&options.slots, |sizes, slots| Sizes { slots, ..sizes });
    Some(sizes)
}

/// The largest context that fits with the leanest sizes.
pub fn largest_context(options: &Options, budget: Bytes, cost: &mut impl FnMut(Sizes) -> Bytes) -> Option<TokenCount> {
    let mut measure = |context: u32| (context, cost(options.leanest(TokenCount(context))));
    let mut high = measure(options.most_context.0);
    if high.1 <= budget {
        return Some(options.most_context);
    }
    let mut low = measure(options.least_context.0);
    if low.1 > budget {
        return None;
    }

    // `low` fits and `high` does not. Cost is nearly linear, so interpolation lands close; every third try halves the
    // range, which bounds the search where it is not.
    for attempt in 1.. {
        let (first, last) = (low.0 / STEP + 1, (high.0 - 1) / STEP);
        if first > last {
            break;
        }
        let (room, rise) = (u128::from(budget.0 - low.1.0), u128::from(high.1.0 - low.1.0));
        let gain =
            if attempt % 3 == 0 { (high.0 - low.0) / 2 } else { (u128::from(high.0 - low.0) * room / rise) as u32 };
        let point = measure(((low.0 + gain) / STEP).clamp(first, last) * STEP);
        *(if point.1 <= budget { &mut low } else { &mut high }) = point;
    }
    Some(TokenCount(low.0))
}

/// `context` rounded down to what llama.cpp would not pad, unless nothing would be left.
pub fn whole_steps(context: TokenCount) -> TokenCount {
    if context.0 < STEP { context } else { TokenCount(context.0 / STEP * STEP) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A model's memory: an arena that is the larger of two tenants makes it piecewise, as the real one is.
    #[derive(Clone, Copy, Debug)]
    struct Model {
        weights: u64,
        per_token: u64,
        state: u64,
        encoder: u64,
    }

    impl Model {
        fn cost(self, sizes: Sizes) -> Bytes {
            let (context, batch) = (u64::from(sizes.context.0), u64::from(sizes.micro_batch));
            let arena = (batch * (context * 2 + 100_000)).max(self.encoder).next_multiple_of(2 << 20);
            let states = u64::from(sizes.slots * (sizes.draft_depth + 1));
            Bytes(self.weights + context * self.per_token + states * self.state + arena)
        }
    }

    fn models() -> impl Strategy<Value = Model> {
        (0..16u64 << 30, 0..100_000u64, 0..200u64 << 20, 0..2u64 << 30)
            .prop_map(|(weights, per_token, state, encoder)| Model { weights, per_token, state, encoder })
    }

    fn open(least: u32, most: u32) -> Options {
        Options {
            least_context: TokenCount(least),
            most_context: TokenCount(most),
            micro_batches: vec![512, 1024, 2048],
            draft_depths: vec![2, 3, 4],
            slots: vec![1, 2, 4],
        }
    }

    fn by_brute_force(options: &Options, model: Model, budget: Bytes) -> Option<Sizes> {
        let mut best = None;
        for context in (options.least_context.0..=options.most_context.0).step_by(STEP as usize).map(TokenCount) {
            for &micro_batch in &options.micro_batches {
                for &draft_depth in &options.draft_depths {
                    let mut all = options.slots.iter().map(|&slots| Sizes {
                        micro_batch,
                        draft_depth,
                        slots,
                        ..options.leanest(context)
                    });
                    best = all.rfind(|sizes| model.cost(*sizes) <= budget).or(best);
                }
            }
        }
        best
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_choice_is_the_best_that_fits_and_takes_few_measurements(
            model in models(), budget in 0..32u64 << 30, steps in 16..=1024u32,
        ) {
            let (options, budget, mut measured) = (open(4096, steps * STEP), Bytes(budget), 0);
            let choice = choose(&options, budget, &mut |sizes| {
                measured += 1;
                model.cost(sizes)
            });
            prop_assert_eq!(choice, by_brute_force(&options, model, budget));
            prop_assert!(measured <= 40, "{measured} measurements");
        }

        #[test]
        fn a_given_context_is_kept_or_refused(model in models(), budget in 0..32u64 << 30, context in 1..300_000u32) {
            let options = open(context, context);
            let choice = choose(&options, Bytes(budget), &mut |sizes| model.cost(sizes));
            prop_assert_eq!(choice, by_brute_force(&options, model, Bytes(budget)));
        }

        #[test]
        fn the_choice_fits_even_if_cost_does_not_grow_with_size(salt: u64, least in 1..5000u32, span in 0..300_000u32) {
            let cost = |sizes: Sizes| {
                let mixed = u64::from(sizes.context.0 + sizes.slots + sizes.micro_batch * sizes.draft_depth) ^ salt;
                Bytes(mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54)
            };
            let choice = choose(&open(least, least + span), Bytes(400), &mut |sizes| cost(sizes));
            if let Some(sizes) = choice {
                prop_assert!(cost(sizes) <= Bytes(400));
                prop_assert!((least..=least + span).contains(&sizes.context.0));
            }
        }
    }
}
