// Emulates the driver's devices, contexts, modules and kernel launches, and reads the emulator's environment variables.

#include <cuda.h>
#include <curand.h>

#include <cstdio>
#include <map>
#include <mutex>
#include <thread>

#include "emulator.h"

using namespace emulator;

namespace {

thread_local CUcontext context;
std::mutex global_mutex;
thread_local int lock_depth;

std::map<std::string, Kernel>& kernels() {
    static std::map<std::string, Kernel> all;
    return all;
}

}  // namespace

namespace emulator {

void fail(const std::string& message) {
    fprintf(stderr, "emulator: %s\n", message.c_str());
    abort();
}

void trace(const std::string& line) {
    static FILE* file = getenv("EMULATED_TRACE") ? fopen(getenv("EMULATED_TRACE"), "a") : nullptr;
    if (!file) return;
    fprintf(file, "%s\n", line.c_str());
    // Ranks share the file, so each line is flushed by itself.
    fflush(file);
}

uint64_t env_number(const char* name, uint64_t otherwise) { return getenv(name) ? atof(getenv(name)) : otherwise; }

bool is_injected(const char* variable, const std::string& name) {
    const char* names = getenv(variable);
    const char* only_gpu = getenv("EMULATED_FAULTY_GPU");
    if (!names || (only_gpu && uintptr_t(context) != uintptr_t(atoi(only_gpu) + 1))) return false;
    return ("," + std::string(names) + ",").find("," + name + ",") != std::string::npos;
}

bool has_crashed;
bool will_hang;

void hang() {
    GlobalLock lock;
    for (;;) lock.pause();
}

void add_kernel(Kernel kernel) { kernels()[kernel.name] = kernel; }

void require_context() { REQUIRE(context); }

GlobalLock::GlobalLock() {
    if (lock_depth++ == 0) global_mutex.lock();
}

GlobalLock::~GlobalLock() {
    if (--lock_depth == 0) global_mutex.unlock();
}

void GlobalLock::pause() {
    global_mutex.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    global_mutex.lock();
}

}  // namespace emulator

// Stores a call's result in its output parameter, and reports success.
template <class T, class U>
static CUresult set_output(T* to, U value) {
    *to = (T)value;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) { return env_number("EMULATED_GPUS", 1) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int* version) { return set_output(version, env_number("EMULATED_DRIVER", 13000)); }
CUresult cuDeviceGetCount(int* count) { return set_output(count, env_number("EMULATED_GPUS", 1)); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return ordinal < int(env_number("EMULATED_GPUS", 1)) ? set_output(device, ordinal) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
    snprintf(name, length, "Emulated H100");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* id, CUdevice device) { return set_output(id, CUuuid{{char(device)}}); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return set_output(value, 9);
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return set_output(value, 0);
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return set_output(value, 1);
        case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return set_output(value, 2619000);
        case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return set_output(value, 5120);
        default: fail("the device attribute " + std::to_string(attribute) + " is not emulated");
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* primary, CUdevice device) {
    return set_output(primary, uintptr_t(device + 1));
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
    *lowest = 0;
    return set_output(highest, -5);
}

CUresult cuCtxGetCurrent(CUcontext* current) { return set_output(current, context); }
CUresult cuCtxSetCurrent(CUcontext current) { return set_output(&context, current); }

CUresult cuGetErrorName(CUresult error, const char** name) {
    if (error == CUDA_ERROR_ILLEGAL_ADDRESS) return set_output(name, "CUDA_ERROR_ILLEGAL_ADDRESS");
    return set_output(name, error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR");
}

CUresult cuGetErrorString(CUresult, const char** text) { return set_output(text, "from the emulator"); }

// A module's handle only says whose it is: 2 for ours, whose image is a fatbin, and 1 for candle's, which are PTX.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    REQUIRE(*(const char*)image != 0);
    bool is_ours = *(const uint32_t*)image == 0xba55ed50;
    if (is_ours) trace("module of " + std::to_string(((const uint64_t*)image)[1]) + " bytes");
    return set_output(module, uintptr_t(is_ours ? 2 : 1));
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

struct CUfunc_st {
    const Kernel& kernel;
    bool is_ours;
    bool is_loaded = false;
};

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    GlobalLock lock;
    static std::map<std::string, CUfunc_st> functions;
    if (!kernels().count(name)) return CUDA_ERROR_NOT_FOUND;
    return set_output(function, &functions.insert({name, {kernels()[name], uintptr_t(module) == 2}}).first->second);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters,
                        void**) {
    GlobalLock lock;
    if (has_crashed) return CUDA_ERROR_ILLEGAL_ADDRESS;
    const Kernel& kernel = function->kernel;
    REQUIRE(shared_bytes == 0);
    bool is_first_launch = !std::exchange(function->is_loaded, true);
    if (is_first_launch && is_capturing(stream)) fail(kernel.name + " is loaded within a capture");
    // rlhf ends its list of arguments with a null pointer, so their number can be checked.
    for (size_t at = 0; function->is_ours && at <= kernel.parameters; at++) {
        if (!parameters[at] != (at == kernel.parameters)) fail(kernel.name + " has the wrong count of arguments");
    }
    trace((function->is_ours ? "kernel " : "candle ") + kernel.name);
    bool crashes = is_injected("EMULATED_CRASH", kernel.name);
    bool hangs = is_injected("EMULATED_HANG", kernel.name);
    enqueue(stream, [=, thread = kernel.bind(parameters), is_faulty = is_faulty(kernel.name)] {
        if (hangs) hang();
        has_crashed |= crashes;
        if (has_crashed) return;
        run_grid({grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, thread, is_faulty, function->is_ours);
    });
    return CUDA_SUCCESS;
}

// candle creates a random number generator, which rlhf never uses.
curandStatus_t curandCreateGenerator(curandGenerator_t* generator, curandRngType_t) {
    *generator = (curandGenerator_t)1;
    return CURAND_STATUS_SUCCESS;
}

curandStatus_t curandSetStream(curandGenerator_t, cudaStream_t) { return CURAND_STATUS_SUCCESS; }
curandStatus_t curandSetPseudoRandomGeneratorSeed(curandGenerator_t, unsigned long long) {
    return CURAND_STATUS_SUCCESS;
}
curandStatus_t curandDestroyGenerator(curandGenerator_t) { return CURAND_STATUS_SUCCESS; }
