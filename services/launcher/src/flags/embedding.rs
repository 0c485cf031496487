//! Embeddings and reranking.

use clap::{Args, ValueEnum};
use sublet_decoder::{Embeddings, Pooling};

use super::values::Switch;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Embeddings")]
pub struct EmbeddingFlags {
    /// Answer /v1/embeddings, beside chat
    #[arg(long, alias = "embedding", env = "LLAMA_ARG_EMBEDDINGS", switch("off"))]
    embeddings: bool,
    /// Answer /v1/rerank, with a model that has a classification head
    #[arg(long, alias = "rerank", env = "LLAMA_ARG_RERANKING", switch("off"))]
    reranking: bool,
    /// The pooling of embeddings [default: the model's]
    #[arg(long, env = "LLAMA_ARG_POOLING", value_name = "KIND")]
    pooling: Option<Kind>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Kind {
    None,
    Mean,
    Cls,
    Last,
    Rank,
}

impl EmbeddingFlags {
    pub fn config(&self) -> Embeddings {
        match self.pooling {
            _ if self.reranking => Embeddings::Pooled(Pooling::Score),
            _ if !self.embeddings => Embeddings::Off,
            None => Embeddings::AsInFile,
            Some(Kind::None) => Embeddings::Unpooled,
            Some(Kind::Mean) => Embeddings::Pooled(Pooling::Mean),
            Some(Kind::Cls) => Embeddings::Pooled(Pooling::First),
            Some(Kind::Last) => Embeddings::Pooled(Pooling::Last),
            Some(Kind::Rank) => Embeddings::Pooled(Pooling::Score),
        }
    }
}
