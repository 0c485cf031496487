//! Pinned buffers that a snapshot passes through. A GPU fills one ten times as fast as it fills fresh pageable memory,
//! and another thread can then move the bytes on.

use std::ptr::NonNull;
use std::sync::mpsc::{Receiver, Sender, channel};

use sublet_llama_sys as sys;

use crate::Backend;

/// A prompt's checkpoint often follows the parking of the conversation before it.
const BUFFERS: usize = 2;
/// Holds the recurrent state of a 27B model, or a short conversation.
const BUFFER_SIZE: usize = 192 << 20;

struct Pinned(NonNull<sys::ggml_backend_buffer>);

// SAFETY: it is plain host memory with one owner.
unsafe impl Send for Pinned {}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours alone.
        unsafe { sys::ggml_backend_buffer_free(self.0.as_ptr()) }
    }
}

pub(crate) struct Staging {
    free: Receiver<Pinned>,
    home: Sender<Pinned>,
}

/// A buffer in use. Dropping it hands it back.
pub(crate) struct Staged {
    buffer: Option<Pinned>,
    size: usize,
    home: Sender<Pinned>,
}

impl Staging {
    /// None if the device pins no memory.
    pub(crate) fn new(backend: Backend) -> Option<Self> {
        // SAFETY: the device lives as long as the process.
        let kind = NonNull::new(unsafe { sys::ggml_backend_dev_host_buffer_type(backend.raw()) })?;
        let (home, free) = channel();
        for _ in 0..BUFFERS {
            // SAFETY: the buffer type lives as long as its device, and clearing initialises the bytes.
            let buffer = unsafe {
                let buffer = NonNull::new(sys::ggml_backend_buft_alloc_buffer(kind.as_ptr(), BUFFER_SIZE))?;
                sys::ggml_backend_buffer_clear(buffer.as_ptr(), 0);
                buffer
            };
            home.send(Pinned(buffer)).ok()?;
        }
        Some(Self { free, home })
    }

    /// `size` bytes, if a buffer is free and holds them.
    pub(crate) fn take(&self, size: usize) -> Option<Staged> {
        let buffer = (size <= BUFFER_SIZE).then(|| self.free.try_recv().ok())??;
        Some(Staged { buffer: Some(buffer), size, home: self.home.clone() })
    }
}

impl Staged {
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the buffer is initialised host memory of at least this size, and ours alone.
        self.buffer.as_mut().map_or(&mut [], |buffer| unsafe {
            std::slice::from_raw_parts_mut(sys::ggml_backend_buffer_get_base(buffer.0.as_ptr()).cast(), self.size)
        })
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // If the context has gone, the buffer is freed.
        drop(self.buffer.take().map(|buffer| self.home.send(buffer)));
    }
}
