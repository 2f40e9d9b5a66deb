// Emulates the driver's memory: stream-ordered allocation, pinned host memory, and copies.

#include <cuda.h>

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "emulator.h"

using namespace emulator;

namespace {

constexpr size_t GUARD_BYTES = 256;
// Memory that is filled with this byte reads as NaN in both float32 and bfloat16.
constexpr char POISON = char(0xff);

struct Allocation {
    size_t bytes;
    bool belongs_to_graph;
};

// Device allocations, by start address. One stays live until its stream reaches the free.
std::map<const char*, Allocation> live;
// Pinned host memory, by start address.
std::map<const char*, Allocation> pinned;
size_t used;
size_t peak;
// Uploads from pinned memory are numbered in order. This set holds those that have not run yet.
std::set<size_t> pending_uploads;
size_t uploads;

bool is_within(const std::map<const char*, Allocation>& ranges, const void* start, size_t bytes) {
    auto range = ranges.upper_bound((const char*)start);
    if (range == ranges.begin()) return false;
    --range;
    return (const char*)start + bytes <= range->first + range->second.bytes;
}

size_t capacity() { return env_number("EMULATED_BYTES", 8e9); }

void check_guards(char* start, size_t bytes) {
    for (char* guard : {start - GUARD_BYTES, start + bytes}) {
        if (std::count(guard, guard + GUARD_BYTES, POISON) != GUARD_BYTES) fail("something wrote outside its tensor");
    }
}

void trace_copy(const std::string& way, size_t bytes) { trace("copied " + way + ": " + std::to_string(bytes)); }

void release(char* start) {
    live.erase(start);
    free(start - GUARD_BYTES);
}

}  // namespace

void emulator::require_on_device(const void* start, size_t bytes) {
    GlobalLock lock;
    if (bytes && !is_within(live, start, bytes)) fail("this is not the device's memory, or it has been freed");
}

Work emulator::trace_if_overlapping(const char* name, Work work) {
    GlobalLock lock;
    return [=, earlier = uploads] {
        if (!pending_uploads.empty() && *pending_uploads.begin() < earlier) trace(std::string("overlap ") + name);
        work();
    };
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
    GlobalLock lock;
    trace("allocation");
    if (used + bytes > capacity()) return CUDA_ERROR_OUT_OF_MEMORY;
    used += bytes;
    peak = std::max(peak, used);
    char* start = (char*)aligned_alloc(GUARD_BYTES, (bytes / GUARD_BYTES + 3) * GUARD_BYTES) + GUARD_BYTES;
    live[start] = {bytes, is_capturing(stream)};
    if (is_capturing(stream)) count_in_graph(stream, 1, [=] { release(start); });
    enqueue(stream, [=] { memset(start - GUARD_BYTES, POISON, bytes + 2 * GUARD_BYTES); });
    *address = CUdeviceptr(start);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    GlobalLock lock;
    char* start = (char*)address;
    REQUIRE(live.count(start));
    Allocation block = live[start];
    if (block.belongs_to_graph != is_capturing(stream)) fail("a graph must free what it allocates, and nothing else");
    if (block.belongs_to_graph) count_in_graph(stream, -1, [] {});
    used -= block.bytes;
    enqueue(stream, [=] {
        check_guards(start, block.bytes);
        memset(start, POISON, block.bytes);
        if (!block.belongs_to_graph) release(start);
    });
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
    GlobalLock lock;
    *bytes = capacity();
    return CUDA_SUCCESS;
}

// The pool never releases memory, so the peak counts as used.
CUresult cuMemGetInfo(size_t* available, size_t* total) {
    GlobalLock lock;
    *total = capacity();
    *available = *total - peak;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice) {
    GlobalLock lock;
    *pool = (CUmemoryPool)1;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void*) {
    GlobalLock lock;
    if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH) peak = used;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void* bytes) {
    GlobalLock lock;
    *(uint64_t*)bytes = attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT ? used : peak;
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* start, size_t bytes, unsigned) {
    GlobalLock lock;
    REQUIRE(uintptr_t(start) % 4096 == 0 && bytes % 4096 == 0 && !is_within(pinned, start, 1));
    pinned[(char*)start] = {bytes, false};
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* start) {
    GlobalLock lock;
    REQUIRE(pinned.erase((char*)start));
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned) {
    GlobalLock lock;
    require_context();
    *start = malloc(bytes);
    memset(*start, POISON, bytes);
    pinned[(char*)*start] = {bytes, false};
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* start) {
    GlobalLock lock;
    memset(start, POISON, pinned.at((char*)start).bytes);
    pinned.erase((char*)start);
    free(start);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    GlobalLock lock;
    enqueue(stream, [=] {
        require_on_device((void*)to, bytes);
        memset((void*)to, value, bytes);
    });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    GlobalLock lock;
    trace_copy("within the device", bytes);
    enqueue(stream, [=] {
        for (CUdeviceptr side : {to, from}) require_on_device((void*)side, bytes);
        memcpy((void*)to, (void*)from, bytes);
    });
    return CUDA_SUCCESS;
}

// Pinned memory is read when the stream reaches the copy. Pageable memory is staged immediately.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    GlobalLock lock;
    if (is_capturing(stream)) fail("a graph would upload from memory that does not last");
    bool is_pinned = is_within(pinned, from, bytes);
    trace(is_pinned ? "upload pinned" : "upload");
    trace_copy("to the device", bytes);
    // With this fault injected, the largest upload of `rlhf doctor`, and no other, is read as late as a pinned one.
    bool is_late = bytes == 16 << 20 && is_faulty("pageable_uploads");
    size_t number = is_pinned ? *pending_uploads.insert(uploads++).first : SIZE_MAX;
    enqueue(stream, [=, staged = std::vector<char>((const char*)from, (const char*)from + (is_pinned ? 0 : bytes))] {
        require_on_device((void*)to, bytes);
        REQUIRE(!is_pinned || is_within(pinned, from, bytes));
        pending_uploads.erase(number);
        memcpy((void*)to, is_pinned || is_late ? from : staged.data(), bytes);
    });
    return CUDA_SUCCESS;
}

// A copy to pageable memory blocks until it is done. Only a copy to pinned memory is asynchronous.
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    GlobalLock lock;
    bool is_pinned = is_within(pinned, to, bytes);
    trace(is_pinned ? "download pinned" : "download");
    trace_copy("to the host", bytes);
    enqueue(stream, trace_if_overlapping("download", [=] {
        require_on_device((void*)from, bytes);
        REQUIRE(!is_pinned || is_within(pinned, to, bytes));
        memcpy(to, (void*)from, bytes);
    }));
    if (!is_pinned) drain(stream);
    return has_crashed ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

// Fails if `address` is in a guard. The compiler calls this before each load and store in our kernels' file, including
// its static initialisers, which run before `live` exists. For speed, it searches only if the byte is poison.
static void check_access(const char* address) {
    if (!grid_is_running || *address != POISON) return;
    auto after = live.upper_bound(address + GUARD_BYTES);
    if (after == live.begin()) return;
    --after;
    const char* start = after->first;
    const char* end = start + after->second.bytes;
    if (address < start || (end <= address && address < end + GUARD_BYTES)) fail("a kernel went outside its tensor");
}

#define CHECKED(size) \
    extern "C" void __asan_load##size##_noabort(const char* address) { check_access(address); } \
    extern "C" void __asan_store##size##_noabort(const char* address) { check_access(address); }
CHECKED(1) CHECKED(2) CHECKED(4) CHECKED(8) CHECKED(16) CHECKED(N)

// The sanitizer's other hooks must exist, but have nothing to do here.
extern "C" void __asan_handle_no_return() {}
extern "C" void __asan_before_dynamic_init(const char*) {}
extern "C" void __asan_after_dynamic_init() {}
