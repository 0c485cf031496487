//! Which llama.cpp this is.

use std::ffi::CStr;

/// The version of the llama.cpp that is loaded.
pub fn version() -> String {
    // SAFETY: it gives a terminated string that lives as long as the process.
    unsafe { CStr::from_ptr(sublet_llama_sys::llama_version()) }.to_string_lossy().into_owned()
}
