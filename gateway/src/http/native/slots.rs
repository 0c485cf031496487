//! `POST /slots/ID?action=save|restore|erase`.

use std::time::Instant;

use axum::Json;
use axum::extract::{RawQuery, State};
use bytes::Bytes;
use http::Uri;
use serde_json::{Value, json};
use sublet_domain::Error;
use sublet_proto::v1::slot_request::Action;
use sublet_proto::v1::{SlotRequest, SlotResult};

use crate::http::{Answer, Shared, body};

pub async fn manage_slot(
    State(backend): Shared,
    uri: Uri,
    RawQuery(query): RawQuery,
    body: Bytes,
) -> Answer<Json<Value>> {
    let slot = uri.path().rsplit('/').next().and_then(|id| id.parse().ok());
    let slot = slot.ok_or_else(|| Error::Invalid("a slot's id is a whole number, counted from 0".into()))?;
    let filename = || body::read::<String>(body, |body| body.get("filename"));
    let action = match query.unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("action=")) {
        Some("save") => Action::Save(filename().await?),
        Some("restore") => Action::Restore(filename().await?),
        Some("erase") => Action::Erase(true),
        _ => return Err(Error::Invalid("the query needs an action: save, restore or erase".into()).into()),
    };
    let began = Instant::now();
    let SlotResult { tokens, bytes } = backend.manage_slot(SlotRequest { slot, action: Some(action.clone()) }).await?;
    let ms = began.elapsed().as_secs_f64() * 1e3;
    Ok(Json(match action {
        Action::Save(name) => json!({
            "id_slot": slot, "filename": name, "n_saved": tokens, "n_written": bytes, "timings": { "save_ms": ms },
        }),
        Action::Restore(name) => json!({
            "id_slot": slot, "filename": name, "n_restored": tokens, "n_read": bytes, "timings": { "restore_ms": ms },
        }),
        Action::Erase(_) => json!({ "id_slot": slot, "n_erased": tokens }),
    }))
}
