// Logs every CUDA kernel and copy of a process, CUDA graphs included, as "start_ns end_ns name grid launch" lines.
//
//   g++ -O2 -shared -fPIC -I$CUDA/include kernel_trace.cpp -L$CUDA/lib -l:libcupti.so.13 -o kernel_trace.so
//   KERNEL_TRACE=folder CUDA_INJECTION64_PATH=$PWD/kernel_trace.so sublet ...
//
// Times are those of CLOCK_REALTIME. kernel_summary.py reads the files.
#include <cupti.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

static FILE * file;

static void CUPTIAPI lend_buffer(uint8_t ** buffer, size_t * size, size_t * most_records) {
    *size = 16 << 20;
    *buffer = static_cast<uint8_t *>(aligned_alloc(8, *size));
    *most_records = 0;
}

static void CUPTIAPI write_buffer(CUcontext, uint32_t, uint8_t * buffer, size_t, size_t used) {
    for (CUpti_Activity * record = nullptr; cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS;) {
        if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
            const auto * kernel = reinterpret_cast<CUpti_ActivityKernel10 *>(record);
            fprintf(file, "%lu %lu %.96s %dx%dx%d %u\n", kernel->start, kernel->end, kernel->name, kernel->gridX, kernel->gridY,
                    kernel->gridZ, kernel->correlationId);
        } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
            const auto * copy = reinterpret_cast<CUpti_ActivityMemcpy6 *>(record);
            fprintf(file, "%lu %lu copy_kind_%d %lu %u\n", copy->start, copy->end, copy->copyKind, copy->bytes, copy->correlationId);
        }
    }
    fflush(file);
    free(buffer);
}

extern "C" int InitializeInjection() {
    const char * folder = getenv("KERNEL_TRACE");
    file = fopen((std::string(folder ? folder : ".") + "/" + std::to_string(getpid()) + ".trace").c_str(), "w");
    if (!file || cuptiActivityRegisterCallbacks(lend_buffer, write_buffer) || cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY) ||
        cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)) {
        return 0;
    }
    std::thread([] {
        for (;; std::this_thread::sleep_for(std::chrono::milliseconds(250))) {
            cuptiActivityFlushAll(0);
        }
    }).detach();
    return 1;
}
