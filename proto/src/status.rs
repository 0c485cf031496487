//! Errors as gRPC statuses, and back.

use std::error::Error as _;

use sublet_domain::{Error, TokenCount};
use tonic::{Code, Status};

const PROMPT_TOKENS: &str = "sublet-prompt-tokens";
const CONTEXT_TOKENS: &str = "sublet-context-tokens";
/// Holds the length of the cause, with which the message begins.
const TOO_LARGE: &str = "sublet-too-large";
/// The message travels in a header, percent-encoded, and clients drop headers past 8 KiB.
const MAX_MESSAGE_BYTES: usize = 2000;

/// The status that [`from_status`] turns back into `error`.
pub fn to_status(error: Error) -> Status {
    let code = match error {
        Error::Invalid(_) | Error::ContextExceeded { .. } | Error::TooLarge(_) => Code::InvalidArgument,
        Error::Unsupported(_) => Code::Unimplemented,
        Error::Busy(_) => Code::ResourceExhausted,
        Error::Unavailable(_) => Code::Unavailable,
        Error::Internal(_) => Code::Internal,
    };
    let mut message = error.to_string();
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
    let mut status = Status::new(code, message);
    if let Error::ContextExceeded { prompt, context } = error {
        status.metadata_mut().insert(PROMPT_TOKENS, prompt.0.into());
        status.metadata_mut().insert(CONTEXT_TOKENS, context.0.into());
    }
    if let Error::TooLarge(cause) = error {
        status.metadata_mut().insert(TOO_LARGE, cause.len().into());
    }
    status
}

/// The error behind a failed call to `service`, such as `"decoder"`.
pub fn from_status(status: Status, service: &str) -> Error {
    // Only a status that tonic made on this side, from a failure of the transport, has a source.
    if status.source().is_some() || matches!(status.code(), Code::Unknown | Code::Cancelled) {
        return Error::Unavailable(format!("the {service} is not running, or stopped during the request"));
    }
    let number = |key| status.metadata().get(key)?.to_str().ok()?.parse::<u32>().ok();
    let count = |key| number(key).map(TokenCount);
    if let (Some(prompt), Some(context)) = (count(PROMPT_TOKENS), count(CONTEXT_TOKENS)) {
        return Error::ContextExceeded { prompt, context };
    }
    if let Some(cause) = number(TOO_LARGE).and_then(|length| status.message().get(..length as usize)) {
        return Error::TooLarge(cause.to_owned());
    }
    let message = status.message().to_owned();
    match status.code() {
        Code::InvalidArgument | Code::OutOfRange => Error::Invalid(message),
        Code::Unimplemented => Error::Unsupported(message),
        Code::ResourceExhausted => Error::Busy(message),
        Code::Unavailable | Code::DeadlineExceeded => Error::Unavailable(message),
        _ => Error::Internal(message),
    }
}
