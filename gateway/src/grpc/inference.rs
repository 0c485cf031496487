//! `sublet.v1.Inference`.

use std::ops::Deref;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use sublet_domain::{self as domain, Error, Event};
use sublet_proto::v1::inference_server::Inference;
use sublet_proto::{to_status, v1};
use tonic::{Request, Response, Status};

use crate::backend::{Backend, Replies, Search, Transcription};
use crate::switchboard::{Hold, Order, Purpose, Switchboard};

type Answer<T> = Result<Response<T>, Status>;
type Events = BoxStream<'static, Result<v1::Event, Status>>;

pub struct Service(pub Arc<Backend>);

async fn answer<T: Into<W>, W>(work: impl Future<Output = Result<T, Error>>) -> Answer<W> {
    work.await.map(|value| Response::new(value.into())).map_err(to_status)
}

/// A request's model, which stays loaded while this lives.
struct Chosen {
    backend: Arc<Backend>,
    _hold: Option<Hold>,
}

impl Deref for Chosen {
    type Target = Backend;

    fn deref(&self) -> &Backend {
        &self.backend
    }
}

async fn joined(replies: Replies, with_tokens: bool) -> Result<v1::Reply, Error> {
    let reply = replies.single().await?;
    Ok(v1::Reply {
        content: reply.content,
        reasoning: reply.reasoning,
        tool_calls: reply.tool_calls.into_iter().map(Into::into).collect(),
        tokens: reply.tokens.into_iter().filter(|_| with_tokens).map(Into::into).collect(),
        summary: Some(reply.summary.into()),
    })
}

impl Service {
    async fn choose(&self, model: &str, purpose: Purpose) -> Result<Chosen, Error> {
        let Some(switchboard) = &self.0.config.switchboard else {
            return Ok(Chosen { backend: Arc::clone(&self.0), _hold: None });
        };
        let (served, hold) = switchboard.reach(model.into(), purpose, switchboard.autoload).await?;
        Ok(Chosen { backend: served.backend, _hold: Some(hold) })
    }

    async fn worker(&self, model: &str) -> Result<Chosen, Error> {
        self.choose(model, Purpose::Work).await
    }

    fn switchboard(&self) -> Result<&Switchboard, Error> {
        self.0.config.switchboard.as_ref().ok_or_else(|| Error::Unsupported("this server has one model".into()))
    }

    async fn list(&self, reload: bool) -> Result<Vec<v1::ListedModel>, Error> {
        let Ok(switchboard) = self.switchboard() else {
            let (name, aliases) =
                (self.0.name().await?.into(), self.0.config.aliases.iter().skip(1).cloned().collect());
            let status = if self.0.is_sleeping() { "sleeping" } else { "loaded" }.into();
            return Ok(vec![v1::ListedModel { name, aliases, status, error: String::new() }]);
        };
        let listed = switchboard.shown(reload).await?.into_iter().map(|listing| v1::ListedModel {
            status: listing.status().into(),
            error: listing.failure().unwrap_or_default().into(),
            name: listing.name,
            aliases: listing.aliases,
        });
        Ok(listed.collect())
    }

    async fn whole(&self, request: impl TryInto<domain::Request, Error = Error>) -> Result<v1::Reply, Error> {
        let request = request.try_into()?;
        let with_tokens = request.options.logprobs.is_some();
        let model = self.worker(&request.options.model).await?;
        joined(model.reply(request).await?, with_tokens).await
    }

    async fn streamed(&self, request: impl TryInto<domain::Request, Error = Error>) -> Result<Events, Error> {
        let mut request = request.try_into()?;
        request.options.stream = true;
        let with_tokens = request.options.logprobs.is_some();
        let model = self.worker(&request.options.model).await?;
        let replies = model.reply(request).await?;
        let accepted = replies.prompt_tokens.into_iter().map(|prompt_tokens| Ok(Event::Accepted { prompt_tokens }));
        let rest = replies.events.map_ok(move |(_, mut event)| {
            // The closure owns the model, which so stays loaded as long as the reply runs.
            let _ = &model;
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
        answer(async {
            let request = request?;
            let model = self.worker(&request.options.model).await?;
            model.render(model.prepare(request).await?).await
        })
        .await
    }

    async fn tokenize(&self, request: Request<v1::TokenizeRequest>) -> Answer<v1::TokenizeResponse> {
        answer(async { self.worker(&request.get_ref().model).await?.tokenize(request.into_inner()).await }).await
    }

    async fn detokenize(&self, request: Request<v1::DetokenizeRequest>) -> Answer<v1::DetokenizeResponse> {
        answer(async { self.worker(&request.get_ref().model).await?.detokenize(request.into_inner()).await }).await
    }

    async fn embed(&self, request: Request<v1::EmbedRequest>) -> Answer<v1::Embedding> {
        answer(async {
            let model = self.worker(&request.get_ref().model).await?;
            model.embed(model.prepare(domain::Request::try_from(request.into_inner())?).await?).await
        })
        .await
    }

    async fn rerank(&self, request: Request<v1::RerankRequest>) -> Answer<v1::Ranking> {
        let v1::RerankRequest { query, documents, top_n, model } = request.into_inner();
        answer(async {
            let query = query.ok_or_else(|| Error::Invalid("query is required".into()))?.read("query")?;
            let documents = documents.into_iter().enumerate().map(|(at, one)| one.read(&format!("documents[{at}]")));
            let documents = documents.collect::<Result<_, _>>()?;
            self.worker(&model)
                .await?
                .rerank(Search { query, documents, top_n, options: domain::Options::default() })
                .await
        })
        .await
    }

    async fn transcribe(&self, request: Request<v1::TranscribeRequest>) -> Answer<v1::Reply> {
        let v1::TranscribeRequest { file, prompt, language, options } = request.into_inner();
        answer(async {
            let options = domain::Options::try_from(options.unwrap_or_default())?;
            let with_tokens = options.logprobs.is_some();
            let model = self.worker(&options.model).await?;
            joined(model.transcribe(Transcription { file, prompt, language, options }).await?, with_tokens).await
        })
        .await
    }

    async fn get_model(&self, request: Request<v1::GetModelRequest>) -> Answer<v1::ModelInfo> {
        answer(async {
            let model = self.choose(&request.get_ref().model, Purpose::Lookup).await?;
            let name = model.name().await?.to_owned();
            Ok(v1::ModelInfo { name, ..model.model().await?.into() })
        })
        .await
    }

    async fn get_status(&self, request: Request<v1::GetStatusRequest>) -> Answer<v1::EngineStatus> {
        answer(async { self.choose(&request.get_ref().model, Purpose::Lookup).await?.status().await }).await
    }

    async fn list_models(&self, request: Request<v1::ListModelsRequest>) -> Answer<v1::ModelList> {
        answer(async { Ok(v1::ModelList { models: self.list(request.get_ref().reload).await? }) }).await
    }

    async fn load_model(&self, request: Request<v1::LoadModelRequest>) -> Answer<v1::LoadModelResponse> {
        let order = |reply| Order::Load { model: request.into_inner().model, reply };
        answer(async { self.switchboard()?.ask(order).await.map(|()| v1::LoadModelResponse {}) }).await
    }

    async fn unload_model(&self, request: Request<v1::UnloadModelRequest>) -> Answer<v1::UnloadModelResponse> {
        let order = |reply| Order::Unload { model: request.into_inner().model, reply };
        answer(async { self.switchboard()?.ask(order).await.map(|()| v1::UnloadModelResponse {}) }).await
    }
}
