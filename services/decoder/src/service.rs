//! The Decoder gRPC service.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use futures::StreamExt;
use futures::stream::BoxStream;
use sublet_domain::{Error, Event, Media, ModelInfo, PromptEmbedding, Request, Token};
use sublet_llama::Model;
use sublet_proto::v1::decoder_server::{Decoder, DecoderServer};
use sublet_proto::{to_status, v1};
use sublet_sockets::MAX_MESSAGE_BYTES;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status};
use tracing::{Instrument, info_span};

use crate::engine::{Engine, SlotAction, SlotResult, pooled};
use crate::meter::Meter;
use crate::prompt::{Jobs, TextConfig};
use crate::reply;

/// How many requests are rendered and tokenized at once, so that they leave cores to the engine.
const TEXT_WORKERS: usize = 4;
/// How many events may wait for a caller. Beyond that, tokens wait.
const WAITING_EVENTS: usize = 32;

type Call<T> = tonic::Request<T>;
type Answer<T> = Result<Response<T>, Status>;

/// Answers the gateway. Every call is UNAVAILABLE until [`Self::ready`].
#[derive(Clone)]
pub struct DecoderService(Arc<Inner>);

struct Inner {
    config: TextConfig,
    meter: Arc<Meter>,
    loaded: OnceLock<(Arc<Jobs>, Engine)>,
    workers: Arc<Semaphore>,
}

/// Tells work on another thread when the call that waits for it is dropped.
struct Presence(Arc<AtomicBool>);

impl Presence {
    /// The guard, and the flag that says that it has left.
    fn new() -> (Self, Arc<AtomicBool>) {
        let has_left = Arc::new(AtomicBool::new(false));
        (Self(Arc::clone(&has_left)), has_left)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl DecoderService {
    pub fn new(config: TextConfig, meter: Arc<Meter>) -> Self {
        Self(Arc::new(Inner {
            config,
            meter,
            loaded: OnceLock::new(),
            workers: Arc::new(Semaphore::new(TEXT_WORKERS)),
        }))
    }

    /// The service as tonic routes to it.
    pub fn server(&self) -> DecoderServer<Self> {
        DecoderServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Begins to answer, unless the chat template is unusable.
    pub fn ready(&self, model: Arc<Model>, engine: Engine, info: ModelInfo) -> Result<(), Error> {
        let jobs = Jobs::new(model, self.0.config.clone(), info)?;
        self.0.loaded.get_or_init(|| (Arc::new(jobs), engine));
        Ok(())
    }

    /// Has the engine, if there is one yet, put its conversations where they outlive the process.
    pub async fn stop(&self) {
        if let Ok((_, engine)) = self.loaded() {
            engine.stop().await;
        }
    }

    fn loaded(&self) -> Result<&(Arc<Jobs>, Engine), Error> {
        self.0.loaded.get().ok_or_else(|| Error::Unavailable("the model is loading".into()))
    }

    async fn work<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Jobs) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let jobs = Arc::clone(&self.loaded()?.0);
        let permit = Arc::clone(&self.0.workers).acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work(&jobs)
        });
        task.await.map_err(|error| Error::Internal(format!("preparing the request failed: {error}")))?
    }

    async fn start(&self, request: v1::PreparedRequest) -> Result<mpsc::Receiver<Result<Event, Error>>, Error> {
        let (follows, request) = (request.follows, Request::<Media>::try_from(request)?);
        let span = info_span!("generate");
        let (job_span, prompt_span) = (span.clone(), info_span!(parent: &span, "prompt"));
        let (_presence, has_left) = Presence::new();
        let prepare = move |jobs: &Jobs| Ok((jobs.reply(&request, &has_left, job_span)?, request.options));
        let ((job, reader), options) = self.work(prepare).instrument(prompt_span).await?;

        let accepted = Event::Accepted { prompt_tokens: sublet_chat::length(&job.prompt) };
        let events = self.loaded()?.1.submit(job, follows)?;
        let (sender, receiver) = mpsc::channel(WAITING_EVENTS);
        let relay = async move {
            if sender.send(Ok(accepted)).await.is_ok() {
                reply::relay(events, reader, &options, &sender).await;
            }
        };
        tokio::spawn(relay.instrument(span));
        Ok(receiver)
    }

    async fn embedding(&self, request: v1::PreparedRequest) -> Result<PromptEmbedding, Error> {
        let (request, span) = (request.try_into()?, info_span!("embed"));
        let job = self.work(move |jobs| jobs.embedding(&request, span)).await?;
        let tokens = sublet_chat::length(&job.prompt);
        Ok(PromptEmbedding { values: pooled(self.loaded()?.1.submit(job, false)?).await?, tokens })
    }

    async fn act_on_slot(&self, v1::SlotRequest { slot, action }: v1::SlotRequest) -> Result<v1::SlotResult, Error> {
        let action = match action.ok_or_else(|| Error::Invalid("the request names no action".into()))? {
            v1::slot_request::Action::Save(name) => SlotAction::Save(name),
            v1::slot_request::Action::Restore(name) => SlotAction::Restore(name),
            v1::slot_request::Action::Erase(_) => SlotAction::Erase,
        };
        let SlotResult { tokens, size } = self.loaded()?.1.manage_slot(slot as usize, action).await?;
        Ok(v1::SlotResult { tokens: tokens.0, bytes: size.0 })
    }
}

#[tonic::async_trait]
impl Decoder for DecoderService {
    type GenerateStream = BoxStream<'static, Result<v1::Event, Status>>;

    async fn generate(&self, call: Call<v1::PreparedRequest>) -> Answer<Self::GenerateStream> {
        let events = ReceiverStream::new(self.start(call.into_inner()).await.map_err(to_status)?);
        Ok(Response::new(events.map(|event| event.map(v1::Event::from).map_err(to_status)).boxed()))
    }

    async fn render(&self, call: Call<v1::PreparedRequest>) -> Answer<v1::RenderedPrompt> {
        let (_presence, has_left) = Presence::new();
        answer(self.work(move |jobs| jobs.prompter.render(&call.into_inner().try_into()?, &has_left)).await)
    }

    async fn embed(&self, call: Call<v1::PreparedRequest>) -> Answer<v1::Embedding> {
        answer(self.embedding(call.into_inner()).await)
    }

    async fn tokenize(&self, call: Call<v1::TokenizeRequest>) -> Answer<v1::TokenizeResponse> {
        let v1::TokenizeRequest { text, add_special, parse_special, with_pieces, .. } = call.into_inner();
        let tokenize = move |Jobs { prompter, .. }: &Jobs| {
            let tokens = prompter.tokenize(&text, add_special, parse_special)?;
            let pieces =
                tokens.iter().filter(|_| with_pieces).map(|&token| prompter.vocabulary().piece(token).to_vec());
            let pieces = pieces.map(Into::into).collect();
            Ok(v1::TokenizeResponse { tokens: tokens.iter().map(|token| token.0).collect(), pieces })
        };
        answer(self.work(tokenize).await)
    }

    async fn detokenize(&self, call: Call<v1::DetokenizeRequest>) -> Answer<v1::DetokenizeResponse> {
        let tokens: Vec<_> = call.into_inner().tokens.into_iter().map(Token).collect();
        answer(self.work(move |jobs| Ok(v1::DetokenizeResponse { text: jobs.prompter.detokenize(&tokens)? })).await)
    }

    async fn describe(&self, _: Call<v1::GetModelRequest>) -> Answer<v1::ModelInfo> {
        answer(self.loaded().map(|(jobs, _)| jobs.prompter.info().clone()))
    }

    async fn status(&self, _: Call<v1::GetStatusRequest>) -> Answer<v1::EngineStatus> {
        answer(self.loaded().map(|(_, engine)| engine.status()))
    }

    async fn manage_slot(&self, call: Call<v1::SlotRequest>) -> Answer<v1::SlotResult> {
        answer(self.act_on_slot(call.into_inner()).await)
    }

    async fn get_activity(&self, _: Call<v1::GetActivityRequest>) -> Answer<v1::Activity> {
        Ok(Response::new(self.0.meter.read()))
    }
}

fn answer<T>(outcome: Result<impl Into<T>, Error>) -> Answer<T> {
    outcome.map(|value| Response::new(value.into())).map_err(to_status)
}
