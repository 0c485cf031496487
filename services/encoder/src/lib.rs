//! The encoder service: pictures, videos and sounds in, embeddings out.

mod config;
mod decode;
mod embeddings;
mod error;
mod fit;
mod footprint;
mod inputs;
mod lessee;
mod reader;
mod service;
mod sound;
mod start;
mod video;
mod worker;

pub use config::{Config, Limits, Mode};
pub use error::Error;
pub use footprint::{Footprint, footprint};
pub use reader::{READER_COMMAND, Reader, read_as_child};
pub use start::serve;
