//! The launcher proper: runs the three services as child processes, and stops them when it stops.
//!
//! A child's parent-death signal follows the thread that started it, so all of this runs on the main thread.

mod backoff;
pub mod heartbeat;
mod host_cache;
mod keeper;
pub mod news;
mod planning;
mod probe;
mod recall;
mod vigil;

use std::ffi::OsString;
use std::time::Instant;

use futures::future::try_join_all;
pub use host_cache::HostCache;
use keeper::Keeper;
pub use planning::Planned;
use sublet_gateway::Supervision;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::Error;
use crate::plan::{Plan, Process};
use crate::role::Role;
use crate::settings::Settings;
use crate::signals::StopSignals;

/// Serves until a signal comes or a service fails to start. `words` are the user's flags, for the children.
///
/// On an early return the children are dropped, which kills them.
pub async fn run(settings: &Settings, words: &[OsString]) -> Result<(), Error> {
    let mut signals = StopSignals::listen()?;
    let host_cache = HostCache::new()?;
    let supervisor = Supervisor::new(settings, words, &host_cache);
    let (stop, drained) = (CancellationToken::new(), CancellationToken::new());
    let gateway_is_up = CancellationToken::new();

    // The gateway comes first, to answer 503 while the models load, and goes first, to drain its replies.
    let front = async {
        supervisor.keep(Role::Gateway, None, &gateway_is_up, &stop).await?;
        supervisor.host_cache.close();
        drained.cancel();
        Ok(())
    };
    let models = async {
        let Some(planned) = stop.run_until_cancelled(Planned::find(settings, words)).await.transpose()? else {
            return Ok(());
        };
        supervisor.models(&planned.plan, &gateway_is_up, &drained).await.inspect_err(|_| planned.distrust())
    };
    let second_signal = async {
        signals.next().await;
        tracing::info!("stopping once the running replies have ended; signal again to stop at once");
        stop.cancel();
        signals.next().await;
    };
    tokio::select! {
        result = async { tokio::try_join!(front, models) } => result.map(drop),
        () = second_signal => Ok(()),
    }
}

/// Runs the services of one model.
pub struct Supervisor<'a> {
    pub settings: &'a Settings,
    pub words: &'a [OsString],
    pub news: watch::Sender<Supervision>,
    pub wants_sleep: watch::Sender<bool>,
    pub host_cache: &'a HostCache,
}

impl<'a> Supervisor<'a> {
    pub fn new(settings: &'a Settings, words: &'a [OsString], host_cache: &'a HostCache) -> Self {
        Self { settings, words, news: news::at_start(), wants_sleep: watch::Sender::default(), host_cache }
    }

    /// Runs the decoder and the encoder for a gateway that is in this process.
    pub async fn behind_router(&self, planned: &Planned, stop: &CancellationToken) -> Result<(), Error> {
        let gateway_is_up = CancellationToken::new();
        gateway_is_up.cancel();
        self.models(&planned.plan, &gateway_is_up, stop).await.inspect_err(|_| planned.distrust())
    }

    async fn models(
        &self,
        plan: &Plan,
        gateway_is_up: &CancellationToken,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        let encoder = (plan.encoder_process == Some(Process::Own)).then_some(Role::Encoder);
        let roles = [Role::Decoder].into_iter().chain(encoder);
        let services: Vec<_> = roles.map(|role| (role, CancellationToken::new())).collect();
        let announce = async {
            let began = Instant::now();
            for is_up in services.iter().map(|(_, is_up)| is_up).chain([gateway_is_up]) {
                is_up.cancelled().await;
            }
            tracing::info!("all services are ready, {:.2?} after the plan", began.elapsed());
            self.news.send_modify(|news| news.starting = false);
        };
        let keepers = async {
            let mut wish = self.wants_sleep.subscribe();
            while !stop.is_cancelled() {
                let until = stop.child_token();
                let running =
                    try_join_all(services.iter().map(|(role, is_up)| self.keep(*role, Some(plan), is_up, &until)));
                let bedtime = async {
                    until.run_until_cancelled(wish.wait_for(|&sleep| sleep)).await;
                    until.cancel();
                    Ok(())
                };
                tokio::try_join!(running, bedtime)?;
                stop.run_until_cancelled(wish.wait_for(|&sleep| !sleep)).await;
            }
            Ok(())
        };
        tokio::try_join!(keepers, async { Ok(stop.run_until_cancelled(announce).await) }).map(drop)
    }

    async fn keep(
        &self,
        role: Role,
        plan: Option<&Plan>,
        was_healthy: &CancellationToken,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        Keeper {
            role,
            services: role.services(plan),
            settings: self.settings,
            was_healthy,
            stop,
            news: &self.news,
            wants_sleep: &self.wants_sleep,
            host_cache: self.host_cache,
        }
        .run(role.command(self.words, self.settings, plan)?)
        .await
    }
}
