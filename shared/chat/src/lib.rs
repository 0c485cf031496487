//! The text side of a request: from a conversation to tokens, the choice of each token of the reply, and from those
//! back to thinking, content and tool calls. It knows nothing of what runs the model.

mod constraint;
mod format;
mod prompt;
mod reply;
pub mod sampling;
mod shared;

pub use prompt::{ChatConfig, InfillConfig, Prepared, PromptPart, Prompter, length};
pub use reply::Reader;
