//! The experts that a router chooses: for a few tokens one by one, and for a prompt in groups.

use std::ffi::{CStr, c_char};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use sublet_ggml::{Node, Stored, Tensor, Type};

use crate::arguments::{
    BOTH, CHOICE_WARPS, Choice, Codebook, ExpertSum, GATE_ALONE, GROUP_PICKS, GROUP_WARP_ROWS, GROUP_WARPS,
    GROUPING_THREADS, Group, Grouped, Grouping, MOST_COLUMNS, MOST_EXPERTS, MOST_TILE_ROWS, Matrix, ROUNDING_THREADS,
    ROUTED_THREADS, Routed, TILE_BYTES, UP_ALONE,
};
use crate::formats::{self, BLOCK};
use crate::module::{Launch, Module, PRODUCTS, at, expect, source};
use crate::products::matrix;

/// Beyond this, enough tokens share an expert for groups to pay.
const MOST_SINGLE_TOKENS: usize = 48;
const WARP: usize = 32;

static SOURCE: &str = source!("arguments.h", "instructions.cu", "prelude.cu", "formats.cu", "routed.cu", "grouped.cu");

/// The same rows of every expert in a stack. Some files have an expert's gate and up matrices as one.
#[derive(Clone, Copy)]
pub struct ExpertRows<'a> {
    /// `[width, all rows, experts]`.
    pub stack: &'a Stored,
    /// The first row.
    pub start: usize,
    /// How many there are.
    pub rows: usize,
}

impl ExpertRows<'_> {
    /// The rows of a tile that holds `parts` of these. Rows have an even size, so eight start on a multiple of 16 bytes.
    fn tile_rows(self, parts: usize) -> Option<usize> {
        let known = formats::codebook(self.stack.kind()).is_some() && self.stack.shape()[0].is_multiple_of(BLOCK);
        let fits = |&tile_rows: &usize| parts * tile_rows * self.stack.strides()[1] <= TILE_BYTES as usize;
        [MOST_TILE_ROWS as usize, 8].into_iter().find(fits).filter(|_| known && self.stack.backend().is_gpu())
    }

    fn codebook(self) -> Codebook {
        *formats::codebook(self.stack.kind()).expect("the format has a kernel")
    }

    /// The first expert's, which `input`'s graph keeps alive.
    fn data(self, input: Tensor<'_>) -> *const c_char {
        matrix(self.stack, input).data.wrapping_add(self.start * self.stack.strides()[1])
    }

    /// Its first and its second half.
    fn halves(self) -> [Self; 2] {
        [0, self.rows / 2].map(|start| Self { start: self.start + start, rows: self.rows / 2, ..self })
    }
}

/// One launch's two matrices, in one format, and what they are of the first half.
type Pair<'a> = ([ExpertRows<'a>; 2], u32);

fn routed(([first, second], which): Pair<'_>, tile_rows: usize, used: usize, input: Tensor<'_>) -> Routed {
    Routed {
        weights: Matrix { data: second.data(input), ..matrix(second.stack, input) },
        gates: first.data(input),
        expert_bytes: first.stack.strides()[2] as i64,
        chosen: null(),
        shares: null(),
        input: null(),
        output: null_mut(),
        width: first.stack.shape()[0] as i32,
        rows: first.rows as i32,
        tile_rows: tile_rows as i32,
        used: used as i32,
        which: which as i32,
        codebook: first.codebook(),
    }
}

fn grouped((pair, which): Pair<'_>, used: usize, input: Tensor<'_>) -> Grouped {
    Grouped {
        weights: pair.map(|matrix| matrix.data(input)),
        expert_bytes: pair[0].stack.strides()[2] as i64,
        groups: null(),
        picks: null(),
        input: null(),
        output: null_mut(),
        width: pair[0].stack.shape()[0] as i32,
        rows: pair[0].rows as i32,
        used: used as i32,
        which: which as i32,
        codebook: pair[0].codebook(),
    }
}

/// The sum, over each token's likeliest experts, of `down(swiglu(gate(x), up(x)))` times the expert's share.
pub struct RoutedExperts<'a> {
    ups: Vec<Pair<'a>>,
    down: ExpertRows<'a>,
    used: usize,
}

/// A choice has every pick's expert, and then every pick's share.
fn shares(choice: &Node) -> *mut f32 {
    at::<f32>(choice).wrapping_add(choice.elements() / 2)
}

impl<'a> RoutedExperts<'a> {
    /// None if the kernels cannot read the matrices, with `used` experts for each token.
    pub fn new(gate: ExpertRows<'a>, up: ExpertRows<'a>, down: &'a Stored, used: usize) -> Option<Self> {
        let ([inner, width, experts, _], first) = (down.shape(), up.stack.shape());
        let down = ExpertRows { stack: down, start: 0, rows: width };
        let shaped =
            gate.stack.shape() == first && [first[0], gate.rows, up.rows, first[2]] == [width, inner, inner, experts];
        let few = used <= WARP.min(experts) && experts <= MOST_EXPERTS as usize;
        let tiled = gate.tile_rows(2).and(up.tile_rows(2)).and(down.tile_rows(used)).is_some();
        let ups = if gate.stack.kind() == up.stack.kind() {
            vec![([gate, up], BOTH)]
        } else {
            vec![(gate.halves(), GATE_ALONE), (up.halves(), UP_ALONE)]
        };
        (shaped && few && tiled && width.max(used * inner) <= MOST_COLUMNS as usize).then_some(Self { ups, down, used })
    }

    pub(crate) fn module(kind: Type) -> Arc<Module> {
        formats::module(SOURCE, kind)
    }

    /// For an `input` of `[width, tokens]`, and the router's `logits` of `[experts, tokens]`.
    pub fn apply<'g>(&self, input: Tensor<'g>, logits: Tensor<'g>) -> Tensor<'g> {
        let ([_, width, experts, _], tokens, used) = (self.down.stack.shape(), input.shape()[1], self.used);
        expect(input, Type::F32, width * tokens);
        expect(logits, Type::F32, experts * tokens);
        // SAFETY: the sizes are those of the tensors.
        let choice = unsafe {
            input.graph().kernel(Type::I32, &[2 * used * tokens], &[logits], move |node, stream| {
                let warps = CHOICE_WARPS as usize;
                let launch = Launch::new(c"choose_experts", [tokens.div_ceil(warps), 1, 1], warps * WARP);
                let [experts, used, tokens] = [experts, used, tokens].map(|size| size as i32);
                let (logits, chosen) = (at(node.source(0)), at(node));
                PRODUCTS.launch(stream, launch, Choice { logits, chosen, shares: shares(node), experts, used, tokens })
            })
        };
        if tokens <= MOST_SINGLE_TOKENS { self.one_by_one(input, choice) } else { self.in_groups(input, choice) }
    }

    fn one_by_one<'g>(&self, input: Tensor<'g>, choice: Tensor<'g>) -> Tensor<'g> {
        let ([inner, width, ..], tokens, used) = (self.down.stack.shape(), input.shape()[1], self.used);
        // For so many blocks along x, each with so many parts in its tile.
        let half = |kernel: &'static CStr,
                    pairs: &[Pair<'_>],
                    [across, parts]: [usize; 2],
                    results: usize,
                    input: Tensor<'g>| {
            let launch = |&pair @ ([first, _], _): &Pair<'_>| {
                let tile_rows = first.tile_rows(parts).expect("`new` has found that it has one");
                (
                    Self::module(first.stack.kind()),
                    [across, first.rows / tile_rows, 1],
                    routed(pair, tile_rows, used, input),
                )
            };
            let launches: Vec<_> = pairs.iter().map(launch).collect();
            // SAFETY: the sizes are those of the tensors, and the choice names only experts that there are.
            unsafe {
                input.graph().kernel(Type::F32, &[results, tokens], &[input, choice], move |node, stream| {
                    let (input, choice) = (at(node.source(0)), node.source(1));
                    launches.iter().try_for_each(|(module, grid, fixed)| {
                        let argument =
                            Routed { input, output: at(node), chosen: at(choice), shares: shares(choice), ..*fixed };
                        module.launch(stream, Launch::new(kernel, *grid, ROUTED_THREADS as usize), argument)
                    })
                })
            }
        };
        let activations = half(c"routed_up", &self.ups, [used * tokens, 2], used * inner, input);
        // The second kernel reads the choice before it waits, so nothing may come between the two.
        half(c"routed_down", &[([self.down; 2], BOTH)], [tokens, used], width, activations).schedule()
    }

    fn in_groups<'g>(&self, input: Tensor<'g>, choice: Tensor<'g>) -> Tensor<'g> {
        let (graph, used) = (input.graph(), self.used);
        let ([inner, width, experts, _], tokens) = (self.down.stack.shape(), input.shape()[1]);
        let (picks, halves) = (used * tokens, width * tokens);
        let groups = picks.min(picks / GROUP_PICKS as usize + experts);
        // A grouping has the input's halves, then the picks, then the groups.
        let lists = move |grouping: &Node| {
            let first = at::<i32>(grouping).wrapping_add(halves / 2);
            (first, first.wrapping_add(picks).cast::<Group>())
        };
        let words = halves / 2 + picks + groups * size_of::<Group>() / size_of::<i32>();
        // SAFETY: the sizes are those of the tensors, and the choice names only experts that there are.
        let grouping = unsafe {
            graph.kernel(Type::I32, &[words], &[input, choice], move |node, stream| {
                let [pick_count, group_count, input_count] = [picks, groups, halves].map(|count| count as i32);
                let threads = GROUPING_THREADS as usize;
                let launch = Launch::new(c"group_picks", [1 + halves.div_ceil(8 * threads), 1, 1], threads);
                let (input, chosen, (picks, groups)) = (at(node.source(0)), at(node.source(1)), lists(node));
                let argument =
                    Grouping { chosen, input, groups, picks, halves: at(node), pick_count, group_count, input_count };
                PRODUCTS.launch(stream, launch, argument)
            })
        };
        let half = |kernel: &'static CStr, pairs: &[Pair<'_>], results: usize, input: Tensor<'g>| {
            let launch = |&pair @ ([first, _], _): &Pair<'_>| {
                (first.stack.kind(), Self::module(first.stack.kind()), grouped(pair, used, input))
            };
            let launches: Vec<_> = pairs.iter().map(launch).collect();
            // SAFETY: as above.
            unsafe {
                graph.kernel(Type::F16, &[results, picks], &[input, grouping], move |node, stream| {
                    launches.iter().try_for_each(|(kind, module, fixed)| {
                        let (launch, (picks, groups)) =
                            (group_launch(kernel, *kind, fixed.rows as usize, groups), lists(node.source(1)));
                        module.launch(
                            stream,
                            launch,
                            Grouped { groups, picks, input: at(node.source(0)), output: at(node), ..*fixed },
                        )
                    })
                })
            }
        };
        let activations = half(c"grouped_up", &self.ups, inner, grouping);
        let each = half(c"grouped_down", &[(self.down.halves(), BOTH)], width, activations);
        // SAFETY: as above.
        unsafe {
            graph.kernel(Type::F32, &[width, tokens], &[each, choice], move |node, stream| {
                let (input, shares) = (at(node.source(0)), shares(node.source(1)));
                let argument = ExpertSum { input, shares, output: at(node), width: width as i32, used: used as i32 };
                PRODUCTS.launch(
                    stream,
                    Launch::new(c"sum_experts", [tokens, 1, 1], ROUNDING_THREADS as usize),
                    argument,
                )
            })
        }
        .schedule()
    }
}

fn group_launch(kernel: &'static CStr, kind: Type, rows: usize, groups: usize) -> Launch {
    let (bytes, warps) = (kind.bytes(BLOCK), GROUP_WARPS as usize);
    let block_rows = warps * GROUP_WARP_ROWS as usize;
    // grouped.cu's `GroupSpace`, and the word that a format may read past it.
    let chunks = (if bytes.is_multiple_of(16) { bytes / 16 } else { (bytes + 29) / 16 }) | 1;
    let shared_bytes = Type::F16.bytes(GROUP_PICKS as usize * BLOCK) + 16 * (2 * block_rows * chunks + 1);
    Launch { shared_bytes, ..Launch::new(kernel, [rows / block_rows, groups, 1], warps * WARP) }
}
