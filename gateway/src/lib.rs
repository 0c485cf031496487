//! HTTP dialects and the public gRPC service.

mod config;

pub use config::{Config, TlsFiles};
