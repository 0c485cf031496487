//! llama-server's own routes.

mod completion;
mod embeddings;
mod rerank;
mod result;
mod slots;
mod tokens;

pub use self::completion::{complete, infill};
pub use self::embeddings::embed;
pub use self::rerank::rerank;
pub use self::result::{Echo, Scored, settings};
pub use self::slots::manage_slot;
pub use self::tokens::{apply_template, detokenize, tokenize};
