// The products of attention on tensor cores. Each warp *owns* 16 rows, which it holds in registers, and the block
// *streams* the rows of the other kind through shared memory, STEP at a time.
#pragma once

#include "ptx.cuh"
#include "reduce.cuh"

constexpr uint32_t STEP = 32;

// This lane's two rows among those that the block owns, and its two columns among any 8.
DEVICE uint32_t own_row(uint32_t half) { return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + 8 * half; }
DEVICE uint32_t own_column() { return threadIdx.x % 4 * 2; }

// One head of a `[tokens, heads × SIZE]` tensor.
template <int SIZE>
struct Head {
    const uint16_t* data;
    uint32_t heads, head, tokens;

    DEVICE size_t offset(uint32_t row) const { return (size_t(row) * heads + head) * SIZE; }
};

// A warp's 16 rows of COLUMNS, as left operands, and as results.
template <int COLUMNS>
struct Operand {
    uint32_t at[COLUMNS / 16][4];
};

template <int COLUMNS>
struct Sums {
    float at[COLUMNS / 8][4];
};

template <int SIZE>
DEVICE Operand<SIZE> load_tile(Head<SIZE> from, uint32_t first) {
    Operand<SIZE> tile;
    UNROLL for (int k = 0; k < SIZE / 16; k++) {
        UNROLL for (int i = 0; i < 4; i++) {
            uint32_t row = first + own_row(i % 2), column = 16 * k + 8 * (i / 2) + own_column();
            tile.at[k][i] = row < from.tokens ? *(const uint32_t*)(from.data + from.offset(row) + column) : 0;
        }
    }
    return tile;
}

DEVICE Operand<STEP> as_operand(const Sums<STEP>& sums) {
    Operand<STEP> operand;
    UNROLL for (int n = 0; n < STEP / 8; n++) {
        operand.at[n / 2][n % 2 * 2] = pack(sums.at[n][0], sums.at[n][1]);
        operand.at[n / 2][n % 2 * 2 + 1] = pack(sums.at[n][2], sums.at[n][3]);
    }
    return operand;
}

// STEP streamed rows, in a block of THREADS. The padding puts consecutive rows in different banks.
template <int SIZE, int THREADS>
struct alignas(16) Streamed {
    uint16_t at[STEP][SIZE + 8];

    DEVICE void fetch(Head<SIZE> from, uint32_t first) {
        UNROLL for (uint32_t turn = 0; turn < STEP * SIZE / 8 / THREADS; turn++) {
            uint32_t index = (turn * THREADS + threadIdx.x) * 8, row = index / SIZE, column = index % SIZE;
            const uint16_t* source = from.data + from.offset(min(first + row, from.tokens - 1)) + column;
            start_copy<16>(&at[row][column], source, first + row < from.tokens);
        }
    }

    // owned × streamedᵀ
    DEVICE Sums<STEP> dot(const Operand<SIZE>& owned) const {
        Sums<STEP> sums = {};
        uint32_t lane = threadIdx.x % WARP, b[4];
        UNROLL for (int k = 0; k < SIZE / 16; k++) {
            UNROLL for (int n = 0; n < STEP / 16; n++) {
                load_matrices<false>(b, &at[16 * n + lane % 8 + lane / 16 * 8][16 * k + lane / 8 % 2 * 8]);
                mma(sums.at[2 * n], owned.at[k], b[0], b[1]);
                mma(sums.at[2 * n + 1], owned.at[k], b[2], b[3]);
            }
        }
        return sums;
    }

    // sums += weights × streamed
    DEVICE void add_to(Sums<SIZE>& sums, const Operand<STEP>& weights) const {
        uint32_t lane = threadIdx.x % WARP, b[4];
        UNROLL for (int k = 0; k < STEP / 16; k++) {
            UNROLL for (int n = 0; n < SIZE / 16; n++) {
                load_matrices<true>(b, &at[16 * k + lane % 16][16 * n + lane / 16 * 8]);
                mma(sums.at[2 * n], weights.at[k], b[0], b[1]);
                mma(sums.at[2 * n + 1], weights.at[k], b[2], b[3]);
            }
        }
    }
};

// Fetches each step into one of two stages, while the step before it is used.
template <class Stage, class Fetch, class Use>
DEVICE void stream(uint32_t steps, Fetch fetch, Use use) {
    __shared__ Stage stages[2];
    fetch(stages[0], 0);
    for (uint32_t step = 0; step < steps; step++) {
        finish_copies();
        __syncthreads();
        if (step + 1 < steps) fetch(stages[(step + 1) % 2], step + 1);
        use(stages[step % 2], step);
    }
}
