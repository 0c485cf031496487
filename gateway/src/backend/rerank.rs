//! Documents in the order of their scores.

use futures::{StreamExt, TryStreamExt, stream};
use sublet_domain::{Error, Options, Passage};
use sublet_proto::v1;
use sublet_telemetry::traced;

use super::{AT_ONCE, Backend, answer};
use crate::limits;
use crate::pictures::Picture;

/// Documents to be scored.
pub struct Search<M> {
    pub query: Passage<M>,
    pub documents: Vec<Passage<M>>,
    /// How many of the best are wanted.
    pub top_n: Option<u32>,
    pub options: Options,
}

impl Backend {
    pub async fn rerank<M: Into<Picture> + Clone>(&self, search: Search<M>) -> Result<v1::Ranking, Error> {
        let (Search { query, documents, top_n, options }, limit) = (search, limits::EMBEDDING_INPUTS);
        if !(1..=limit).contains(&documents.len()) {
            return Err(Error::Invalid(format!("there must be 1 to {limit} documents, not {}", documents.len())));
        }
        let _awake = self.awake().await;
        let score = |document| async {
            let request = self.prepare(query.clone().paired(document, options.clone())).await?;
            answer(self.decoder().embed(traced(v1::PreparedRequest::from(request))).await)
        };
        let scored: Vec<v1::Embedding> = stream::iter(documents).map(score).buffered(AT_ONCE).try_collect().await?;
        let rank = |(index, one): (u32, &v1::Embedding)| Some(v1::Rank { index, score: *one.values.first()? });
        let mut results: Vec<_> = (0..).zip(&scored).filter_map(rank).collect();
        results.sort_by(|one, other| other.score.total_cmp(&one.score));
        results.truncate(top_n.map_or(limit, |count| count as usize));
        Ok(v1::Ranking { results, tokens: scored.iter().map(|one| u64::from(one.tokens)).sum() })
    }
}
