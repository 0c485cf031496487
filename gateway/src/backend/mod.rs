//! The decoder and the encoder, as every dialect sees them: in domain types.

mod check;
mod documents;
mod health;
mod omissions;
mod prepare;
mod replies;
mod rerank;
mod results;
mod sleep;
mod span;
mod transcribe;

use std::iter::repeat_n;
use std::path::Path;

use futures::stream::FuturesOrdered;
use futures::{StreamExt, TryStreamExt, stream};
use sublet_domain::{EngineStatus, Error, Media, ModelInfo, PromptEmbedding, RenderedPrompt, Request};
use sublet_proto::v1::decoder_client::DecoderClient;
use sublet_proto::{from_status, v1};
use sublet_sockets::{MAX_MESSAGE_BYTES, Socket};
use sublet_telemetry::traced;
use tokio::sync::{OnceCell, watch};
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;
use tonic::{Response, Status};
use tracing::Instrument;

use self::replies::Started;
pub use self::replies::{Replies, Reply};
pub use self::rerank::Search;
pub use self::transcribe::Transcription;
use crate::log::{self, ReplyLine};
use crate::pdf::Pdfs;
use crate::pictures::{Loader, Picture};
use crate::{Config, limits, memory};

/// So many inputs of one request keep the decoder busy, and leave its queue to others.
const AT_ONCE: usize = 4;

/// What all requests share.
pub struct Backend {
    pub config: Config,
    decoder: Channel,
    encoder: Option<Channel>,
    pictures: Loader,
    pdfs: Pdfs,
    name: OnceCell<String>,
    cut_off: CancellationToken,
    sleep: watch::Sender<sleep::State>,
}

impl Backend {
    /// `cut_off` ends the replies under way with an error.
    pub fn new(config: Config, cut_off: CancellationToken) -> Result<Self, crate::Error> {
        let channel = |socket| config.sockets.watched_channel(socket, limits::FROZEN_TIME);
        Ok(Self {
            decoder: channel(Socket::Decoder),
            encoder: config.vision.then(|| channel(Socket::Encoder)),
            pictures: Loader::new(&config)?,
            pdfs: Pdfs::new(),
            name: OnceCell::new_with(config.aliases.first().cloned()),
            cut_off,
            sleep: watch::Sender::default(),
            config,
        })
    }

    /// Starts one reply to `request`.
    pub async fn reply(&self, request: Request<impl Into<Picture>>) -> Result<Replies, Error> {
        self.generate(vec![self.prepare(request).await?], 1).await
    }

    /// Starts `choices` replies to each request. A request's replies have neighbouring indices.
    pub async fn generate(&self, requests: Vec<Request<Media>>, choices: usize) -> Result<Replies, Error> {
        // The decoder keeps the files of each choice.
        let files = requests.iter().flat_map(|request| &request.media).map(Media::own_bytes);
        memory::charge(files.sum::<usize>() * choices.saturating_sub(1))?;
        let awake = self.awake().await;
        let default_seed = if choices > 1 { Some(self.model().await?.sampling.seed) } else { None };
        let model = self.name().await?;
        // Each call has a copy of its request, which may be large, so only two are under way at a time.
        let (mut calls, mut started) = (FuturesOrdered::new(), Vec::new());
        for request in requests {
            for (choice, mut request) in repeat_n(request, choices).enumerate() {
                if let Some(default_seed) = default_seed {
                    reseed(&mut request, choice, default_seed);
                }
                // The first reply's place in the queue decides for all.
                let follows = !started.is_empty();
                calls.push_back(async move {
                    let span = span::begin(&request, model);
                    // The log shows progress, whether or not the caller wants it.
                    let wants_progress = std::mem::replace(&mut request.options.report_progress, true);
                    let request = v1::PreparedRequest { follows, ..request.into() };
                    let call = async { answer(self.decoder().generate(traced(request)).await) };
                    let events = call.instrument(span.clone()).await.inspect_err(|error| span::fail(&span, error))?;
                    Ok::<_, Error>(Started { events, span, line: ReplyLine::new(model), wants_progress })
                });
                if !follows || calls.len() > 1 {
                    started.extend(calls.try_next().await?);
                }
            }
        }
        started.extend(calls.try_next().await?);
        let mut replies = Replies::accept(started, &self.cut_off).await?;
        // The closure owns the guard, which so lives as long as the replies do.
        replies.events = [replies.events.inspect(move |_| _ = &awake).boxed()].into_iter().collect();
        Ok(replies)
    }

    pub async fn render(&self, request: Request<Media>) -> Result<RenderedPrompt, Error> {
        let _awake = self.awake().await;
        answer(self.decoder().render(traced(v1::PreparedRequest::from(request))).await).map(Into::into)
    }

    /// The prompt's vector, of unit length.
    pub async fn embed(&self, request: Request<Media>) -> Result<PromptEmbedding, Error> {
        let _awake = self.awake().await;
        let mut embedding = answer(self.decoder().embed(traced(v1::PreparedRequest::from(request))).await)?;
        let length = embedding.values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        if length > 0.0 {
            embedding.values.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
        }
        let embedding = PromptEmbedding::from(embedding);
        log::count_embedded(embedding.tokens);
        Ok(embedding)
    }

    /// The vector of each request, in order.
    pub async fn embed_each(&self, requests: Vec<Request<Picture>>) -> Result<Vec<PromptEmbedding>, Error> {
        let embed = |request| async { self.embed(self.prepare(request).await?).await };
        stream::iter(requests).map(embed).buffered(AT_ONCE).try_collect().await
    }

    pub async fn tokenize(&self, request: v1::TokenizeRequest) -> Result<v1::TokenizeResponse, Error> {
        if request.text.len() > limits::TOKENIZED_BYTES {
            let limit = limits::TOKENIZED_BYTES >> 20;
            return Err(Error::Invalid(format!("the text to tokenize is longer than the limit of {limit} MiB")));
        }
        let _awake = self.awake().await;
        let reply = answer(self.decoder().tokenize(traced(request)).await)?;
        memory::charge(size_of_val(&reply.tokens[..]) + size_of_val(&reply.pieces[..]))?;
        Ok(reply)
    }

    pub async fn detokenize(&self, request: v1::DetokenizeRequest) -> Result<v1::DetokenizeResponse, Error> {
        let _awake = self.awake().await;
        answer(self.decoder().detokenize(traced(request)).await)
    }

    pub async fn manage_slot(&self, request: v1::SlotRequest) -> Result<v1::SlotResult, Error> {
        let _awake = self.awake().await;
        answer(self.decoder().manage_slot(traced(request)).await)
    }

    /// Asked anew each time: a restarted decoder may have fitted another context.
    pub async fn model(&self) -> Result<ModelInfo, Error> {
        let ask = async { answer(self.decoder().describe(v1::GetModelRequest::default()).await)?.try_into() };
        self.without_waking(ask, |last| Ok(last.model.clone())).await
    }

    pub async fn status(&self) -> Result<EngineStatus, Error> {
        let ask = async { answer(self.decoder().status(v1::GetStatusRequest::default()).await).map(Into::into) };
        self.without_waking(ask, |last| Ok(last.status.clone())).await
    }

    pub async fn activity(&self) -> Result<v1::Activity, Error> {
        let ask = async { answer(self.decoder().get_activity(v1::GetActivityRequest {}).await) };
        self.without_waking(ask, |last| Ok(last.activity.clone())).await
    }

    /// The model's name in the API.
    pub async fn name(&self) -> Result<&str, Error> {
        let file_name = || async {
            let path = self.model().await?.path;
            Ok(Path::new(&path).file_name().unwrap_or_default().to_string_lossy().into_owned())
        };
        self.name.get_or_try_init(file_name).await.map(String::as_str)
    }

    fn decoder(&self) -> DecoderClient<Channel> {
        DecoderClient::new(self.decoder.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

fn answer<T>(outcome: Result<Response<T>, Status>) -> Result<T, Error> {
    outcome.map(Response::into_inner).map_err(|status| from_status(status, "decoder"))
}

/// With one fixed seed, every choice would be the same.
fn reseed(request: &mut Request<Media>, choice: usize, default_seed: i64) {
    let seed = request.options.sampling.seed.unwrap_or(default_seed);
    if seed >= 0 {
        request.options.sampling.seed = Some(seed.wrapping_add(choice as i64) & i64::MAX);
    }
}
