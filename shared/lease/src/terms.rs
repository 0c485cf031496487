//! The words of the lease.

use std::time::Duration;

/// One attachment of one encoder process to one arena. It is random, so a later decoder does not know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lessee(pub u64);

/// The number of a request, and of the lease that it becomes. None is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Epoch(pub u64);

/// Who computes in the arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tenant {
    /// The language model.
    Target,
    /// Its draft head.
    Drafter,
    /// A vision encoder.
    Encoder(Lessee),
}

/// The right to write to the arena, until it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grant {
    /// The request that it answers.
    pub epoch: Epoch,
    /// Whether nobody else has used the arena since this lessee's last lease.
    pub intact: bool,
}

/// What a deadline asks of the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Tell this request that it will not be granted.
    Refuse(Epoch),
    /// Kill this lessee's process. The arena stays lent until its death is seen.
    Kill(Lessee),
}

/// How long each wait may last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limits {
    /// From a request to its grant, which takes one step of the decoder.
    pub wait: Duration,
    /// Between a holder's heartbeats. This catches a frozen process, however slow the machine is.
    pub silence: Duration,
    /// From a grant to its release. This catches a live process whose computation hangs.
    pub hold: Duration,
}

impl Limits {
    /// How often a holder shows that it is not frozen.
    pub const HEARTBEAT: Duration = Duration::from_millis(250);
}

impl Default for Limits {
    /// A large picture, like a large batch, can take many minutes on a small CPU.
    fn default() -> Self {
        Self { wait: Duration::from_secs(1800), silence: Duration::from_secs(10), hold: Duration::from_secs(1800) }
    }
}
