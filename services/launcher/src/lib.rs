//! An inference server that fits vision, MTP and a long context on one GPU.
