//! Lays graphs out on a device and the CPU beside it, and runs them.

use std::ops::Range;
use std::rc::Rc;

use bytemuck::Pod;
use sublet_domain::Bytes;
use sublet_llama_sys as sys;

use crate::executor::{self, Manner};
use crate::{Backend, Error, Graph, Handle, HostBuffer, Node, Result, Scratch, Stream};

/// ggml's instances of the device and, after a GPU, of the CPU.
struct Instances(Vec<sys::ggml_backend_t>);

impl Drop for Instances {
    fn drop(&mut self) {
        // SAFETY: every program holds a reference, so none is left.
        self.0.iter().for_each(|&instance| unsafe { sys::ggml_backend_free(instance) });
    }
}

/// Runs programs, one at a time. A run is [`Self::write`] for each input, and then [`Self::run`].
pub struct Computer {
    backend: Backend,
    instances: Rc<Instances>,
    /// Inputs on their way to a GPU.
    outbox: HostBuffer,
    queued: usize,
}

/// How a program will be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runs {
    /// Once, or a few times.
    Seldom,
    /// Again and again, so on a GPU it is recorded.
    Often,
    /// To try kernels of ours. Their faults are reported before ggml meets one and aborts.
    AsTrial,
}

/// A graph with a place for each of its tensors. Programs share their scratch, so only the last one's outputs last.
pub struct Program {
    scheduler: sys::ggml_backend_sched_t,
    manner: Manner,
    graph: Graph,
    _instances: Rc<Instances>,
}

/// Bytes of an output, and where they should go.
pub struct Read<'a> {
    /// The output.
    pub from: Handle,
    /// Which of its bytes, if not all.
    pub bytes: Option<Range<usize>>,
    /// It takes on their length.
    pub into: &'a mut HostBuffer,
}

impl Computer {
    /// A computer on `backend`.
    pub fn new(backend: Backend) -> Result<Self> {
        let mut instances = Instances(Vec::new());
        for device in [backend].into_iter().chain(backend.is_gpu().then(|| backend.host())) {
            // SAFETY: the device lives as long as the process.
            let instance = unsafe { sys::ggml_backend_dev_init(device.raw(), std::ptr::null()) };
            if instance.is_null() {
                return Err(Error::shim("cannot start the device"));
            }
            instances.0.push(instance);
        }
        if backend.is_gpu() {
            sublet_vram::gpu::prepare_context().map_err(|cause| Error::new("cannot start the device", cause))?;
            executor::register();
            // SAFETY: the instance is a CUDA backend that nothing uses yet.
            unsafe { sys::sublet_executor_install(instances.0[0]) };
        }
        Ok(Self { backend, instances: Rc::new(instances), outbox: HostBuffer::new(backend), queued: 0 })
    }

    /// Its device.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    fn host(&self) -> sys::ggml_backend_t {
        self.instances.0[self.instances.0.len() - 1]
    }

    /// Each graph has a scheduler of its own. A used one would take a graph with as many nodes for the last one.
    fn schedule(&self, graph: Graph, runs: Runs) -> Program {
        let mut instances = self.instances.0.clone();
        // Pinned memory pays only if it is used again.
        let beside_gpu = if runs == Runs::Often { self.backend.host_memory() } else { self.backend.host().memory() };
        let mut memories = [self.backend.memory(), beside_gpu];
        // SAFETY: the arrays have an entry for each instance, and the program keeps the graph and the instances.
        let scheduler = unsafe {
            let (count, size) = (instances.len() as i32, sys::ggml_graph_size(graph.raw) as usize);
            sys::ggml_backend_sched_new(instances.as_mut_ptr(), memories.as_mut_ptr(), count, size, false, true)
        };
        for &(tensor, backend) in graph.pins.borrow().iter() {
            let instance = if backend.is_gpu() { instances[0] } else { self.host() };
            // SAFETY: the scheduler, the tensor and the instance are alive.
            unsafe { sys::ggml_backend_sched_set_tensor_backend(scheduler, tensor, instance) };
        }
        let manner = match runs {
            Runs::Seldom => Manner::Direct,
            Runs::Often => Manner::Recorded(Vec::new()),
            Runs::AsTrial => Manner::Careful,
        };
        Program { scheduler, manner, graph, _instances: Rc::clone(&self.instances) }
    }

    /// Gives a graph its scratch, from the [`crate::Scratch`] that this thread has entered if there is one.
    pub fn prepare(&self, graph: Graph, runs: Runs) -> Result<Program> {
        let program = self.schedule(graph, runs);
        // SAFETY: the scheduler is fresh, and the graph is alive.
        let allocated = unsafe { sys::ggml_backend_sched_alloc_graph(program.scheduler, program.graph.raw) };
        allocated
            .then_some(program)
            .ok_or_else(|| Error::new("cannot run the model", "the graph's scratch does not fit the arena"))
    }

    /// The device's scratch that a graph would take. Its stored tensors need no memory.
    pub fn measure(&self, graph: Graph) -> Result<Bytes> {
        let scratch = Scratch::measuring(self.backend);
        let (_measuring, program) = (scratch.enter(), self.schedule(graph, Runs::Seldom));
        // SAFETY: the scheduler is fresh, and the graph is alive.
        let reserved = unsafe { sys::ggml_backend_sched_reserve(program.scheduler, program.graph.raw) };
        reserved.then(|| scratch.peak()).ok_or_else(|| Error::shim("cannot measure the model's scratch"))
    }

    /// Fills the start of an input with `count` values, which `fill` writes. An input that nothing reads is left out.
    pub fn write<T: Pod>(
        &mut self,
        program: &Program,
        input: Handle,
        count: usize,
        fill: impl FnOnce(&mut [T]),
    ) -> Result<()> {
        let (node, size) = (program.node(input), count * size_of::<T>());
        assert!(size <= node.bytes(), "the input is too small");
        if node.address() == 0 {
            return Ok(());
        }
        if !self.backend.is_gpu() {
            // SAFETY: the tensor lies in host memory, which no run uses now.
            fill(unsafe { std::slice::from_raw_parts_mut(node.address() as *mut T, count) });
            return Ok(());
        }
        let mut start = self.queued.next_multiple_of(64);
        if start + size > self.outbox.capacity() {
            self.wait()?;
            self.outbox.resize(start + size)?;
            start = 0;
        }
        self.queued = start + size;
        self.outbox.resize(self.queued)?;
        let bytes = &mut self.outbox.bytes_mut()[start..];
        fill(bytemuck::cast_slice_mut(bytes));
        // SAFETY: the tensor is on this instance's device, and the bytes stay as they are until the next `wait`.
        unsafe { sys::ggml_backend_tensor_set_async(self.instances.0[0], input.raw, bytes.as_ptr().cast(), 0, size) };
        Ok(())
    }

    /// Runs a program with so many CPU threads, and copies outputs to the host. The device is idle afterwards.
    pub fn run(&mut self, program: &mut Program, threads: u32, reads: &mut [Read<'_>]) -> Result<()> {
        // SAFETY: the extension has this type; the instance and the scheduler are alive.
        let stretches = unsafe {
            let set_threads: sys::ggml_backend_set_n_threads_t =
                std::mem::transmute(self.backend.host().extension(c"ggml_backend_set_n_threads"));
            set_threads.inspect(|set_threads| set_threads(self.host(), threads.cast_signed()));
            sys::ggml_backend_sched_get_n_splits(program.scheduler)
        };
        if stretches > 1 {
            // ggml copies inputs on to the CPU without waiting for the GPU.
            self.wait()?;
        }
        let (scheduler, graph) = (program.scheduler, program.graph.raw);
        // SAFETY: the graph was allocated by this scheduler, and the program keeps all that it uses.
        let started = executor::run(&mut program.manner, || unsafe {
            sys::ggml_backend_sched_graph_compute_async(scheduler, graph)
        });
        started.inspect_err(|_| drop(self.wait()))?;
        self.read(program, reads)
    }

    /// Copies more outputs of the program that ran last.
    pub fn read(&mut self, program: &Program, reads: &mut [Read<'_>]) -> Result<()> {
        let queued = reads.iter_mut().try_for_each(|read| {
            let bytes = read.bytes.clone().unwrap_or(0..program.node(read.from).bytes());
            read.into.resize(bytes.len())?;
            // SAFETY: ggml checks the range, and the buffer is borrowed until after the wait below.
            unsafe {
                let instance = sys::ggml_backend_sched_get_tensor_backend(program.scheduler, read.from.raw);
                let into = read.into.bytes_mut().as_mut_ptr().cast();
                sys::ggml_backend_tensor_get_async(instance, read.from.raw, into, bytes.start, bytes.len());
            }
            Ok(())
        });
        self.wait().and(queued)
    }

    /// ggml's own way to wait would abort on a fault.
    fn wait(&mut self) -> Result<()> {
        self.queued = 0;
        if !self.backend.is_gpu() {
            return Ok(());
        }
        // SAFETY: the instance is a CUDA backend, whose stream lives as long as it.
        Stream(unsafe { sys::sublet_executor_stream(self.instances.0[0]) }.cast()).wait()
    }
}

impl Program {
    /// What an input or an output is like.
    pub fn node(&self, handle: Handle) -> &Node {
        assert_eq!(handle.graph, self.graph.id, "the handle is another program's");
        // SAFETY: the graph keeps the record alive.
        unsafe { Node::at(handle.raw) }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the scheduler is ours alone, and every run has ended before it returned.
        unsafe { sys::ggml_backend_sched_free(self.scheduler) }
    }
}
