//! The lease as a pure state machine: who may write to the arena, and when that changes.
//!
//! The decoder runs it. The caller supplies the time, carries the messages, and does what it is told.
//! `docs/lease.md` states the invariants.

mod lease;
mod offer;
mod terms;

pub use lease::Lease;
pub use offer::{Offer, OfferWords, Proof};
pub use terms::{Action, Epoch, Grant, Lessee, Limits, Tenant};
