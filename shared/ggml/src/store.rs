//! Tensors that last: weights and caches.

use std::any::Any;
use std::ops::{Deref, Range};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sublet_domain::Bytes;
use sublet_llama_sys as sys;
use sublet_vram::Arena;

use crate::node::Records;
use crate::{Backend, Error, Node, Result, Type};

/// The most tensors of a store. The largest models have under two thousand, and unused records take no memory.
const CAPACITY: usize = 1 << 14;

/// Tensors in one kind of memory. They are first added, and then given their memory together.
pub struct Store {
    backend: Backend,
    memory: sys::ggml_backend_buffer_type_t,
    contents: Mutex<Contents>,
}

struct Contents {
    records: Records,
    tensors: Vec<*mut sys::ggml_tensor>,
    buffer: sys::ggml_backend_buffer_t,
    /// The owner of memory that the tensors were laid over.
    _borrowed: Option<Arc<dyn Any + Send + Sync>>,
}

// SAFETY: the records change only under the mutex and before they have memory, and ggml's buffers serve any thread.
unsafe impl Send for Store {}
// SAFETY: as above.
unsafe impl Sync for Store {}

/// One tensor of a [`Store`], which it keeps alive.
#[derive(Clone)]
pub struct Stored {
    pub(crate) raw: *mut sys::ggml_tensor,
    pub(crate) store: Arc<Store>,
}

// SAFETY: as for its store.
unsafe impl Send for Stored {}
// SAFETY: as for its store.
unsafe impl Sync for Stored {}

impl Store {
    /// An empty store in the memory of `backend`.
    pub fn new(backend: Backend) -> Arc<Self> {
        Self::in_memory(backend, backend.memory())
    }

    /// An empty store in host memory, which beside a GPU is pinned if it can be.
    pub fn beside(backend: Backend) -> Arc<Self> {
        Self::in_memory(backend.host(), backend.host_memory())
    }

    pub(crate) fn in_memory(backend: Backend, memory: sys::ggml_backend_buffer_type_t) -> Arc<Self> {
        let records = Records::new(CAPACITY, 0);
        let contents = Contents { records, tensors: Vec::new(), buffer: std::ptr::null_mut(), _borrowed: None };
        Arc::new(Self { backend, memory, contents: Mutex::new(contents) })
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The device that computes with its tensors.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Adds a tensor.
    pub fn add(self: &Arc<Self>, kind: Type, shape: &[usize]) -> Stored {
        let mut contents = self.contents();
        assert!(contents.buffer.is_null(), "the store already has its memory");
        let raw = contents.records.tensor(kind, shape);
        contents.tensors.push(raw);
        Stored { raw, store: Arc::clone(self) }
    }

    /// What its tensors take.
    pub fn size(&self) -> Bytes {
        // SAFETY: the records and the buffer type are alive.
        let size = |&tensor: &*mut sys::ggml_tensor| unsafe {
            sys::ggml_backend_buft_get_alloc_size(self.memory, tensor)
                .next_multiple_of(sys::ggml_backend_buft_get_alignment(self.memory))
        };
        Bytes::of(self.contents().tensors.iter().map(size).sum())
    }

    /// Gives the tensors memory, with undefined values.
    pub fn allocate(&self) -> Result<()> {
        let mut contents = self.contents();
        if contents.tensors.is_empty() {
            return Ok(());
        }
        // SAFETY: the records are alive, and have no memory yet.
        contents.buffer =
            unsafe { sys::ggml_backend_alloc_ctx_tensors_from_buft(contents.records.as_ptr(), self.memory) };
        let failed = contents.buffer.is_null();
        drop(contents);
        if failed { Err(Error::shim(format!("cannot allocate {}", self.size()))) } else { Ok(()) }
    }

    /// The same, but it fails where ggml would hand out plain host memory in place of pinned, which kernels cannot read.
    pub fn allocate_pinned(&self) -> Result<()> {
        self.allocate()?;
        if self.has_its_memory() {
            Ok(())
        } else {
            Err(Error::new(format!("cannot allocate {}", self.size()), "the driver pins no more host memory"))
        }
    }

    /// Whether it is allocated, and ggml has not put another kind of memory in place of the one asked for.
    fn has_its_memory(&self) -> bool {
        let buffer = self.contents().buffer;
        // SAFETY: the buffer is the store's.
        !buffer.is_null() && unsafe { sys::ggml_backend_buffer_get_type(buffer) } == self.memory
    }

    /// Lets graphs be laid out as if the tensors had memory. Such a graph cannot run.
    pub fn pretend(&self) {
        // SAFETY: the buffer type is alive, and an empty buffer takes nothing.
        self.adopt(unsafe { sys::ggml_backend_buft_alloc_buffer(self.memory, 0) }, None, |_| 0);
    }

    /// Lays its only tensor over `arena`, from byte `start` on.
    pub fn lay_over(&self, arena: Arc<Arena>, start: Bytes) -> Result<()> {
        const STEP: &str = "cannot put the cache behind the arena";
        let (whole, size) = (arena.whole(), self.size());
        assert!(self.contents().tensors.len() == 1 && arena.device() == self.backend.device());
        if start + size > whole.size {
            return Err(Error::new(STEP, format!("{size} from {start} on do not fit in {}", whole.size)));
        }
        // A buffer says no more to ggml than which device a tensor is on, so that of a small tensor serves.
        let token = Records::new(1, 0);
        token.tensor(Type::F32, &[1]);
        // SAFETY: the record is alive, and has no memory yet.
        let buffer = unsafe { sys::ggml_backend_alloc_ctx_tensors_from_buft(token.as_ptr(), self.memory) };
        if buffer.is_null() {
            return Err(Error::shim(STEP));
        }
        self.adopt(buffer, Some(arena), |_| whole.address + start.get());
        Ok(())
    }

    /// Takes over `buffer`, and points each tensor, by its index, at an address that `owner` keeps valid.
    pub(crate) fn adopt(
        &self,
        buffer: sys::ggml_backend_buffer_t,
        owner: Option<Arc<dyn Any + Send + Sync>>,
        address: impl Fn(usize) -> usize,
    ) {
        let mut contents = self.contents();
        assert!(contents.buffer.is_null(), "the store already has its memory");
        (contents.buffer, contents._borrowed) = (buffer, owner);
        for (index, &tensor) in contents.tensors.iter().enumerate() {
            // SAFETY: the record is alive, and no graph uses a tensor without a buffer.
            unsafe { ((*tensor).buffer, (*tensor).data) = (buffer, address(index) as *mut _) };
        }
    }

    /// Makes operations on its tensors run where those lie.
    pub fn mark_as_weights(&self) {
        let buffer = self.contents().buffer;
        if !buffer.is_null() {
            // SAFETY: the buffer is alive.
            unsafe { sys::ggml_backend_buffer_set_usage(buffer, sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS) };
        }
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        // SAFETY: no tensor of the store is left, and a null buffer is ignored.
        unsafe { sys::ggml_backend_buffer_free(self.buffer) }
    }
}

impl Deref for Stored {
    type Target = Node;

    fn deref(&self) -> &Node {
        // SAFETY: the store keeps the record alive.
        unsafe { Node::at(self.raw) }
    }
}

impl Stored {
    /// The device that computes with it.
    pub fn backend(&self) -> Backend {
        self.store.backend
    }

    /// Whether it lies on a GPU, or in pinned host memory.
    pub fn is_open_to_kernels(&self) -> bool {
        // SAFETY: the buffer type is alive, and so is its device, if it has one.
        let is_a_gpus = unsafe {
            let device = sys::ggml_backend_buft_get_device(self.store.memory);
            !device.is_null() && device != self.backend().host().raw()
        };
        is_a_gpus && self.store.has_its_memory()
    }

    /// Whether it lies in host memory, as the file has it.
    pub fn is_open_to_host(&self) -> bool {
        // SAFETY: the buffer type is alive.
        unsafe { sys::ggml_backend_buft_is_host(self.store.memory) }
    }

    /// Overwrites its bytes from `offset` on, and waits. No computation may be under way with them.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: ggml checks that the tensor has memory, and the range.
        unsafe { sys::ggml_backend_tensor_set(self.raw, bytes.as_ptr().cast(), offset, bytes.len()) }
    }

    /// Copies its bytes from `offset` on, and waits.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: ggml checks that the tensor has memory, and the range.
        unsafe { sys::ggml_backend_tensor_get(self.raw, bytes.as_mut_ptr().cast(), offset, bytes.len()) }
    }

    /// Zeroes a range of its bytes, and waits.
    pub fn zero(&self, bytes: Range<usize>) {
        // SAFETY: ggml checks that the tensor has memory, and the range.
        unsafe { sys::ggml_backend_tensor_memset(self.raw, 0, bytes.start, bytes.len()) }
    }

    /// Reads one of its rows, which lie in host memory as the file has them.
    pub fn decode_row(&self, row: usize, values: &mut [f32]) {
        assert!(self.is_open_to_host() && self.address() != 0 && row < self.shape()[1]);
        let length = self.strides()[1];
        // SAFETY: the row lies inside the tensor, in host memory, and weights are not written once loaded.
        let bytes = unsafe { std::slice::from_raw_parts((self.address() + row * length) as *const u8, length) };
        self.kind().decode(bytes, values);
    }
}
