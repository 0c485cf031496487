//! Why something cannot be stored or read back.

use rusqlite::ErrorCode;
use sublet_domain::Bytes;

/// A failure of storage. None is worse than a conversation that has to be read again.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// SQLite refused.
    #[error("its index fails: {0}")]
    Index(#[from] rusqlite::Error),
    /// The index has no fault that SQLite has met, and yet cannot be right.
    #[error("its index contradicts itself")]
    Contradiction,
    /// A record is not as it was written.
    #[error("{0}")]
    Damaged(&'static str),
    /// A record has another version of the format.
    #[error("it has version {0} of the format, and this release reads version {ours}", ours = crate::VERSION)]
    Version(u32),
    /// A sound record has another key.
    #[error("it was written for another model or other cache settings")]
    Foreign,
    /// Even with all else evicted there is no room.
    #[error("a conversation does not fit in the {0} that the cache may take")]
    Full(Bytes),
    /// A part of the conversation was dropped while it was being written or read.
    #[error("a part of the conversation is gone")]
    Gone,
    /// The name could lead out of the folder, is no name, or is taken by something else.
    #[error("the file name {0}")]
    Name(&'static str),
    /// A model's file is no longer the one that was loaded.
    #[error("it has changed while it was being loaded")]
    Changed,
}

/// The result of a call to storage.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Whether the index holds nonsense, as opposed to being out of reach.
    pub(crate) fn is_bad_index(&self) -> bool {
        use ErrorCode::*;
        let Self::Index(error) = self else { return matches!(self, Self::Contradiction) };
        !matches!(
            error.sqlite_error_code(),
            Some(
                PermissionDenied
                    | DatabaseBusy
                    | DatabaseLocked
                    | OutOfMemory
                    | ReadOnly
                    | SystemIoFailure
                    | DiskFull
                    | CannotOpen
                    | FileLockingProtocolFailed
            )
        )
    }
}
