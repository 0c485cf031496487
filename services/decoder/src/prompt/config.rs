//! The flags that shape jobs.

use sublet_chat::ChatConfig;
use sublet_domain::TokenCount;

use crate::engine::Pooling;

/// The server's defaults for prompts and replies.
#[derive(Clone, Debug, PartialEq)]
pub struct TextConfig {
    /// Templates, thinking and sampling.
    pub chat: ChatConfig,
    /// The longest reply, unless a request says otherwise.
    pub max_tokens: Option<TokenCount>,
    /// Whether cached prefixes may be used, unless a request says otherwise.
    pub cache_prompt: bool,
    /// Whether prompts may be embedded, and how.
    pub embeddings: Embeddings,
}

/// What the server does when it is asked for an embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Embeddings {
    /// It makes none.
    Off,
    /// It pools as the model's file says.
    AsInFile,
    /// It pools this way.
    Pooled(Pooling),
    /// It refuses, since there would be a vector for each token.
    Unpooled,
}

impl Embeddings {
    /// Whether the server reranks.
    pub fn are_scores(self) -> bool {
        self == Self::Pooled(Pooling::Score)
    }
}

impl Default for TextConfig {
    fn default() -> Self {
        Self { chat: ChatConfig::default(), max_tokens: None, cache_prompt: true, embeddings: Embeddings::Off }
    }
}
