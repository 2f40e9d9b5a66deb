// Runs a grid on the host: one block after another, with a fiber for each thread.

#include <ucontext.h>

#include <vector>

#include "emulator.h"

namespace emulator {

Index threadIdx;
Index blockIdx;
Index blockDim;
Index gridDim;
bool grid_is_running;

namespace {

constexpr unsigned WARP = 32;
constexpr unsigned MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 128 << 10;

enum State { READY, AT_WARP, AT_BLOCK, ENDED };

struct Fiber {
    // The buffer of `__builtin_setjmp`. Unlike `swapcontext`, it makes no system call and saves very few registers.
    void* resume[5];
    bool exists;
    State state;
    Index index;
    unsigned barriers;
    std::vector<Work> copies;
};

Fiber fibers[MAX_THREADS];
Fiber* current;
void* scheduler[5];
const Work* body;
void* lanes[WARP];
void (*warp_work)(void**);
// Whether ThreadSanitizer checks this grid.
bool is_watched;

// The compiler requires `__builtin_longjmp` to be in a different function from `__builtin_setjmp`.
__attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void pause(State state) {
    current->state = state;
    if (!__builtin_setjmp(current->resume)) jump(scheduler);
}

void run_threads() {
    for (;; pause(ENDED)) {
        if (is_watched) note_wait(BLOCK_STARTED);
        (*body)();
        if (is_watched) note_signal(BLOCK_ENDED);
    }
}

__attribute__((noinline)) void resume(Fiber& fiber) {
    current = &fiber;
    threadIdx = fiber.index;
    if (__builtin_setjmp(scheduler)) return;
    if (std::exchange(current->exists, true)) jump(current->resume);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {new char[STACK_BYTES], 0, STACK_BYTES};
    makecontext(&context, run_threads, 0);
    setcontext(&context);
}

// Runs a warp until each of its threads has exited or reached a block barrier. Returns whether any is at a barrier.
bool run_warp(Fiber* warp, unsigned count, bool reversed) {
    for (;;) {
        unsigned in_state[4] = {};
        memset(lanes, 0, sizeof lanes);
        for (unsigned turn = 0; turn < count; turn++) {
            Fiber& fiber = warp[reversed ? count - 1 - turn : turn];
            if (fiber.state != ENDED) {
                if (is_watched) note_switch(&fiber - fibers);
                resume(fiber);
                if (is_watched) note_switch(SCHEDULER);
            }
            in_state[fiber.state]++;
        }
        if (!in_state[AT_WARP]) return in_state[AT_BLOCK];
        if (in_state[AT_BLOCK]) fail("some lanes wait for their warp, and others for the block");
        warp_work(lanes);
    }
}

}  // namespace

void run_grid(Index grid, Index block, const Work& thread, bool drops_last_block, bool is_ours) {
    static bool reversed;
    unsigned threads = block.x * block.y * block.z;
    unsigned warps = (threads + WARP - 1) / WARP;
    REQUIRE(0 < threads && threads <= MAX_THREADS && grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536);
    gridDim = grid;
    blockDim = block;
    body = &thread;
    grid_is_running = true;
    is_watched = is_ours && checks_races();
    for (size_t at = 0; at < size_t(grid.x) * grid.y * grid.z - drops_last_block; at++) {
        blockIdx = {unsigned(at % grid.x), unsigned(at / grid.x % grid.y), unsigned(at / grid.x / grid.y)};
        for (unsigned id = 0; id < threads; id++) {
            fibers[id].state = READY;
            fibers[id].barriers = 0;
            fibers[id].index = {id % block.x, id / block.x % block.y, id / block.x / block.y};
        }
        // Alternating the order of warps and lanes exposes a missing barrier, whichever order it would need.
        reversed = !reversed;
        if (is_watched) note_signal(BLOCK_STARTED);
        for (bool waits = true; std::exchange(waits, false);) {
            for (unsigned turn = 0; turn < warps; turn++) {
                unsigned first = (reversed ? warps - 1 - turn : turn) * WARP;
                waits |= run_warp(fibers + first, std::min(WARP, threads - first), reversed);
            }
        }
        if (is_watched) note_wait(BLOCK_ENDED);
    }
    grid_is_running = false;
}

void sync_block(const char* place) {
    static const char* removed = getenv("EMULATED_REMOVED_BARRIER");
    if (removed && strcmp(basename(place), removed) == 0) return;
    // A thread may reach the next barrier before another has left this one, so consecutive barriers use different
    // signals.
    Signal signal = current->barriers++ % 2 ? ODD_BARRIER : EVEN_BARRIER;
    if (is_watched) note_signal(signal);
    pause(AT_BLOCK);
    if (is_watched) note_wait(signal);
}

void sync_warp(void* own, void (*together)(void**)) {
    lanes[(current - fibers) % WARP] = own;
    warp_work = together;
    pause(AT_WARP);
}

void defer(Work copy) { current->copies.push_back(std::move(copy)); }

void finish_copies() {
    for (Work& copy : current->copies) copy();
    current->copies.clear();
}

}  // namespace emulator
