//! A request together with the stored conversation that it continues.

use bytes::Bytes;
use http::HeaderMap;
use serde_json::{Map, Value, json};
use sublet_domain::{Error, Request};

use super::store::{self, History, Owner, Store};
use super::{output, request};
use crate::backend::Backend;
use crate::http::body;
use crate::http::field::Field;
use crate::http::tools::Callees;
use crate::keys::Keys;
use crate::pictures::Picture;
use crate::{limits, memory};

pub struct Call {
    pub request: Request<Picture>,
    pub callees: Callees,
    /// The fields that the response repeats.
    pub echoed: Map<String, Value>,
    /// None if the response is not to be stored.
    pub keeper: Option<Keeper>,
    pub timings_per_token: bool,
    pub verbose: bool,
}

/// Stores a response once it has ended.
pub struct Keeper {
    store: Store,
    owner: Owner,
    history: History,
    input: String,
}

impl Call {
    pub async fn read(backend: &Backend, store: Store, headers: &HeaderMap, body: Bytes) -> Result<Self, Error> {
        let (owner, length) = (Keys::new(&backend.config.api_keys).presented(headers), body.len());
        let body = body::work_on(length, move || body::parse(&body)).await?;
        let previous = Field::root(&body)?.at("previous_response_id")?;
        let history = match previous.read()? {
            None | Some("") => History::default(),
            Some(id) => store.get(owner, id).ok_or_else(|| {
                previous.refusal(
                    "is not found: that response was not stored or has been dropped, so send the whole conversation",
                )
            })?,
        };
        let length = length + history.bytes();
        if length > limits::BODY_BYTES {
            let limit = limits::BODY_BYTES >> 20;
            return Err(Error::TooLarge(format!("the body and the stored responses are larger than {limit} MiB")));
        }
        memory::charge(history.bytes())?;
        body::work_on(length, move || {
            Self::translate(&Field::root(&body)?, Keeper { store, owner, history, input: String::new() })
        })
        .await
    }

    fn translate(body: &Field, mut keeper: Keeper) -> Result<Self, Error> {
        let (request, callees) = request::read(body, &body::parse(keeper.history.json().as_bytes())?)?;
        let is_stored = body.get::<Option<bool>>("store")?.unwrap_or(true);
        match &body.value["input"] {
            _ if !is_stored => {}
            Value::Array(items) => store::append(&mut keeper.input, items),
            text => store::append(&mut keeper.input, &[json!({ "role": "user", "content": text })]),
        }
        Ok(Self {
            request,
            callees,
            echoed: output::echoed(body),
            keeper: is_stored.then_some(keeper),
            timings_per_token: body.or_default("timings_per_token")?,
            verbose: body.or_default("verbose")?,
        })
    }
}

impl Keeper {
    pub fn keep(mut self, response: &Value) {
        store::append(&mut self.input, response["output"].as_array().map_or(&[], Vec::as_slice));
        self.store.put(self.owner, response["id"].as_str().unwrap_or_default(), self.history, self.input);
    }
}
