// Hyper-connections, in which each token has several residual streams. A tensor of streams is
// `[rows × streams, width]`. `Kernels` in src/lib.rs gives each kernel's formula.
#pragma once

#include "reduce.cuh"

KERNEL gated_mean(Buffer out, Buffer gates, Buffer input, uint32_t rows, uint32_t streams, uint32_t width) {
    ChunkIndex p = thread_chunk(width);
    if (p.row >= rows) return;
    Chunk sum = {};
    for (uint32_t stream = 0; stream < streams; stream++) {
        size_t offset = (size_t(p.row) * streams + stream) * width + p.column;
        Chunk gate = load(gates, offset, p.count);
        Chunk x = load(input, offset, p.count);
        EACH(i) sum.at[i] += sigmoid(gate.at[i]) * x.at[i];
    }
    EACH(i) sum.at[i] /= streams;
    store(out, p.offset, p.count, sum);
}

// The `weight_count` weights repeat, so one row of them can serve all rows.
KERNEL broadcast_streams(Buffer out, Buffer input, Buffer residual, const float* weights, uint32_t weight_count,
                         uint32_t rows, uint32_t streams, uint32_t width) {
    ChunkIndex p = thread_chunk(width);
    if (p.row >= rows * streams) return;
    float weight = weights[p.row % weight_count];
    Chunk x = load(input, size_t(p.row / streams) * width + p.column, p.count);
    EACH(i) x.at[i] *= weight;
    if (residual.data) x += load(residual, p.offset, p.count);
    store(out, p.offset, p.count, x);
}

// Each stream of each row gets one warp.
KERNEL dot_streams(float* out, Buffer x, Buffer y, uint32_t rows, uint32_t streams, uint32_t width) {
    uint32_t stream = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (stream >= rows * streams) return;
    float sum = 0;
    for (uint32_t column = threadIdx.x % WARP * CHUNK; column < width; column += WARP * CHUNK) {
        Chunk left = load(x, size_t(stream) * width + column, width - column);
        Chunk right = load(y, size_t(stream / streams) * width + column, width - column);
        sum += local_dot(left, right);
    }
    sum = warp_sum(sum);
    if (threadIdx.x % WARP == 0) out[stream] = sum;
}
