//! The private Unix sockets that join the services.

mod address;
mod descriptor;
mod grpc;
mod listener;

pub use address::{Socket, Sockets};
pub use descriptor::{receive_descriptor, send_descriptor};
pub use grpc::{MAX_MESSAGE_BYTES, server};
pub use listener::Listener;

/// A socket could not be named or opened.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text names no place for sockets.
    #[error("`{0}` is no place for sockets: give a folder, or @name, of at most {max} bytes", max = address::MAX_PLACE_BYTES)]
    Place(String),
    /// Another process listens there.
    #[error("another process already listens on {0}")]
    InUse(String),
    /// The system refused.
    #[error("cannot listen on {address}: {cause}")]
    Listen {
        /// The socket.
        address: String,
        /// The system's reason.
        cause: std::io::Error,
    },
}
