//! Sublet's kernels. All but one are for CUDA: NVRTC compiles them for the card that is there, so the build needs no toolkit.
//!
//! Each operation is a type whose `new` says whether its kernels can serve some weights, and whose `apply` adds them to a
//! graph. Nothing is compiled before the first launch, so a card or a driver that cannot run them fails there. The
//! self-check meets that failure first, and notes it in the [`Forms`].

mod ahead;
mod delta_net;
mod experts;
mod formats;
mod forms;
mod host_matmul;
mod indexer;
mod look_up;
mod matmul;
mod module;
mod nvrtc;
mod paged_attention;
mod paged_plan;
mod products;
mod random;
mod rounded;
mod screen;
mod shortlist;
mod streams;
mod tiled;
mod tower;

#[allow(dead_code, non_camel_case_types, non_upper_case_globals, clippy::all)]
mod arguments {
    include!(concat!(env!("OUT_DIR"), "/arguments.rs"));
}

pub use ahead::compile_ahead;
pub use delta_net::{DeltaNet, DeltaStep};
pub use experts::{ExpertRows, RoutedExperts, Router};
pub use forms::{Form, Forms, run_trial};
pub use host_matmul::HostMatmul;
pub use indexer::{IndexShape, IndexStep, Indexer};
pub use look_up::LookUp;
pub use matmul::Matmul;
pub use paged_attention::{AttentionStep, PagedAttention};
pub use paged_plan::AttentionShape;
pub use products::SmallMatmul;
pub use random::Random;
pub use rounded::{Norm, Rounded};
pub use screen::Screen;
pub use shortlist::{likeliest, rank_blocks};
pub use streams::StreamMix;
pub use tower::{check_towers, serve_towers};
