//! The card, the code that has been compiled for it, and launches.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::{self as cuda, CUdevice_attribute as Attribute};
use sublet_ggml::{Error, Node, Result, Stream, Tensor, Type, check_cuda};

use crate::nvrtc;

/// The kernels use `cp.async`, which came with Ampere, and overlap their launches where Hopper allows it.
const AMPERE: usize = 80;
const HOPPER: usize = 90;

macro_rules! source {
    ($($file:literal),+) => {
        concat!($(include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/cuda/", $file))),+)
    };
}
pub(crate) use source;

pub(crate) static DELTA_NET: Module =
    Module::new(source!("arguments.h", "instructions.cu", "prelude.cu", "delta_net.cu", "delta_chunks.cu"));
pub(crate) static PRODUCTS: Module = Module::new(source!(
    "arguments.h",
    "instructions.cu",
    "prelude.cu",
    "products.cu",
    "rounding.cu",
    "routing.cu",
    "streams.cu",
    "shortlist.cu"
));
pub(crate) static INDEXER: Module =
    Module::new(source!("arguments.h", "instructions.cu", "prelude.cu", "rope.cu", "indexer.cu"));
pub(crate) static TOWER: Module =
    Module::new(source!("arguments.h", "instructions.cu", "prelude.cu", "attention.cu", "elements.cu"));

/// What launches depend on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Card {
    architecture: usize,
    /// Whether a kernel may start before the last has ended. ggml's variable switches that off for both.
    overlaps: bool,
    pub processors: usize,
    /// The shared memory of one multiprocessor.
    pub shared_bytes: usize,
}

impl Card {
    pub fn get() -> Result<Self> {
        static CARD: LazyLock<Result<Card>> = LazyLock::new(|| {
            bind()?;
            let attribute = |attribute| {
                let mut value = 0;
                // SAFETY: the driver is started, and Sublet computes on the first device.
                check_cuda("describe the card", unsafe { cuda::cuDeviceGetAttribute(&raw mut value, attribute, 0) })?;
                Ok::<_, Error>(value as usize)
            };
            let architecture = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            Ok(Card {
                architecture,
                overlaps: architecture >= HOPPER && std::env::var_os("GGML_CUDA_PDL").is_none_or(|value| value != "0"),
                processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
            })
        });
        let card = CARD.clone()?;
        if card.architecture < AMPERE {
            Err(Error::new("cannot use a kernel", "the card is older than Ampere"))
        } else {
            Ok(card)
        }
    }
}

fn bind() -> Result<()> {
    sublet_vram::gpu::prepare_context().map_err(|cause| Error::new("cannot use a kernel", cause))
}

/// Kernels that are compiled together, when they are first needed.
pub(crate) struct Module {
    source: &'static str,
    defines: Vec<String>,
    code: OnceLock<Result<Vec<u8>>>,
    /// The driver's handle, which lasts as long as the process.
    loaded: OnceLock<Result<usize>>,
    kernels: Mutex<Vec<(&'static CStr, Kernel)>>,
}

#[derive(Clone, Copy)]
struct Kernel {
    /// The driver's handle.
    function: usize,
    /// The shared memory that its source names with `WORKSPACE`, or zero.
    workspace: usize,
}

/// One launch's shape.
pub(crate) struct Launch {
    pub kernel: &'static CStr,
    pub grid: [usize; 3],
    pub block: [usize; 3],
    /// For a kernel whose source does not name it.
    pub shared_bytes: usize,
}

impl Launch {
    pub fn new(kernel: &'static CStr, grid: [usize; 3], threads: usize) -> Self {
        Self { kernel, grid, block: [threads, 1, 1], shared_bytes: 0 }
    }
}

impl Kernel {
    /// Lets launches have so much shared memory.
    fn allow(self, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let limit = cuda::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is loaded.
        check_cuda("size a launch", unsafe { cuda::cuFuncSetAttribute(self.function as _, limit, bytes as i32) })
    }
}

impl Module {
    const fn new(source: &'static str) -> Self {
        Self {
            source,
            defines: Vec::new(),
            code: OnceLock::new(),
            loaded: OnceLock::new(),
            kernels: Mutex::new(Vec::new()),
        }
    }

    /// The process's one module of `source` with these macros, such as `GROUP=8`.
    pub fn variant(source: &'static str, defines: Vec<String>) -> Arc<Self> {
        type Variants = HashMap<(usize, Vec<String>), Arc<Module>>;
        static VARIANTS: LazyLock<Mutex<Variants>> = LazyLock::new(Mutex::default);
        let mut variants = VARIANTS.lock().unwrap_or_else(PoisonError::into_inner);
        let module = variants.entry((source.as_ptr() as usize, defines.clone()));
        Arc::clone(module.or_insert_with(|| Arc::new(Self { defines, ..Self::new(source) })))
    }

    pub fn code(&self) -> Result<&[u8]> {
        let compile = || {
            let options = [format!("-arch=sm_{}", Card::get()?.architecture), "-std=c++17".into()];
            let options = options.into_iter().chain(self.defines.iter().map(|define| format!("-D{define}")));
            nvrtc::compile(self.source, &options.collect::<Vec<_>>())
        };
        self.code.get_or_init(compile).as_deref().map_err(Clone::clone)
    }

    fn loaded(&self) -> Result<cuda::CUmodule> {
        let load = || {
            let (code, mut module) = (self.code()?, null_mut());
            bind()?;
            // SAFETY: the code is NVRTC's, and the context is current.
            check_cuda("load a kernel", unsafe { cuda::cuModuleLoadData(&raw mut module, code.as_ptr().cast()) })?;
            Ok(module as usize)
        };
        self.loaded.get_or_init(load).clone().map(|module| module as cuda::CUmodule)
    }

    fn kernel(&self, name: &'static CStr) -> Result<Kernel> {
        const STEP: &str = "load a kernel";
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&(_, kernel)) = kernels.iter().find(|(known, _)| *known == name) {
            return Ok(kernel);
        }
        let variable = CString::new([name.to_bytes(), b"_workspace"].concat()).expect("neither part has a zero");
        let (module, mut function, mut address, mut bytes) = (self.loaded()?, null_mut(), 0, 0_u32);
        bind()?;
        // SAFETY: the module is loaded, and its variable is such an integer.
        unsafe {
            check_cuda(STEP, cuda::cuModuleGetFunction(&raw mut function, module, name.as_ptr()))?;
            if cuda::cuModuleGetGlobal_v2(&raw mut address, null_mut(), module, variable.as_ptr()).result().is_ok() {
                check_cuda(STEP, cuda::cuMemcpyDtoH_v2((&raw mut bytes).cast(), address, size_of_val(&bytes)))?;
            }
        }
        let kernel = Kernel { function: function as usize, workspace: bytes as usize };
        kernel.allow(kernel.workspace)?;
        kernels.push((name, kernel));
        Ok(kernel)
    }

    /// How many blocks of a kernel the whole card runs at once.
    pub fn resident_blocks(&self, name: &'static CStr, threads: usize) -> Result<usize> {
        let (Kernel { function, workspace }, mut each) = (self.kernel(name)?, 0);
        // SAFETY: the function is loaded.
        check_cuda("size a launch", unsafe {
            cuda::cuOccupancyMaxActiveBlocksPerMultiprocessor(&raw mut each, function as _, threads as i32, workspace)
        })?;
        Ok(each.max(1) as usize * Card::get()?.processors)
    }

    /// # Safety
    /// The kernel takes one `T`, and the memory that `argument` names holds what the kernel touches at this shape.
    pub unsafe fn launch<T>(&self, stream: Stream, launch: Launch, mut argument: T) -> Result<()> {
        const STEP: &str = "launch a kernel";
        let kernel = self.kernel(launch.kernel)?;
        kernel.allow(launch.shared_bytes)?;
        let ([x, y, z], [width, height, depth]) = (launch.grid.map(|n| n as u32), launch.block.map(|n| n as u32));
        // SAFETY: the module is loaded, an attribute is plain data, and the driver copies the argument during the call.
        unsafe {
            let mut overlap = cuda::CUlaunchAttribute {
                id: cuda::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                pad: [0; 4],
                value: std::mem::zeroed(),
            };
            overlap.value.programmaticStreamSerializationAllowed = 1;
            let config = cuda::CUlaunchConfig {
                gridDimX: x,
                gridDimY: y,
                gridDimZ: z,
                blockDimX: width,
                blockDimY: height,
                blockDimZ: depth,
                sharedMemBytes: launch.shared_bytes.max(kernel.workspace) as u32,
                hStream: stream.0,
                attrs: &raw mut overlap,
                numAttrs: Card::get()?.overlaps.into(),
            };
            let mut arguments = [(&raw mut argument).cast()];
            check_cuda(
                STEP,
                cuda::cuLaunchKernelEx(&raw const config, kernel.function as _, arguments.as_mut_ptr(), null_mut()),
            )
        }
    }
}

/// A node's values, as a kernel's argument.
pub(crate) fn at<T>(node: &Node) -> *mut T {
    node.address() as *mut T
}

/// Panics unless `tensor` has so many values of this type, in order.
pub(crate) fn expect(tensor: Tensor<'_>, kind: Type, elements: usize) {
    let found = (tensor.kind(), tensor.elements(), tensor.is_contiguous());
    assert_eq!(found, (kind, elements, true), "a kernel cannot read a tensor of {:?}", tensor.shape());
}
