//! The decoder service: the language model, its drafters and the arena.

mod config;
mod contexts;
mod embeddings;
mod engine;
mod error;
mod footprint;
mod lessor;
mod meter;
mod models;
mod prompt;
mod reply;
mod sequences;
mod service;
mod start;
mod tiers;

pub use config::{Config, EngineConfig, ModelConfig, Sizes, StorageConfig};
pub use engine::Pooling;
pub use error::Error;
pub use footprint::{Footprint, Planner};
pub use prompt::{Embeddings, TextConfig};
pub use start::serve;
pub use sublet_chat::{ChatConfig, InfillConfig};
pub use sublet_qwen::Forms;
