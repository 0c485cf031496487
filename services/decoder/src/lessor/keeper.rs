//! The engine thread's hold on the arena: who computed in it last, and lending it.

use std::sync::Arc;
use std::time::Duration;

use sublet_domain::Bytes;
use sublet_lease::Tenant;
use sublet_sockets::{Socket, Sockets};
use sublet_vram::Arena;
use tokio_util::task::AbortOnDropHandle;

use super::attach;
use super::desk::Desk;
use super::service::LeaseService;
use crate::meter::{Holder, Meter};

/// Set to `1`, it makes every change of tenant fill the arena with NaN.
const POISON_VARIABLE: &str = "SUBLET_POISON_ARENA";

/// The engine thread's hold on the arena. Dropping it makes the encoder let go of the arena too.
pub struct Lessor {
    desk: Arc<Desk>,
    arena: Arc<Arena>,
    /// Where the decoder's scratch ends. Pages may follow it.
    scratch: Bytes,
    /// Whether the encoder was the last tenant.
    was_lent: bool,
    poisons: bool,
    meter: Arc<Meter>,
    _attachments: AbortOnDropHandle<()>,
}

/// Offers `arena` on the arena socket, and lets `service` take requests for it. `wake` is called at each request.
/// Call it inside a tokio runtime.
pub fn start(
    sockets: &Sockets,
    arena: Arc<Arena>,
    scratch: Bytes,
    wake: impl Fn() + Send + Sync + 'static,
    service: &LeaseService,
    meter: Arc<Meter>,
) -> Result<Lessor, sublet_sockets::Error> {
    let listener = sockets.listen(Socket::Arena)?;
    let desk = Arc::clone(&service.desk);
    desk.lock().wake = Some(Arc::new(wake));
    let attachments = tokio::spawn(attach::serve(listener, Arc::clone(&desk), Arc::clone(&arena)));
    let poisons = std::env::var_os(POISON_VARIABLE).is_some_and(|value| value == "1");
    Ok(Lessor {
        desk,
        arena,
        scratch,
        was_lent: false,
        poisons,
        meter,
        _attachments: AbortOnDropHandle::new(attachments),
    })
}

impl Lessor {
    /// Whether the encoder waits for the arena.
    pub fn is_asked(&self) -> bool {
        self.desk.lock().lease.is_asked()
    }

    /// If the encoder waits, lends it the arena for one picture and blocks until it is released or the encoder is
    /// dead.
    pub fn lend_if_asked(&mut self) {
        let Some((grant, answer)) = self.desk.lock().grant() else { return };
        self.was_lent = true;
        if !grant.intact {
            self.change_tenant(self.arena.region().size);
        }
        self.meter.arena(Some(Holder::Encoder));
        if answer.send(grant).is_err() {
            // The grant never left this process, so nobody acts on it.
            self.desk.release(grant.epoch);
        }
        self.desk.wait_for_return();
        self.meter.arena(None);
    }

    /// So much of the model's next time in the arena is its head's.
    pub fn count_as_drafting(&self, time: Duration) {
        self.meter.count_as_drafting(time);
    }

    /// Notes that `tenant` is about to compute.
    pub(super) fn occupy(&mut self, tenant: Tenant) {
        let changed = self.desk.lock().lease.occupy(tenant).expect("the arena is only lent inside `lend_if_asked`");
        self.meter.arena(Some(if tenant == Tenant::Drafter { Holder::Drafter } else { Holder::Target }));
        if changed {
            // Pages stay where they are while the model and its drafters take turns.
            let size = if std::mem::take(&mut self.was_lent) { self.arena.region().size } else { self.scratch };
            self.change_tenant(size);
        }
    }

    /// The first `size` bytes belong to the next tenant.
    fn change_tenant(&self, size: Bytes) {
        if self.poisons
            && let Err(error) = self.arena.poison_first(size)
        {
            tracing::error!("{error}");
        }
    }
}

impl Drop for Lessor {
    fn drop(&mut self) {
        self.desk.lock().close();
    }
}
