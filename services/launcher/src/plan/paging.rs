//! Chooses how much of the cache lies in pinned host memory, for a model whose attention reads little of it. It measures
//! nothing itself.

use sublet_decoder::Sizes;
use sublet_domain::{Bytes, TokenCount};

use super::placement::{self, Freedom, Placement};
use super::search::{Options, STEP};

/// At least so many of the most recent tokens stay on the card.
const LEAST_NEAR: u32 = 32_768;
/// A slot writes to at most two pages in a round.
const WRITTEN_BY_SLOT: u32 = 128;

/// As [`placement::choose`], but where the whole context does not fit, up to `most_far` tokens may leave the card. No more
/// of them leave than must.
pub fn choose(
    freedom: &Freedom,
    options: &Options,
    most_far: TokenCount,
    budget: Bytes,
    cost: &mut impl FnMut(Placement, Sizes) -> Bytes,
) -> Option<(Placement, Sizes)> {
    let worth = |chosen: Option<(Placement, Sizes)>| {
        chosen.map(|(placement, sizes)| (std::cmp::Reverse(placement.host_experts), sizes.context))
    };
    let on_card = placement::choose(freedom, options, budget, cost);
    if most_far.0 < STEP || worth(on_card) == worth(Some((freedom.leanest(), options.fastest()))) {
        return on_card;
    }
    let most_steps = |sizes: Sizes| {
        let near = LEAST_NEAR.max(sizes.micro_batch.saturating_add(sizes.slots * WRITTEN_BY_SLOT).saturating_mul(2));
        sizes.context.0.saturating_sub(near).min(most_far.0) / STEP
    };
    let with = |sizes: Sizes, steps: u32| Sizes { host_context: TokenCount(steps * STEP), ..sizes };
    // A resident encoder would cost pages on the card.
    let modes = &freedom.modes[freedom.modes.iter().position(|mode| mode.borrows()).unwrap_or(0)..];
    let paged = placement::choose(&Freedom { modes, ..*freedom }, options, budget, &mut |placement, sizes| {
        cost(placement, with(sizes, most_steps(sizes)))
    });
    let Some((placement, sizes)) = paged.filter(|_| worth(paged) > worth(on_card)) else { return on_card };
    // `enough` always fits.
    let (mut least, mut enough) = (0, most_steps(sizes));
    while least < enough {
        let middle = least.midpoint(enough);
        if cost(placement, with(sizes, middle)) <= budget { enough = middle } else { least = middle + 1 }
    }
    Some((placement, with(sizes, enough)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use sublet_encoder::Mode;

    use super::super::Process;
    use super::*;

    const FREEDOM: Freedom = Freedom {
        modes: &[Mode::Resident, Mode::Lease],
        processes: &[Process::Own],
        encoder_may_leave: false,
        movable_layers: 0,
    };

    /// Cells, the indexer's keys, and the cells that are staged for a prompt.
    fn cost(placement: Placement, sizes: Sizes) -> Bytes {
        let [context, far] = [sizes.context, sizes.host_context].map(|tokens| u64::from(tokens.0));
        let others = u64::from(sizes.micro_batch / 4 + sizes.slots * 250) + 1200 * u64::from(!placement.mode.borrows());
        Bytes(((17_000 + others) << 20) + (context - far) * 6336 + context * 704 + far * 576)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn cells_leave_the_card_only_for_more_context_and_no_more_than_must(mib in 17_000..28_000u64, most_far in 0..1_500_000u32) {
            let options = Options {
                least_context: TokenCount(4096),
                most_context: TokenCount(1 << 20),
                micro_batches: vec![512, 2048],
                draft_depths: vec![3],
                slots: vec![1, 4],
            };
            let budget = Bytes(mib << 20);
            let on_card = placement::choose(&FREEDOM, &options, budget, &mut cost);
            let chosen = choose(&FREEDOM, &options, TokenCount(most_far), budget, &mut cost);
            let Some((placement, sizes)) = chosen.filter(|_| chosen != on_card) else {
                let is_short = on_card.is_some_and(|(_, sizes)| sizes.context < options.most_context);
                prop_assert!(chosen == on_card && !(is_short && mib > 20_000 && most_far > 10_000));
                return Ok(());
            };
            prop_assert!(cost(placement, sizes) <= budget && on_card.is_none_or(|(_, known)| known.context < sizes.context));
            prop_assert!(sizes.host_context.0 <= most_far && sizes.context.0 - sizes.host_context.0 >= LEAST_NEAR);
            let fewer = Sizes { host_context: TokenCount(sizes.host_context.0 - STEP), ..sizes };
            prop_assert!(cost(placement, fewer) > budget);
        }
    }
}
