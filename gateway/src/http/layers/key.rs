//! Asks for an API key.

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::StatusCode;

use crate::http::error::ApiError;
use crate::http::page;
use crate::keys::Keys;

pub async fn layer(State(keys): State<Keys>, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    if matches!(path, "/health" | "/v1/health") || page::is_file(path) || keys.admit(request.headers()) {
        return next.run(request).await;
    }
    super::refuse(ApiError::new(StatusCode::UNAUTHORIZED, Keys::REFUSAL), request.into_body())
}
