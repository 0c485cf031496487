//! Fetches a picture's embeddings from the encoder, which may have forgotten the picture or may be restarting.

use std::sync::Arc;
use std::time::Duration;

use sublet_domain::{Embeddings, Error, Media};
use sublet_proto::v1::{EncodeRequest, encoder_client};
use sublet_sockets::{MAX_MESSAGE_BYTES, Socket, Sockets};
use tonic::transport::Channel;
use tonic::{Code, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

/// How long the encoder may take to be restarted and to load its weights.
const RESTART: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);

/// The decoder's way to the encoder.
#[derive(Clone, Debug)]
pub struct EncoderClient {
    channel: Channel,
}

impl EncoderClient {
    /// Connects on first use. Call it inside a tokio runtime.
    pub fn new(sockets: &Sockets) -> Self {
        Self { channel: sockets.channel(Socket::Encoder) }
    }

    /// The embeddings of `media`. If the encoder goes away meanwhile, its successor gets one more try.
    pub async fn fetch(&self, media: &Media) -> Result<Embeddings, Error> {
        match self.encode(media).await {
            Err(Error::Unavailable(reason)) => tracing::warn!("retrying an image: {reason}"),
            done => return done,
        }
        if tokio::time::timeout(RESTART, self.until_serving()).await.is_err() {
            return Err(Error::Unavailable(format!("the encoder was not back within {} s", RESTART.as_secs())));
        }
        self.encode(media).await.map_err(|error| match error {
            Error::Unavailable(reason) => Error::Unavailable(format!("a picture failed twice: {reason}")),
            error => error,
        })
    }

    async fn encode(&self, media: &Media) -> Result<Embeddings, Error> {
        let answer = match self.call(media, bytes::Bytes::new()).await {
            Err(status) if status.code() == Code::NotFound => self.call(media, media.data.clone()).await,
            answer => answer,
        };
        answer.map_err(|status| sublet_proto::from_status(status, "encoder"))
    }

    async fn call(&self, media: &Media, data: bytes::Bytes) -> Result<Embeddings, Status> {
        let request = EncodeRequest { id: media.id.0.to_vec().into(), data, clip: media.clip.map(Into::into) };
        let mut client = encoder_client::EncoderClient::new(self.channel.clone());
        let mut pieces = client.encode(sublet_telemetry::traced(request)).await?.into_inner();
        let (mut values, mut cost) = (Vec::new(), None);
        while let Some(piece) = pieces.message().await? {
            let total = usize::try_from(piece.total_bytes).unwrap_or(usize::MAX).min(MAX_MESSAGE_BYTES);
            values.reserve_exact((total / size_of::<f32>()).saturating_sub(values.len()));
            values.extend(piece.values.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)));
            cost = piece.cost;
        }
        Ok(Embeddings { values: Arc::new(values), cost: cost.map(Into::into) })
    }

    async fn until_serving(&self) {
        let mut health = HealthClient::new(self.channel.clone());
        loop {
            let answer = health.check(HealthCheckRequest::default()).await;
            if answer.is_ok_and(|answer| answer.get_ref().status() == ServingStatus::Serving) {
                return;
            }
            tokio::time::sleep(POLL).await;
        }
    }
}
