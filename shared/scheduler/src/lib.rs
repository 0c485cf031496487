//! The decoder's scheduler, as a pure state machine: it touches no tensor, starts no thread and reads no clock.
//!
//! Its driver loops over three calls. [`Scheduler::plan`] gives a [`Step`], which is plain data. The driver carries it
//! out on a runner, and tells what came of it with [`Scheduler::advance`] and [`Scheduler::finish`].

mod cache;
mod checkpoints;
mod chunk;
mod config;
mod moves;
mod paged;
mod request;
mod scheduler;
mod sequence;
mod slot;
mod step;
mod stored;
mod turns;
mod unified;

pub use cache::CacheUse;
pub use checkpoints::{Landmark, Place};
pub use chunk::PASS_IN_ROWS;
pub use config::{Config, Layout, Pages};
pub use request::{Caching, Request, RequestId, Source};
pub use scheduler::Scheduler;
pub use sequence::{Cell, PlacedGrid, Sequence};
pub use step::{CopyId, Facts, Move, Page, SlotSize, Start, Step, Work};
pub use stored::{Content, Conversation, Export, ExportId, Location, Piece, Saved};
pub use unified::Occupancy;
