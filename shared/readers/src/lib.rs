//! Runs the programs that read callers' files, confined, and caches what they make.

mod cache;
mod program;
mod sandbox;

pub use cache::Cache;
pub use program::{Program, Run, cores};
