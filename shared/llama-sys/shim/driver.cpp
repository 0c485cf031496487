#include "driver.hpp"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace sublet::cuda {

void * find_symbol(void * library, const char * name) {
    void * symbol = library ? dlsym(library, name) : nullptr;
    if (!symbol) throw std::runtime_error(std::string("cannot find ") + name);
    return symbol;
}

Driver::Driver() {
    void * library = dlopen("libcuda.so.1", RTLD_NOW);
    bind(error_string, library, "cuGetErrorString");
    bind(device_attribute, library, "cuDeviceGetAttribute");
    bind(load_module, library, "cuModuleLoadData");
    bind(find_function, library, "cuModuleGetFunction");
    bind(launch, library, "cuLaunchKernelEx");
    bind(copy_to_device, library, "cuMemcpyHtoDAsync_v2");
    bind(begin_capture, library, "cuStreamBeginCapture_v2");
    bind(end_capture, library, "cuStreamEndCapture");
    bind(destroy_graph, library, "cuGraphDestroy");
    bind(instantiate, library, "cuGraphInstantiateWithFlags");
    bind(update, library, "cuGraphExecUpdate_v2");
    bind(replay, library, "cuGraphLaunch");
    bind(destroy_exec, library, "cuGraphExecDestroy");
}

const Driver & driver() {
    static const Driver loaded;
    return loaded;
}

void check(int status, const char * step) {
    if (status == 0) return;
    const char * reason = nullptr;
    driver().error_string(status, &reason);
    throw std::runtime_error(std::string("CUDA cannot ") + step + ": " + (reason ? reason : "unknown error"));
}

}  // namespace sublet::cuda
