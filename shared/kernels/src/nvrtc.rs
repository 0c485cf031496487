//! NVIDIA's run-time compiler. cudarc would look only for the library of the CUDA that it was built for.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::time::Instant;

use libloading::Library;
use sublet_ggml::{Error, Result};
use sublet_memo::Memo;

const STEP: &str = "cannot compile a kernel";
const MISSING: &str = "CUDA's libnvrtc is neither beside the binary nor on the library path; deploy/build-cuda-plugin \
                       and the wheel bring it";

type Program = *mut c_void;
type Strings = *const *const c_char;

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: NVIDIA's library asks nothing of the process that loads it.
    ["libnvrtc.so.13", "libnvrtc.so.12"].into_iter().find_map(|name| unsafe { Library::new(name) }.ok())
});

/// # Safety
/// The library's function of this name has the type `F`.
unsafe fn function<F: Copy>(name: &str) -> Result<F> {
    let library = LIBRARY.as_ref().ok_or_else(|| Error::new(STEP, MISSING))?;
    // SAFETY: by the caller's promise, and the library is never unloaded.
    unsafe { library.get::<F>(name.as_bytes()) }.map(|symbol| *symbol).map_err(|cause| Error::new(STEP, cause))
}

/// The machine code of `source`, from an earlier start if one has compiled the same.
pub(crate) fn compile(source: &str, options: &[String]) -> Result<Vec<u8>> {
    let memo = Memo::of("kernels", &[&version()?, &options.join(" "), source]);
    if let Some(code) = memo.as_ref().and_then(Memo::read) {
        return Ok(code);
    }
    let began = Instant::now();
    let code = compile_anew(source, options)?;
    tracing::info!("compiled {} KiB of kernels in {:.2?}", code.len() >> 10, began.elapsed());
    memo.iter().for_each(|memo| memo.write(&code));
    Ok(code)
}

fn version() -> Result<String> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the function has this type, and both places outlive the call.
    unsafe {
        let ask = function::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?;
        ask(&raw mut major, &raw mut minor);
    }
    Ok(format!("{major}.{minor}"))
}

fn compile_anew(source: &str, options: &[String]) -> Result<Vec<u8>> {
    let terminated = |text: &str| CString::new(text).map_err(|cause| Error::new(STEP, cause));
    let (source, options) = (terminated(source)?, options.iter().map(|option| terminated(option)));
    let options = options.collect::<Result<Vec<_>>>()?;
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    // SAFETY: the functions have these types, every string is terminated, and the program is destroyed after its last use.
    unsafe {
        type Create =
            unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
        let create = function::<Create>("nvrtcCreateProgram")?;
        let run = function::<unsafe extern "C" fn(Program, c_int, Strings) -> c_int>("nvrtcCompileProgram")?;
        let destroy = function::<unsafe extern "C" fn(*mut Program) -> c_int>("nvrtcDestroyProgram")?;
        let mut program = null_mut();
        if create(&raw mut program, source.as_ptr(), c"sublet.cu".as_ptr(), 0, null(), null()) != 0 {
            return Err(Error::new(STEP, "NVRTC does not start"));
        }
        let result = match run(program, options.len() as c_int, options.as_ptr()) {
            0 => read(program, "nvrtcGetCUBIN"),
            _ => read(program, "nvrtcGetProgramLog")
                .and_then(|log| Err(Error::new(STEP, String::from_utf8_lossy(&log).trim_end_matches('\0')))),
        };
        destroy(&raw mut program);
        result
    }
}

/// # Safety
/// The program is alive, and `getter` names a function that copies out a part of it.
unsafe fn read(program: Program, getter: &str) -> Result<Vec<u8>> {
    // SAFETY: each getter has a twin that gives the size which it writes.
    unsafe {
        let mut size = 0;
        function::<unsafe extern "C" fn(Program, *mut usize) -> c_int>(&format!("{getter}Size"))?(
            program,
            &raw mut size,
        );
        let mut bytes = vec![0; size];
        function::<unsafe extern "C" fn(Program, *mut u8) -> c_int>(getter)?(program, bytes.as_mut_ptr());
        Ok(bytes)
    }
}
