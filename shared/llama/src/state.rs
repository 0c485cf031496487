//! Copies of a sequence's cache in host memory.

use sublet_domain::Bytes;
use sublet_ggml::{HostCopy, Stager};
use sublet_llama_sys as sys;

use crate::{Context, Error, Result};

/// How much of a sequence a snapshot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Everything.
    Whole,
    /// Only what cannot be cut back: recurrent states and sliding windows.
    Irreversible,
}

impl Extent {
    fn flags(self) -> sys::llama_state_seq_flags {
        match self {
            Self::Whole => sys::SUBLET_STATE_WHOLE,
            Self::Irreversible => sys::SUBLET_STATE_PARTIAL,
        }
    }
}

/// A copy of a sequence's cache.
pub struct Snapshot {
    copy: HostCopy,
    extent: Extent,
}

impl Snapshot {
    /// From the bytes of one that a context of the same model and [`Self::format`] has taken.
    pub fn new(copy: HostCopy, extent: Extent) -> Self {
        Self { copy, extent }
    }

    /// What gives the bytes their meaning: the version of llama.cpp, and its variable that keeps a quantized cache from
    /// being rotated. llama.cpp checks neither when it reads them.
    pub fn format() -> String {
        // SAFETY: it returns a terminated string that is never freed.
        let version = unsafe { std::ffi::CStr::from_ptr(sys::llama_version()) }.to_string_lossy();
        let rotation = std::env::var_os("LLAMA_ATTN_ROT_DISABLE").map(|value| format!(" unrotated {value:?}"));
        format!("{version}{}", rotation.unwrap_or_default())
    }

    /// Its bytes.
    pub fn copy(&self) -> HostCopy {
        self.copy.clone()
    }

    /// Its size.
    pub fn size(&self) -> Bytes {
        self.copy.size()
    }
}

impl Context {
    /// The size that a snapshot of `sequence` would have.
    pub fn snapshot_size(&self, sequence: usize, extent: Extent) -> Bytes {
        // SAFETY: the context is alive; llama.cpp catches its own exceptions here.
        Bytes::of(unsafe {
            sys::llama_state_seq_get_size_ext(self.raw.as_ptr(), self.sequence(sequence), extent.flags())
        })
    }

    /// Copies `sequence` to the host.
    pub fn snapshot(&mut self, sequence: usize, extent: Extent) -> Result<Snapshot> {
        let (size, sequence) = (self.snapshot_size(sequence, extent).get(), self.sequence(sequence));
        let mut copies = self.stager.capture(&[size], |_, bytes| {
            let (context, to) = (self.raw.as_ptr(), bytes.as_mut_ptr());
            // SAFETY: the buffer has `size` bytes, and llama.cpp first waits for a pass that lingers.
            let taken = unsafe { sys::llama_state_seq_get_data_ext(context, to, size, sequence, extent.flags()) };
            (taken == size).then_some(()).ok_or_else(|| Error::shim("cannot copy the cache to host memory"))
        })?;
        Ok(Snapshot { copy: copies.remove(0), extent })
    }

    /// Makes later snapshots hold up the caller less, on a GPU, at the price of some pinned host memory.
    pub fn stage_snapshots(&mut self) {
        let has_windows = self.model.is_irreversible() && !self.model.is_recurrent();
        self.stager =
            Stager::new(self.model.backend(), if has_windows { Stager::FOR_WINDOWS } else { Stager::FOR_STATES });
    }

    /// Puts a snapshot of any sequence of this context into `sequence`. After a failure that must be cleared.
    pub fn restore(&mut self, sequence: usize, snapshot: &Snapshot) -> Result<()> {
        let (data, flags) = (snapshot.copy.bytes(), snapshot.extent.flags());
        // SAFETY: llama.cpp reads at most `data.len()` bytes, and catches its own exceptions here.
        let read = unsafe {
            sys::llama_state_seq_set_data_ext(
                self.raw.as_ptr(),
                data.as_ptr(),
                data.len(),
                self.sequence(sequence),
                flags,
            )
        };
        (read > 0).then_some(()).ok_or_else(|| Error::shim("cannot restore the cache from host memory"))
    }

    /// Makes `to` hold all that `from` holds, in the same cells. After a failure `to` must be cleared.
    pub fn share(&mut self, from: usize, to: usize) -> Result<()> {
        assert_ne!(from, to, "a sequence cannot share with itself");
        self.clear(to);
        // These get copies: llama.cpp never reuses a shared cell that has left a sliding window, and does not pass on
        // that a recurrent state is to be rolled back.
        // The head of a hybrid model has neither.
        let has_own = self.model.is_irreversible() && !(self.is_head && self.model.is_recurrent());
        let own = has_own.then(|| self.snapshot(from, Extent::Irreversible)).transpose()?;
        let (source, destination) = (self.sequence(from), self.sequence(to));
        // SAFETY: the context is alive, and has both sequences.
        unsafe { sys::llama_memory_seq_cp(sys::llama_get_memory(self.raw.as_ptr()), source, destination, -1, -1) };
        own.iter().try_for_each(|snapshot| self.restore(to, snapshot))
    }
}
