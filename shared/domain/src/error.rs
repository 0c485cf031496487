//! Why a request failed, in terms that survive the trip between services.

use crate::TokenCount;

/// A failed request. The message is for the caller and names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The request is wrong, and will be wrong again.
    #[error("{0}")]
    Invalid(String),
    /// The prompt leaves no room for a reply. Agents know llama-server's words for this, and shorten their history.
    #[error("request ({prompt} tokens) exceeds the available context size ({context} tokens), try increasing it")]
    ContextExceeded {
        /// The prompt's length, pictures included.
        prompt: TokenCount,
        /// The context's length.
        context: TokenCount,
    },
    /// The request is past another limit that a conversation reaches by growing, so it has the same words. Agents take
    /// four digits in a row for the context's size, so the cause writes its numbers with commas.
    #[error("{0}, so the request exceeds the available context size")]
    TooLarge(String),
    /// The server was not started for this kind of request.
    #[error("{0}")]
    Unsupported(String),
    /// The queue is full.
    #[error("{0}")]
    Busy(String),
    /// A service is loading, restarting or stopping.
    #[error("{0}")]
    Unavailable(String),
    /// The server is at fault.
    #[error("{0}")]
    Internal(String),
}
