// Grouped GEMMs and biases, in which each group of rows has its own matrix. The grid is `[tiles, groups]`.
//
// In decoding, only the GPU knows the groups' sizes, and each group has few rows. So those kernels stream the weights
// past the rows, and skip the weights of an empty group. In training, cuBLAS's grouped GEMM is used wherever it can be.
#pragma once

#include "attention_tiles.cuh"

struct Stack {
    // Each group's matrix is [terms, columns].
    Buffer b;
    uint64_t group_stride;
    uint64_t term_stride;
    uint64_t column_stride;
    uint64_t terms;
    uint64_t columns;
};

struct Grouping {
    // This is null if every group has `each` rows.
    const uint32_t* starts;
    uint64_t each;
    // [groups, columns], or null.
    const float* bias;
    // Whether the product is added to `c`.
    uint64_t accumulates;

    DEVICE uint32_t start(uint32_t group) const { return starts ? starts[group] : group * each; }

    // Adds the bias and stores one result. It rounds at the same points as the separate kernels that a packed batch
    // uses.
    DEVICE void finish(Buffer c, uint32_t row, uint32_t column, uint32_t columns, float sum) const {
        if (bias) sum = rounded(c, sum) + bias[size_t(blockIdx.y) * columns + column];
        size_t offset = size_t(row) * columns + column;
        store_scalar(c, offset, accumulates ? load_scalar(c, offset) + sum : sum);
    }
};

// The most tiles of 8 rows that a warp keeps in registers.
constexpr uint32_t GROUP_TILES = 4;

// Multiplies the warp's 16 columns of weights, as the left operand, by `TILES` tiles of 8 rows of `a`. `upper` and
// `lower` are this lane's two columns. Each lane loads eight consecutive terms. That permutes the terms, which is
// harmless because both operands are permuted alike.
template <uint32_t TILES, typename Column>
DEVICE void multiply_rows(float (&sums)[GROUP_TILES][4], Column upper, Column lower, const uint16_t* a, uint32_t rows,
                          uint32_t terms) {
    uint32_t lane = threadIdx.x % WARP;
    for (uint32_t step = 0; step < terms / (4 * CHUNK); step++) {
        uint32_t term = (4 * step + lane % 4) * CHUNK;
        uint4 top = upper.load_chunk(term);
        uint4 bottom = lower.load_chunk(term);
        UNROLL for (uint32_t tile = 0; tile < TILES; tile++) {
            uint4 x = *(const uint4*)(a + size_t(min(8 * tile + lane / 4, rows - 1)) * terms + term);
            mma(sums[tile], {top.x, bottom.x, top.y, bottom.y}, x.x, x.y);
            mma(sums[tile], {top.z, bottom.z, top.w, bottom.w}, x.z, x.w);
        }
    }
}

// Multiplies this block's group on tensor cores. `weights(column)` returns an object with a `load_chunk`.
template <typename Weights>
DEVICE void multiply_group_fast(Buffer c, Buffer rows, Weights weights, uint32_t terms, uint32_t columns,
                                const Grouping& groups) {
    uint32_t lane = threadIdx.x % WARP;
    uint32_t end = groups.start(blockIdx.y + 1);
    uint32_t column = (blockIdx.x * blockDim.x + threadIdx.x) / WARP * 16 + lane / 4;
    if (column - lane / 4 >= columns) return;
    auto upper = weights(min(column, columns - 1));
    auto lower = weights(min(column + 8, columns - 1));
    for (uint32_t first = groups.start(blockIdx.y); first < end; first += 8 * GROUP_TILES) {
        float sums[GROUP_TILES][4] = {};
        const uint16_t* a = (const uint16_t*)rows.data + size_t(first) * terms;
        // The number of tiles is chosen here, so that the loop over the terms has no branch.
        if (end - first <= 8) multiply_rows<1>(sums, upper, lower, a, end - first, terms);
        else if (end - first <= 16) multiply_rows<2>(sums, upper, lower, a, end - first, terms);
        else multiply_rows<GROUP_TILES>(sums, upper, lower, a, end - first, terms);
        UNROLL for (uint32_t at = 0; at < 4 * GROUP_TILES; at++) {
            uint32_t row = first + at / 4 * 8 + lane % 4 * 2 + at % 2;
            uint32_t own = column + at / 2 % 2 * 8;
            if (row < end && own < columns) groups.finish(c, row, own, columns, sums[at / 4][at % 4]);
        }
    }
}

// Multiplies this block's group by `weight(term, column)`. A thread takes one column, and eight rows at a time.
template <typename Weight>
DEVICE void multiply_group_any(Buffer c, Buffer a, Weight weight, uint32_t terms, uint32_t columns,
                               const Grouping& groups) {
    uint32_t column = blockIdx.x * blockDim.x + threadIdx.x;
    uint32_t end = groups.start(blockIdx.y + 1);
    if (column >= columns) return;
    for (uint32_t first = groups.start(blockIdx.y); first < end; first += CHUNK) {
        Chunk sums = {};
        for (uint32_t term = 0; term < terms; term++) {
            float factor = weight(term, column);
            EACH(i) if (first + i < end) sums.at[i] += factor * load_scalar(a, size_t(first + i) * terms + term);
        }
        EACH(i) if (first + i < end) groups.finish(c, first + i, column, columns, sums.at[i]);
    }
}

struct Bf16Column {
    const uint16_t* terms;

    DEVICE uint4 load_chunk(uint32_t term) const { return *(const uint4*)(terms + term); }
};

// The kernel for bfloat16. Each column's terms must be contiguous, and their number a multiple of 32.
KERNEL matmul_groups_fast(Buffer c, Buffer a, Stack stack, Grouping groups) {
    const uint16_t* b = (const uint16_t*)stack.b.data + blockIdx.y * stack.group_stride;
    auto column = [&](uint32_t index) { return Bf16Column{b + index * stack.terms}; };
    multiply_group_fast(c, a, column, stack.terms, stack.columns, groups);
}

// The kernel for any layout and precision.
KERNEL matmul_groups_any(Buffer c, Buffer a, Stack stack, Grouping groups) {
    auto weight = [&](uint32_t term, uint32_t column) {
        size_t offset = blockIdx.y * stack.group_stride + column * stack.column_stride + term * stack.term_stride;
        return load_scalar(stack.b, offset);
    };
    multiply_group_any(c, a, weight, stack.terms, stack.columns, groups);
}

// The arguments of the weights' gradient. Each group adds `aᵀ × d`, over its own rows, to its float32 matrix.
struct GroupedGradient {
    // Each group's matrix is [a_columns, d_columns].
    float* sums;
    uint64_t group_stride;
    uint64_t a_columns;
    uint64_t d_columns;
    const uint32_t* starts;
};

// A block computes a square of the result with this side, and each of its four warps computes one quadrant.
constexpr uint32_t GRADIENT_TILE = 128;
constexpr uint32_t QUARTER = GRADIENT_TILE / 2;

struct GradientStage {
    Streamed<GRADIENT_TILE, TILE_THREADS> a;
    Streamed<GRADIENT_TILE, TILE_THREADS> d;
};

// The kernel for bfloat16, with column counts that are multiples of 8. It exists because cuBLAS's grouped GEMM cannot
// add bfloat16 products to a float32 matrix.
KERNEL __launch_bounds__(TILE_THREADS) matmul_groups_backward_fast(GroupedGradient gradient, Buffer a, Buffer d) {
    uint32_t first = gradient.starts[blockIdx.y];
    uint32_t end = gradient.starts[blockIdx.y + 1];
    if (first == end) return;
    uint32_t a_columns = gradient.a_columns;
    uint32_t d_columns = gradient.d_columns;
    uint32_t tiles_across = (d_columns + GRADIENT_TILE - 1) / GRADIENT_TILE;
    uint32_t top = blockIdx.x / tiles_across * GRADIENT_TILE;
    uint32_t left = blockIdx.x % tiles_across * GRADIENT_TILE;
    uint32_t warp_top = threadIdx.x / WARP / 2 * QUARTER;
    uint32_t warp_left = threadIdx.x / WARP % 2 * QUARTER;

    auto fetch = [&](GradientStage& stage, uint32_t step) {
        stage.a.fetch_window((const uint16_t*)a.data, end, a_columns, first + step * STEP, top);
        stage.d.fetch_window((const uint16_t*)d.data, end, d_columns, first + step * STEP, left);
    };
    Accumulators<QUARTER> sums[QUARTER / 16] = {};
    stream<GradientStage>((end - first + STEP - 1) / STEP, fetch, [&](auto& stage, uint32_t) {
        UNROLL for (int k = 0; k < STEP; k += 16) {
            uint32_t lefts[QUARTER / 16][4];
            uint32_t right[4];
            UNROLL for (int m = 0; m < QUARTER / 16; m++) load_left<true>(lefts[m], stage.a.at, warp_top + 16 * m, k);
            UNROLL for (int n = 0; n < QUARTER / 16; n++) {
                load_right<false>(right, stage.d.at, k, warp_left + 16 * n);
                UNROLL for (int m = 0; m < QUARTER / 16; m++) mma_wide(sums[m], n, lefts[m], right);
            }
        }
    });

    float* own = gradient.sums + blockIdx.y * gradient.group_stride;
    UNROLL for (int at = 0; at < QUARTER / 8; at++) {
        uint32_t row = top + warp_top + 8 * at + threadIdx.x % WARP / 4;
        UNROLL for (int n = 0; n < QUARTER / 8; n++) {
            uint32_t column = left + warp_left + 8 * n + lane_column();
            if (row >= a_columns || column >= d_columns) continue;
            const float* terms = sums[at / 2].at[n] + at % 2 * 2;
            float2& sum = *(float2*)(own + size_t(row) * d_columns + column);
            sum = {sum.x + terms[0], sum.y + terms[1]};
        }
    }
}

// The kernel for any size and precision, with one thread for each chunk of a group's result.
KERNEL matmul_groups_backward_any(GroupedGradient gradient, Buffer a, Buffer d) {
    ChunkIndex p = thread_chunk(gradient.d_columns);
    if (p.row >= gradient.a_columns) return;
    Buffer own = {gradient.sums + blockIdx.y * gradient.group_stride, false};
    Chunk sum = load(own, p.offset, p.count);
    for (uint32_t row = gradient.starts[blockIdx.y]; row < gradient.starts[blockIdx.y + 1]; row++) {
        float factor = load_scalar(a, row * gradient.a_columns + p.row);
        Chunk term = load(d, row * gradient.d_columns + p.column, p.count);
        EACH(i) sum.at[i] += factor * term.at[i];
    }
    store(own, p.offset, p.count, sum);
}

// Adds to each row of `x` its group's row of `biases`. The grid has one thread for each chunk of `x`.
KERNEL add_groups(Buffer x, Buffer biases, const uint32_t* starts, uint32_t groups, uint32_t width) {
    ChunkIndex p = thread_chunk(width);
    if (p.row >= starts[groups]) return;
    Chunk sum = load(x, p.offset, p.count);
    sum += load(biases, size_t(group_of(p.row, starts, groups)) * width + p.column, p.count);
    store(x, p.offset, p.count, sum);
}

// Adds each group's rows of `d` to its row of `sums`. The grid has one thread for each chunk of `sums`.
KERNEL add_groups_backward(Buffer sums, Buffer d, const uint32_t* starts, uint32_t groups, uint32_t width) {
    ChunkIndex p = thread_chunk(width);
    if (p.row >= groups) return;
    Chunk sum = load(sums, p.offset, p.count);
    for (uint32_t row = starts[p.row]; row < starts[p.row + 1]; row++) {
        sum += load(d, size_t(row) * width + p.column, p.count);
    }
    store(sums, p.offset, p.count, sum);
}
