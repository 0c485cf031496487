//! Why the gateway could not start.

use std::io;
use std::path::PathBuf;

/// A failure to start, in one line.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Another process has the port.
    #[error("port {port} on {host} is in use; choose another with {flag}")]
    PortInUse {
        /// The address asked for.
        host: String,
        /// The port asked for.
        port: u16,
        /// The flag that sets it.
        flag: &'static str,
    },
    /// The address cannot be bound.
    #[error("cannot listen on {host}, port {port}: {cause}")]
    Listen {
        /// The address asked for.
        host: String,
        /// The port asked for.
        port: u16,
        /// The system's reason.
        cause: io::Error,
    },
    /// A file or folder named by a flag cannot be used.
    #[error("cannot use {flag} {}: {cause}", path.display())]
    File {
        /// The flag.
        flag: &'static str,
        /// Its value.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// The built-in descriptors are broken.
    #[error("cannot set up gRPC reflection: {0}")]
    Reflection(#[from] tonic_reflection::server::Error),
}
