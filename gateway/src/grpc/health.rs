//! `grpc.health.v1.Health`, with the same truth as `GET /health`.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use sublet_proto::v1::inference_server::SERVICE_NAME;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::Health;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use crate::backend::Backend;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub struct Service {
    pub backend: Arc<Backend>,
    /// Ends the watches, which would otherwise hold up a drain.
    pub shutdown: CancellationToken,
}

async fn status_of(backend: &Backend, service: &str) -> ServingStatus {
    match service {
        "" | SERVICE_NAME if backend.health().await.is_ok() => ServingStatus::Serving,
        "" | SERVICE_NAME => ServingStatus::NotServing,
        _ => ServingStatus::ServiceUnknown,
    }
}

#[tonic::async_trait]
impl Health for Service {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        match status_of(&self.backend, &request.get_ref().service).await {
            ServingStatus::ServiceUnknown => Err(Status::not_found("there is no such service")),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let start = (Arc::clone(&self.backend), request.into_inner().service, ServingStatus::Unknown);
        let changes = stream::unfold(start, |(backend, service, last)| async move {
            loop {
                let status = status_of(&backend, &service).await;
                if status != last {
                    return Some((Ok(HealthCheckResponse { status: status.into() }), (backend, service, status)));
                }
                tokio::time::sleep(WATCH_INTERVAL).await;
            }
        });
        Ok(Response::new(changes.take_until(self.shutdown.clone().cancelled_owned()).boxed()))
    }
}
