//! A graph while it is built.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use sublet_llama_sys as sys;

use crate::executor::{Launch, mark_as_kernel};
use crate::host_kernel::HostKernel;
use crate::node::{Records, lengths};
use crate::{Backend, Node, Result, Store, Stored, Stream, Type};

/// Operations, in the order in which they will run.
pub struct Graph {
    pub(crate) id: u64,
    pub(crate) backend: Backend,
    pub(crate) raw: *mut sys::ggml_cgraph,
    /// Tensors that must be on one device, whatever their neighbours do.
    pub(crate) pins: RefCell<Vec<(*mut sys::ggml_tensor, Backend)>>,
    pub(crate) records: Records,
    stores: RefCell<Vec<Arc<Store>>>,
    #[allow(clippy::vec_box, reason = "nodes point at them")]
    launches: RefCell<Vec<Box<Launch>>>,
    #[allow(clippy::vec_box, reason = "nodes point at them")]
    pub(crate) host_kernels: RefCell<Vec<Box<Box<HostKernel>>>>,
}

/// A node of a graph.
#[derive(Clone, Copy)]
pub struct Tensor<'g> {
    pub(crate) graph: &'g Graph,
    pub(crate) raw: *mut sys::ggml_tensor,
}

/// Names an input or an output of a graph once it has become a [`crate::Program`].
#[derive(Clone, Copy, Debug)]
pub struct Handle {
    pub(crate) graph: u64,
    pub(crate) raw: *mut sys::ggml_tensor,
}

impl Graph {
    /// An empty graph for `backend`, with room for `capacity` tensors.
    pub fn new(backend: Backend, capacity: usize) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        // SAFETY: no preconditions.
        let records = Records::new(capacity, unsafe { sys::ggml_graph_overhead_custom(capacity, false) });
        // SAFETY: the context has room for a graph of this size.
        let raw = unsafe { sys::ggml_new_graph_custom(records.as_ptr(), capacity, false) };
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self {
            id,
            backend,
            raw,
            records,
            pins: RefCell::default(),
            stores: RefCell::default(),
            launches: RefCell::default(),
            host_kernels: RefCell::default(),
        }
    }

    /// The device that it is for.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    pub(crate) fn wrap(&self, raw: *mut sys::ggml_tensor) -> Tensor<'_> {
        Tensor { graph: self, raw }
    }

    /// A tensor that is filled before each run.
    pub fn input(&self, kind: Type, shape: &[usize]) -> Tensor<'_> {
        let raw = self.records.tensor(kind, shape);
        // SAFETY: the record is alive.
        unsafe { sys::ggml_set_input(raw) };
        self.pins.borrow_mut().push((raw, self.backend));
        self.wrap(raw)
    }

    /// A weight or a cache, as a node.
    pub fn stored(&self, tensor: &Stored) -> Tensor<'_> {
        let mut stores = self.stores.borrow_mut();
        if !stores.iter().any(|store| Arc::ptr_eq(store, &tensor.store)) {
            stores.push(Arc::clone(&tensor.store));
        }
        self.wrap(tensor.raw)
    }

    /// A node that `launch` computes on the GPU. It gets the node, whose sources may be copies of those given here.
    ///
    /// # Safety
    /// What `launch` starts touches only the node, its sources, and stored tensors that are in this graph.
    pub unsafe fn kernel<'g>(
        &'g self,
        kind: Type,
        shape: &[usize],
        sources: &[Tensor<'g>],
        launch: impl Fn(&Node, Stream) -> Result<()> + 'static,
    ) -> Tensor<'g> {
        assert!(self.backend.is_gpu());
        let (raw, launch): (_, Box<Launch>) = (self.records.tensor(kind, shape), Box::new(Box::new(launch)));
        // SAFETY: the record is fresh, and the graph keeps the sources and `launch` for as long as it.
        unsafe {
            let places = &mut (*raw).src;
            sources.iter().enumerate().for_each(|(index, source)| places[index] = source.raw);
            mark_as_kernel(raw, &launch);
        }
        self.launches.borrow_mut().push(launch);
        self.pins.borrow_mut().push((raw, self.backend));
        self.wrap(raw)
    }
}

impl Deref for Tensor<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        // SAFETY: the graph keeps the record alive.
        unsafe { Node::at(self.raw) }
    }
}

impl<'g> Tensor<'g> {
    /// Its graph.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// Whether both are the same node.
    pub fn is(self, other: Self) -> bool {
        self.raw == other.raw
    }

    /// Puts it, with all that it needs, next in the order of running. Nothing runs that no such call has reached. A view
    /// that nothing then reads keeps its tensor in scratch until the end.
    pub fn schedule(self) -> Self {
        // SAFETY: the graph and the tensor are alive.
        unsafe { sys::ggml_build_forward_expand(self.graph.raw, self.raw) };
        self
    }

    /// Schedules it, and keeps its values until the run has ended.
    pub fn output(self) -> Handle {
        for tensor in [self.raw, self.0.view_src].into_iter().filter(|tensor| !tensor.is_null()) {
            // SAFETY: the record is alive.
            unsafe { sys::ggml_set_output(tensor) };
        }
        self.schedule().handle()
    }

    /// Its name in the program.
    pub fn handle(self) -> Handle {
        Handle { graph: self.graph.id, raw: self.raw }
    }

    /// Computes it where `tensor` lies, if that device can. Left alone, ggml might copy a whole cache to a neighbour's.
    pub fn beside(self, tensor: &Stored) -> Self {
        // SAFETY: the device and the record are alive.
        if unsafe { sys::ggml_backend_dev_supports_op(tensor.backend().raw(), self.raw) } {
            self.graph.pins.borrow_mut().push((self.raw, tensor.backend()));
        }
        self
    }

    /// Its bytes from `offset` on, read as `kind`. `strides` are in bytes, from the second dimension on; rows may overlap.
    pub fn view_as(self, kind: Type, shape: &[usize], strides: &[usize], offset: usize) -> Self {
        assert_eq!(strides.len() + 1, shape.len());
        let (ne, mut nb) = (lengths(shape), [kind.bytes(kind.block()); 4]);
        for index in 1..4 {
            let packed = if index == 1 { kind.bytes(shape[0]) } else { nb[index - 1] * ne[index - 1] as usize };
            nb[index] = strides.get(index - 1).copied().unwrap_or(packed);
        }
        // SAFETY: ggml's own views can neither change the type nor overlap, so an empty one is filled in by hand. Its
        // extent is checked below.
        let view = self.graph.wrap(unsafe {
            let view = sys::ggml_view_1d(self.graph.records.as_ptr(), self.raw, 0, offset);
            ((*view).type_, (*view).ne, (*view).nb) = (kind.0, ne, nb);
            view
        });
        assert!(offset + view.bytes() <= self.bytes(), "a view reaches past its tensor");
        view
    }

    /// The same, of its own type.
    pub fn view(self, shape: &[usize], strides: &[usize], offset: usize) -> Self {
        self.view_as(self.kind(), shape, strides, offset)
    }

    /// `length` indices of one dimension, from `start` on.
    pub fn narrow(self, dimension: usize, start: usize, length: usize) -> Self {
        let (mut shape, strides) = (self.shape(), self.strides());
        if shape[dimension] == length {
            return self;
        }
        shape[dimension] = length;
        self.view(&shape, &strides[1..], start * strides[dimension])
    }
}
