//! The private Unix sockets that join the services, and the way to an encoder on another machine.

mod address;
mod descriptor;
mod grpc;
mod identity;
mod listener;
mod remote;

pub use address::{Socket, Sockets};
pub use descriptor::{receive_descriptor, send_descriptor};
pub use grpc::{MAX_MESSAGE_BYTES, server};
pub use identity::Identity;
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
    /// The file cannot be an [`Identity`].
    #[error("cannot use {} as --encoder-identity ({cause}); docs/deploy.md shows how to make one", path.display())]
    Identity {
        /// The file.
        path: std::path::PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// The system refused.
    #[error("cannot listen on {address}: {cause}")]
    Listen {
        /// The socket.
        address: String,
        /// The system's reason.
        cause: std::io::Error,
    },
}
