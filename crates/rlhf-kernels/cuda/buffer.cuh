// Loads and stores of tensors. A thread moves one *chunk* of eight elements at a time, and computes on it in float32
// whatever type the tensor has.
//
// `load` and `store` test the type and the alignment at run time, so one compiled kernel serves both precisions and
// every size. The cost is that a thread waits for each load before it starts the next. A kernel with too few threads to
// hide that latency uses `load_aligned` instead.
#pragma once

#include <cuda_bf16.h>
#include <stdint.h>

#define KERNEL extern "C" __global__ void
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

// A contiguous tensor of float32 or bfloat16. `data` is null if an optional tensor is absent.
struct Buffer {
    void* data;
    uint64_t is_bf16;
};

constexpr uint32_t CHUNK = 8;
// Repeats a statement for each element of a chunk.
#define EACH(i) UNROLL for (uint32_t i = 0; i < CHUNK; i++)

struct Chunk {
    float at[CHUNK];
};

// A 32-bit word holds two bfloat16 values, with the first in its low half.
DEVICE float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }
DEVICE uint32_t to_bf16_bits(float x) { return __bfloat16_as_ushort(__float2bfloat16(x)); }
DEVICE uint32_t pack_bf16(float first, float second) { return to_bf16_bits(first) | to_bf16_bits(second) << 16; }

// Whether a whole chunk can be moved with 16-byte instructions.
DEVICE bool can_vectorize(const void* address, uint32_t count) {
    return count >= CHUNK && uintptr_t(address) % 16 == 0;
}

// Loads a whole chunk. The address must be a multiple of 16.
DEVICE Chunk load_aligned(const uint16_t* from) {
    uint4 p = *(const uint4*)from;
    return {{low_bf16(p.x), high_bf16(p.x), low_bf16(p.y), high_bf16(p.y),
             low_bf16(p.z), high_bf16(p.z), low_bf16(p.w), high_bf16(p.w)}};
}

DEVICE Chunk load_aligned(const float* from) {
    float4 a = ((const float4*)from)[0];
    float4 b = ((const float4*)from)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

// Rounds a chunk to bfloat16.
DEVICE uint4 pack_chunk(const Chunk& chunk) {
    const float* x = chunk.at;
    return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
}

DEVICE void store_aligned(uint16_t* to, const Chunk& chunk) { *(uint4*)to = pack_chunk(chunk); }

// Loads the chunk at `offset`. Only the first `count` elements are read, and the rest are zero.
DEVICE Chunk load(Buffer buffer, size_t offset, uint32_t count) {
    Chunk chunk;
    if (buffer.is_bf16) {
        const uint16_t* from = (const uint16_t*)buffer.data + offset;
        if (can_vectorize(from, count)) return load_aligned(from);
        EACH(i) chunk.at[i] = i < count ? low_bf16(from[i]) : 0;
    } else {
        const float* from = (const float*)buffer.data + offset;
        if (can_vectorize(from, count)) return load_aligned(from);
        EACH(i) chunk.at[i] = i < count ? from[i] : 0;
    }
    return chunk;
}

// Stores the first `count` elements of a chunk at `offset`.
DEVICE void store(Buffer buffer, size_t offset, uint32_t count, const Chunk& chunk) {
    const float* x = chunk.at;
    if (buffer.is_bf16) {
        uint16_t* to = (uint16_t*)buffer.data + offset;
        if (can_vectorize(to, count)) {
            store_aligned(to, chunk);
        } else {
            EACH(i) if (i < count) to[i] = to_bf16_bits(x[i]);
        }
    } else {
        float* to = (float*)buffer.data + offset;
        if (can_vectorize(to, count)) {
            ((float4*)to)[0] = {x[0], x[1], x[2], x[3]};
            ((float4*)to)[1] = {x[4], x[5], x[6], x[7]};
        } else {
            EACH(i) if (i < count) to[i] = x[i];
        }
    }
}

// These load and store a single element.
DEVICE float load_scalar(Buffer buffer, size_t offset) { return load(buffer, offset, 1).at[0]; }
DEVICE void store_scalar(Buffer buffer, size_t offset, float x) { store(buffer, offset, 1, {{x}}); }

// Rounds `x` to the precision of `like`.
DEVICE float rounded(Buffer like, float x) { return like.is_bf16 ? low_bf16(to_bf16_bits(x)) : x; }

// The fast division correctly gives 0 when the exponential overflows.
DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// The dot product of this thread's elements, with no reduction across threads.
DEVICE float local_dot(const Chunk& a, const Chunk& b) {
    float sum = 0;
    EACH(i) sum += a.at[i] * b.at[i];
    return sum;
}

DEVICE void operator+=(Chunk& sum, const Chunk& term) { EACH(i) sum.at[i] += term.at[i]; }

// The position of a chunk in a `[rows, width]` matrix. A chunk never crosses the end of a row.
struct ChunkIndex {
    uint32_t row;
    uint32_t column;
    // The number of elements from `column` to the end of the row.
    uint32_t count;
    size_t offset;
};

DEVICE uint32_t chunks_in(uint32_t width) { return (width + CHUNK - 1) / CHUNK; }

DEVICE ChunkIndex chunk_index(uint32_t index, uint32_t width) {
    uint32_t row = index / chunks_in(width);
    uint32_t column = index % chunks_in(width) * CHUNK;
    return {row, column, width - column, size_t(row) * width + column};
}

// This thread's chunk, in a grid with one thread for each chunk. The last few threads get rows past the end.
DEVICE ChunkIndex thread_chunk(uint32_t width) { return chunk_index(blockIdx.x * blockDim.x + threadIdx.x, width); }

// Finds the group that contains `row`, where group `g` starts at `starts[g]`. Groups may be empty.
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
