//! Why there is no report.

use std::io;
use std::path::PathBuf;

/// What stops the whole command. A measure that goes wrong is part of the report instead.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The flags contradict each other or name no measure.
    #[error("{0}")]
    Flags(String),
    /// The file of prompts cannot be used.
    #[error("cannot read the prompts in {}: {problem}", path.display())]
    Prompts {
        /// The file.
        path: PathBuf,
        /// What is wrong, and on which line.
        problem: String,
    },
    /// A server does not answer even the smallest request.
    #[error("cannot measure {url}: {problem}")]
    Server {
        /// Where the request went.
        url: String,
        /// The server's reason, or the connection's.
        problem: String,
    },
    /// A picture could not be encoded.
    #[error("cannot make a picture: {0}")]
    Picture(#[from] image::ImageError),
    /// Standard output is closed or full.
    #[error("cannot print the report: {0}")]
    Output(io::Error),
}
