//! The arena: CUDA virtual memory, or a memfd without a GPU.
