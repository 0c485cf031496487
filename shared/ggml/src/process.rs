//! What running llama.cpp asks of the process as a whole.

use std::io::Write;

/// Ends the process without running C++ destructors. They would tear llama.cpp and CUDA down under threads that may
/// still be loading or computing.
pub fn exit_now(status: u8) -> ! {
    let _ = std::io::stdout().flush();
    // SAFETY: no preconditions.
    unsafe { libc::_exit(status.into()) }
}

/// Has the allocator keep freed memory for reuse. llama.cpp and mtmd make and drop buffers of tens of megabytes for each
/// picture and each pass, and beside a GPU, faulting those in anew takes as long as the computation.
///
/// It works fully only if it comes before the process's second thread: later threads share the arenas that exist by then,
/// and any but the main one unmaps such a buffer when it is freed.
pub fn keep_freed_memory() {
    const MOST_KEPT: i32 = 512 << 20;
    // Only the main arena can hold blocks that large, and only if they are not mapped one by one.
    for (setting, value) in [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, MOST_KEPT)] {
        // SAFETY: glibc takes these settings at any time, under its own lock.
        unsafe { libc::mallopt(setting, value) };
    }
}
