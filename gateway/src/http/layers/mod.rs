//! What happens to every request before its route: one job a layer.

pub mod buffer;
pub mod cors;
pub mod key;
pub mod log;
pub mod trace;

use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures::StreamExt;

use super::error::ApiError;

const LINGER: Duration = Duration::from_secs(5);

/// Refuses at once.
fn refuse(error: ApiError, unread: Body) -> Response {
    discard(unread);
    error.into_response()
}

/// Reads on for a moment: closing a socket with unread data resets it, and the client would see that instead of the
/// reason.
pub fn discard(unread: Body) {
    let mut unread = unread.into_data_stream();
    tokio::spawn(tokio::time::timeout(LINGER, async move { while let Some(Ok(_)) = unread.next().await {} }));
}
