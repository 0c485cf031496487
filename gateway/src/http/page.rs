//! The web page at `/`: its files, from `gateway/page`, and the routes that only it calls.

use std::sync::Arc;

use axum::extract::State;
use axum::routing::{get, post};
use axum::{Json, Router};
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use serde_json::{Value, json};

use super::{Answer, Shared, markdown};
use crate::backend::Backend;

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each file's path, type and text.
const FILES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("../../page/index.html")),
    ("/ui/page.css", "text/css; charset=utf-8", include_str!("../../page/page.css")),
    ("/ui/page.js", SCRIPT, include_str!("../../page/page.js")),
    ("/ui/chat.js", SCRIPT, include_str!("../../page/chat.js")),
    ("/ui/attachments.js", SCRIPT, include_str!("../../page/attachments.js")),
    ("/ui/reply.js", SCRIPT, include_str!("../../page/reply.js")),
    ("/ui/server.js", SCRIPT, include_str!("../../page/server.js")),
    ("/ui/store.js", SCRIPT, include_str!("../../page/store.js")),
    ("/ui/turns.js", SCRIPT, include_str!("../../page/turns.js")),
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
    let calls = Router::new().route("/ui/activity", get(activity)).route("/ui/markdown", post(markdown::render));
    FILES.into_iter().fold(calls, |routes, (path, kind, text)| {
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
    // A server that sleeps has given its cache up.
    let cache = activity.cache.filter(|_| !backend.is_sleeping());
    let cache = cache.map(|cache| json!({ "used": cache.used, "shared": cache.shared, "total": cache.total }));
    let leases = activity.leases.iter();
    let leases = leases.map(|it| json!({ "number": it.number, "seconds": it.seconds, "is_held": it.is_held }));
    Ok(Json(json!({
        "model": name,
        "memory": {
            "card": memory.card,
            "owners": memory.owners,
            "tenants": memory.tenants,
            "available": memory.available,
        },
        "cache": cache,
        "leases": leases.collect::<Value>(),
        "arena_seconds": activity.arena_seconds,
        "swaps": { "count": swap.count, "seconds": swap.sum },
        "drafts": {
            "longest": model.draft_depth,
            "tokens": activity.draft_tokens,
            "accepted": activity.accepted_by_position.iter().sum::<u64>(),
        },
    })))
}
