//! The `Encoder` gRPC service.

use std::sync::{Arc, OnceLock};

use futures::StreamExt;
use futures::stream::BoxStream;
use sublet_domain::{Media, MediaId};
use sublet_proto::to_status;
use sublet_proto::v1::{self, EncodeRequest, EncodeResponse, PrepareRequest, encoder_server};
use tonic::{Request, Response, Status};
use tracing::{Instrument, field, info_span};

use crate::embeddings::Embeddings;
use crate::inputs::{Inputs, id_of};

/// Small enough to stay in the CPU's cache on its way through gRPC, and a whole number of floats.
const PIECE_BYTES: usize = 256 << 10;

/// Answers UNAVAILABLE until it is given its parts.
#[derive(Clone, Default)]
pub(crate) struct EncoderService(Arc<OnceLock<(Arc<Inputs>, Arc<Embeddings>)>>);

impl EncoderService {
    pub(crate) fn ready(&self, inputs: Arc<Inputs>, embeddings: Embeddings) {
        self.0.get_or_init(|| (inputs, Arc::new(embeddings)));
    }

    fn parts(&self) -> Result<&(Arc<Inputs>, Arc<Embeddings>), Status> {
        self.0.get().ok_or_else(|| Status::unavailable("the encoder is loading the mmproj"))
    }
}

#[tonic::async_trait]
impl encoder_server::Encoder for EncoderService {
    async fn prepare(&self, request: Request<PrepareRequest>) -> Result<Response<v1::Media>, Status> {
        let (inputs, _) = self.parts()?;
        let file = request.into_inner().data;
        let span = info_span!("picture.prepare", bytes = file.len() as i64, cached = field::Empty);
        let id = id_of(&file);
        let known = inputs.known_layout(id);
        span.record("cached", known.is_some());
        let layout = match known {
            Some(layout) => layout,
            None => inputs.read(id, file).instrument(span).await.map_err(to_status)?,
        };
        Ok(Response::new(Media { id, layout, data: bytes::Bytes::new() }.into()))
    }

    type EncodeStream = BoxStream<'static, Result<EncodeResponse, Status>>;

    async fn encode(&self, request: Request<EncodeRequest>) -> Result<Response<Self::EncodeStream>, Status> {
        let (_, embeddings) = self.parts()?;
        let EncodeRequest { id, data } = request.into_inner();
        let id = MediaId(id[..].try_into().map_err(|_| Status::invalid_argument("a media id must have 32 bytes"))?);
        let span = info_span!("picture.embed", cached = field::Empty);
        let found = embeddings.get(id, data).instrument(span.clone()).await.map_err(to_status)?;
        let (values, cost) = found.ok_or_else(|| Status::not_found("the picture is not known: send its file"))?;
        span.record("cached", cost.is_none());
        let pieces = (0..values.len()).step_by(PIECE_BYTES).map(move |start| {
            let piece = values.slice(start..values.len().min(start + PIECE_BYTES));
            Ok(EncodeResponse { values: piece, cost: cost.map(Into::into), total_bytes: values.len() as u64 })
        });
        Ok(Response::new(futures::stream::iter(pieces).boxed()))
    }
}
