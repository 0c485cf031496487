//! Raw bindings: llama.cpp's C API, and the shim that reaches the parts of it that are C++.

pub use llama_cpp_sys_2::*;
pub use shim::*;

#[allow(missing_docs, non_camel_case_types, non_upper_case_globals, clippy::all)]
mod shim {
    use llama_cpp_sys_2::*;

    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

/// The source of our CUDA kernels, for [`sublet_kernels_load`].
pub const KERNEL_SOURCE: &str = concat!(
    include_str!("../kernels/arguments.h"),
    include_str!("../kernels/instructions.cu"),
    include_str!("../kernels/prelude.cu"),
    include_str!("../kernels/attention.cu"),
    include_str!("../kernels/delta_net.cu"),
    include_str!("../kernels/elements.cu"),
    include_str!("../kernels/formats.cu"),
    include_str!("../kernels/products.cu"),
    include_str!("../kernels/routed.cu"),
    include_str!("../kernels/shortlist.cu"),
    "\0",
);
