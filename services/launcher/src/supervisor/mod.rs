//! The launcher proper: runs the three services as child processes, and stops them when it stops.
//!
//! A child's parent-death signal follows the thread that started it, so all of this runs on the main thread.

mod backoff;
pub mod heartbeat;
mod host_cache;
mod keeper;
pub mod news;
mod probe;
mod recall;
mod vigil;

use std::ffi::OsString;
use std::time::Instant;

use futures::future::try_join_all;
pub use host_cache::HostCache;
use keeper::Keeper;
use recall::Recall;
use sublet_gateway::Supervision;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::Error;
use crate::plan::{Plan, Process};
use crate::role::{Briefing, Role};
use crate::settings::Settings;
use crate::signals::StopSignals;

/// Serves until a signal comes or a service fails to start. `words` are the user's flags, for the children.
///
/// On an early return the children are dropped, which kills them.
pub async fn run(settings: &Settings, words: &[OsString]) -> Result<(), Error> {
    let mut signals = StopSignals::listen()?;
    let (wants_sleep, host_cache) = (watch::Sender::default(), HostCache::new()?);
    let supervisor = Supervisor { settings, words, news: news::at_start(), wants_sleep, host_cache };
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
        let Some(planned) = stop.run_until_cancelled(supervisor.plan()).await.transpose()? else { return Ok(()) };
        supervisor.models(&planned.plan, &gateway_is_up, &drained).await.inspect_err(|_| planned.distrust())
    };
    let second_signal = async {
        signals.next().await;
        tracing::info!("stopping once the replies under way have ended; signal again to stop at once");
        stop.cancel();
        signals.next().await;
    };
    tokio::select! {
        result = async { tokio::try_join!(front, models) } => result.map(drop),
        () = second_signal => Ok(()),
    }
}

struct Supervisor<'a> {
    settings: &'a Settings,
    words: &'a [OsString],
    news: watch::Sender<Supervision>,
    wants_sleep: watch::Sender<bool>,
    host_cache: HostCache,
}

/// A plan, and where it is kept for the next start.
pub struct Planned {
    pub plan: Plan,
    recall: Option<Recall>,
}

impl Planned {
    /// After a start that has failed, the next one plans anew.
    fn distrust(&self) {
        self.recall.iter().for_each(Recall::forget);
    }
}

impl Supervisor<'_> {
    async fn plan(&self) -> Result<Planned, Error> {
        let (began, recall) = (Instant::now(), Recall::new(self.settings).await);
        let (plan, how) = match recall.as_ref().and_then(|recall| recall.plan(self.settings)) {
            Some(plan) => (plan, "found the memory plan of an earlier start"),
            None => {
                let plan = self.plan_anew().await?;
                recall.iter().for_each(|recall| recall.keep(&plan, self.settings));
                (plan, "made the memory plan")
            }
        };
        tracing::info!("{how} in {:.2?}", began.elapsed());
        tracing::info!("{}", plan.summary());
        Ok(Planned { plan, recall })
    }

    /// Has a short-lived child make the plan, so that the launcher never holds a CUDA context.
    async fn plan_anew(&self) -> Result<Plan, Error> {
        let child = self.command(Role::Plan, None)?.spawn().map_err(Error::system("start the memory plan"))?;
        let output = child.wait_with_output().await.map_err(Error::system("wait for the memory plan"))?;
        if !output.status.success() {
            return Err(keeper::death(Role::Plan, output.status));
        }
        serde_json::from_slice(&output.stdout).map_err(Error::system("read the memory plan"))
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
            host_cache: &self.host_cache,
        }
        .run(self.command(role, plan)?)
        .await
    }

    fn command(&self, role: Role, plan: Option<&Plan>) -> Result<tokio::process::Command, Error> {
        let briefing =
            Briefing { launcher: std::process::id(), files: self.settings.files.clone(), plan: plan.cloned() };
        role.command(self.words, &self.settings.sockets, &briefing)
    }
}
