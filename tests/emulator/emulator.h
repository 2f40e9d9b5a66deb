// What the parts of the emulator share. See README.md.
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

[[noreturn]] void fail(const std::string& message);
void trace(const std::string& line);
uint64_t setting(const char* name, uint64_t otherwise);
// Whether the environment variable has this name among its comma-separated ones, and applies to this thread's GPU.
bool is_planted(const char* variable, const std::string& name);
inline bool is_faulty(const std::string& kernel) { return is_planted("EMULATED_FAULT", kernel); }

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
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern bool grid_is_running;

void run_grid(Index grid, Index block, const Work& thread, bool drops_last_block, bool is_ours);
// `place` is the barrier's file and line.
void sync_block(const char* place);
// Each lane gives `own`, and the last to arrive calls `together` on all 32. Lanes that have ended are null.
void sync_warp(void* own, void (*together)(void** lanes));
// Runs when this thread calls `finish_copies`.
void defer(Work copy);
void finish_copies();

// races.cpp

// Whether ThreadSanitizer is loaded. The next three need it.
bool checks_races();
// Tells it which thread of the block runs from now on, or that the scheduler does.
constexpr int SCHEDULER = -1;
void note_switch(int thread);
// All that a thread did before it notes a signal happens before all that another does after it notes waiting for that.
enum Signal { BLOCK_STARTED, BLOCK_ENDED, EVEN_BARRIER, ODD_BARRIER, SIGNALS };
void note_signal(Signal signal);
void note_wait(Signal signal);
// For the accesses that the emulator makes on a thread's behalf.
void note_read(const void* start, size_t bytes);
void note_write(void* start, size_t bytes);

// Copies a launch's parameters, and gives what each thread runs.
using Binder = std::function<Work(void** parameters)>;
struct Kernel {
    std::string name;
    size_t parameters;
    Binder bind;
};
void add_kernel(Kernel kernel);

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

void require_on_device(const void* start, size_t bytes);
// The same work, which traces `name` if it runs before an earlier upload, and so was free to overlap that.
Work noting_overlap(const char* name, Work work);

// streams.cpp

void enqueue(void* stream, Work work);
void drain(void* stream);
bool is_capturing(void* stream);
// Counts an allocation or a free of the graph that is being captured, and has `release` run when that is destroyed.
void count_in_graph(void* stream, int change, Work release);
// Has the graph that is being captured run as soon as it is launched, since other ranks will be waiting for it.
void run_at_launch(void* stream);

// devices.cpp

void require_context();
// Set once a kernel has crashed. As on a GPU, every later call that waits or launches then fails.
extern bool has_crashed;
// Set once a collective that will never finish has been launched.
extern bool will_hang;
// Never returns, and lets other threads into the emulator meanwhile.
[[noreturn]] void hang();

// While one exists, no other thread is within the emulator.
struct Alone {
    Alone();
    ~Alone();
    // Lets them in for a moment.
    void pause();
};

}  // namespace emulator
#pragma GCC visibility pop
