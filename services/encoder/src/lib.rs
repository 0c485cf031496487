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
mod tiff_palette;
mod worker;

pub use config::{Config, Limits, Mode};
pub use error::Error;
pub use footprint::{Footprint, footprint};
pub use start::serve;
