//! The experts that a router chooses: for a few tokens one by one, and for a prompt in groups.

mod grouped;
mod single;

use std::ffi::c_char;
use std::sync::Arc;

pub use single::Router;
use sublet_ggml::{Stored, Tensor};

use crate::arguments::{MOST_EXPERTS, MOST_SLOTS};
use crate::formats::{self, BLOCK};
use crate::module::Module;
use crate::products::matrix;
use crate::{Matmul, tiled};

/// With wider experts, the second half's block would not fit in an RTX 3090.
const MOST_INNER: usize = 2048;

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
    fn is_readable(self) -> bool {
        let known = formats::codebook(self.stack.kind()).is_some() && self.stack.shape()[0].is_multiple_of(BLOCK);
        known && self.stack.backend().is_gpu()
    }

    /// The first expert's, which `input`'s graph keeps alive.
    fn data(self, input: Tensor<'_>) -> *const c_char {
        matrix(self.stack, input).data.wrapping_add(self.start * self.stack.strides()[1])
    }
}

/// One of the three matrices of the routed experts, and perhaps of the shared one.
#[derive(Clone, Copy)]
struct Role<'a> {
    routed: ExpertRows<'a>,
    shared: Option<&'a Stored>,
}

impl Role<'_> {
    /// Whether one launch can take both.
    fn is_like(&self, other: &Self) -> bool {
        let kinds = |role: &Self| (role.routed.stack.kind(), role.shared.map(|shared| shared.kind()));
        kinds(self) == kinds(other)
    }
}

/// The sum, over each token's likeliest experts, of `down(swiglu(gate(x), up(x)))` times the expert's share.
pub struct RoutedExperts<'a> {
    /// Gate, up and down.
    roles: [Role<'a>; 3],
    used: usize,
}

impl<'a> RoutedExperts<'a> {
    /// None if the kernels cannot read the matrices, with `used` experts for each token. `shared` has the shared expert's
    /// gate, up and down matrices.
    pub fn new(
        [gate, up]: [ExpertRows<'a>; 2],
        down: &'a Stored,
        shared: [&'a Stored; 3],
        used: usize,
    ) -> Option<Self> {
        let ([inner, width, experts, _], first) = (down.shape(), up.stack.shape());
        let routed = [gate, up, ExpertRows { stack: down, start: 0, rows: width }];
        let shaped =
            gate.stack.shape() == first && [first[0], gate.rows, up.rows, first[2]] == [width, inner, inner, experts];
        let fits = used <= experts.min(MOST_SLOTS as usize - 1) && experts <= MOST_EXPERTS as usize;
        let can_join = |shared: &&Stored| Matmul::takes(shared) && !formats::has_grid(shared.kind());
        let joins = shared.iter().all(can_join) && shared[2].shape()[0] == inner;
        let roles = [0, 1, 2].map(|index| Role { routed: routed[index], shared: joins.then_some(shared[index]) });
        (shaped && fits && inner <= MOST_INNER && routed.iter().all(|it| it.is_readable()))
            .then_some(Self { roles, used })
    }

    /// Whether [`Self::one_by_one`] takes in the shared expert too.
    pub fn has_shared(&self) -> bool {
        self.roles[0].shared.is_some()
    }

    /// The same for the routed experts alone.
    pub fn without_shared(self) -> Self {
        Self { roles: self.roles.map(|role| Role { shared: None, ..role }), ..self }
    }

    /// An expert's inner width, the model's width, and the number of experts.
    fn sizes(&self) -> [usize; 3] {
        let [inner, width, experts, _] = self.roles[2].routed.stack.shape();
        [inner, width, experts]
    }

    /// The first half's launches: the roles of each, and the number of the first.
    fn ups(&self) -> impl Iterator<Item = (&[Role<'a>], usize)> {
        self.roles[..2].chunk_by(Role::is_like).zip(0..)
    }

    pub(crate) fn modules(&self) -> impl Iterator<Item = Arc<Module>> {
        self.roles.iter().flat_map(|role| [self.single_module(role), tiled::module(role.routed.stack.kind())])
    }
}
