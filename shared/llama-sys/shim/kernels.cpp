#include "kernels.h"

#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "error.hpp"
#include "kernels.hpp"

namespace sublet {
namespace {

// The kernels use cp.async, which came with Ampere, and overlap their launches where Hopper allows it.
constexpr int AMPERE = 80, HOPPER = 90;

std::atomic<cuda::Module> module{nullptr};
int architecture = 0;

std::string compile(const char * source) {
    void * library = nullptr;
    for (const char * name : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
        if (!library) library = dlopen(name, RTLD_NOW);
    }
    if (!library) throw std::runtime_error("the CUDA toolkit's libnvrtc is not on the library path");
    using Program = struct _nvrtcProgram *;
    int (*create)(Program *, const char *, const char *, int, const char **, const char **);
    int (*run)(Program, int, const char **);
    int (*destroy)(Program *);
    cuda::bind(create, library, "nvrtcCreateProgram");
    cuda::bind(run, library, "nvrtcCompileProgram");
    cuda::bind(destroy, library, "nvrtcDestroyProgram");

    Program program = nullptr;
    if (create(&program, source, "sublet.cu", 0, nullptr, nullptr)) throw std::runtime_error("NVRTC cannot start");
    const std::string target = "-arch=sm_" + std::to_string(architecture);
    const char * options[] = {target.c_str(), "-std=c++17"};
    const bool failed = run(program, 2, options);
    const std::string getter = failed ? "nvrtcGetProgramLog" : "nvrtcGetCUBIN";
    int (*size_of)(Program, size_t *);
    int (*read)(Program, char *);
    cuda::bind(size_of, library, (getter + "Size").c_str());
    cuda::bind(read, library, getter.c_str());
    size_t size = 0;
    size_of(program, &size);
    std::string result(size, '\0');
    read(program, result.data());
    destroy(&program);
    if (failed) throw std::runtime_error("NVRTC failed: " + result);
    return result;
}

}  // namespace

bool has_kernels(ggml_backend_t backend) {
    return module && strcmp(ggml_backend_name(backend), "CUDA0") == 0;
}

void launch_kernel(cuda::Stream stream, const char * name, Grid grid, int threads, const void * arguments) {
    static thread_local std::unordered_map<const char *, cuda::Function> functions;
    cuda::Function & function = functions[name];
    if (!function) cuda::check(cuda::driver().find_function(&function, module, name), "find a kernel");
    cuda::LaunchAttribute overlap{cuda::PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    const cuda::LaunchConfig config{
        {unsigned(grid.x), unsigned(grid.y), unsigned(grid.z)}, {unsigned(threads), 1, 1}, 0, stream, &overlap, architecture >= HOPPER};
    void * parameters[] = {const_cast<void *>(arguments)};
    cuda::check(cuda::driver().launch(&config, function, parameters, nullptr), "launch a kernel");
}

void assign_kernel(ggml_tensor * node, const NodeKernel * kernel) {
    node->op = GGML_OP_CUSTOM;
    memcpy(node->op_params, &kernel, sizeof(kernel));
}

// ggml's CUDA backend takes no custom nodes, so any that reaches it is ours.
const NodeKernel * kernel_of(const ggml_tensor * node) {
    const NodeKernel * kernel = nullptr;
    if (node->op == GGML_OP_CUSTOM) memcpy(&kernel, node->op_params, sizeof(kernel));
    return kernel;
}

}  // namespace sublet

bool sublet_kernels_load(const char * source) {
    using namespace sublet;
    return guard(false, [&] {
        int major = 0, minor = 0;
        cuda::check(cuda::driver().device_attribute(&major, cuda::COMPUTE_CAPABILITY_MAJOR, 0), "describe the card");
        cuda::check(cuda::driver().device_attribute(&minor, cuda::COMPUTE_CAPABILITY_MINOR, 0), "describe the card");
        architecture = 10 * major + minor;
        if (architecture < AMPERE) throw std::runtime_error("the card is older than Ampere");
        cuda::Module loaded = nullptr;
        cuda::check(cuda::driver().load_module(&loaded, compile(source).data()), "load the kernels");
        module = loaded;
        return true;
    });
}
