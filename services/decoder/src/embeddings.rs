//! Fetches a picture's embeddings from the encoder, which may have forgotten the picture or may be restarting.

use std::sync::Arc;
use std::time::Duration;

use sublet_domain::{Embeddings, Error, Media, Segment};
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

    /// The embeddings of `media`, in rows of `width`. If the encoder goes away meanwhile, its successor gets one more try.
    pub async fn fetch(&self, media: &Media, width: usize) -> Result<Embeddings, Error> {
        match self.encode(media, width).await {
            Err(Error::Unavailable(reason)) => tracing::warn!("retrying an image: {reason}"),
            done => return done,
        }
        if tokio::time::timeout(RESTART, self.until_serving()).await.is_err() {
            return Err(Error::Unavailable(format!("the encoder was not back within {} s", RESTART.as_secs())));
        }
        self.encode(media, width).await.map_err(|error| match error {
            Error::Unavailable(reason) => Error::Unavailable(format!("a picture failed twice: {reason}")),
            error => error,
        })
    }

    async fn encode(&self, media: &Media, width: usize) -> Result<Embeddings, Error> {
        let answer = match self.call(media, width, bytes::Bytes::new()).await {
            Err(status) if status.code() == Code::NotFound => self.call(media, width, media.data.clone()).await,
            answer => answer,
        };
        answer.map_err(|status| sublet_proto::from_status(status, "encoder"))
    }

    async fn call(&self, media: &Media, width: usize, data: bytes::Bytes) -> Result<Embeddings, Status> {
        let request = EncodeRequest { id: media.id.0.to_vec().into(), data, clip: media.clip.map(Into::into) };
        let mut client = encoder_client::EncoderClient::new(self.channel.clone());
        let rows = |segment: &Segment| if let Segment::Rows(grid) = segment { grid.tokens.get() } else { 0 };
        let count = media.layout.iter().map(rows).sum::<usize>() * width;
        let room = tokio::task::spawn_blocking(move || faulted_in(count.min(MAX_MESSAGE_BYTES / size_of::<f32>())));
        let mut pieces = client.encode(sublet_telemetry::traced(request)).await?.into_inner();
        let (mut values, mut cost) = (room.await.unwrap_or_default(), None);
        while let Some(piece) = pieces.message().await? {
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

/// Room for `count` floats. Faulting its pages in takes longer than filling them, so it is done while the encoder works.
fn faulted_in(count: usize) -> Vec<f32> {
    let mut room = std::hint::black_box(vec![1.0; count]);
    room.clear();
    room
}
