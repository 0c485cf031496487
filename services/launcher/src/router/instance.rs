//! One model's steps, from finding its files to the end of its processes.

use std::ffi::OsString;
use std::rc::Rc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use sublet_gateway::{Config, Served, Sleep, Switchboard};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use crate::Error;
use crate::files::Files;
use crate::flags::Flags;
use crate::settings::{Settings, private_sockets};
use crate::supervisor::{HostCache, Planned, Supervisor};

/// The end of a step.
pub enum Step {
    Fetched(Box<Instance>),
    Planned(Box<Planned>),
    Loaded,
    /// It has no process any more, for this reason unless it was told to stop.
    Ended(Option<String>),
    /// It has ended before this step did.
    Overtaken,
}

pub type Work = LocalBoxFuture<'static, Step>;

/// A model whose files have been found.
pub struct Instance {
    pub settings: Settings,
    words: Vec<OsString>,
    /// Set from its start.
    pub served: Option<Served>,
    pub planned: Option<Planned>,
    /// Where its conversations wait while it has no process.
    pub host_cache: Option<Rc<HostCache>>,
    pub stop: CancellationToken,
}

impl Step {
    pub fn failed(error: Error) -> Self {
        Self::Ended(Some(match error {
            Error::Reported => "the server's log says why".into(),
            error => error.to_string(),
        }))
    }
}

impl Instance {
    pub fn fetch(flags: Flags, words: Vec<OsString>) -> Work {
        let find = move || {
            let files = Files::find(&flags)?;
            Settings { flags, files, sockets: private_sockets()?, assumed_free: None }.with_remote_encoder(None)
        };
        let found = async move {
            let settings = spawn_blocking(find).await.map_err(Error::system("find the model's files"))??;
            Ok(Self { settings, words, served: None, planned: None, host_cache: None, stop: CancellationToken::new() })
        };
        found
            .map(|found: Result<_, Error>| found.map_or_else(Step::failed, |it| Step::Fetched(it.into())))
            .boxed_local()
    }

    pub fn plan(&self) -> Work {
        let (settings, words, stop) = (self.settings.clone(), self.words.clone(), self.stop.clone());
        Box::pin(async move {
            match stop.run_until_cancelled(Planned::find(&settings, &words)).await {
                Some(planned) => planned.map_or_else(Step::failed, |planned| Step::Planned(planned.into())),
                None => Step::Ended(None),
            }
        })
    }

    /// Its life, and the wait for it to be healthy. Replies carry the first of its `names`.
    pub fn start(&mut self, names: Vec<String>, switchboard: &Switchboard) -> Result<[Work; 2], Error> {
        let (settings, words, stop) = (self.settings.clone(), self.words.clone(), self.stop.clone());
        let planned = self.planned.take().expect("a model is planned before it is started");
        let host_cache = Rc::clone(match &mut self.host_cache {
            Some(kept) => kept,
            none => none.insert(Rc::new(HostCache::new()?)),
        });
        let Supervisor { news, wants_sleep, .. } = Supervisor::new(&settings, &words, &host_cache);
        let sleep = settings.flags.process.sleep_after().map(|after| Sleep { after, wanted: wants_sleep.clone() });
        let mut heard = news.subscribe();
        let config = Config { aliases: names, supervision: heard.clone(), sleep, ..settings.gateway()? };
        self.served = Some(switchboard.connect(config)?);
        let life = async move {
            let supervisor =
                Supervisor { settings: &settings, words: &words, news, wants_sleep, host_cache: &host_cache };
            supervisor.behind_router(&planned, &stop).await.map_or_else(Step::failed, |()| Step::Ended(None))
        };
        let healthy =
            async move { heard.wait_for(|news| !news.starting).await.map_or(Step::Overtaken, |_| Step::Loaded) };
        Ok([life.boxed_local(), healthy.boxed_local()])
    }
}
