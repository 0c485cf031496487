// The few calls of the CUDA driver that the shim makes. They are looked up at run time, so building needs no toolkit.
#pragma once

#include <cstddef>

namespace sublet::cuda {

using Stream = struct CUstream_st *;
using Function = struct CUfunc_st *;
using Module = struct CUmod_st *;
using Graph = struct CUgraph_st *;
using GraphExec = struct CUgraphExec_st *;

// As in cuda.h.
struct LaunchAttribute {
    int id;
    alignas(8) int value[16];
};
struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    Stream stream;
    LaunchAttribute * attributes;
    unsigned attribute_count;
};
struct UpdateResult {
    int result;
    void * nodes[2];
};
constexpr int PROGRAMMATIC_STREAM_SERIALIZATION = 6, CAPTURE_MODE_RELAXED = 2;
constexpr int COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76;

// A function of a shared library. Throws if either is missing.
void * find_symbol(void * library, const char * name);
template <typename Pointer>
void bind(Pointer & pointer, void * library, const char * name) {
    pointer = reinterpret_cast<Pointer>(find_symbol(library, name));
}

struct Driver {
    Driver();

    int (*error_string)(int, const char **);
    int (*device_attribute)(int *, int, int);
    int (*load_module)(Module *, const void *);
    int (*find_function)(Function *, Module, const char *);
    int (*launch)(const LaunchConfig *, Function, void **, void **);
    int (*copy_to_device)(void *, const void *, size_t, Stream);
    int (*begin_capture)(Stream, int);
    int (*end_capture)(Stream, Graph *);
    int (*destroy_graph)(Graph);
    int (*instantiate)(GraphExec *, Graph, unsigned long long);
    int (*update)(GraphExec, Graph, UpdateResult *);
    int (*replay)(GraphExec, Stream);
    int (*destroy_exec)(GraphExec);
};

const Driver & driver();

// Throws unless `status` is success.
void check(int status, const char * step);

}  // namespace sublet::cuda
