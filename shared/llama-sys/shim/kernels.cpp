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

Strided strided(const ggml_tensor * tensor) {
    return {static_cast<const char *>(tensor->data), int64_t(tensor->nb[1]), int64_t(tensor->nb[2]), int64_t(tensor->nb[3])};
}

bool is_aligned(const ggml_tensor * tensor, ggml_type type) {
    const size_t bits = reinterpret_cast<size_t>(tensor->data) | tensor->nb[1] | tensor->nb[2] | tensor->nb[3];
    return tensor->type == type && tensor->nb[0] == ggml_type_size(type) && bits % 16 == 0;
}

void attend(const ggml_tensor & node, cuda::Stream stream) {
    const ggml_tensor * queries = node.src[0], * keys = node.src[1];
    Attention arguments{strided(queries), strided(keys), strided(node.src[2]), static_cast<float *>(node.data), int(queries->ne[1]), int(keys->ne[1]), 0};
    memcpy(&arguments.scale, node.op_params, sizeof(float));
    const Grid grid{blocks_for(queries->ne[1], ATTENTION_QUERIES), queries->ne[2], queries->ne[3]};
    launch(stream, queries->ne[0] == 72 ? "attention_72" : "attention_64", grid, ATTENTION_THREADS, arguments);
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

const NodeKernel * attention_kernel(const ggml_tensor * node) {
    static const NodeKernel kernel = attend;
    if (node->op != GGML_OP_FLASH_ATTN_EXT || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) return nullptr;
    const ggml_tensor * queries = node->src[0], * keys = node->src[1], * values = node->src[2];
    // No mask, sinks, position bias or soft cap.
    const bool plain = !node->src[3] && !node->src[4] && node->op_params[1] == 0 && node->op_params[2] == 0;
    const bool shaped = (keys->ne[0] == 64 || keys->ne[0] == 72) && ggml_are_same_shape(keys, values) &&
                        queries->ne[2] == keys->ne[2] && queries->ne[3] == keys->ne[3];
    const bool laid_out = is_aligned(queries, GGML_TYPE_F32) && is_aligned(keys, GGML_TYPE_F16) && is_aligned(values, GGML_TYPE_F16);
    return plain && shaped && laid_out ? &kernel : nullptr;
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
