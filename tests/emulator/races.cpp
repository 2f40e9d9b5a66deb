// Presents the threads of a block to ThreadSanitizer as fibers that are ordered only by `__syncthreads`.
//
// As in CUDA's programming guide, shuffles and tensor-core instructions do not order memory. All blocks reuse one copy
// of the shared memory, so they are ordered one after another, and a race between two blocks is not detected.

#include <sanitizer/tsan_interface.h>

#include "emulator.h"

// These symbols are weak, so that the same object file also works without the sanitizer.
#pragma weak __tsan_acquire
#pragma weak __tsan_release
#pragma weak __tsan_create_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_switch_to_fiber
extern "C" __attribute__((weak)) void __tsan_read_range(const void* start, size_t bytes);
extern "C" __attribute__((weak)) void __tsan_write_range(void* start, size_t bytes);

namespace emulator {

namespace {

char signals[SIGNALS];
void* fibers[1024];
void* scheduler;

}  // namespace

bool checks_races() { return __tsan_switch_to_fiber; }

void note_switch(int thread) {
    if (thread != SCHEDULER) {
        scheduler = __tsan_get_current_fiber();
        if (!fibers[thread]) fibers[thread] = __tsan_create_fiber(0);
    }
    __tsan_switch_to_fiber(thread == SCHEDULER ? scheduler : fibers[thread], __tsan_switch_to_fiber_no_sync);
}

void note_signal(Signal signal) { __tsan_release(signals + signal); }
void note_wait(Signal signal) { __tsan_acquire(signals + signal); }

void note_read(const void* start, size_t bytes) {
    if (checks_races()) __tsan_read_range(start, bytes);
}

void note_write(void* start, size_t bytes) {
    if (checks_races()) __tsan_write_range(start, bytes);
}

}  // namespace emulator
