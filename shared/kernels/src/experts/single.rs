//! A few tokens' experts, with their router, in three launches.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use sublet_ggml::{Node, Stored, Tensor, Type};

use super::{Role, RoutedExperts};
use crate::arguments::{
    ByteRows, MOST_SUMMED_ROWS, PRODUCT_ROWS, PRODUCT_THREADS, PRODUCT_TOKENS, ROUTED_WARPS, Rounding, Routed, Routing,
    STRIPE,
};
use crate::formats::{self, BLOCK};
use crate::module::{Launch, Module, PRODUCTS, at, expect, source};
use crate::products::{is_readable, matrix};
use crate::rounded::{NO_ROUNDING, Rounded};

/// Beyond this, enough tokens share an expert for groups to pay.
const MOST_TOKENS: usize = 48;
const WARP: usize = 32;

static SOURCE: &str = source!("arguments.h", "instructions.cu", "prelude.cu", "formats.cu", "routed.cu");

/// The matrices that give the logits of the routed experts and of the shared one.
#[derive(Clone, Copy)]
pub struct Router<'a>([&'a Stored; 2]);

impl<'a> Router<'a> {
    /// None if the kernel cannot read them.
    pub fn new(router: &'a Stored, weigher: &'a Stored) -> Option<Self> {
        (is_readable(router) && is_readable(weigher)).then_some(Self([router, weigher]))
    }

    /// The input in bytes, and then the routes. If it is `rounded` by a norm, that is taken anew.
    fn apply<'g>(self, input: Tensor<'g>, rounded: Rounded<'g>) -> Tensor<'g> {
        let ([width, experts, ..], tokens, norm) = (self.0[0].shape(), rounded.tokens, rounded.norm);
        let sources = norm.map_or_else(|| vec![input], |norm| vec![norm.input, norm.weights]);
        expect(sources[0], Type::F32, width * tokens);
        let ([router, weigher], epsilon) = (self.0.map(|it| matrix(it, input)), norm.map(|norm| norm.epsilon));
        let (rows, each) = (PRODUCT_ROWS as usize, PRODUCT_TOKENS as usize);
        let grid = [experts / rows + 1 + each * width.div_ceil(STRIPE as usize), tokens.div_ceil(each), 1];
        let words = ByteRows::words(width * tokens) + tokens * (experts + 2);
        // SAFETY: the sizes are those of the tensors.
        unsafe {
            input.graph().kernel(Type::F32, &[words], &sources, move |node, stream| {
                let rounding = Rounding {
                    input: at(node.source(0)),
                    norm: epsilon.map_or(null(), |_| at::<f32>(node.source(1)).cast_const()),
                    bytes: ByteRows::of(node, width * tokens),
                    width: width as i32,
                    epsilon: epsilon.unwrap_or(0.0),
                    ..NO_ROUNDING
                };
                let (routes, experts, tokens) = (routes(node, width * tokens), experts as i32, tokens as i32);
                let argument = Routing { router, weigher, rounding, routes, experts, tokens };
                PRODUCTS.launch(stream, Launch::new(c"route", grid, PRODUCT_THREADS as usize), argument)
            })
        }
    }
}

fn routes(routing: &Node, inputs: usize) -> *mut f32 {
    at::<f32>(routing).wrapping_add(ByteRows::words(inputs))
}

/// The rows of each of at most so many parts. A warp takes up to eight short rows at a time.
fn part_rows(Routed { rows, .. }: &Routed, width: usize, parts: usize) -> usize {
    (*rows as usize).div_ceil(parts.max(1)).next_multiple_of(8 / (width / BLOCK).next_power_of_two().min(8))
}

impl RoutedExperts<'_> {
    /// Whether so many tokens go [one by one](Self::one_by_one), and not [in groups](Self::in_groups).
    pub fn are_few(tokens: usize) -> bool {
        tokens <= MOST_TOKENS
    }

    fn slots(&self) -> usize {
        self.used + usize::from(self.has_shared())
    }

    pub(super) fn single_module(&self, Role { routed, shared }: &Role<'_>) -> Arc<Module> {
        let defines = [
            format!("SHARED_FORMAT={}", formats::name(shared.map_or(Type::Q8_0, |shared| shared.kind()))),
            format!("BLOCKS={}", routed.stack.shape()[0] / BLOCK),
            format!("SLOTS={}", self.used + 1),
        ];
        formats::module(SOURCE, routed.stack.kind(), defines)
    }

    /// One launch's, but for the graph's own tensors and the parts' size.
    fn argument(&self, roles: &[Role<'_>], input: Tensor<'_>) -> Routed {
        let Role { routed, shared } = roles[0];
        Routed {
            weights: [0, 1].map(|index| roles.get(index).map_or(null(), |role| role.routed.data(input))),
            shared: [0, 1]
                .map(|index| roles.get(index).and_then(|it| it.shared).map_or(null(), |it| matrix(it, input).data)),
            expert_bytes: routed.stack.strides()[2] as i64,
            routes: null(),
            input: NO_ROUNDING.bytes,
            raised: null_mut(),
            addend: null(),
            output: null_mut(),
            rows: routed.rows as i32,
            part_rows: 0,
            matrices: roles.len() as i32,
            tokens: input.shape()[1] as i32,
            experts: routed.stack.shape()[2] as i32,
            used: self.used as i32,
            slots: self.slots() as i32,
            shared_levels: shared.map_or([0; _], |shared| formats::known_codebook(shared.kind()).levels),
            codebook: formats::known_codebook(routed.stack.kind()),
        }
    }

    /// For an `input` of `[width, tokens]`. The result has the shared expert's part if it [can](Self::has_shared), and
    /// `addend`.
    pub fn one_by_one<'g>(
        &self,
        router: Router<'_>,
        (input, rounded): (Tensor<'g>, Rounded<'g>),
        addend: Option<Tensor<'g>>,
    ) -> Tensor<'g> {
        let ([inner, width, experts], tokens, slots) = (self.sizes(), rounded.tokens, self.slots());
        assert_eq!(router.0.map(|matrix| matrix.shape()), [[width, experts, 1, 1], [width, 1, 1, 1]]);
        addend.iter().for_each(|&addend| expect(addend, Type::F32, width * tokens));
        // The last kernel reads the routes before it waits, so nothing may come between the three.
        let (addend, routing) = (addend.map(Tensor::schedule), router.apply(input, rounded));
        let launch =
            |(roles, first): (&[Role<'_>], _)| (self.single_module(&roles[0]), self.argument(roles, input), first);
        let ups: Vec<_> = self.ups().map(launch).collect();
        // SAFETY: the sizes are those of the tensors, and the kernels choose only experts that there are.
        let raised = unsafe {
            input.graph().kernel(Type::F32, &[inner, 2, slots, tokens], &[routing], move |node, stream| {
                ups.iter().try_for_each(|(module, fixed, first)| {
                    let (kernel, warps, all) =
                        (c"routed_up", ROUTED_WARPS as usize, tokens * slots * fixed.matrices as usize);
                    let part_rows =
                        part_rows(fixed, width, module.resident_blocks(kernel, warps * WARP)? * warps / all);
                    let argument = Routed {
                        routes: routes(node.source(0), width * tokens),
                        input: ByteRows::of(node.source(0), width * tokens),
                        raised: at::<f32>(node).wrapping_add(first * inner),
                        part_rows: part_rows as i32,
                        ..*fixed
                    };
                    let blocks = (all * inner.div_ceil(part_rows)).div_ceil(warps);
                    module.launch(stream, Launch::new(kernel, [blocks, 1, 1], warps * WARP), argument)
                })
            })
        };
        let ((module, fixed, _), adds) = (launch((&self.roles[2..], 0)), addend.is_some());
        let sources: Vec<_> = [raised, routing].into_iter().chain(addend).collect();
        // SAFETY: as above.
        unsafe {
            input.graph().kernel(Type::F32, &[width, tokens], &sources, move |node, stream| {
                let (kernel, threads) = (c"routed_down", slots * WARP);
                let parts = module.resident_blocks(kernel, threads)? / tokens;
                let part_rows = part_rows(&fixed, inner, parts).min(threads.min(MOST_SUMMED_ROWS as usize));
                let argument = Routed {
                    routes: routes(node.source(1), width * tokens),
                    raised: at(node.source(0)),
                    addend: if adds { at::<f32>(node.source(2)).cast_const() } else { null() },
                    output: at(node),
                    part_rows: part_rows as i32,
                    ..fixed
                };
                module.launch(stream, Launch::new(kernel, [tokens, width.div_ceil(part_rows), 1], threads), argument)
            })
        }
        .schedule()
    }
}
