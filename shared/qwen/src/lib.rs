//! Sublet's own runner, for the architectures `qwen35`, `qwen35moe` and `qwen4exp`.
//!
//! `forward` is the model, and reads like it. The operations that it names are in `ops`, each with a plain form and
//! perhaps a kernel. The runner knows slots and pages, and nothing of requests.

mod adapters;
mod cache;
mod check;
mod embedding;
mod feed;
mod forward;
mod frames;
mod graphs;
mod header;
mod index_feed;
mod model;
mod ngrams;
mod ops;
mod outputs;
mod reader;
mod runner;
mod sequence;
mod settings;
mod shape;
mod sizes;
mod trail;
mod weights;

pub use model::{Model, Opened};
pub use outputs::Outputs;
pub use runner::{Draft, Part, Runner, Wanted};
pub use settings::{Needs, Settings};
pub use shape::Output;
pub use sizes::PAGE;
pub use sublet_kernels::Forms;
