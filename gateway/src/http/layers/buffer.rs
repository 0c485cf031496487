//! Reads a request's body, within limits on its size, on all bodies together, and on time.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use sublet_domain::Error;

use crate::http::error::ApiError;
use crate::limits;
use crate::memory::{Pool, Share};

/// The memory that bodies may take.
#[derive(Clone)]
pub struct Budget {
    pool: Pool,
    pub stall_time: Duration,
}

pub async fn layer(State(budget): State<Budget>, request: Request, next: Next) -> Response {
    let (head, mut body) = request.into_parts();
    match budget.read(&mut body).await {
        Ok((bytes, share)) => share.pay_for(next.run(Request::from_parts(head, bytes.into()))).await,
        Err(error) => super::refuse(error, body),
    }
}

impl Budget {
    pub fn new(pool: Pool, stall_time: Duration) -> Self {
        Self { pool, stall_time }
    }

    /// The whole body, and its share of the budget.
    pub async fn read(&self, body: &mut Body) -> Result<(Bytes, Share), ApiError> {
        let too_large = || {
            let message = format!("the body is larger than the limit of {} MiB", limits::BODY_BYTES >> 20);
            ApiError { code: StatusCode::PAYLOAD_TOO_LARGE.as_u16(), ..Error::TooLarge(message).into() }
        };
        let stalled = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the rest of the body did not arrive in time");
        if body.size_hint().lower() > limits::BODY_BYTES as u64 {
            return Err(too_large());
        }
        let mut bytes = Vec::new();
        let share = self.pool.share();
        while let Some(frame) = tokio::time::timeout(self.stall_time, body.frame()).await.map_err(stalled)? {
            let frame = frame.map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "the body was cut off"))?;
            let chunk = frame.into_data().unwrap_or_default();
            if bytes.len() + chunk.len() > limits::BODY_BYTES {
                return Err(too_large());
            }
            share.grow(chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes.into(), share))
    }
}
