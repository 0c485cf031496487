//! Stands in for the `graph_compute` of ggml's CUDA backend, which takes no custom node. It launches our kernels among
//! ggml's, and records both as one CUDA graph.

use std::cell::RefCell;
use std::sync::{Once, OnceLock};

use cudarc::driver::{DriverError, sys as cuda};
use sublet_llama_sys as sys;

use crate::{Error, Node, Result};

/// The CUDA stream that a backend computes on.
#[derive(Clone, Copy, Debug)]
pub struct Stream(pub cuda::CUstream);

impl Stream {
    pub(crate) fn wait(self) -> Result<()> {
        // SAFETY: a backend's stream lives as long as it.
        check_cuda("compute", unsafe { cuda::cuStreamSynchronize(self.0) })
    }
}

pub(crate) type Launch = Box<dyn Fn(&Node, Stream) -> Result<()>>;

/// A kernel that computes a run of ggml's own nodes.
#[derive(Clone, Copy, Debug)]
pub struct Substitute {
    /// How many.
    pub nodes: usize,
    /// It is given just those.
    pub launch: fn(&[&Node], Stream) -> Result<()>,
}

/// Names a kernel for the first few of some nodes, of which there is at least one.
type Find = fn(&[&Node]) -> Option<Substitute>;

/// The most nodes that a substitute may stand for.
const LONGEST_RUN: usize = 3;

static SUBSTITUTES: OnceLock<Find> = OnceLock::new();

thread_local! {
    static RUN: RefCell<Option<Run>> = const { RefCell::new(None) };
}

/// The run of one of our own programs on this thread. Without one, the graph is mtmd's.
struct Run {
    manner: Manner,
    next_stretch: usize,
    failure: Option<Error>,
}

/// How a program's nodes reach the GPU.
#[derive(Default)]
pub(crate) enum Manner {
    #[default]
    Direct,
    /// It waits for our kernels before it launches any of ggml's.
    Careful,
    /// As CUDA graphs: one for each stretch that ggml gives to the GPU.
    Recorded(Vec<Recording>),
}

pub(crate) enum Recording {
    /// The first run is not recorded: it lets ggml make its handles and grow its pool, and may be the only one.
    RanOnce,
    Impossible,
    Ready(Executable),
}

pub(crate) struct Executable(cuda::CUgraphExec);

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: the graph is ours alone, and CUDA lets a launch that is under way end.
        let _ = unsafe { cuda::cuGraphExecDestroy(self.0) };
    }
}

/// Turns a driver call's result into ours.
pub fn check_cuda(step: &str, code: cuda::CUresult) -> Result<()> {
    code.result().map_err(|error: DriverError| {
        let words = error.error_string().map_or_else(|_| format!("{code:?}").into(), |text| text.to_string_lossy());
        Error::new(format!("cannot {step}"), words)
    })
}

/// From now on, `find` may name a kernel for any nodes of the mmproj graphs that are loaded afterwards.
pub fn substitute_with(find: Find) {
    SUBSTITUTES.get_or_init(|| find);
    register();
}

pub(crate) fn register() {
    static REGISTER: Once = Once::new();
    // SAFETY: `compute` has the callback's signature, and this runs once.
    REGISTER.call_once(|| unsafe { sys::sublet_executor_register(Some(compute)) });
}

/// # Safety
/// `launch` outlives every run of `node`.
#[allow(clippy::borrowed_box, reason = "a thin pointer fits in the node")]
pub(crate) unsafe fn mark_as_kernel(node: *mut sys::ggml_tensor, launch: &Launch) {
    // SAFETY: the record is alive, and its parameters have room for a pointer.
    unsafe {
        (*node).op = sys::GGML_OP_CUSTOM;
        (&raw mut (*node).op_params).cast::<*const Launch>().write_unaligned(launch);
    }
}

/// Runs `start`, which has ggml compute one of our programs, in that program's `manner`.
pub(crate) fn run(manner: &mut Manner, start: impl FnOnce() -> sys::ggml_status) -> Result<()> {
    RUN.set(Some(Run { manner: std::mem::take(manner), next_stretch: 0, failure: None }));
    let status = start();
    let run = RUN.take().expect("the run was set above");
    *manner = run.manner;
    match run.failure {
        Some(failure) => Err(failure),
        None if status != sys::GGML_STATUS_SUCCESS => Err(Error::shim("cannot compute")),
        None => Ok(()),
    }
}

unsafe extern "C" fn compute(backend: sys::ggml_backend_t, graph: *mut sys::ggml_cgraph) -> sys::ggml_status {
    // SAFETY: the shim passes a CUDA backend and a graph that live for the call.
    let stream = Stream(unsafe { sys::sublet_executor_stream(backend) }.cast());
    let stretch = Stretch { backend, graph, stream, careful: false };
    let succeeded = RUN.with_borrow_mut(|run| match run {
        Some(run) => run.compute(stretch).map_err(|failure| run.failure = Some(failure)).is_ok(),
        None => stretch.launch(SUBSTITUTES.get().copied()).inspect_err(|error| tracing::error!("{error}")).is_ok(),
    });
    if succeeded { sys::GGML_STATUS_SUCCESS } else { sys::GGML_STATUS_FAILED }
}

impl Run {
    fn compute(&mut self, stretch: Stretch) -> Result<()> {
        let recordings = match &mut self.manner {
            Manner::Direct => return stretch.launch(None),
            Manner::Careful => return Stretch { careful: true, ..stretch }.launch(None),
            Manner::Recorded(recordings) => recordings,
        };
        self.next_stretch += 1;
        let Some(recording) = recordings.get_mut(self.next_stretch - 1) else {
            recordings.push(if stretch.can_be_recorded() { Recording::RanOnce } else { Recording::Impossible });
            return stretch.launch(None);
        };
        if let Recording::RanOnce = recording {
            *recording = Recording::Ready(stretch.record()?);
        }
        let Recording::Ready(graph) = recording else { return stretch.launch(None) };
        // SAFETY: the program that was recorded is alive, with all its memory.
        check_cuda("replay a graph", unsafe { cuda::cuGraphLaunch(graph.0, stretch.stream.0) })
    }
}

/// Nodes that run on the GPU one after another.
struct Stretch {
    backend: sys::ggml_backend_t,
    graph: *mut sys::ggml_cgraph,
    stream: Stream,
    careful: bool,
}

impl Stretch {
    fn nodes(&self) -> impl Iterator<Item = (i32, &Node)> {
        // SAFETY: the graph and its nodes live as long as the stretch, and each index is in range.
        (0..unsafe { sys::ggml_graph_n_nodes(self.graph) })
            .map(|index| (index, unsafe { Node::at(sys::ggml_graph_node(self.graph, index)) }))
    }

    /// For experts that it has no batched kernel for, ggml reads the routing back to the host in mid-graph.
    fn can_be_recorded(&self) -> bool {
        self.nodes().filter(|(_, node)| node.0.op == sys::GGML_OP_MUL_MAT_ID).all(|(_, node)| {
            let kind = node.source(0).kind();
            kind.is_quantized() && (kind.0 != sys::GGML_TYPE_IQ1_M || node.shape()[2] == 1)
        })
    }

    fn launch(&self, substitutes: Option<Find>) -> Result<()> {
        let (mut start, mut end) = (0, 0);
        let all: Vec<&Node> = substitutes.map(|_| self.nodes().map(|(_, node)| node).collect()).unwrap_or_default();
        let is_selected = |node: &Node| node.0.flags & sys::GGML_TENSOR_FLAG_COMPUTE as i32 != 0;
        for (index, node) in self.nodes() {
            end = index + 1;
            if index < start {
                continue;
            }
            if node.0.op == sys::GGML_OP_CUSTOM {
                self.launch_stock(std::mem::replace(&mut start, end), index)?;
                // SAFETY: ggml gives its CUDA backend no custom node, so this one was marked by `mark_as_kernel`.
                let launch = unsafe { &*node.0.op_params.as_ptr().cast::<*const Launch>().read_unaligned() };
                launch(node, self.stream)?;
            } else if let Some(find) = substitutes.filter(|_| is_selected(node)) {
                let next = &all[index as usize..];
                let run = &next[..next.iter().take(LONGEST_RUN).take_while(|node| is_selected(node)).count()];
                let Some(Substitute { nodes, launch }) = find(run) else { continue };
                self.launch_stock(std::mem::replace(&mut start, index + nodes as i32), index)?;
                launch(&run[..nodes], self.stream)?;
            }
        }
        self.launch_stock(start, end)
    }

    fn launch_stock(&self, start: i32, end: i32) -> Result<()> {
        if self.careful {
            self.stream.wait()?;
        }
        // SAFETY: the backend and the graph are alive, and the range is the graph's.
        let launched = unsafe { sys::sublet_executor_launch(self.backend, self.graph, start, end) };
        launched.then_some(()).ok_or_else(|| Error::shim("cannot compute"))
    }

    fn record(&self) -> Result<Executable> {
        const STEP: &str = "record a graph";
        let (mut graph, mut executable) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the stream is this thread's alone, a capture that begins is ended, and its graph is destroyed once.
        unsafe {
            let mode = cuda::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            check_cuda(STEP, cuda::cuStreamBeginCapture_v2(self.stream.0, mode))?;
            let launched = self.launch(None);
            check_cuda(STEP, cuda::cuStreamEndCapture(self.stream.0, &raw mut graph))?;
            let made = launched
                .and_then(|()| check_cuda(STEP, cuda::cuGraphInstantiateWithFlags(&raw mut executable, graph, 0)));
            let _ = cuda::cuGraphDestroy(graph);
            made.map(|()| Executable(executable))
        }
    }
}
