//! Host memory that a device copies to and from at full speed.

use bytemuck::Pod;
use sublet_domain::Bytes;

use crate::{Backend, Error, Result, Store, Stored, Type};

/// A buffer that grows. Beside a GPU it is pinned, which is slow to allocate.
pub struct HostBuffer {
    backend: Backend,
    memory: Option<Stored>,
    length: usize,
}

impl HostBuffer {
    /// An empty one, for copies to and from `backend`.
    pub fn new(backend: Backend) -> Self {
        Self { backend, memory: None, length: 0 }
    }

    /// The length that it can take on without allocating.
    pub fn capacity(&self) -> usize {
        self.memory.as_ref().map_or(0, |memory| memory.bytes())
    }

    /// Sets its length. If that passes its capacity, its contents are lost.
    pub fn resize(&mut self, length: usize) -> Result<()> {
        if length > self.capacity() {
            let capacity = length.max(self.capacity() * 2).next_multiple_of(1 << 16);
            (self.memory, self.length) = (None, 0);
            let store = Store::beside(self.backend);
            let memory = store.add(Type::I8, &[capacity]);
            store.allocate().map_err(|_| Error::new("cannot allocate host memory", Bytes::of(capacity)))?;
            self.memory = Some(memory);
        }
        self.length = length;
        Ok(())
    }

    /// Its contents.
    pub fn values<T: Pod>(&self) -> &[T] {
        // SAFETY: the memory is this buffer's alone, and at least so long; any bytes that C has left there are values.
        self.memory.as_ref().map_or(&[], |memory| unsafe {
            bytemuck::cast_slice(std::slice::from_raw_parts(memory.address() as *const u8, self.length))
        })
    }

    /// Its contents, to be written.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        self.memory.as_ref().map_or(&mut [], |memory| unsafe {
            std::slice::from_raw_parts_mut(memory.address() as *mut u8, self.length)
        })
    }
}
