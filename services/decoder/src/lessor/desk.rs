//! The lease's state machine with its clock, processes and channels: what the engine thread and the gRPC tasks share.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use sublet_lease::{Action, Epoch, Grant, Lease, Lessee, Limits};
use tokio::sync::oneshot;

use super::process::Process;

/// While a deadline runs, the clock is read far more often than this. A longer gap means that this process was
/// stopped, as by Ctrl-Z, and the encoder is not to blame for that time.
const LONGEST_GAP: Duration = Duration::from_secs(1);

pub(super) type Wake = Arc<dyn Fn() + Send + Sync>;

pub(super) struct Desk {
    state: Mutex<State>,
    released: Condvar,
}

pub(super) struct State {
    pub(super) lease: Lease,
    /// Set while there is an arena.
    pub(super) wake: Option<Wake>,
    pub(super) attached: HashMap<Lessee, Arc<Process>>,
    waiting: HashMap<Epoch, (Arc<Process>, oneshot::Sender<Grant>)>,
    /// The last grant's process. It stays known when its connections close.
    holder: Option<Arc<Process>>,
    clock: Duration,
    clock_read: Instant,
}

impl Desk {
    pub(super) fn new(limits: Limits) -> Self {
        let state = State {
            lease: Lease::new(limits),
            wake: None,
            attached: HashMap::new(),
            waiting: HashMap::new(),
            holder: None,
            clock: Duration::ZERO,
            clock_read: Instant::now(),
        };
        Self { state: Mutex::new(state), released: Condvar::new() }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues a request and wakes the engine, if `lessee` is attached. A refusal closes the channel.
    pub(super) fn ask(&self, lessee: Lessee) -> Option<(Epoch, oneshot::Receiver<Grant>)> {
        let mut state = self.lock();
        let (process, wake) = (Arc::clone(state.attached.get(&lessee)?), state.wake.clone()?);
        let now = state.now();
        let epoch = state.lease.ask(lessee, now);
        let (sender, receiver) = oneshot::channel();
        state.waiting.insert(epoch, (process, sender));
        // The engine may hold a lock of its own while it looks here.
        drop(state);
        wake();
        Some((epoch, receiver))
    }

    pub(super) fn release(&self, epoch: Epoch) {
        self.lock().lease.release(epoch);
        self.released.notify_all();
    }

    /// Blocks until the arena is released or its holder is dead, and enforces the deadlines meanwhile.
    pub(super) fn wait_for_return(&self) {
        /// A release wakes the thread at once; this is how soon a death is seen.
        const WATCH: Duration = Duration::from_millis(10);
        let mut state = self.lock();
        while state.lease.holder().is_some() {
            state = self.released.wait_timeout(state, WATCH).unwrap_or_else(PoisonError::into_inner).0;
            state.enforce();
        }
        state.holder = None;
    }
}

impl State {
    fn now(&mut self) -> Duration {
        let read = Instant::now();
        self.clock += (read - std::mem::replace(&mut self.clock_read, read)).min(LONGEST_GAP);
        self.clock
    }

    /// Grants the oldest request, and returns the way to tell it so.
    pub(super) fn grant(&mut self) -> Option<(Grant, oneshot::Sender<Grant>)> {
        let now = self.now();
        let grant = self.lease.grant(now)?;
        let (process, answer) = self.waiting.remove(&grant.epoch).expect("every waiting request has a channel");
        self.holder = Some(process);
        Some((grant, answer))
    }

    pub(super) fn heartbeat(&mut self, epoch: Epoch) {
        let now = self.now();
        self.lease.heartbeat(epoch, now);
    }

    pub(super) fn disconnect(&mut self, epoch: Epoch) {
        self.lease.disconnect(epoch);
        self.waiting.remove(&epoch);
    }

    /// The arena is gone: refuses those who wait, and forgets those who have mapped it.
    pub(super) fn close(&mut self) {
        self.wake = None;
        self.attached.clear();
        for (epoch, _) in self.waiting.drain() {
            self.lease.disconnect(epoch);
        }
    }

    /// Looks whether the holder has died, and acts on the deadlines.
    pub(super) fn enforce(&mut self) {
        if let Some(lessee) = self.lease.holder()
            && self.holder.as_ref().is_some_and(|process| process.has_ended())
        {
            tracing::warn!("the encoder died while it held the arena");
            self.lease.died(lessee);
        }
        let now = self.now();
        for action in self.lease.expire(now) {
            match action {
                Action::Refuse(epoch) => self.disconnect(epoch),
                Action::Kill(_) => {
                    tracing::error!("the encoder is frozen or overdue while it holds the arena: killing it");
                    self.holder.iter().for_each(|process| process.kill());
                }
            }
        }
    }
}
