//! The engine: continuous batching, the prefix cache and speculative decoding on one thread, behind a handle that never
//! blocks.
//!
//! `driver` is the loop. It has the `roster` plan a step, carries that out on the `device` through `prefill` or `decode`,
//! and records what came of it. The device is a `runner` with its `drafter`s. Between two steps the `archive` moves
//! conversations to storage and back.

mod archive;
mod conversation;
mod decode;
mod device;
mod drafter;
mod driver;
mod fault;
mod handle;
mod job;
mod pictures;
mod pooling;
mod prefill;
mod queue;
mod roster;
mod runner;
mod setup;
mod status;
mod task;

pub use archive::SlotResult;
pub use handle::{Engine, SlotAction};
pub use job::{Job, JobEvent, JobEvents, pooled};
pub use pooling::Pooling;
pub(crate) use setup::{Setup, Started};
