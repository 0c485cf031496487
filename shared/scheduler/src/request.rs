//! A request as the scheduler sees it.

use crate::sequence::Sequence;

/// Names a request. An earlier arrival has a lower one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

/// What a request has to do with the prefix cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Caching {
    /// It starts from the longest prefix there, and leaves checkpoints.
    #[default]
    On,
    /// It reads its whole prompt, and leaves only its end.
    Fresh,
    /// It takes nothing and leaves nothing.
    Off,
}

/// Where the cells come from that the prefix cache does not have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    /// They are read.
    #[default]
    Prefill,
    /// Storage may have some, so the slot first waits for those.
    Storage,
    /// A file has them all. The request restores a slot, and reads nothing.
    File,
}

/// A prompt to read, and perhaps to reply to.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// At least one cell, and no more than the context holds.
    pub prompt: Sequence,
    /// The longest reply. Without it, the context is the limit.
    pub max_tokens: Option<usize>,
    /// The slot to run in, or any.
    pub slot: Option<usize>,
    /// Its use of the prefix cache.
    pub caching: Caching,
    /// Where the rest comes from.
    pub source: Source,
    /// The prompt's length at the end of each of its turns.
    pub turn_ends: Vec<usize>,
    /// Whether the last of those is a user's message, and not a tool's result.
    pub ends_with_user: bool,
}
