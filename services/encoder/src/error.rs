//! Why the encoder cannot start or go on. A single request fails with `sublet_domain::Error`.

/// A failure that ends the service.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// llama.cpp could not load or compute.
    #[error(transparent)]
    Llama(#[from] sublet_llama::Error),
    /// The socket could not be opened.
    #[error(transparent)]
    Socket(#[from] sublet_sockets::Error),
    /// The arena could not be mapped.
    #[error(transparent)]
    Vram(#[from] sublet_vram::Error),
    /// The decoder computes on another device.
    #[error("the decoder's arena is on another device than the encoder: start both with the same device")]
    WrongDevice,
    /// The decoder would have no way to see this process die.
    #[error("the lease needs pidfds or /proc, and this system has neither ({0}): use --mmproj-mode resident")]
    NoProof(std::io::Error),
    /// The gRPC server failed.
    #[error("the encoder's server failed: {0}")]
    Server(#[from] tonic::transport::Error),
    /// A thread of the encoder panicked.
    #[error("the encoder crashed: {0}")]
    Crashed(#[from] tokio::task::JoinError),
}
