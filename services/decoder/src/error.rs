//! Why the decoder cannot start or go on.

/// A failure of the decoder as a whole. One request's failure is a [`sublet_domain::Error`].
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model, a context or the device failed.
    #[error(transparent)]
    Llama(#[from] sublet_llama::Error),
    /// The draft model cannot draft for the model.
    #[error("cannot draft with {}: {cause}", path.display())]
    DraftModel {
        /// Its file.
        path: std::path::PathBuf,
        /// Why not.
        cause: String,
    },
    /// The arena could not be made.
    #[error(transparent)]
    Arena(#[from] sublet_vram::Error),
    /// A socket could not be bound.
    #[error(transparent)]
    Socket(#[from] sublet_sockets::Error),
    /// The template or a default setting is wrong.
    #[error(transparent)]
    Text(#[from] sublet_domain::Error),
    /// The gRPC server failed.
    #[error("the decoder's gRPC server failed: {0}")]
    Transport(#[from] tonic::transport::Error),
    /// The system refused a thread.
    #[error("cannot start the engine's thread: {0}")]
    Thread(std::io::Error),
    /// The engine's thread panicked.
    #[error("the engine's thread has ended")]
    EngineEnded,
}
