//! Memory for what is read. A long conversation passes through a few buffers, since fresh memory costs more than reading.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// Larger ones are not pages, and come only once.
const LARGEST_REUSED: usize = 16 << 20;

type Spares = Mutex<Vec<Vec<u8>>>;

/// The buffers of one load.
#[derive(Default)]
pub struct Buffers(Arc<Spares>);

/// One part of a record.
pub struct Buffer {
    bytes: Vec<u8>,
    home: Weak<Spares>,
}

impl Buffers {
    pub fn take(&self, size: usize) -> Buffer {
        let spare = self.0.lock().unwrap_or_else(PoisonError::into_inner).pop_if(|spare| spare.len() == size);
        Buffer { bytes: spare.unwrap_or_else(|| vec![0; size]), home: Arc::downgrade(&self.0) }
    }
}

impl Buffer {
    /// Takes it out of use.
    pub(crate) fn into_vec(mut self) -> Vec<u8> {
        self.home = Weak::new();
        std::mem::take(&mut self.bytes)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(home) = self.home.upgrade().filter(|_| self.bytes.len() <= LARGEST_REUSED) {
            home.lock().unwrap_or_else(PoisonError::into_inner).push(std::mem::take(&mut self.bytes));
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}
