// Reductions and scans over a warp or a block. Every thread must call them, and every thread gets the result. The order
// of operations is fixed, so results are deterministic.
#pragma once

#include "buffer.cuh"

constexpr uint32_t WARP = 32;
constexpr uint32_t ALL_LANES = 0xffffffff;

template <class T, class Combine>
DEVICE T warp_reduce(T value, Combine combine) {
    UNROLL for (uint32_t step = WARP / 2; step > 0; step /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    return value;
}

template <class T, class Combine>
DEVICE T block_reduce(T value, Combine combine) {
    __shared__ T warp_results[WARP];
    value = warp_reduce(value, combine);
    __syncthreads();  // Wait until the previous call's results have been read.
    if (threadIdx.x % WARP == 0) warp_results[threadIdx.x / WARP] = value;
    __syncthreads();
    value = warp_results[0];
    for (uint32_t warp = 1; warp < blockDim.x / WARP; warp++) value = combine(value, warp_results[warp]);
    return value;
}

template <class T>
DEVICE T warp_sum(T value) {
    return warp_reduce(value, [](T a, T b) { return a + b; });
}

DEVICE float warp_max(float value) {
    return warp_reduce(value, [](float a, float b) { return fmaxf(a, b); });
}

template <class T>
DEVICE T block_sum(T value) {
    return block_reduce(value, [](T a, T b) { return a + b; });
}

struct PrefixSum {
    // The sum over the earlier threads, and the sum over all threads.
    uint64_t before;
    uint64_t total;
};

// An exclusive prefix sum over the block.
DEVICE PrefixSum block_scan(uint64_t own) {
    __shared__ uint64_t warp_results[WARP];
    uint64_t running = own;
    UNROLL for (uint32_t step = 1; step < WARP; step *= 2) {
        uint64_t earlier = __shfl_up_sync(ALL_LANES, running, step);
        if (threadIdx.x % WARP >= step) running += earlier;
    }
    __syncthreads();
    if (threadIdx.x % WARP == WARP - 1) warp_results[threadIdx.x / WARP] = running;
    __syncthreads();
    PrefixSum scan = {running - own, 0};
    for (uint32_t warp = 0; warp < blockDim.x / WARP; warp++) {
        if (warp < threadIdx.x / WARP) scan.before += warp_results[warp];
        scan.total += warp_results[warp];
    }
    return scan;
}

// Gives every thread the `value` of the one thread for which `chosen` is true.
template <class T>
DEVICE T broadcast(bool chosen, T value) {
    __shared__ T shared;
    __syncthreads();
    if (chosen) shared = value;
    __syncthreads();
    return shared;
}
