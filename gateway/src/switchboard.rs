//! The gateway's side of a server with several models. It asks the launcher for a request's model, and waits.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use axum::Router;
use sublet_domain::{Error, ModelInfo};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::Config;
use crate::backend::Backend;

const ORDERS_IN_FLIGHT: usize = 64;

/// Where the answer to an order goes.
pub type Reply<T> = oneshot::Sender<Result<T, Error>>;

/// What the gateway asks of the launcher. `model` is as the caller has written it.
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Order {
    /// Reply once the model is loaded, and keep it so until the sender of `ended` is dropped.
    Use { model: String, purpose: Purpose, may_load: bool, reply: Reply<Served>, ended: oneshot::Receiver<()> },
    /// Begin to load it.
    Load { model: String, reply: Reply<()> },
    /// Stop it, once its replies have ended.
    Unload { model: String, reply: Reply<()> },
    /// List the models, with `reload` after reading their sources again.
    List { reload: bool, reply: Reply<Vec<Listing>> },
}

/// What a request wants of its model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It only asks how the model is.
    Lookup,
    /// It has the model work.
    Work,
}

/// A model on offer.
pub struct Listing {
    /// Its name in the API.
    pub name: String,
    /// Its other names.
    pub aliases: Vec<String>,
    /// `cache`, `models_dir` or `preset`.
    pub source: &'static str,
    /// Its file, if that is on this machine.
    pub path: Option<PathBuf>,
    /// Whether it has an mmproj.
    pub has_mmproj: bool,
    /// Whether callers' lists leave it out. It still answers to its names.
    pub is_hidden: bool,
    /// The flags that it has besides the server's.
    pub arguments: Vec<String>,
    /// Whether it is loaded.
    pub presence: Presence,
}

/// Whether a model can take a request.
pub enum Presence {
    /// Not before it is loaded.
    Unloaded,
    /// The same, and the last attempt has failed for this reason.
    Failed(String),
    /// Soon.
    Loading,
    /// Now.
    Loaded(Served),
}

/// The way to the launcher.
#[derive(Clone, Debug)]
pub struct Switchboard {
    orders: mpsc::Sender<Order>,
    pub(crate) most_loaded: usize,
    pub(crate) autoload: bool,
    pub(crate) cut_off: CancellationToken,
}

/// A model whose services have been started.
#[derive(Clone)]
pub struct Served {
    pub(crate) backend: Arc<Backend>,
    /// Made by its first HTTP request.
    pub(crate) routes: Arc<OnceLock<Router>>,
    _sleep: Arc<Option<AbortOnDropHandle<()>>>,
}

/// Keeps a model loaded while it lives.
pub(crate) struct Hold {
    _ended: oneshot::Sender<()>,
}

impl Switchboard {
    /// The caller answers the orders.
    pub fn new(most_loaded: usize, autoload: bool) -> (Self, mpsc::Receiver<Order>) {
        let (orders, taken) = mpsc::channel(ORDERS_IN_FLIGHT);
        (Self { orders, most_loaded, autoload, cut_off: CancellationToken::new() }, taken)
    }

    /// The model whose services `config` leads to.
    pub fn connect(&self, config: Config) -> Result<Served, crate::Error> {
        let backend = Arc::new(Backend::new(config, self.cut_off.clone())?);
        Ok(Served { routes: Arc::default(), _sleep: backend.tend_sleep().into(), backend })
    }

    pub(crate) async fn reach(&self, model: String, purpose: Purpose, may_load: bool) -> Result<(Served, Hold), Error> {
        let (_ended, ended) = oneshot::channel();
        let served = self.ask(|reply| Order::Use { model, purpose, may_load, reply, ended }).await?;
        Ok((served, Hold { _ended }))
    }

    pub(crate) async fn list(&self, reload: bool) -> Result<Vec<Listing>, Error> {
        self.ask(|reply| Order::List { reload, reply }).await
    }

    /// The list as callers get it.
    pub(crate) async fn shown(&self, reload: bool) -> Result<Vec<Listing>, Error> {
        Ok(self.list(reload).await?.into_iter().filter(|listing| !listing.is_hidden).collect())
    }

    pub(crate) async fn ask<T>(&self, order: impl FnOnce(Reply<T>) -> Order) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        let _ = self.orders.send(order(reply)).await;
        let answer = self.cut_off.run_until_cancelled(answer).await.and_then(Result::ok);
        answer.unwrap_or_else(|| Err(Error::Unavailable("the server is stopping".into())))
    }
}

impl Listing {
    pub(crate) fn is_called(&self, name: &str) -> bool {
        self.name == name || self.aliases.iter().any(|alias| alias == name)
    }

    /// By llama-server's names.
    pub(crate) fn status(&self) -> &'static str {
        match &self.presence {
            Presence::Unloaded | Presence::Failed(_) => "unloaded",
            Presence::Loading => "loading",
            Presence::Loaded(served) if served.backend.is_sleeping() => "sleeping",
            Presence::Loaded(_) => "loaded",
        }
    }

    pub(crate) fn backend(&self) -> Option<&Arc<Backend>> {
        if let Presence::Loaded(served) = &self.presence { Some(&served.backend) } else { None }
    }

    pub(crate) fn failure(&self) -> Option<&str> {
        if let Presence::Failed(problem) = &self.presence { Some(problem) } else { None }
    }

    /// What its decoder says of it, if that answers soon.
    pub(crate) async fn info(&self) -> Option<ModelInfo> {
        tokio::time::timeout(crate::limits::HEALTH_TIME, self.backend()?.model()).await.ok()?.ok()
    }
}
