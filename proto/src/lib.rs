//! The sublet.v1 protocol and its conversions to domain types.
//!
//! Conversions are `From` and `TryFrom` between [`v1`] and `sublet_domain`.

mod chat;
mod media;
mod model;
mod options;
mod reply;
mod request;
mod scalar;
mod status;

pub use status::{from_status, to_status};

/// The generated messages, clients and servers.
#[allow(missing_docs, clippy::all, clippy::unwrap_used)]
pub mod v1 {
    tonic::include_proto!("sublet.v1");
}

/// The public service's descriptors, for reflection.
pub const INFERENCE_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/inference.bin"));
