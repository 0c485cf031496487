//! Safe tensors, graphs, backends and GGUF files on ggml.
//!
//! A [`Stored`] tensor lasts: a weight or a cache. A [`Tensor`] is a node of one [`Graph`], which a [`Computer`] turns
//! into a [`Program`] that can run any number of times. ggml aborts on shapes that do not fit, so callers check what
//! comes from a file before they build with it.

mod architecture;
mod backend;
mod computer;
mod copies;
mod disk_rows;
mod error;
mod executor;
mod gguf;
mod graph;
mod host;
mod host_kernel;
mod kind;
mod loader;
mod log;
mod node;
mod operations;
mod parallel;
mod placement;
mod process;
mod rope;
mod settings;
mod source;
mod store;

pub use architecture::Architecture;
pub use backend::{Backend, DeviceChoice, c_path};
pub use computer::{Computer, Program, Read, Runs};
pub use copies::{HostCopy, Span, Stager, Stash};
pub use disk_rows::DiskRows;
pub use error::{Error, Result};
pub use executor::{Stream, Substitute, check_cuda, substitute_with};
pub use gguf::Gguf;
pub use graph::{Graph, Handle, Tensor};
pub use host::HostBuffer;
pub use host_kernel::Jobs;
pub use kind::Type;
pub use loader::{Loader, Loading, Place, Use};
pub use node::{Node, Operation};
pub use parallel::{in_bands, threads_for};
pub use placement::{Placement, Scratch, ScratchGuard};
pub use process::{exit_now, keep_freed_memory};
pub use rope::{GridRope, Rope, RopeScaling, RopeSettings};
pub use settings::{CacheType, CacheTypes, LoadMode, ModelSettings, Row};
pub use source::{NGRAM_TABLE, Source};
pub use store::{Store, Stored};
