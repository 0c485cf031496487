//! Reads a request's body, within limits on its size, on all bodies together, and on time.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::http::error::ApiError;
use crate::limits;

/// The memory that bodies may take.
#[derive(Clone)]
pub struct Budget {
    bytes: Arc<Semaphore>,
    stall_time: Duration,
}

pub async fn layer(State(budget): State<Budget>, request: Request, next: Next) -> Response {
    let (head, mut body) = request.into_parts();
    match budget.read(&mut body).await {
        // What was read from the body lives until the response begins, and so does the permit.
        Ok((bytes, _permit)) => next.run(Request::from_parts(head, bytes.into())).await,
        Err(error) => super::refuse(error, body),
    }
}

impl Budget {
    pub fn new(stall_time: Duration) -> Self {
        Self { bytes: Arc::new(Semaphore::new(limits::ALL_BODIES_BYTES)), stall_time }
    }

    /// The whole body, and its share of the budget.
    pub async fn read(&self, body: &mut Body) -> Result<(Bytes, SemaphorePermit<'_>), ApiError> {
        let too_large = || {
            let message = format!("the body is larger than the limit of {} MiB", limits::BODY_BYTES >> 20);
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
        };
        let stalled = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the rest of the body did not arrive in time");
        let busy = |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the server holds too many large requests");
        if body.size_hint().lower() > limits::BODY_BYTES as u64 {
            return Err(too_large());
        }
        let mut bytes = Vec::new();
        let mut permit = self.bytes.try_acquire_many(0).map_err(busy)?;
        while let Some(frame) = tokio::time::timeout(self.stall_time, body.frame()).await.map_err(stalled)? {
            let frame = frame.map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "the body was cut off"))?;
            let chunk = frame.into_data().unwrap_or_default();
            if bytes.len() + chunk.len() > limits::BODY_BYTES {
                return Err(too_large());
            }
            permit.merge(self.bytes.try_acquire_many(chunk.len() as u32).map_err(busy)?);
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes.into(), permit))
    }
}
