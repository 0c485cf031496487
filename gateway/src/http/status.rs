//! The GET routes: what is loaded, and how it is doing.

use axum::Json;
use axum::extract::{RawQuery, State};
use serde_json::{Value, json};
use sublet_domain::{Error, MEDIA_MARKER, ModelInfo, Options};

use super::{Answer, Shared, native, report};

pub async fn health(State(backend): Shared) -> Answer<Json<Value>> {
    backend.health().await?;
    Ok(Json(json!({ "status": "ok" })))
}

/// `data` is OpenAI's list, and `models` the one that clients of Ollama read.
pub async fn models(State(backend): Shared) -> Answer<Json<Value>> {
    let (model, name) = (backend.model().await?, backend.name().await?);
    let capabilities: &[_] = if model.vision || model.audio { &["completion", "multimodal"] } else { &["completion"] };
    let adapted = model.adapters.iter().map(|adapter| entry(adapter.name(), &[], Some(&model), false));
    let entries: Value =
        [entry(name, &backend.config.aliases, Some(&model), false)].into_iter().chain(adapted).collect();
    Ok(Json(json!({
        "object": "list",
        "data": entries,
        "models": [{
            "name": name,
            "model": name,
            "type": "model",
            "capabilities": capabilities,
            "details": { "format": "gguf" },
        }],
    })))
}

/// A model in OpenAI's list. Of one that is not loaded, only `has_mmproj` is known.
pub fn entry(id: &str, aliases: &[String], loaded: Option<&ModelInfo>, has_mmproj: bool) -> Value {
    let (vision, audio) = loaded.map_or((has_mmproj, false), |model| (model.vision, model.audio));
    let inputs = [("text", true), ("image", vision), ("audio", audio), ("video", vision)];
    let inputs: Vec<_> = inputs.into_iter().filter_map(|(name, is_taken)| is_taken.then_some(name)).collect();
    let mut entry = json!({
        "id": id,
        "object": "model",
        "created": report::now(),
        "owned_by": "sublet",
        "aliases": aliases,
        "architecture": { "input_modalities": inputs, "output_modalities": ["text"] },
    });
    if let Some(model) = loaded {
        entry["meta"] = json!({
            "n_ctx": model.context,
            "n_ctx_train": model.trained_context,
            "n_vocab": model.vocabulary,
            "n_embd": model.width,
            "n_params": model.parameters,
            "size": model.size,
        });
    }
    entry
}

pub async fn props(State(backend): Shared) -> Answer<Json<Value>> {
    let model = backend.model().await?;
    Ok(Json(json!({
        "default_generation_settings": {
            "params": native::settings(&model.sampling, &Options::default()),
            "n_ctx": model.context,
        },
        "total_slots": model.slots,
        "model_alias": backend.name().await?,
        "model_path": model.path,
        "modalities": { "vision": model.vision, "audio": model.audio, "video": model.vision, "pdf": true },
        "media_marker": MEDIA_MARKER,
        "endpoint_slots": backend.config.slots_endpoint,
        "endpoint_metrics": backend.config.metrics,
        "chat_template": model.chat_template,
        "chat_template_caps": model.template_capabilities,
        "bos_token": model.bos_token,
        "eos_token": model.eos_token,
        "runner": model.runner,
        "forms": model.forms,
        "build_info": report::BUILD,
        "is_sleeping": backend.is_sleeping(),
    })))
}

pub async fn adapters(State(backend): Shared) -> Answer<Json<Value>> {
    let adapters = backend.model().await?.adapters.into_iter().enumerate();
    Ok(Json(
        adapters.map(|(id, it)| json!({ "id": id, "name": it.name(), "path": it.path, "scale": it.scale })).collect(),
    ))
}

/// Scales that were set for all callers would be lost, unnoticed, whenever a service restarts.
pub async fn set_adapters() -> Answer {
    Err(Error::Unsupported("choose adapters in each request, by its lora or model field".into()).into())
}

pub async fn slots(State(backend): Shared, RawQuery(query): RawQuery) -> Answer<Json<Value>> {
    if !backend.config.slots_endpoint {
        return Err(Error::Unsupported("this server was started with --no-slots".into()).into());
    }
    let (model, status) = tokio::try_join!(backend.model(), backend.status())?;
    let must_be_free = query.unwrap_or_default().split('&').any(|pair| pair.starts_with("fail_on_no_slot="));
    if must_be_free && status.slots.iter().all(|slot| slot.busy) {
        return Err(Error::Unavailable("no slot is free".into()).into());
    }
    let slots = status.slots.iter().enumerate().map(|(id, slot)| {
        json!({
            "id": id,
            "n_ctx": model.context,
            "speculative": model.draft_depth > 0,
            "is_processing": slot.busy,
            "n_prompt_tokens": slot.cached,
            "next_token": [{ "has_next_token": slot.busy, "n_decoded": slot.generated }],
        })
    });
    Ok(Json(slots.collect()))
}
