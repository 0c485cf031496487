//! The `Encoder` gRPC service.

use std::sync::{Arc, OnceLock};

use futures::StreamExt;
use futures::stream::BoxStream;
use sublet_domain::{Clip, Error, Media, MediaId};
use sublet_proto::to_status;
use sublet_proto::v1::{EncodeRequest, EncodeResponse, PrepareRequest, PrepareResponse, encoder_server};
use tonic::{Request, Response, Status};
use tracing::{Instrument, Span, field, info_span};

use crate::embeddings::Embeddings;
use crate::inputs::{Inputs, id_of};
use crate::sound;
use crate::video::{Videos, is_video};

/// Small enough to stay in the CPU's cache on its way through gRPC, and a whole number of floats.
const PIECE_BYTES: usize = 256 << 10;

/// Answers UNAVAILABLE until it is given its parts.
#[derive(Clone, Default)]
pub(crate) struct EncoderService(Arc<OnceLock<Parts>>);

pub(crate) struct Parts {
    pub(crate) inputs: Arc<Inputs>,
    pub(crate) videos: Arc<Videos>,
    pub(crate) embeddings: Arc<Embeddings>,
}

impl EncoderService {
    pub(crate) fn ready(&self, parts: Parts) {
        self.0.get_or_init(|| parts);
    }

    fn parts(&self) -> Result<&Parts, Status> {
        self.0.get().ok_or_else(|| Status::unavailable("the encoder is loading the mmproj"))
    }
}

impl Parts {
    async fn prepare(&self, PrepareRequest { data, video, whole, sound }: PrepareRequest) -> Result<Vec<Media>, Error> {
        if sound && sound::format_of(&data).is_none() {
            let what = if data.is_empty() { "empty" } else { "in no known format" };
            return Err(Error::Invalid(format!("the sound is {what}; send {}", sound::FORMATS)));
        }
        if let Some(sampling) = video
            && is_video(&data)?
        {
            let clips = self.videos.clips(data.clone(), sampling.into(), whole).await?;
            if !clips.is_empty() {
                return Ok(clips);
            }
        }
        let id = id_of(&data);
        let known = self.inputs.known_layout(id);
        Span::current().record("cached", known.is_some());
        let layout = match known {
            Some(layout) => layout,
            None => self.inputs.read(id, data).await?,
        };
        Ok(vec![Media { id, layout, data: bytes::Bytes::new(), clip: None }])
    }
}

#[tonic::async_trait]
impl encoder_server::Encoder for EncoderService {
    async fn prepare(&self, request: Request<PrepareRequest>) -> Result<Response<PrepareResponse>, Status> {
        let request = request.into_inner();
        let span = info_span!("picture.prepare", bytes = request.data.len() as i64, cached = field::Empty);
        let media = self.parts()?.prepare(request).instrument(span).await.map_err(to_status)?;
        Ok(Response::new(PrepareResponse { media: media.into_iter().map(Into::into).collect() }))
    }

    type EncodeStream = BoxStream<'static, Result<EncodeResponse, Status>>;

    async fn encode(&self, request: Request<EncodeRequest>) -> Result<Response<Self::EncodeStream>, Status> {
        let embeddings = &self.parts()?.embeddings;
        let EncodeRequest { id, data, clip } = request.into_inner();
        let clip = clip.map(Clip::try_from).transpose().map_err(to_status)?;
        let id = MediaId(id[..].try_into().map_err(|_| Status::invalid_argument("a media id must have 32 bytes"))?);
        let span = info_span!("picture.embed", cached = field::Empty);
        let found = embeddings.get(id, clip, data).instrument(span.clone()).await.map_err(to_status)?;
        let (values, cost) = found.ok_or_else(|| Status::not_found("the picture is not known: send its file"))?;
        span.record("cached", cost.is_none());
        let pieces = (0..values.len()).step_by(PIECE_BYTES).map(move |start| {
            let piece = values.slice(start..values.len().min(start + PIECE_BYTES));
            Ok(EncodeResponse { values: piece, cost: cost.map(Into::into) })
        });
        Ok(Response::new(futures::stream::iter(pieces).boxed()))
    }
}
