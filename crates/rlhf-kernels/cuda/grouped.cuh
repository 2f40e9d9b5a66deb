// Decoding's grouped products, whose groups only the GPU knows. Each group has few rows, so these stream the weights
// past them, and skip those of a group that has none. The grid is [tiles of columns, groups].
#pragma once

#include "ptx.cuh"
#include "reduce.cuh"

struct Stack {
    // Each group's matrix is [terms, columns].
    Buffer b;
    uint64_t group_stride, term_stride, column_stride, terms, columns;
};

struct Grouping {
    // Null if each group has `each` rows.
    const uint32_t* starts;
    uint64_t each;
    // [groups, columns], or null.
    const float* bias;

    DEVICE uint32_t start(uint32_t group) const { return starts ? starts[group] : group * each; }

    // It rounds wherever the separate kernels of a pass would.
    DEVICE void finish(Buffer c, uint32_t row, uint32_t column, uint32_t columns, float sum) const {
        if (bias) sum = rounded(c, sum) + bias[size_t(blockIdx.y) * columns + column];
        put(c, size_t(row) * columns + column, sum);
    }
};

// Of rows, in a warp's registers at once.
constexpr uint32_t GROUP_TILES = 4;

// In bfloat16, where a column's terms lie together and are a multiple of 32. A warp takes 16 columns, as the left
// operand. Each lane loads eight terms at once: their order is free, as long as both operands have the same.
KERNEL matmul_groups_fast(Buffer c, Buffer rows, Stack stack, Grouping groups) {
    uint32_t lane = threadIdx.x % WARP, end = groups.start(blockIdx.y + 1), columns = stack.columns;
    uint32_t column = (blockIdx.x * blockDim.x + threadIdx.x) / WARP * 16 + lane / 4;
    if (column - lane / 4 >= columns) return;
    const uint16_t* a = (const uint16_t*)rows.data;
    const uint16_t* b = (const uint16_t*)stack.b.data + blockIdx.y * stack.group_stride;
    const uint16_t* upper = b + min(column, columns - 1) * stack.terms;
    const uint16_t* lower = b + min(column + 8, columns - 1) * stack.terms;
    for (uint32_t first = groups.start(blockIdx.y); first < end; first += 8 * GROUP_TILES) {
        float sums[GROUP_TILES][4] = {};
        for (uint32_t term = lane % 4 * CHUNK; term < stack.terms; term += 4 * CHUNK) {
            uint4 top = *(const uint4*)(upper + term), bottom = *(const uint4*)(lower + term);
            UNROLL for (uint32_t tile = 0; tile < GROUP_TILES; tile++) {
                if (first + 8 * tile >= end) break;
                uint4 x = *(const uint4*)(a + min(first + 8 * tile + lane / 4, end - 1) * stack.terms + term);
                mma(sums[tile], {top.x, bottom.x, top.y, bottom.y}, x.x, x.y);
                mma(sums[tile], {top.z, bottom.z, top.w, bottom.w}, x.z, x.w);
            }
        }
        UNROLL for (uint32_t at = 0; at < 4 * GROUP_TILES; at++) {
            uint32_t row = first + at / 4 * 8 + lane % 4 * 2 + at % 2, own = column + at / 2 % 2 * 8;
            if (row < end && own < columns) groups.finish(c, row, own, columns, sums[at / 4][at % 4]);
        }
    }
}

// For any layout and precision. A thread takes one column, for a chunk of rows at a time.
KERNEL matmul_groups_any(Buffer c, Buffer a, Stack stack, Grouping groups) {
    uint32_t column = blockIdx.x * blockDim.x + threadIdx.x, end = groups.start(blockIdx.y + 1);
    if (column >= stack.columns) return;
    size_t start = blockIdx.y * stack.group_stride + column * stack.column_stride;
    for (uint32_t first = groups.start(blockIdx.y); first < end; first += CHUNK) {
        Chunk sums = {};
        for (uint32_t term = 0; term < stack.terms; term++) {
            float weight = get(stack.b, start + term * stack.term_stride);
            EACH(i) if (first + i < end) sums.at[i] += weight * get(a, (first + i) * stack.terms + term);
        }
        EACH(i) if (first + i < end) groups.finish(c, first + i, column, stack.columns, sums.at[i]);
    }
}
