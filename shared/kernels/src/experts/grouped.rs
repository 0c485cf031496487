//! A prompt's experts. Its picks are sorted into groups, and each group is a tile's tokens.

use sublet_ggml::{Node, Tensor, Type};

use super::{Role, RoutedExperts};
use crate::Rounded;
use crate::arguments::{
    self, ByteRows, CHOICE_WARPS, Choice, ExpertSum, GROUPING_THREADS, Gating, Group, Grouping, ROUNDING_THREADS,
    TILE_TOKENS,
};
use crate::module::{Launch, PRODUCTS, at, expect};
use crate::tiled::Tiled;

const THREADS: usize = ROUNDING_THREADS as usize;

/// What a grouping's node holds: each pick's expert, each pick's share, the picks in order, and the groups.
#[derive(Clone, Copy)]
struct Lists {
    picks: usize,
    groups: usize,
}

impl Lists {
    fn at<T>(self, grouping: &Node, list: usize) -> *mut T {
        at::<i32>(grouping).wrapping_add(list * self.picks).cast()
    }
}

impl RoutedExperts<'_> {
    /// For more than a [few](Self::are_few) tokens, and the router's `logits` of `[experts, tokens]`.
    pub fn in_groups<'g>(&self, input: Rounded<'g>, logits: Tensor<'g>) -> Tensor<'g> {
        let ([inner, width, experts], tokens, used, graph) = (self.sizes(), input.tokens, self.used, logits.graph());
        assert!(input.width == width && input.is_prompt());
        let picks = used * tokens;
        let lists = Lists { picks, groups: picks.min(picks / TILE_TOKENS as usize + experts) };
        let grouping = self.grouping(logits, lists);
        let raised = products(self.ups(), [input.node, grouping], lists, used, 2 * inner);
        let chunks = picks * inner / 8;
        // SAFETY: the sizes are those of the tensors.
        let activations = unsafe {
            graph.kernel(Type::I32, &[ByteRows::words(8 * chunks)], &[raised], move |node, stream| {
                let (input, output) = (at(node.source(0)), ByteRows::of(node, 8 * chunks));
                let launch = Launch::new(c"gate_picks", [chunks.div_ceil(THREADS), 1, 1], THREADS);
                PRODUCTS.launch(stream, launch, Gating { input, output, chunks: chunks as i32 })
            })
        };
        let each = products([(&self.roles[2..], 0)].into_iter(), [activations, grouping], lists, 1, width);
        // SAFETY: as above.
        unsafe {
            graph.kernel(Type::F32, &[width, tokens], &[each, grouping], move |node, stream| {
                let (input, shares) = (at(node.source(0)), lists.at(node.source(1), 1));
                let argument = ExpertSum { input, shares, output: at(node), width: width as i32, used: used as i32 };
                PRODUCTS.launch(stream, Launch::new(c"sum_experts", [tokens, 1, 1], THREADS), argument)
            })
        }
        .schedule()
    }

    fn grouping<'g>(&self, logits: Tensor<'g>, lists: Lists) -> Tensor<'g> {
        let (experts, used, tokens) = (self.sizes()[2], self.used, lists.picks / self.used);
        expect(logits, Type::F32, experts * tokens);
        let words = 3 * lists.picks + lists.groups * size_of::<Group>() / size_of::<i32>();
        // SAFETY: the sizes are those of the tensors.
        unsafe {
            logits.graph().kernel(Type::I32, &[words], &[logits], move |node, stream| {
                let warps = CHOICE_WARPS as usize;
                let launch = Launch::new(c"choose_experts", [tokens.div_ceil(warps), 1, 1], warps * 32);
                let [experts, used, tokens, pick_count, group_count] =
                    [experts, used, tokens, lists.picks, lists.groups].map(|size| size as i32);
                let (logits, chosen, shares) = (at(node.source(0)), lists.at(node, 0), lists.at(node, 1));
                PRODUCTS.launch(stream, launch, Choice { logits, chosen, shares, experts, used, tokens })?;
                let (picks, groups) = (lists.at(node, 2), lists.at(node, 3));
                let launch = Launch::new(c"group_picks", [1; 3], GROUPING_THREADS as usize);
                PRODUCTS.launch(stream, launch, Grouping { chosen, groups, picks, pick_count, group_count })
            })
        }
    }
}

/// Each pick's `results`, matrix after matrix, from an input in bytes and the grouping.
fn products<'a, 'g>(
    launches: impl Iterator<Item = (&'a [Role<'a>], usize)>,
    sources @ [input, _]: [Tensor<'g>; 2],
    lists: Lists,
    picks_per_input: usize,
    results: usize,
) -> Tensor<'g> {
    let launch = |(roles, first): (&[Role<'_>], usize)| {
        let (stack, matrices) = (roles[0].routed.stack, roles.iter().map(|it| (it.routed.data(input), it.routed.rows)));
        let tiled = Tiled::new(stack.kind(), &matrices.collect::<Vec<_>>(), stack.shape()[0], lists.picks);
        (tiled, stack.strides()[2] as i64, first * roles[0].routed.rows * lists.picks)
    };
    let launches: Vec<_> = launches.map(launch).collect();
    // SAFETY: the sizes are those of the tensors, and the groups name only experts that there are.
    unsafe {
        input.graph().kernel(Type::F16, &[results, lists.picks], &sources, move |node, stream| {
            launches.iter().try_for_each(|&(ref tiled, expert_bytes, start)| {
                let argument = arguments::Tiled {
                    expert_bytes,
                    picks: lists.at(node.source(1), 2),
                    groups: lists.at(node.source(1), 3),
                    input: ByteRows::of(node.source(0), lists.picks / picks_per_input * tiled.argument.width as usize),
                    output: at::<u16>(node).wrapping_add(start).cast(),
                    picks_per_input: picks_per_input as i32,
                    ..tiled.argument
                };
                tiled.launch_groups(stream, lists.groups, argument)
            })
        })
    }
}
