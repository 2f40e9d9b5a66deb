// How kernels read and write tensors: eight elements at a time, as float32, whichever type they are stored in.
//
// `load` and `store` test the type and the alignment at run time, so one compiled kernel serves both precisions and
// every size. The price is that a thread waits for each load before it starts the next. A kernel with too few threads
// to hide that latency uses `load_aligned` instead.
#pragma once

#include <cuda_bf16.h>
#include <stdint.h>

#define KERNEL extern "C" __global__ void
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

// A contiguous tensor of float32 or bfloat16. `data` is null for one that is left out.
struct Buffer {
    void* data;
    uint64_t is_bf16;
};

constexpr uint32_t CHUNK = 8;
#define EACH(i) UNROLL for (uint32_t i = 0; i < CHUNK; i++)

struct Chunk {
    float at[CHUNK];
};

// Two bfloat16 make a word, the first in its low half.
DEVICE float low(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float high(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }
DEVICE uint32_t narrow(float x) { return __bfloat16_as_ushort(__float2bfloat16(x)); }
DEVICE uint32_t pack(float first, float second) { return narrow(first) | narrow(second) << 16; }

DEVICE bool is_whole(const void* address, uint32_t count) { return count >= CHUNK && uintptr_t(address) % 16 == 0; }

// Eight elements, from an address that is a multiple of 16.
DEVICE Chunk load_aligned(const uint16_t* from) {
    uint4 p = *(const uint4*)from;
    return {{low(p.x), high(p.x), low(p.y), high(p.y), low(p.z), high(p.z), low(p.w), high(p.w)}};
}

DEVICE Chunk load_aligned(const float* from) {
    float4 a = ((const float4*)from)[0];
    float4 b = ((const float4*)from)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE void store_aligned(uint16_t* to, const Chunk& chunk) {
    const float* x = chunk.at;
    *(uint4*)to = {pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])};
}

// The elements from `offset` on. Any after the first `count` are zero.
DEVICE Chunk load(Buffer buffer, size_t offset, uint32_t count) {
    Chunk chunk;
    if (buffer.is_bf16) {
        const uint16_t* from = (const uint16_t*)buffer.data + offset;
        if (is_whole(from, count)) return load_aligned(from);
        EACH(i) chunk.at[i] = i < count ? low(from[i]) : 0;
    } else {
        const float* from = (const float*)buffer.data + offset;
        if (is_whole(from, count)) return load_aligned(from);
        EACH(i) chunk.at[i] = i < count ? from[i] : 0;
    }
    return chunk;
}

DEVICE void store(Buffer buffer, size_t offset, uint32_t count, const Chunk& chunk) {
    const float* x = chunk.at;
    if (buffer.is_bf16) {
        uint16_t* to = (uint16_t*)buffer.data + offset;
        if (is_whole(to, count)) {
            store_aligned(to, chunk);
        } else {
            EACH(i) if (i < count) to[i] = narrow(x[i]);
        }
    } else {
        float* to = (float*)buffer.data + offset;
        if (is_whole(to, count)) {
            ((float4*)to)[0] = {x[0], x[1], x[2], x[3]};
            ((float4*)to)[1] = {x[4], x[5], x[6], x[7]};
        } else {
            EACH(i) if (i < count) to[i] = x[i];
        }
    }
}

// One element.
DEVICE float get(Buffer buffer, size_t offset) { return load(buffer, offset, 1).at[0]; }
DEVICE void put(Buffer buffer, size_t offset, float x) { store(buffer, offset, 1, {{x}}); }

// `x` as it would be stored there.
DEVICE float rounded(Buffer like, float x) { return like.is_bf16 ? low(narrow(x)) : x; }

// The fast division gives 0 when the exponential overflows.
DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// Of this thread's elements alone.
DEVICE float own_dot(const Chunk& a, const Chunk& b) {
    float sum = 0;
    EACH(i) sum += a.at[i] * b.at[i];
    return sum;
}

DEVICE void operator+=(Chunk& sum, const Chunk& term) { EACH(i) sum.at[i] += term.at[i]; }

// A chunk of a `[rows, width]` matrix. None crosses the end of a row.
struct Place {
    uint32_t row, column;
    // The elements left in the row.
    uint32_t count;
    size_t offset;
};

DEVICE uint32_t chunks_in(uint32_t width) { return (width + CHUNK - 1) / CHUNK; }

DEVICE Place place_of(uint32_t index, uint32_t width) {
    uint32_t row = index / chunks_in(width), column = index % chunks_in(width) * CHUNK;
    return {row, column, width - column, size_t(row) * width + column};
}

// In a grid with a thread for each chunk. The last few threads' rows are past the end.
DEVICE Place own_place(uint32_t width) { return place_of(blockIdx.x * blockDim.x + threadIdx.x, width); }

// The group that holds `row`, where group `g` starts at `starts[g]`. Groups may be empty.
DEVICE uint32_t group_of(uint32_t row, const uint32_t* starts, uint32_t groups) {
    uint32_t first = 0;
    uint32_t end = groups;
    while (end - first > 1) {
        uint32_t middle = (first + end) / 2;
        if (starts[middle] <= row) first = middle;
        else end = middle;
    }
    return first;
}
