//! The C++ shim over llama.cpp.
