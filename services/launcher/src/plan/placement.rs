//! Chooses where the encoder and the experts live, and with them the sizes. It measures nothing itself.

use sublet_decoder::Sizes;
use sublet_domain::{Bytes, TokenCount};
use sublet_encoder::Mode;

use super::search::{self, Options};

/// Once experts must leave the GPU, enough leave for this context. The least context holds hardly one large picture.
const ROOMY_CONTEXT: TokenCount = TokenCount(32_768);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub mode: Mode,
    /// The first layers whose experts stay in host memory.
    pub host_experts: u32,
}

/// What the user has left open.
#[derive(Clone, Copy, Debug)]
pub struct Freedom {
    /// From the fastest to the smallest.
    pub modes: &'static [Mode],
    /// Whether the encoder may go to the CPU if nothing else fits.
    pub encoder_may_leave: bool,
    /// How many layers' experts may move.
    pub movable_layers: u32,
}

impl Freedom {
    /// The smallest with everything on the device.
    pub fn leanest(&self) -> Placement {
        Placement { mode: self.modes[self.modes.len() - 1], host_experts: 0 }
    }
}

/// Keeps everything on the device if that fits at all. Otherwise experts move, which slows every token a little, and
/// last the encoder, which makes each picture take many seconds.
pub fn choose(
    freedom: &Freedom,
    options: &Options,
    budget: Bytes,
    cost: &mut impl FnMut(Placement, Sizes) -> Bytes,
) -> Option<(Placement, Sizes)> {
    let on_cpu = freedom.encoder_may_leave.then_some(&[Mode::Cpu][..]);
    [freedom.modes].into_iter().chain(on_cpu).find_map(|modes| {
        best_mode(modes, 0, options, budget, cost).or_else(|| {
            let roomy = options.leanest(ROOMY_CONTEXT.clamp(options.least_context, options.most_context));
            let mode = modes[modes.len() - 1];
            let counts: Vec<_> = (1..=freedom.movable_layers).collect();
            let too_few =
                counts.partition_point(|&host_experts| cost(Placement { mode, host_experts }, roomy) > budget);
            best_mode(modes, *counts.get(too_few).or(counts.last())?, options, budget, cost)
        })
    })
}

/// The mode that allows the best sizes, and of those that allow the same, the fastest.
fn best_mode(
    modes: &[Mode],
    host_experts: u32,
    options: &Options,
    budget: Bytes,
    cost: &mut impl FnMut(Placement, Sizes) -> Bytes,
) -> Option<(Placement, Sizes)> {
    let worth = |sizes: Sizes| (sizes.context, sizes.micro_batch, sizes.draft_depth, sizes.slots);
    let mut best: Option<(Placement, Sizes)> = None;
    for &mode in modes {
        let placement = Placement { mode, host_experts };
        let Some(sizes) = search::choose(options, budget, &mut |sizes| cost(placement, sizes)) else { continue };
        if best.is_none_or(|(_, best)| worth(sizes) > worth(best)) {
            best = Some((placement, sizes));
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LAYERS: u32 = 40;
    const OPEN: Freedom = Freedom {
        modes: &[Mode::Resident, Mode::Lease, Mode::Stream],
        encoder_may_leave: true,
        movable_layers: LAYERS,
    };

    fn options() -> Options {
        Options {
            least_context: TokenCount(4096),
            most_context: TokenCount(262_144),
            micro_batches: vec![512, 2048],
            draft_depths: vec![3],
            slots: vec![1],
        }
    }

    /// About the sizes of a 35B model, in MiB, with `experts` in each layer.
    fn cost(experts: u32, placement: Placement, sizes: Sizes) -> Bytes {
        let scratch = sizes.micro_batch * (sizes.context.0 / 1024 + 100) / 400;
        let encoder_and_arena = match placement.mode {
            Mode::Resident => 400 + 1300 + scratch,
            Mode::Lease => 400 + scratch.max(1300),
            Mode::Stream => 400 + scratch.max(560),
            Mode::Cpu => scratch,
        };
        Bytes::mib((16_000 - experts * placement.host_experts + sizes.context.0 / 150 + encoder_and_arena).into())
    }

    fn choice(freedom: Freedom, experts: u32, mib: u64) -> Option<(Mode, u32, u32)> {
        let chosen = choose(&freedom, &options(), Bytes::mib(mib), &mut |place, sizes| cost(experts, place, sizes));
        chosen.map(|(placement, sizes)| (placement.mode, placement.host_experts, sizes.context.0))
    }

    #[test]
    fn as_memory_shrinks_the_encoder_gives_way_before_the_context_does() {
        assert_eq!(choice(OPEN, 350, 24_000), Some((Mode::Resident, 0, 262_144)));
        assert_eq!(choice(OPEN, 350, 20_000), Some((Mode::Lease, 0, 262_144)));
        assert_eq!(choice(OPEN, 350, 18_800), Some((Mode::Stream, 0, 262_144)));
        assert_eq!(choice(OPEN, 350, 17_960), Some((Mode::Stream, 0, 150_016)));
    }

    #[test]
    fn the_encoder_goes_to_the_cpu_only_if_it_may_and_no_experts_can_make_room() {
        assert!(matches!(choice(OPEN, 350, 16_500), Some((Mode::Stream, 2, _))));
        assert!(matches!(choice(OPEN, 0, 16_500), Some((Mode::Cpu, 0, _))));
        assert_eq!(choice(Freedom { encoder_may_leave: false, ..OPEN }, 0, 16_500), None);
        assert_eq!(choice(Freedom { movable_layers: 0, ..OPEN }, 350, 12_000), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_fewest_experts_move_that_leave_a_roomy_context(mib in 3500..16_900u64) {
            let (mode, host_experts, context) = choice(OPEN, 350, mib).unwrap();
            let with = |host_experts, context| cost(350, Placement { mode, host_experts }, options().leanest(context));
            prop_assert!(context >= ROOMY_CONTEXT.0 && with(host_experts, TokenCount(context)) <= Bytes::mib(mib));
            prop_assert!(with(host_experts - 1, ROOMY_CONTEXT) > Bytes::mib(mib));
        }
    }
}
