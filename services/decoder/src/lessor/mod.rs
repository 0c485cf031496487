//! The decoder's side of the lease: shares the arena with the encoder, and lends it between two steps.

mod attach;
mod desk;
mod process;
mod service;

use std::sync::Arc;

pub use service::LeaseService;
pub use sublet_lease::Tenant;
use sublet_sockets::{Socket, Sockets};
use sublet_vram::Arena;
use tokio_util::task::AbortOnDropHandle;

use self::desk::Desk;
use crate::meter::{Holder, Meter};

/// Set to `1`, it makes every change of tenant fill the arena with NaN.
const POISON_VARIABLE: &str = "SUBLET_POISON_ARENA";

/// The engine thread's hold on the arena. Dropping it makes the encoder let go of the arena too.
pub struct Lessor {
    desk: Arc<Desk>,
    arena: Arc<Arena>,
    poisons: bool,
    meter: Arc<Meter>,
    _attachments: AbortOnDropHandle<()>,
}

/// Offers `arena` on the arena socket, and lets `service` take requests for it. `wake` is called at each request.
/// Call it inside a tokio runtime.
pub fn start(
    sockets: &Sockets,
    arena: Arc<Arena>,
    wake: impl Fn() + Send + Sync + 'static,
    service: &LeaseService,
    meter: Arc<Meter>,
) -> Result<Lessor, sublet_sockets::Error> {
    let listener = sockets.listen(Socket::Arena)?;
    let desk = Arc::clone(&service.desk);
    desk.lock().wake = Some(Arc::new(wake));
    let attachments = tokio::spawn(attach::serve(listener, Arc::clone(&desk), Arc::clone(&arena)));
    let poisons = std::env::var_os(POISON_VARIABLE).is_some_and(|value| value == "1");
    Ok(Lessor { desk, arena, poisons, meter, _attachments: AbortOnDropHandle::new(attachments) })
}

impl Lessor {
    /// Whether the encoder waits for the arena.
    pub fn is_asked(&self) -> bool {
        self.desk.lock().lease.is_asked()
    }

    /// If the encoder waits, lends it the arena for one picture and blocks until it is released or the encoder is
    /// dead. Every context must be idle. Says whether the arena was lent.
    pub fn lend_if_asked(&mut self) -> bool {
        let Some((grant, answer)) = self.desk.lock().grant() else { return false };
        if !grant.intact {
            self.change_tenant();
        }
        self.meter.arena(Some(Holder::Encoder));
        if answer.send(grant).is_err() {
            // The grant never left this process, so nobody acts on it.
            self.desk.release(grant.epoch);
        }
        self.desk.wait_for_return();
        self.meter.arena(None);
        true
    }

    /// Notes that `tenant` is about to compute. If it is another than the last, that one must be idle.
    pub fn use_for(&mut self, tenant: Tenant) {
        let changed = self.desk.lock().lease.occupy(tenant).expect("the arena is only lent inside `lend_if_asked`");
        self.meter.arena(Some(if tenant == Tenant::Drafter { Holder::Drafter } else { Holder::Target }));
        if changed {
            self.change_tenant();
        }
    }

    fn change_tenant(&self) {
        if self.poisons
            && let Err(error) = self.arena.poison()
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
