//! Has the decoder and the encoder stopped while nobody needs them, and started again for the next request.
//!
//! Every request passes through the gateway, so one lock here decides between a request and the release: the request
//! either came first and prevents it, or waits for the new services.

use std::sync::Arc;
use std::time::Duration;

use sublet_domain::{EngineStatus, Error, ModelInfo};
use sublet_proto::v1::Activity;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Backend;
use crate::{Sleep, limits};

const POLL: Duration = Duration::from_millis(20);

/// The decoder's last answers, which stand in for it.
pub(super) struct Snapshot {
    pub model: ModelInfo,
    pub status: EngineStatus,
    pub activity: Activity,
}

#[derive(Default)]
pub(super) struct State {
    users: usize,
    /// Set from the decision to sleep until the services are back.
    asleep: Option<Arc<Snapshot>>,
}

/// Keeps the services awake while it lives.
pub(super) struct Awake(watch::Sender<State>);

impl Drop for Awake {
    fn drop(&mut self) {
        self.0.send_modify(|state| state.users -= 1);
    }
}

impl Backend {
    pub fn is_sleeping(&self) -> bool {
        self.snapshot().is_some()
    }

    fn snapshot(&self) -> Option<Arc<Snapshot>> {
        self.sleep.borrow().asleep.clone()
    }

    /// Wakes the services if they sleep, and waits for them.
    pub(super) async fn awake(&self) -> Awake {
        self.sleep.send_modify(|state| state.users += 1);
        let awake = Awake(self.sleep.clone());
        let _ = self.sleep.subscribe().wait_for(|state| state.asleep.is_none()).await;
        awake
    }

    /// The services' answer to a question that must not wake them, or else the one that they left.
    pub(super) async fn without_waking<T>(&self, ask: impl Future<Output = T>, recall: impl Fn(&Snapshot) -> T) -> T {
        if let Some(snapshot) = self.snapshot() {
            return recall(&snapshot);
        }
        let answer = ask.await;
        // They may have been stopped while they were being asked.
        self.snapshot().map_or(answer, |snapshot| recall(&snapshot))
    }

    /// Has the services stopped whenever they are idle, if that is wanted, for as long as the result lives.
    pub fn tend_sleep(self: &Arc<Self>) -> Option<AbortOnDropHandle<()>> {
        let (backend, sleep) = (Arc::clone(self), self.config.sleep.clone()?);
        Some(AbortOnDropHandle::new(tokio::spawn(async move { backend.sleep_when_idle(&sleep).await })))
    }

    async fn sleep_when_idle(&self, Sleep { after, wanted }: &Sleep) {
        loop {
            self.fall_asleep(*after).await;
            tracing::info!("idle for {after:?}: stopping the models until the next request");
            wanted.send_replace(true);
            // Until they have gone, the old services could be taken for the new ones.
            let _ = timeout(self.config.timeout, self.until_all_complain(true)).await;
            let _ = self.sleep.subscribe().wait_for(|state| state.users > 0).await;

            tracing::info!("waking for a request");
            let mut supervision = self.config.supervision.clone();
            let failures: u64 = supervision.borrow().restarts.values().sum();
            wanted.send_replace(false);
            // If they fail to start, as when another program has taken the memory, requests get the usual 503.
            tokio::select! {
                _ = timeout(self.config.timeout, self.until_all_complain(false)) => {}
                Ok(_) = supervision.wait_for(|now| now.restarts.values().sum::<u64>() > failures) => {}
            }
            self.sleep.send_modify(|state| state.asleep = None);
        }
    }

    /// Returns once the services have been healthy and unused for `idle`, and no request can reach them any more.
    async fn fall_asleep(&self, idle: Duration) {
        let mut changes = self.sleep.subscribe();
        loop {
            self.until_all_complain(false).await;
            let _ = changes.wait_for(|state| state.users == 0).await;
            while timeout(idle, changes.changed()).await.is_ok() {}
            let Ok(Ok(snapshot)) = timeout(limits::HEALTH_TIME, self.take_snapshot()).await else { continue };
            let fell = self.sleep.send_if_modified(|state| {
                let undisturbed = state.users == 0 && matches!(changes.has_changed(), Ok(false));
                state.asleep = undisturbed.then(|| Arc::new(snapshot));
                undisturbed
            });
            if fell {
                return;
            }
        }
    }

    async fn take_snapshot(&self) -> Result<Snapshot, Error> {
        let (model, mut status, activity) = tokio::try_join!(self.model(), self.status(), self.activity())?;
        status.slots.fill_with(Default::default);
        Ok(Snapshot { model, status, activity })
    }

    async fn until_all_complain(&self, complain: bool) {
        while self.ask_services().await.iter().any(|(_, complaint)| complaint.is_some() != complain) {
            sleep(POLL).await;
        }
    }
}
