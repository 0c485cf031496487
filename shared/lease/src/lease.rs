//! The state machine. `now` is the time since any fixed moment.

use std::collections::VecDeque;
use std::time::Duration;

use crate::{Action, Epoch, Grant, Lessee, Limits, Tenant};

/// The arena's holder, and those who wait for it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lease {
    limits: Limits,
    last_epoch: Epoch,
    waiting: VecDeque<Request>,
    holder: Option<Holder>,
    /// Whose data the arena holds.
    last_tenant: Option<Tenant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Request {
    epoch: Epoch,
    lessee: Lessee,
    refuse_at: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Holder {
    epoch: Epoch,
    lessee: Lessee,
    silent_at: Duration,
    overdue_at: Duration,
    condemned: bool,
}

impl Lease {
    /// An arena that is the decoder's.
    pub fn new(limits: Limits) -> Self {
        Self { limits, last_epoch: Epoch(0), waiting: VecDeque::new(), holder: None, last_tenant: None }
    }

    /// Queues a request.
    pub fn ask(&mut self, lessee: Lessee, now: Duration) -> Epoch {
        self.last_epoch.0 += 1;
        let refuse_at = now.saturating_add(self.limits.wait);
        self.waiting.push_back(Request { epoch: self.last_epoch, lessee, refuse_at });
        self.last_epoch
    }

    /// Whether a request waits.
    pub fn is_asked(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Who has the arena, unless the decoder does.
    pub fn holder(&self) -> Option<Lessee> {
        self.holder.map(|holder| holder.lessee)
    }

    /// Grants the oldest request. The decoder calls it with its device idle. Nothing else grants, so the decoder
    /// has the arena between any two leases.
    pub fn grant(&mut self, now: Duration) -> Option<Grant> {
        if self.holder.is_some() {
            return None;
        }
        let Request { epoch, lessee, .. } = self.waiting.pop_front()?;
        let intact = self.occupy(Tenant::Encoder(lessee)) == Some(false);
        self.holder = Some(Holder {
            epoch,
            lessee,
            silent_at: now.saturating_add(self.limits.silence),
            overdue_at: now.saturating_add(self.limits.hold),
            condemned: false,
        });
        Some(Grant { epoch, intact })
    }

    /// Notes that `tenant` is about to write, and says whether that is a change of tenant. While the arena is lent
    /// the answer is `None`, and it must not write.
    pub fn occupy(&mut self, tenant: Tenant) -> Option<bool> {
        self.holder.is_none().then(|| self.last_tenant.replace(tenant) != Some(tenant))
    }

    /// The holder is not frozen.
    pub fn heartbeat(&mut self, epoch: Epoch, now: Duration) {
        if let Some(holder) = self.holder.as_mut().filter(|holder| holder.epoch == epoch) {
            holder.silent_at = now.saturating_add(self.limits.silence);
        }
    }

    /// The lessee is done with `epoch`, granted or not, and its device is idle.
    pub fn release(&mut self, epoch: Epoch) {
        self.disconnect(epoch);
        self.holder.take_if(|holder| holder.epoch == epoch);
    }

    /// The stream of `epoch` has ended. A waiting request is dropped, but a holder may still be writing.
    pub fn disconnect(&mut self, epoch: Epoch) {
        self.waiting.retain(|request| request.epoch != epoch);
    }

    /// The kernel says that `lessee`'s process has ended.
    pub fn died(&mut self, lessee: Lessee) {
        self.waiting.retain(|request| request.lessee != lessee);
        self.holder.take_if(|holder| holder.lessee == lessee);
    }

    /// What the deadlines up to `now` ask for. None of them frees the arena.
    pub fn expire(&mut self, now: Duration) -> Vec<Action> {
        let mut actions = Vec::new();
        while let Some(request) = self.waiting.pop_front_if(|request| request.refuse_at <= now) {
            actions.push(Action::Refuse(request.epoch));
        }
        if let Some(holder) = &mut self.holder
            && !holder.condemned
            && holder.silent_at.min(holder.overdue_at) <= now
        {
            holder.condemned = true;
            actions.push(Action::Kill(holder.lessee));
        }
        actions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENCODER: Lessee = Lessee(7);
    const LIMITS: Limits = Limits { wait: at(30), silence: at(10), hold: at(60) };

    const fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn lend(lease: &mut Lease, lessee: Lessee) -> Grant {
        lease.ask(lessee, at(0));
        lease.grant(at(0)).unwrap()
    }

    #[test]
    fn the_weights_are_intact_only_if_nobody_else_has_used_the_arena() {
        let mut lease = Lease::new(LIMITS);
        let mut borrow = |lessee, decoder_runs_after| {
            let grant = lend(&mut lease, lessee);
            lease.release(grant.epoch);
            if decoder_runs_after {
                assert_eq!(lease.occupy(Tenant::Target), Some(true));
            }
            grant.intact
        };
        assert!(!borrow(ENCODER, false));
        assert!(borrow(ENCODER, true));
        assert!(!borrow(ENCODER, false));
        assert!(!borrow(Lessee(8), false));
    }

    #[test]
    fn a_silent_holder_is_killed_once_and_keeps_the_arena_until_it_is_dead() {
        let mut lease = Lease::new(LIMITS);
        let grant = lend(&mut lease, ENCODER);
        lease.disconnect(grant.epoch);
        assert_eq!(lease.expire(at(9)), []);
        assert_eq!(lease.expire(at(10)), [Action::Kill(ENCODER)]);
        assert_eq!(lease.expire(at(1000)), []);
        assert_eq!(lease.occupy(Tenant::Target), None);
        lease.died(ENCODER);
        assert_eq!(lease.occupy(Tenant::Target), Some(true));
    }

    #[test]
    fn heartbeats_keep_a_slow_holder_alive_up_to_the_overall_limit() {
        let mut lease = Lease::new(LIMITS);
        let grant = lend(&mut lease, ENCODER);
        for second in 1..60 {
            lease.heartbeat(grant.epoch, at(second));
            assert_eq!(lease.expire(at(second)), []);
        }
        assert_eq!(lease.expire(at(60)), [Action::Kill(ENCODER)]);
    }

    #[test]
    fn a_request_that_the_decoder_never_gets_to_is_refused() {
        let mut lease = Lease::new(LIMITS);
        let epoch = lease.ask(ENCODER, at(5));
        assert_eq!(lease.expire(at(34)), []);
        assert_eq!(lease.expire(at(35)), [Action::Refuse(epoch)]);
        assert_eq!(lease.grant(at(35)), None);
    }
}
