//! Conversations that outlive the decoder, in a folder or in memory that another process holds.
//!
//! A *record* is a page, a checkpoint or a whole slot, as opaque bytes under a checksum. Its key is a hash of the model
//! and of the cells that it stands for, so a shared prefix is stored once. The index only says where to look and what to
//! evict: no fault of it can lead to the wrong cells. docs/disk-cache-format.md describes the bytes.

mod buffer;
mod error;
mod folder;
mod index;
mod key;
mod load;
mod manifest;
mod medium;
mod memory;
mod record;
mod slot_file;
mod storage;
mod weights;
mod write;

pub use buffer::Buffer;
pub use error::{Error, Result};
pub use folder::Folder;
pub use key::Key;
pub use load::{Found, Sink};
pub use memory::Memory;
pub use slot_file::{FileName, SlotFile};
pub use storage::Storage;
pub use weights::Stamp;
pub use write::PageSource;

/// The format's version.
pub const VERSION: u32 = 1;
