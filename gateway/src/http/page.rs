//! The web page at `/`: its files, from `gateway/page`, and the figures that it polls.

use std::sync::Arc;

use axum::extract::State;
use axum::routing::get;
use axum::{Json, Router};
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use serde_json::{Value, json};

use super::{Answer, Shared};
use crate::backend::Backend;

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each file's path, type and text.
const FILES: [(&str, &str, &str); 5] = [
    ("/", "text/html; charset=utf-8", include_str!("../../page/index.html")),
    ("/ui/page.css", "text/css; charset=utf-8", include_str!("../../page/page.css")),
    ("/ui/page.js", SCRIPT, include_str!("../../page/page.js")),
    ("/ui/chat.js", SCRIPT, include_str!("../../page/chat.js")),
    ("/ui/live.js", SCRIPT, include_str!("../../page/live.js")),
];

/// Nothing is loaded from elsewhere, and nothing inline runs.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// A browser asks for these without a key. They say nothing about this server.
pub fn is_file(path: &str) -> bool {
    FILES.iter().any(|file| file.0 == path)
}

pub fn routes() -> Router<Arc<Backend>> {
    FILES.into_iter().fold(Router::new().route("/ui/activity", get(activity)), |routes, (path, kind, text)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get((headers, text)))
    })
}

async fn activity(State(backend): Shared) -> Answer<Json<Value>> {
    let (activity, model, name) = tokio::try_join!(backend.activity(), backend.model(), backend.name())?;
    let (memory, swap) = (activity.memory.unwrap_or_default(), activity.swap.unwrap_or_default());
    Ok(Json(json!({
        "model": name,
        "memory": {
            "card": memory.card,
            "owners": memory.owners,
            "tenants": memory.tenants,
            "available": memory.available,
        },
        "arena_seconds": activity.arena_seconds,
        "swaps": { "count": swap.count, "seconds": swap.sum },
        "drafts": {
            "longest": model.draft_depth,
            "tokens": activity.draft_tokens,
            "accepted": activity.accepted_by_position.iter().sum::<u64>(),
        },
    })))
}
