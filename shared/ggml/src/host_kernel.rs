//! Nodes that code of ours computes, on ggml's CPU threads.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

use sublet_llama_sys as sys;

use crate::node::lengths;
use crate::{Graph, Node, Tensor, Type};

/// ggml's `GGML_N_TASKS_MAX`.
const ALL_THREADS: c_int = -1;

/// The numbers of the jobs that fall to one thread.
pub type Jobs<'a> = &'a mut dyn Iterator<Item = usize>;

pub(crate) struct HostKernel<Work: ?Sized = dyn Fn(&Node, Jobs<'_>) + Sync> {
    jobs: usize,
    /// How often threads have asked for a job in this run.
    asked: AtomicUsize,
    work: Work,
}

impl Graph {
    /// A node that the CPU's threads compute in so many jobs. Each thread calls `work` once, and takes a job whenever it
    /// is free, since cores may differ in speed.
    ///
    /// # Safety
    /// `work` writes only to the node, and no two jobs write to the same part of it.
    pub unsafe fn host_kernel<'g>(
        &'g self,
        kind: Type,
        shape: &[usize],
        sources: &[Tensor<'g>],
        jobs: usize,
        work: impl Fn(&Node, Jobs<'_>) + Sync + 'static,
    ) -> Tensor<'g> {
        assert!(!self.backend.is_gpu());
        let kernel: Box<Box<HostKernel>> = Box::new(Box::new(HostKernel { jobs, asked: AtomicUsize::new(0), work }));
        let ([a, b, c, d], mut sources) = (lengths(shape), Vec::from_iter(sources.iter().map(|source| source.raw)));
        // SAFETY: the graph keeps the sources and the kernel for as long as the node.
        let raw = unsafe {
            let (context, data) = (self.records.as_ptr(), (&raw const *kernel).cast_mut().cast());
            let (first, count, threads) = (sources.as_mut_ptr(), sources.len() as c_int, ALL_THREADS);
            sys::ggml_custom_4d(context, kind.0, a, b, c, d, first, count, Some(compute), threads, data)
        };
        self.host_kernels.borrow_mut().push(kernel);
        self.wrap(raw)
    }
}

unsafe extern "C" fn compute(node: *mut sys::ggml_tensor, _: c_int, threads: c_int, kernel: *mut c_void) {
    // SAFETY: ggml passes the node and the data that `host_kernel` gave it, and the graph is alive.
    let (node, kernel) = unsafe { (Node::at(node), &*kernel.cast::<Box<HostKernel>>()) };
    let next = || {
        let job = kernel.asked.fetch_add(1, Ordering::Relaxed);
        // Every thread is refused once. The last refusal leaves the count ready for the next run.
        if job + 1 == kernel.jobs + threads as usize {
            kernel.asked.store(0, Ordering::Relaxed);
        }
        (job < kernel.jobs).then_some(job)
    };
    let mut jobs = std::iter::from_fn(next).fuse();
    (kernel.work)(node, &mut jobs);
    assert!(jobs.next().is_none(), "a kernel has left jobs undone");
}
