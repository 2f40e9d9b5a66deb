// What the chunked forms of the delta rule and the selective scan share. A chunk has up to 64 tokens, and is one run of
// the scan in src/layout/scan.rs.
#pragma once

#include "convolution.cuh"
#include "squares.cuh"

struct ScanRun {
    // The run's rows are `first..end`.
    uint32_t first;
    uint32_t end;
    // The slots of the states before and after the run, or NOTHING.
    uint32_t from;
    uint32_t to;
    // The range of the run's children in the scan's list of children.
    uint32_t first_child;
    uint32_t end_child;
};

DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// The elementwise product.
DEVICE Square hadamard(Square a, const Square& b) {
    UNROLL for (int at = 0; at < TILE / 2; at++) a.at[at / 4][at % 4] *= b.at[at / 4][at % 4];
    return a;
}

// Adds the elements that this thread holds to `sum`.
DEVICE void add_elements(float& sum, const Square& square) {
    UNROLL for (int at = 0; at < TILE / 2; at++) sum += square.at[at / 4][at % 4];
}

// Calls `visit(row, sum)` once for each row. A row is always visited by the same thread.
template <class Visit>
DEVICE void for_each_row_sum(const Square& square, Visit visit) {
    UNROLL for (int half = 0; half < 2; half++) {
        float sum = 0;
        UNROLL for (int at = 0; at < TILE / 4; at++) sum += square.at[at / 2][2 * half + at % 2];
        sum = row_reduce(sum, [](float a, float b) { return a + b; });
        if (lane_column() == 0) visit(lane_row(half), sum);
    }
}

// The terms of the log decays' gradients that involve the states before and after a chunk.
struct StatePaths {
    // These are the paths from the initial state to each token, from each token to the final state, and from the
    // initial state to the final one.
    float into_token[TILE];
    float out_of_token[TILE];
    float across;
};

// Returns the gradient of the log decay of token `threadIdx.x`, which is the sum of the paths that cross it.
// `between[i, j]` is the path from token j to token i. Every thread of the block must call this.
DEVICE float crossing_paths(const Square& between, const StatePaths& paths, uint32_t tokens, SharedSquare (&sides)[2]) {
    Multiplier<false>{sides}.left(between);
    float(&sums)[TILE][TILE + 8] = sides[0].exact;
    uint32_t token = threadIdx.x;
    __syncthreads();
    // Each element becomes the sum of the paths into its row that start before its column.
    float running = token < tokens ? paths.into_token[token] : 0;
    for (uint32_t column = 0; column <= token && token < tokens; column++) {
        float term = sums[token][column];
        sums[token][column] = running;
        running += term;
    }
    __syncthreads();
    if (token >= tokens) return 0;
    float sum = paths.across;
    for (uint32_t other = 0; other < tokens; other++) {
        sum += other < token ? paths.out_of_token[other] : sums[other][token];
    }
    return sum;
}
