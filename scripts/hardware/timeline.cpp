// A CUPTI tracer. The driver loads it through CUDA_INJECTION64_PATH, and it appends a line to the file that
// SCONCE_TIMELINE names for each kernel and copy: start and end in nanoseconds, blocks, and name.
#include <cupti.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <thread>

namespace {

constexpr size_t BUFFER_BYTES = 8 << 20;
FILE* timeline;

void CUPTIAPI give_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
    *buffer = static_cast<uint8_t*>(std::malloc(BUFFER_BYTES));
    *bytes = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
}

template <class Record> void print(const Record& record, long blocks, const char* name) {
    std::fprintf(timeline, "%lu\t%lu\t%ld\t%s\n", record.start, record.end, blocks, name);
}

// Later versions of these records only add fields at their ends.
void CUPTIAPI take_buffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t filled) {
    for (CUpti_Activity* record = nullptr; cuptiActivityGetNextRecord(buffer, filled, &record) == CUPTI_SUCCESS;) {
        if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
            print(*reinterpret_cast<CUpti_ActivityMemcpy5*>(record), 0, "copy");
        } else if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
            const auto& kernel = *reinterpret_cast<CUpti_ActivityKernel9*>(record);
            print(kernel, long(kernel.gridX) * kernel.gridY * kernel.gridZ, kernel.name);
        }
    }
    std::fflush(timeline);
    std::free(buffer);
}

}  // namespace

extern "C" int InitializeInjection() {
    const char* path = std::getenv("SCONCE_TIMELINE");
    timeline = path ? std::fopen(path, "a") : nullptr;
    if (!timeline || cuptiActivityRegisterCallbacks(give_buffer, take_buffer) != CUPTI_SUCCESS) return 0;
    for (const auto kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY}) {
        if (cuptiActivityEnable(kind) != CUPTI_SUCCESS) return 0;
    }
    // A server never exits by itself, which is when CUPTI would hand over a buffer that is not full.
    std::thread([] {
        while (cuptiActivityFlushAll(0) == CUPTI_SUCCESS) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }).detach();
    return 1;
}
