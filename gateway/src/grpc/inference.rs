//! `sublet.v1.Inference`.

use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use sublet_domain::{self as domain, Error, Event};
use sublet_proto::v1::inference_server::Inference;
use sublet_proto::{to_status, v1};
use tonic::{Request, Response, Status};

use crate::backend::{Backend, Search};

type Answer<T> = Result<Response<T>, Status>;
type Events = BoxStream<'static, Result<v1::Event, Status>>;

pub struct Service(pub Arc<Backend>);

async fn answer<T: Into<W>, W>(work: impl Future<Output = Result<T, Error>>) -> Answer<W> {
    work.await.map(|value| Response::new(value.into())).map_err(to_status)
}

impl Service {
    async fn whole(&self, request: impl TryInto<domain::Request, Error = Error>) -> Result<v1::Reply, Error> {
        let request = request.try_into()?;
        let with_tokens = request.options.logprobs.is_some();
        let reply = self.0.reply(request).await?.single().await?;
        Ok(v1::Reply {
            content: reply.content,
            reasoning: reply.reasoning,
            tool_calls: reply.tool_calls.into_iter().map(Into::into).collect(),
            tokens: reply.tokens.into_iter().filter(|_| with_tokens).map(Into::into).collect(),
            summary: Some(reply.summary.into()),
        })
    }

    async fn streamed(&self, request: impl TryInto<domain::Request, Error = Error>) -> Result<Events, Error> {
        let mut request = request.try_into()?;
        request.options.stream = true;
        let with_tokens = request.options.logprobs.is_some();
        let replies = self.0.reply(request).await?;
        let accepted = replies.prompt_tokens.into_iter().map(|prompt_tokens| Ok(Event::Accepted { prompt_tokens }));
        let rest = replies.events.map_ok(move |(_, mut event)| {
            if let (Event::Delta(delta), false) = (&mut event, with_tokens) {
                delta.tokens.clear();
            }
            event
        });
        Ok(stream::iter(accepted).chain(rest).map(|event| event.map(Into::into).map_err(to_status)).boxed())
    }
}

#[tonic::async_trait]
impl Inference for Service {
    type StreamChatStream = Events;
    type StreamCompleteStream = Events;
    type StreamInfillStream = Events;

    async fn chat(&self, request: Request<v1::ChatRequest>) -> Answer<v1::Reply> {
        answer(self.whole(request.into_inner())).await
    }

    async fn stream_chat(&self, request: Request<v1::ChatRequest>) -> Answer<Events> {
        answer(self.streamed(request.into_inner())).await
    }

    async fn complete(&self, request: Request<v1::CompletionRequest>) -> Answer<v1::Reply> {
        answer(self.whole(request.into_inner())).await
    }

    async fn stream_complete(&self, request: Request<v1::CompletionRequest>) -> Answer<Events> {
        answer(self.streamed(request.into_inner())).await
    }

    async fn infill(&self, request: Request<v1::InfillRequest>) -> Answer<v1::Reply> {
        answer(self.whole(request.into_inner())).await
    }

    async fn stream_infill(&self, request: Request<v1::InfillRequest>) -> Answer<Events> {
        answer(self.streamed(request.into_inner())).await
    }

    async fn apply_template(&self, request: Request<v1::ChatRequest>) -> Answer<v1::RenderedPrompt> {
        let request = domain::Request::try_from(request.into_inner());
        answer(async { self.0.render(self.0.prepare(request?).await?).await }).await
    }

    async fn tokenize(&self, request: Request<v1::TokenizeRequest>) -> Answer<v1::TokenizeResponse> {
        answer(self.0.tokenize(request.into_inner())).await
    }

    async fn detokenize(&self, request: Request<v1::DetokenizeRequest>) -> Answer<v1::DetokenizeResponse> {
        answer(self.0.detokenize(request.into_inner())).await
    }

    async fn embed(&self, request: Request<v1::EmbedRequest>) -> Answer<v1::Embedding> {
        let request = domain::Request::try_from(request.into_inner());
        answer(async { self.0.embed(self.0.prepare(request?).await?).await }).await
    }

    async fn rerank(&self, request: Request<v1::RerankRequest>) -> Answer<v1::Ranking> {
        let v1::RerankRequest { query, documents, top_n, .. } = request.into_inner();
        answer(async {
            let query = query.ok_or_else(|| Error::Invalid("query is required".into()))?.read("query")?;
            let documents = documents.into_iter().enumerate().map(|(at, one)| one.read(&format!("documents[{at}]")));
            let documents = documents.collect::<Result<_, _>>()?;
            self.0.rerank(Search { query, documents, top_n, options: domain::Options::default() }).await
        })
        .await
    }

    async fn get_model(&self, _: Request<v1::GetModelRequest>) -> Answer<v1::ModelInfo> {
        answer(async {
            let name = self.0.name().await?.to_owned();
            Ok(v1::ModelInfo { name, ..self.0.model().await?.into() })
        })
        .await
    }

    async fn get_status(&self, _: Request<v1::GetStatusRequest>) -> Answer<v1::EngineStatus> {
        answer(self.0.status()).await
    }
}
