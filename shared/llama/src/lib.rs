//! A safe wrapper of llama.cpp and the shim.

mod bicubic;
mod chat;
mod context;
mod model;
mod pass;
mod preprocess;
mod projector;
mod rows;
mod sampler;
mod scaling;
mod shortlist;
mod state;
mod tenant;
mod version;
mod vocabulary;

pub use chat::apply_built_in_template;
pub use context::{Context, ContextSettings, MemoryUse};
pub use model::Model;
pub use pass::{Batch, Outputs, Wanted};
pub use preprocess::{PictureSize, Prepared, Preprocessor};
pub use projector::{Projector, ProjectorSettings};
pub use rows::Rows;
pub use sampler::{Candidate, Stage};
pub use state::{Extent, Snapshot};
pub use sublet_ggml::{
    Backend, CacheType, CacheTypes, DeviceChoice, Error, Gguf, LoadMode, ModelSettings, Result, RopeScaling,
    RopeSettings, Row, Scratch, ScratchGuard, exit_now, keep_freed_memory,
};
pub use tenant::TenantNeeds;
pub use version::version;
pub use vocabulary::{InfillTokens, SpecialToken, Vocabulary};
