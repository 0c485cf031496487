//! From a caller's request to one that the decoder can run: checked, with every picture laid out.

use std::time::Duration;

use futures::{StreamExt, stream};
use sublet_domain::{Error, Input, Media, Options, Request, TokenCount, VideoSampling, is_container};
use sublet_proto::v1::encoder_client::EncoderClient;
use sublet_proto::{from_status, v1};
use sublet_telemetry::traced;
use tonic::transport::Channel;

use super::Backend;
use super::check::check;
use super::health::complaint;
use super::omissions::{Omissions, Piece};
use super::results;
use crate::limits;
use crate::pictures::{Kind, Picture, Source, as_text, is_pdf};

const NO_ENCODER: &str = "pictures, videos and sounds need a server started with --mmproj";
const RESTART_POLL: Duration = Duration::from_millis(100);
/// Those of Qwen's processor.
const VIDEO_FPS: f64 = 2.0;
const VIDEO_TOKENS: u32 = 12_288;

/// Where a file stands in its request.
#[derive(Clone, Copy)]
struct Place<'a> {
    options: &'a Options,
    in_chat: bool,
    /// Whether a note may stand for it.
    may_omit: bool,
}

impl Backend {
    pub async fn prepare(&self, request: Request<impl Into<Picture>>) -> Result<Request<Media>, Error> {
        self.prepare_counting(request, &mut 0).await
    }

    /// Prepares the prompts of one request in turn. Their pictures share one limit on size.
    pub async fn prepare_all(&self, requests: Vec<Request<Picture>>) -> Result<Vec<Request<Media>>, Error> {
        let (mut prepared, mut bytes) = (Vec::new(), 0);
        for request in requests {
            prepared.push(self.prepare_counting(request, &mut bytes).await?);
        }
        Ok(prepared)
    }

    async fn prepare_counting(
        &self,
        mut request: Request<impl Into<Picture>>,
        bytes: &mut usize,
    ) -> Result<Request<Media>, Error> {
        check(&mut request)?;
        let _awake = self.awake().await;
        let Request { mut input, media, options } = request;
        if let Input::Chat(chat) = &mut input {
            results::order(&mut chat.messages);
        }
        let mut pictures: Vec<Picture> = media.into_iter().map(Into::into).collect();
        let mut omissions = Omissions::new(&input, &mut pictures)?;
        let in_chat = matches!(input, Input::Chat(_));
        let mut prepared = stream::iter(pictures.into_iter().zip(omissions.may_omit()))
            .map(|(picture, may_omit)| self.lay_out(picture, Place { options: &options, in_chat, may_omit }))
            .buffered(limits::PICTURES_AT_ONCE);
        while let Some(outcome) = prepared.next().await {
            *bytes += outcome.as_ref().map_or(0, |pieces| pieces.iter().map(Piece::size).sum());
            if *bytes > limits::BODY_BYTES {
                let limit = limits::BODY_BYTES >> 20;
                return Err(Error::TooLarge(format!("the pictures add up to more than {limit} MiB")));
            }
            omissions.record(outcome)?;
        }
        drop(prepared);
        let media = omissions.apply(&mut input);
        Ok(Request { input, media, options })
    }

    async fn lay_out(&self, Picture { source, origin, kind }: Picture, place: Place<'_>) -> Result<Vec<Piece>, Error> {
        self.show(source, &kind, place).await.map_err(|error| match error {
            Error::Invalid(cause) => Error::Invalid(format!("{origin}: {cause}")),
            Error::Unavailable(cause) => Error::Unavailable(format!("{origin}: {cause}")),
            other => other,
        })
    }

    async fn show(&self, source: Source, kind: &Kind, place: Place<'_>) -> Result<Vec<Piece>, Error> {
        let heading = if let Kind::Document { heading } = kind { Some(heading.as_str()) } else { None };
        if self.encoder.is_none() && heading.is_none() && matches!(source, Source::File(_) | Source::Web(_)) {
            return Err(Error::Invalid(NO_ENCODER.into()));
        }
        let file = self.pictures.load(source, kind).await?;
        let text = heading.and_then(|heading| as_text(&file, heading));
        let sound = *kind == Kind::Sound;
        match text {
            None if sound || !is_pdf(&file) => {
                let for_frames = match kind {
                    Kind::Video => true,
                    Kind::Visual | Kind::Document { .. } => is_container(&file) && self.model().await?.vision,
                    Kind::Unstated | Kind::Sound => false,
                };
                let video = if for_frames { Some(self.sampling(place.options).await?.into()) } else { None };
                // Damage that showed only while the prompt is read would be too late for a note.
                self.show_medium(v1::PrepareRequest { data: file, video, whole: place.may_omit, sound }).await
            }
            // In a raw prompt, its text could spell control tokens.
            _ if !place.in_chat => Err(Error::Invalid("a document can be sent only in a chat's message".into())),
            None => self.show_pdf(file, heading.unwrap_or_default(), place.may_omit).await,
            Some(text) => Ok(vec![Piece::Text(text)]),
        }
    }

    async fn sampling(&self, options: &Options) -> Result<VideoSampling, Error> {
        let flags = self.config.video;
        let max_tokens = match options.video_max_tokens.or(flags.max_tokens) {
            Some(tokens) => tokens,
            None => TokenCount(VIDEO_TOKENS.min(self.model().await?.context.0 / 2)),
        };
        let fps = options.video_fps.or(flags.fps).unwrap_or(VIDEO_FPS);
        Ok(VideoSampling { fps, max_tokens, timestamp_interval: flags.timestamp_interval })
    }

    pub(super) async fn show_medium(&self, request: v1::PrepareRequest) -> Result<Vec<Piece>, Error> {
        let encoder = self.encoder.as_ref().ok_or_else(|| Error::Invalid(NO_ENCODER.into()))?;
        let mut outcome = ask(encoder, request.clone()).await;
        // The encoder may have died of another caller's picture, so this one gets a second chance.
        if matches!(outcome, Err(Error::Unavailable(_))) && self.encoder_returns(encoder).await {
            outcome = ask(encoder, request).await;
        }
        Ok(outcome?.into_iter().map(Piece::Medium).collect())
    }

    /// Waits for a restart. While the decoder is not ready either, the server is loading, and says so at once.
    async fn encoder_returns(&self, encoder: &Channel) -> bool {
        let well_again = async {
            while complaint("encoder", encoder).await.is_some() {
                tokio::time::sleep(RESTART_POLL).await;
            }
        };
        complaint("decoder", &self.decoder).await.is_none()
            && tokio::time::timeout(limits::RESTART_TIME, well_again).await.is_ok()
    }
}

async fn ask(encoder: &Channel, request: v1::PrepareRequest) -> Result<Vec<Media>, Error> {
    let file = request.data.clone();
    let answer = EncoderClient::new(encoder.clone()).prepare(traced(request)).await;
    let media = answer.map_err(|status| from_status(status, "encoder"))?.into_inner().media;
    media.into_iter().map(|medium| v1::Media { data: file.clone(), ..medium }.try_into()).collect()
}
