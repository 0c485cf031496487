//! Errors as HTTP responses, in llama-server's shape.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use serde::Serialize;
use serde_json::json;
use sublet_domain::{Error, TokenCount};

const RETRY_SECONDS: u32 = 1;
const TOO_LONG: &str = "exceed_context_size_error";

/// The object under `error`. A response carries it as an extension too, for a dialect that spells it differently.
#[derive(Clone, Debug, Serialize)]
pub struct ApiError {
    pub code: u16,
    pub message: String,
    #[serde(rename = "type")]
    pub kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub n_prompt_tokens: Option<TokenCount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub n_ctx: Option<TokenCount>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let kind = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::NOT_IMPLEMENTED => "not_supported_error",
            StatusCode::SERVICE_UNAVAILABLE => "unavailable_error",
            _ if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        Self { code: status.as_u16(), message: message.into(), kind, n_prompt_tokens: None, n_ctx: None }
    }

    /// Whether an agent should shorten its history.
    pub fn is_too_long(&self) -> bool {
        self.kind == TOO_LONG
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let with = |status| Self::new(status, error.to_string());
        match error {
            Error::Invalid(_) => with(StatusCode::BAD_REQUEST),
            Error::ContextExceeded { prompt, context } => Self {
                kind: TOO_LONG,
                n_prompt_tokens: Some(prompt),
                n_ctx: Some(context),
                ..with(StatusCode::BAD_REQUEST)
            },
            Error::TooLarge(_) => Self { kind: TOO_LONG, ..with(StatusCode::BAD_REQUEST) },
            Error::Unsupported(_) => with(StatusCode::NOT_IMPLEMENTED),
            Error::Busy(_) => with(StatusCode::TOO_MANY_REQUESTS),
            Error::Unavailable(_) => with(StatusCode::SERVICE_UNAVAILABLE),
            Error::Internal(_) => with(StatusCode::INTERNAL_SERVER_ERROR),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, Json(json!({ "error": self }))).into_response();
        response.headers_mut().extend(match status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some((RETRY_AFTER, RETRY_SECONDS.into()))
            }
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        });
        response.extensions_mut().insert(self);
        response
    }
}
