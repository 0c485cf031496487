//! Gives each request its line in the log.

use axum::extract::{MatchedPath, Request};
use axum::middleware::Next;
use axum::response::Response;
use http::Method;

use crate::http::error::ApiError;
use crate::log::Call;

pub async fn layer(request: Request, next: Next) -> Response {
    let path = request.extensions().get::<MatchedPath>().map_or("(no such route)", MatchedPath::as_str);
    let route = format!("{:.7} {path}", request.method().as_str());
    // What is only looked up is polled, also while the models load, and a browser asks for an icon by itself.
    if request.method() != Method::POST || path.starts_with("/ui/") {
        let is_icon = request.uri().path() == "/favicon.ico";
        let response = next.run(request).await;
        if response.status().is_client_error() && !is_icon {
            Call::begin(&route).end(refusal(&response));
        }
        return response;
    }
    let call = Call::begin(&route);
    let response = call.around(next.run(request)).await;
    call.end(refusal(&response));
    response
}

fn refusal(response: &Response) -> Option<String> {
    let status = response.status();
    let sizes = response.extensions().get::<ApiError>().and_then(|error| error.n_prompt_tokens.zip(error.n_ctx));
    match sizes {
        Some((prompt, context)) => Some(format!("{status} (prompt {prompt} tokens, context {context})")),
        None => (!status.is_success()).then(|| status.to_string()),
    }
}
