// Declarations that the emulator's files share. README.md describes the emulator.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <tuple>
#include <utility>

#pragma GCC visibility push(default)
namespace emulator {

using Work = std::function<void()>;

// Prints the message and aborts the process.
[[noreturn]] void fail(const std::string& message);
// Appends a line to the file that EMULATED_TRACE names.
void trace(const std::string& line);
// Returns the number in an environment variable, or `otherwise` if it is not set.
uint64_t env_number(const char* name, uint64_t otherwise);
// Whether the environment variable lists `name` among its comma-separated values, and applies to this thread's GPU.
bool is_injected(const char* variable, const std::string& name);
inline bool is_faulty(const std::string& kernel) { return is_injected("EMULATED_FAULT", kernel); }

#define REQUIRE(condition) ((condition) ? void() : emulator::fail(__FILE__ ": expected " #condition))

inline float widen(uint16_t bits) {
    float value;
    uint32_t wide = uint32_t(bits) << 16;
    memcpy(&value, &wide, 4);
    return value;
}

inline uint16_t round_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// threads.cpp

struct Index {
    unsigned x, y, z;
};
extern Index threadIdx;
extern Index blockIdx;
extern Index blockDim;
extern Index gridDim;
extern bool grid_is_running;

// Runs `thread` once for each thread of the grid. `is_ours` is false for candle's kernels, which are not checked for
// races.
void run_grid(Index grid, Index block, const Work& thread, bool drops_last_block, bool is_ours);
// Implements `__syncthreads`. `place` is the barrier's file and line.
void sync_block(const char* place);
// Implements a warp-wide instruction. Each lane passes its own data, and `together` is then called once with that of
// all 32 lanes. A lane that has exited is null.
void sync_warp(void* own, void (*together)(void** lanes));
// Queues an asynchronous copy, which runs when this thread calls `finish_copies`.
void defer(Work copy);
void finish_copies();

// races.cpp

// Whether ThreadSanitizer is loaded. `note_switch`, `note_signal` and `note_wait` may be called only if it is.
bool checks_races();
// `note_switch` tells ThreadSanitizer which thread of the block runs next, or that the scheduler does.
constexpr int SCHEDULER = -1;
void note_switch(int thread);
// A signal is a happens-before edge. Whatever a thread does before `note_signal` happens before whatever another does
// after `note_wait` on the same signal.
enum Signal { BLOCK_STARTED, BLOCK_ENDED, EVEN_BARRIER, ODD_BARRIER, SIGNALS };
void note_signal(Signal signal);
void note_wait(Signal signal);
// These report the memory accesses that the emulator makes on a thread's behalf.
void note_read(const void* start, size_t bytes);
void note_write(void* start, size_t bytes);

// Copies a launch's arguments, and returns the function that each thread runs.
using Binder = std::function<Work(void** parameters)>;
struct Kernel {
    std::string name;
    size_t parameters;
    Binder bind;
};
void add_kernel(Kernel kernel);

// Registers a kernel when it is constructed. The Makefile generates a static instance for each kernel.
struct Registered {
    template <class... Parameters>
    Registered(const char* name, void (*kernel)(Parameters...)) {
        add_kernel({name, sizeof...(Parameters),
                    [kernel](void** given) { return bind(kernel, given, std::index_sequence_for<Parameters...>()); }});
    }

    template <class... Parameters, size_t... AT>
    static Work bind(void (*kernel)(Parameters...), void** given, std::index_sequence<AT...>) {
        return [kernel, copies = std::tuple(*(Parameters*)given[AT]...)] { std::apply(kernel, copies); };
    }
};

// memory.cpp

// Fails unless the range lies within one live device allocation.
void require_on_device(const void* start, size_t bytes);
// Wraps `work` so that it traces `name` if it runs before an earlier upload has. That shows that it could overlap the
// upload on a real GPU.
Work trace_if_overlapping(const char* name, Work work);

// streams.cpp

// Adds work to a stream, or to the graph that the stream is capturing.
void enqueue(void* stream, Work work);
// Runs all the work that is queued on a stream.
void drain(void* stream);
bool is_capturing(void* stream);
// Counts an allocation (+1) or a free (-1) in the graph that is being captured. `release` runs when that graph is
// destroyed.
void count_in_graph(void* stream, int change, Work release);
// Makes the graph that is being captured run as soon as it is launched, because other ranks will be waiting for it.
void run_at_launch(void* stream);

// devices.cpp

void require_context();
// Set once a kernel has crashed. As on a real GPU, every later call that waits or launches then fails.
extern bool has_crashed;
// Set once a collective that will never finish has been launched.
extern bool will_hang;
// Never returns, but keeps letting other threads into the emulator.
[[noreturn]] void hang();

// The emulator's global lock, which is recursive. While a thread holds it, no other thread runs emulator code.
struct GlobalLock {
    GlobalLock();
    ~GlobalLock();
    // Releases the lock for a moment.
    void pause();
};

}  // namespace emulator
#pragma GCC visibility pop
