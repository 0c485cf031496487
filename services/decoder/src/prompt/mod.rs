//! From a request to the tokens that the model reads.

mod config;

pub use config::TextConfig;
