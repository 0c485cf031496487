//! The encoder service: pictures in, embeddings out.

mod cache;
mod config;
mod decode;
mod embeddings;
mod error;
mod footprint;
mod lessee;
mod pictures;
mod service;
mod start;
mod worker;

pub use config::{Config, Limits, Mode};
pub use error::Error;
pub use footprint::{Footprint, footprint};
pub use start::serve;
