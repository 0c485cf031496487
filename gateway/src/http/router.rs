//! The routes of a server with several models, and the layer that takes every other request to its model.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::{Query, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use futures::future::join_all;
use http::{HeaderMap, Method, StatusCode};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use sublet_domain::Error;
use tower::ServiceExt;

use super::error::ApiError;
use super::form::Form;
use super::{Answer, body, page, report, status};
use crate::backend::Backend;
use crate::switchboard::{Listing, Order, Purpose, Switchboard};

type Parameters = Query<HashMap<String, String>>;

pub fn routes(switchboard: &Switchboard) -> Router<Arc<Backend>> {
    Router::new()
        .route("/models", get(list))
        .route("/v1/models", get(list))
        .route("/models/load", post(load))
        .route("/models/unload", post(unload))
        .with_state(switchboard.clone())
}

/// Has the routes of the request's model answer it.
pub async fn layer(
    State(switchboard): State<Switchboard>,
    Query(query): Parameters,
    request: Request,
    next: Next,
) -> Answer {
    let (path, given) = (request.uri().path(), |name: &str| query.get(name).filter(|value| !value.is_empty()));
    if page::is_file(path) || (path.starts_with("/ui/") && request.method() == Method::POST) {
        return Ok(next.run(request).await);
    }
    if path == "/props" && given("model").is_none() {
        return Ok(props(&switchboard));
    }
    let (head, body) = request.into_parts();
    // It is in memory already.
    let body = to_bytes(body, usize::MAX).await.map_err(|cause| Error::Internal(cause.to_string()))?;
    let in_body = Some(named_in(&head.headers, body.clone()).await?).filter(|model| !model.is_empty());
    let model = in_body.or_else(|| given("model").cloned()).unwrap_or_default();
    let may_load = given("autoload").map_or(switchboard.autoload, |it| matches!(&**it, "true" | "1"));
    let purpose = if head.method == Method::GET { Purpose::Lookup } else { Purpose::Work };
    let (served, hold) = switchboard.reach(model, purpose, may_load).await?;
    let routes =
        served.routes.get_or_init(|| super::of_a_model(&served.backend.config).with_state(served.backend.clone()));
    let Ok(response) = routes.clone().oneshot(Request::from_parts(head, Body::from(body))).await;
    // The closure owns the hold, which so lives as long as the reply does.
    Ok(response.map(|reply| Body::new(reply.map_err(move |error| (error, &hold).0))))
}

async fn named_in(headers: &HeaderMap, body: Bytes) -> Result<String, Error> {
    if let Some(form) = Form::read(headers, body.clone()).await? {
        return Ok(form.fields.get("model").and_then(Value::as_str).unwrap_or_default().to_owned());
    }
    if body.is_empty() { Ok(String::new()) } else { body::read(body, |body| body.or_default("model")).await }
}

fn props(switchboard: &Switchboard) -> Response {
    let props = json!({
        "role": "router",
        "max_instances": switchboard.most_loaded,
        "models_autoload": switchboard.autoload,
        "model_alias": "sublet",
        "model_path": "none",
        "default_generation_settings": { "params": {}, "n_ctx": 0 },
        "build_info": report::BUILD,
    });
    Json(props).into_response()
}

async fn list(State(switchboard): State<Switchboard>, Query(query): Parameters) -> Answer<Json<Value>> {
    let listings = switchboard.shown(query.get("reload").is_some_and(|reload| !reload.is_empty())).await?;
    Ok(Json(json!({ "object": "list", "data": join_all(listings.iter().map(entry)).await })))
}

async fn entry(listing: &Listing) -> Value {
    let mut entry = status::entry(&listing.name, &listing.aliases, listing.info().await.as_ref(), listing.has_mmproj);
    entry["source"] = listing.source.into();
    entry["path"] = listing.path.as_ref().map(|path| path.to_string_lossy()).into();
    entry["status"] = json!({ "value": listing.status(), "args": listing.arguments });
    if let Some(problem) = listing.failure() {
        let status = &mut entry["status"];
        (status["failed"], status["exit_code"], status["error"]) = (true.into(), 1.into(), problem.into());
    }
    entry
}

async fn load(State(switchboard): State<Switchboard>, headers: HeaderMap, body: Bytes) -> Answer<Json<Value>> {
    let (model, known) = (named_in(&headers, body).await?, switchboard.list(false).await?);
    let is_known = known.iter().any(|it| it.is_called(&model));
    match switchboard.ask(|reply| Order::Load { model, reply }).await {
        Ok(()) => Ok(Json(json!({ "success": true }))),
        // Of llama-server's routes, this one alone has a 404 for it.
        Err(error) if !is_known => Err(ApiError::new(StatusCode::NOT_FOUND, error.to_string())),
        Err(error) => Err(error.into()),
    }
}

async fn unload(State(switchboard): State<Switchboard>, headers: HeaderMap, body: Bytes) -> Answer<Json<Value>> {
    let model = named_in(&headers, body).await?;
    switchboard.ask(|reply| Order::Unload { model, reply }).await?;
    Ok(Json(json!({ "success": true })))
}
