//! Keeps one service running: starts it, watches it, and starts it again when it has died.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use sublet_gateway::Supervision;
use sublet_sockets::Socket;
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::backoff::{AFTER_A_PICTURE, Backoff};
use super::host_cache::HostCache;
use super::probe::Probe;
use super::vigil::{Answer, Vigil};
use super::{heartbeat, news};
use crate::Error;
use crate::role::Role;
use crate::services::{STOP_LIMIT, STORE_LIMIT};
use crate::settings::Settings;

pub(super) struct Keeper<'a> {
    pub role: Role,
    /// Those in its process, unless it is the gateway.
    pub services: Vec<Socket>,
    pub settings: &'a Settings,
    /// Set, for good, once the service has been healthy. Until then its death is the end of the instance.
    pub was_healthy: &'a CancellationToken,
    /// Asks it to stop.
    pub stop: &'a CancellationToken,
    pub news: &'a watch::Sender<Supervision>,
    /// What the gateway's last heartbeat said.
    pub wants_sleep: &'a watch::Sender<bool>,
    /// Where a decoder leaves its conversations for the next.
    pub host_cache: &'a HostCache,
}

impl Keeper<'_> {
    /// Returns when the service has been stopped, or has failed before it was ever healthy.
    pub async fn run(self, mut command: Command) -> Result<(), Error> {
        let role = self.role;
        match role {
            Role::Gateway => command.stdin(Stdio::piped()),
            Role::Decoder => command.stdin(self.host_cache.share()?).stdout(Stdio::inherit()),
            _ => command.stdout(Stdio::inherit()),
        };
        let (mut backoff, mut is_first) = (Backoff::default(), true);
        loop {
            self.news.send_modify(|news| *news.restarts.entry(role.to_string()).or_default() += u64::from(!is_first));
            let mut healthy_since = None;
            let ending = match command.spawn() {
                Ok(child) => self.attend(child, &mut healthy_since).await,
                Err(cause) => Some(Error::Child { role, what: format!("cannot be started: {cause}") }),
            };
            let Some(error) = ending else { return Ok(()) };
            // A gateway's heart beats from its first moment, and it reports an error only if it cannot listen.
            let never_listened = role == Role::Gateway && is_first && matches!(error, Error::Reported);
            if never_listened || !self.was_healthy.is_cancelled() {
                return Err(error);
            }
            is_first = false;
            let wait = backoff.after(healthy_since.map_or(Duration::ZERO, |since: Instant| since.elapsed()));
            let wait = if role == Role::Encoder && healthy_since.is_some() { wait.min(AFTER_A_PICTURE) } else { wait };
            match error {
                Error::Reported => tracing::warn!("the {role} has failed; starting it again in {wait:?}"),
                error => tracing::warn!("{error}; starting it again in {wait:?}"),
            }
            if self.stop.run_until_cancelled(sleep(wait)).await.is_none() {
                return Ok(());
            }
        }
    }

    /// Stays with one process until it is gone. Tells why, unless it was asked to stop.
    async fn attend(&self, mut child: Child, healthy_since: &mut Option<Instant>) -> Option<Error> {
        let role = self.role;
        if let Some(gateway) = child.stdin.take() {
            tokio::spawn(news::tell(gateway, self.news.subscribe()));
        }
        let probe = match child.stdout.take() {
            Some(gateway) => {
                tokio::spawn(heartbeat::listen(gateway, self.wants_sleep.clone()));
                Probe::Beats(self.wants_sleep.subscribe())
            }
            None => Probe::Health(self.settings.sockets.clone(), self.services.clone()),
        };
        let ending = tokio::select! {
            biased;
            () = self.stop.cancelled() => {
                self.terminate(&mut child).await;
                None
            }
            status = child.wait() => Some(status.map_or_else(Error::system("wait for a service"), |status| death(role, status))),
            verdict = self.watch(probe, healthy_since) => Some(verdict),
        };
        // This waits for the process too: its memory and its sockets are free only once it has gone.
        let _ = child.kill().await;
        ending
    }

    async fn watch(&self, mut probe: Probe, healthy_since: &mut Option<Instant>) -> Error {
        let mut vigil = Vigil::new(self.settings.flags.process.health_timeout.into(), self.role == Role::Decoder);
        loop {
            let start = Instant::now();
            let answer = probe.ask().await;
            if answer == Answer::Serving && healthy_since.is_none() {
                // The service has looked before it loaded them, but a file may have been replaced since.
                if let Err(error) = self.settings.files.check_unchanged(&self.services) {
                    return error;
                }
                *healthy_since = Some(Instant::now());
                self.was_healthy.cancel();
            }
            if let Some(verdict) = vigil.hear(answer) {
                return Error::Child { role: self.role, what: format!("{verdict}, and was killed") };
            }
            Probe::rest(start).await;
        }
    }

    async fn terminate(&self, child: &mut Child) {
        // The id is known only while the child has not been reaped, so it cannot be another process's.
        let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) else { return };
        let flags = &self.settings.flags;
        let drain = match self.role {
            Role::Gateway => flags.process.drain(),
            Role::Decoder if flags.memory.slot_save_path.is_some() || !self.host_cache.is_closed() => STORE_LIMIT,
            _ => Duration::ZERO,
        };
        if kill_process(pid, Signal::TERM).is_ok() && timeout(drain + STOP_LIMIT, child.wait()).await.is_err() {
            tracing::warn!("the {} did not stop in time, and is killed", self.role);
        }
    }
}

/// A child that exits with 1 or 2 has printed its own error.
pub(super) fn death(role: Role, status: ExitStatus) -> Error {
    match (status.code(), status.signal()) {
        (Some(1 | 2), _) => Error::Reported,
        (_, Some(signal)) if signal == Signal::KILL.as_raw() => {
            Error::Child { role, what: "was killed (SIGKILL, which the kernel also sends when memory runs out)".into() }
        }
        _ => Error::Child { role, what: format!("ended ({status})") },
    }
}
