//! `GET /metrics`. `docs/observability.md` lists the series.

mod text;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use axum::Extension;
use axum::extract::{Query, State};
use axum::response::{AppendHeaders, IntoResponse};
use http::header::CONTENT_TYPE;
use sublet_domain::{EngineStatus, Error, ModelInfo};
use sublet_proto::v1::Activity;

use self::text::Exposition;
use super::{Answer, Shared};
use crate::backend::Backend;
use crate::limits;

/// The tokens and seconds of reading and of generating.
type Totals = [(u64, f64); 2];

/// Each model's totals at the last scrape: llama-server's speeds are those since then.
#[derive(Clone, Default)]
pub struct LastScrape(Arc<Mutex<HashMap<String, Totals>>>);

pub async fn scrape(
    State(backend): Shared,
    Extension(last): Extension<LastScrape>,
    Query(query): Query<HashMap<String, String>>,
) -> Answer {
    if !backend.config.metrics {
        return Err(Error::Unsupported("this server was started without --metrics".into()).into());
    }
    let (mut out, mut started) = (Exposition::default(), None);
    if let Some(switchboard) = &backend.config.switchboard {
        let mut listings = switchboard.list(false).await?;
        if let Some(name) = query.get("model").filter(|name| !name.is_empty()) {
            listings.retain(|listing| listing.is_called(name));
            if listings.is_empty() {
                return Err(Error::Invalid(format!("model '{name:.200}' not found")).into());
            }
        }
        for listing in &listings {
            out.label_model(&listing.name);
            let is_loaded = u8::from(listing.backend().is_some());
            out.gauge("sublet_model_loaded", "Whether the model is loaded.", is_loaded);
            if let Some(backend) = listing.backend() {
                of_model(&mut out, backend, &listing.name, &last).await;
            }
        }
    } else {
        started = of_model(&mut out, &backend, "", &last).await.map(|started| ("Process-Start-Time-Unix", started));
    }
    Ok(([(CONTENT_TYPE, text::MEDIA_TYPE)], AppendHeaders(started), out.finish()).into_response())
}

/// Answers also while the decoder does not, since that is when restarts matter. Gives the time of its start.
async fn of_model(out: &mut Exposition, backend: &Backend, name: &str, last: &LastScrape) -> Option<u64> {
    let decoder = async { tokio::try_join!(backend.activity(), backend.status(), backend.model()) };
    let (decoder, services) = tokio::join!(tokio::time::timeout(limits::HEALTH_TIME, decoder), backend.services());

    let up = services.into_iter().map(|(service, complaint)| (service, u8::from(complaint.is_none())));
    out.family("gauge", "sublet_service_up", "Whether the service can take a request.", "service", up);
    let restarts = backend.config.supervision.borrow().restarts.clone();
    out.family("counter", "sublet_restarts_total", "How often the launcher has restarted it.", "service", restarts);
    let (activity, status, model) = decoder.ok()?.ok()?;
    let started = activity.started_unix_seconds;
    work(out, &activity, last.0.lock().unwrap_or_else(PoisonError::into_inner).entry(name.into()).or_default());
    load(out, &status, &model);
    arena(out, activity);
    Some(started)
}

#[rustfmt::skip]
fn work(out: &mut Exposition, activity: &Activity, last: &mut Totals) {
    let first = activity.first_token.clone().unwrap_or_default();
    let later = activity.between_tokens.clone().unwrap_or_default();
    out.histogram("sublet_time_to_first_token_seconds", "From joining the queue to the first token.", &first);
    out.histogram("sublet_time_between_tokens_seconds", "From each token of a reply to the next.", &later);

    out.counter("llamacpp:prompt_tokens_total", "Prompt tokens that were prefilled.", activity.prompt_tokens);
    out.counter("llamacpp:prompt_tokens_cached_total", "Prompt tokens found in the cache.", activity.cached_tokens);
    out.counter("llamacpp:prompt_seconds_total", "Time spent in prefill.", activity.prompt_seconds);
    out.counter("llamacpp:tokens_predicted_total", "Tokens of replies.", first.count + later.count);
    out.counter("llamacpp:tokens_predicted_seconds_total", "Time from first tokens to last ones.", later.sum);
    out.counter("llamacpp:n_decode_total", "Prefill and decode steps.", activity.passes);
    out.counter("llamacpp:n_tokens_max", "The longest prompt with its reply.", activity.longest_sequence);
    let busy = activity.busy_slots as f64 / activity.passes.max(1) as f64;
    out.gauge("llamacpp:n_busy_slots_per_decode", "Busy slots in the average step.", busy);

    let now = [(activity.prompt_tokens, activity.prompt_seconds), (later.count, later.sum)];
    let before = std::mem::replace(last, now);
    out.gauge("llamacpp:prompt_tokens_seconds", "Prefill speed since the last scrape.", speed(before[0], now[0]));
    out.gauge("llamacpp:predicted_tokens_seconds", "Reply speed since the last scrape.", speed(before[1], now[1]));

    let accepted = &activity.accepted_by_position;
    out.counter("llamacpp:spec_decode_num_drafts_total", "Drafts that were verified.", activity.drafts);
    out.counter("llamacpp:spec_decode_num_draft_tokens_total", "Tokens in those drafts.", activity.draft_tokens);
    out.counter("llamacpp:spec_decode_num_accepted_tokens_total", "Confirmed ones.", accepted.iter().sum::<u64>());
    let name = "llamacpp:spec_decode_num_accepted_tokens_per_pos_total";
    out.family("counter", name, "Accepted tokens by position in the draft.", "position", accepted.iter().enumerate());
}

/// Zero if nothing was done, or if the totals have begun anew.
fn speed(before: (u64, f64), now: (u64, f64)) -> f64 {
    if now.1 > before.1 { now.0.saturating_sub(before.0) as f64 / (now.1 - before.1) } else { 0.0 }
}

/// The endpoint picker of the Gateway API Inference Extension looks for vLLM's names unless it is told others.
fn load(out: &mut Exposition, status: &EngineStatus, model: &ModelInfo) {
    let busy = || status.slots.iter().filter(|slot| slot.busy);
    for name in ["llamacpp:requests_processing", "vllm:num_requests_running"] {
        out.gauge(name, "Requests that have a slot.", busy().count());
    }
    for name in ["llamacpp:requests_deferred", "vllm:num_requests_waiting"] {
        out.gauge(name, "Requests that wait for a slot.", status.queued);
    }
    // What idle slots hold gives way to any new request, so it counts as free.
    let used = busy().map(|slot| f64::from(slot.cached.0)).sum::<f64>() / f64::from(model.context.0);
    out.gauge("vllm:kv_cache_usage_perc", "The share of the context that running requests fill, from 0 to 1.", used);
}

#[rustfmt::skip]
fn arena(out: &mut Exposition, activity: Activity) {
    let Activity { swap, lease_wait, encode, memory, arena_seconds, swapped_bytes, cached_pictures, .. } = activity;
    out.histogram("sublet_swap_seconds", "Copying the encoder in, and handing the arena back.", &swap.unwrap_or_default());
    out.histogram("sublet_lease_wait_seconds", "The encoder's wait for the arena.", &lease_wait.unwrap_or_default());
    out.histogram("sublet_encode_seconds", "Encoding one image.", &encode.unwrap_or_default());
    out.counter("sublet_swap_bytes_total", "Weights copied into the arena.", swapped_bytes);
    out.counter("sublet_picture_cache_hits_total", "Hits in the cache of image embeddings.", cached_pictures);
    out.family("counter", "sublet_arena_seconds_total", "Time spent computing in the arena.", "tenant", arena_seconds);
    let memory = memory.unwrap_or_default();
    out.family("gauge", "sublet_memory_bytes", "The device's memory, as planned.", "owner", memory.owners);
    out.family("gauge", "sublet_arena_need_bytes", "What each tenant needs of the arena.", "tenant", memory.tenants);
    out.gauge("sublet_memory_available_bytes", "The device's free memory before the start.", memory.available);
}
