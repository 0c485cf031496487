//! A caller's wish for a slot.

use std::sync::Arc;

use sublet_domain::{Bytes, Error, TokenCount};
use sublet_storage::{FileName, SlotFile};
use tokio::sync::oneshot;

use crate::engine::queue::Place;

pub type Reply = oneshot::Sender<Result<SlotResult, Error>>;

pub struct Errand {
    pub slot: usize,
    pub deed: Deed,
    pub reply: Reply,
    pub place: Place,
}

pub enum Deed {
    Save(FileName),
    Restore(Arc<SlotFile>),
    Erase,
}

/// What has been saved, restored or erased.
pub struct SlotResult {
    pub tokens: TokenCount,
    /// That of the file.
    pub size: Bytes,
}
