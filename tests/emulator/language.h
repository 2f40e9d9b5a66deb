// Lets a host compiler compile CUDA C++. It covers only what our kernels and candle's use.
#pragma once

#include <math.h>

#include <algorithm>
#include <cassert>
#include <limits>
#include <type_traits>

#include "emulator.h"

#define __global__ EMULATED_KERNEL
#define __device__ inline
#define __host__
#define __forceinline__
#define __launch_bounds__(...)
// Blocks run one after another, so they can all use the same static variable.
#define __shared__ static

using emulator::blockDim, emulator::blockIdx, emulator::gridDim, emulator::threadIdx, emulator::finish_copies;

struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

#define BOTH template <class A, class B, class C = std::common_type_t<A, B>> inline C
BOTH min(A a, B b) { return std::min<C>(a, b); }
BOTH max(A a, B b) { return std::max<C>(a, b); }
#undef BOTH

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double normcdf(double x) { return erfc(-x / M_SQRT2) / 2; }
inline float normcdff(float x) { return normcdf(x); }
#define __expf expf

template <class T, class U>
T atomicAdd(T* sum, U term) {
    if constexpr (std::is_integral_v<T>) return __atomic_fetch_add(sum, term, __ATOMIC_RELAXED);
    else return std::exchange(*sum, T(*sum + term));
}

#define EMULATED_TEXT(text) #text
#define EMULATED_PLACE(line) __FILE__ ":" EMULATED_TEXT(line)
#define __syncthreads() emulator::sync_block(EMULATED_PLACE(__LINE__))

// Marks code that runs for a whole warp, and so accesses every lane's registers. The sanitizers must not check it.
#define WHOLE_WARP __attribute__((no_sanitize("thread", "kernel-address")))

template <class T>
T __shfl_sync(unsigned, T value, unsigned source) {
    struct Lane {
        T value, result;
        unsigned source;
    } own = {value, value, source};
    emulator::sync_warp(&own, [](void** all) WHOLE_WARP {
        Lane** lanes = (Lane**)all;
        for (int at = 0; at < 32; at++) {
            if (lanes[at] && lanes[lanes[at]->source]) lanes[at]->result = lanes[lanes[at]->source]->value;
        }
    });
    return own.result;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned bits, int = 32) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned step) {
    return __shfl_sync(mask, value, threadIdx.x % 32 - (threadIdx.x % 32 >= step ? step : 0));
}

// The instructions of ptx.cuh follow. Their fragment layouts are those in the PTX manual.

inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    struct Lane {
        float* c;
        const uint16_t* a;
        uint32_t b[2];
    } own = {c, (const uint16_t*)a, {b0, b1}};
    emulator::sync_warp(&own, [](void** all) WHOLE_WARP {
        Lane** lanes = (Lane**)all;
        float left[16][16];
        float right[8][16];
        for (int lane = 0; lane < 32; lane++) {
            int group = lane >> 2;
            int pair = lane % 4 * 2;
            for (int i = 0; i < 8; i++) {
                int row = group + (i < 2 || (4 <= i && i < 6) ? 0 : 8);
                int column = pair + (i & 1) + (i < 4 ? 0 : 8);
                left[row][column] = __builtin_bit_cast(float, lanes[lane]->a[i] << 16);
            }
            for (int i = 0; i < 4; i++) {
                int term = pair + (i & 1) + (i < 2 ? 0 : 8);
                right[group][term] = __builtin_bit_cast(float, ((uint16_t*)lanes[lane]->b)[i] << 16);
            }
        }
        for (int lane = 0; lane < 32; lane++) {
            for (int i = 0; i < 4; i++) {
                float sum = 0;
                for (int k = 0; k < 16; k++) {
                    sum += left[(lane >> 2) + (i < 2 ? 0 : 8)][k] * right[lane % 4 * 2 + (i & 1)][k];
                }
                lanes[lane]->c[i] += sum;
            }
        }
    });
}

template <bool TRANSPOSED>
void load_matrices(uint32_t (&m)[4], const uint16_t* row) {
    REQUIRE(uintptr_t(row) % 16 == 0);
    emulator::note_read(row, 16);
    struct Lane {
        uint16_t* m;
        const uint16_t* row;
    } own = {(uint16_t*)m, row};
    emulator::sync_warp(&own, [](void** all) WHOLE_WARP {
        Lane** lanes = (Lane**)all;
        for (int lane = 0; lane < 32; lane++) {
            for (int i = 0; i < 8; i++) {
                int matrix = i / 2;
                int row = lane / 4;
                int column = lane % 4 * 2 + i % 2;
                lanes[lane]->m[i] = lanes[8 * matrix + (TRANSPOSED ? column : row)]->row[TRANSPOSED ? row : column];
            }
        }
    });
}

// The target holds NaNs until the copy is waited for, so that a kernel that reads it too early gets a wrong result.
template <int BYTES>
void start_copy(void* to, const void* from, bool is_real) {
    REQUIRE(uintptr_t(to) % BYTES == 0 && uintptr_t(from) % BYTES == 0);
    emulator::require_on_device(from, BYTES);
    emulator::note_write(to, BYTES);
    memset(to, 0xff, BYTES);
    emulator::defer([=] {
        emulator::note_write(to, BYTES);
        is_real ? memcpy(to, from, BYTES) : memset(to, 0, BYTES);
    });
}
