//! A safe wrapper of llama.cpp and the shim.
