// The products of attention on tensor cores. Each warp *owns* 16 rows, which it holds in registers, and the block
// *streams* the rows of the other kind through shared memory, STEP at a time.
#pragma once

#include "ptx.cuh"
#include "reduce.cuh"

constexpr uint32_t STEP = 32, TILE = 64, TILE_THREADS = TILE / 16 * WARP;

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

// The 16 × 16 block at [row, term] of a product's left operand. Shared memory holds that operand, or its transpose.
template <bool TRANSPOSED, int WIDTH>
DEVICE void load_left(uint32_t (&a)[4], const uint16_t (*tile)[WIDTH], uint32_t row, uint32_t term) {
    uint32_t lane = threadIdx.x % WARP;
    if constexpr (TRANSPOSED) load_matrices<true>(a, &tile[term + lane % 8 + lane / 16 * 8][row + lane / 8 % 2 * 8]);
    else load_matrices<false>(a, &tile[row + lane % 16][term + lane / 16 * 8]);
}

// The same for the block at [term, column] of the right operand.
template <bool TRANSPOSED, int WIDTH>
DEVICE void load_right(uint32_t (&b)[4], const uint16_t (*tile)[WIDTH], uint32_t term, uint32_t column) {
    uint32_t lane = threadIdx.x % WARP;
    if constexpr (TRANSPOSED) load_matrices<false>(b, &tile[column + lane % 8 + lane / 16 * 8][term + lane / 8 % 2 * 8]);
    else load_matrices<true>(b, &tile[term + lane % 16][column + lane / 16 * 8]);
}

// Adds the product of two such blocks to the `n`th 16 columns of `sums`.
template <int COLUMNS>
DEVICE void mma_wide(Sums<COLUMNS>& sums, int n, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    mma(sums.at[2 * n], a, b[0], b[1]);
    mma(sums.at[2 * n + 1], a, b[2], b[3]);
}

// STEP streamed rows, in a block of THREADS. The padding puts consecutive rows in different banks.
template <int SIZE, int THREADS>
struct alignas(16) Streamed {
    uint16_t at[STEP][SIZE + 8];

    // Unrolled, it keeps the address of every turn, for which the largest heads may leave no registers.
    template <bool UNROLLS = true>
    DEVICE void fetch(Head<SIZE> from, uint32_t first) {
        _Pragma("unroll(UNROLLS ? STEP : 1)") for (uint32_t turn = 0; turn < STEP * SIZE / 8 / THREADS; turn++) {
            uint32_t index = (turn * THREADS + threadIdx.x) * 8, row = index / SIZE, column = index % SIZE;
            const uint16_t* source = from.data + from.offset(min(first + row, from.tokens - 1)) + column;
            start_copy<16>(&at[row][column], source, first + row < from.tokens);
        }
    }

    // From [first_row, first_column] on of a matrix whose columns are a multiple of 8, with zeros past its edges.
    DEVICE void fetch_window(const uint16_t* from, uint32_t rows, uint32_t columns, uint32_t first_row,
                             uint32_t first_column) {
        UNROLL for (uint32_t turn = 0; turn < STEP * SIZE / 8 / THREADS; turn++) {
            uint32_t index = (turn * THREADS + threadIdx.x) * 8;
            uint32_t row = first_row + index / SIZE, column = first_column + index % SIZE;
            const uint16_t* source = from + size_t(min(row, rows - 1)) * columns + min(column, columns - 8);
            start_copy<16>(&at[index / SIZE][index % SIZE], source, (row < rows) & (column < columns));
        }
    }

    // owned × streamedᵀ
    DEVICE Sums<STEP> dot(const Operand<SIZE>& owned) const {
        Sums<STEP> sums = {};
        uint32_t b[4];
        UNROLL for (int k = 0; k < SIZE / 16; k++) {
            UNROLL for (int n = 0; n < STEP / 16; n++) {
                load_right<true>(b, at, 16 * k, 16 * n);
                mma_wide(sums, n, owned.at[k], b);
            }
        }
        return sums;
    }

    // sums += weights × streamed, over PART of its columns from `first` on
    template <int PART>
    DEVICE void add_to(Sums<PART>& sums, const Operand<STEP>& weights, uint32_t first = 0) const {
        uint32_t b[4];
        UNROLL for (int k = 0; k < STEP / 16; k++) {
            UNROLL for (int n = 0; n < PART / 16; n++) {
                load_right<false>(b, at, 16 * k, first + 16 * n);
                mma_wide(sums, n, weights.at[k], b);
            }
        }
    }
};

// Fetches each step into one of two stages, while the step before it is used; or into one, if two would not fit.
template <class Stage, class Fetch, class Use>
DEVICE void stream(uint32_t steps, Fetch fetch, Use use) {
    constexpr uint32_t STAGES = 2 * sizeof(Stage) <= 48 << 10 ? 2 : 1;
    __shared__ Stage stages[STAGES];
    if (STAGES == 2) fetch(stages[0], 0);
    for (uint32_t step = 0; step < steps; step++) {
        if (STAGES == 1) {
            __syncthreads();
            fetch(stages[0], step);
        }
        finish_copies();
        __syncthreads();
        if (STAGES == 2 && step + 1 < steps) fetch(stages[(step + 1) % STAGES], step + 1);
        use(stages[step % STAGES], step);
    }
}

// The largest or the sum over the four lanes that hold a row.
template <class Combine>
DEVICE float along_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

template <int SIZE, int THREADS>
struct KeysAndValues {
    Streamed<SIZE, THREADS> key, value;
};

// The forward pass of a warp's queries, a step of keys at a time.
template <int SIZE>
struct Softmax {
    // For this lane's two rows: the largest score so far, and this lane's share of the weights under it. The first is
    // finite, since a window may hide a whole step from a row.
    float largest[2] = {-1e30f, -1e30f}, total[2] = {};
    Sums<SIZE> sums = {};

    // `sees(half, key)` says whether a row sees one of the step's keys.
    template <class Stage, class Sees>
    DEVICE void take_in(const Operand<SIZE>& query, const Stage& stage, float scale, Sees sees) {
        Sums<STEP> weights = stage.key.dot(query);
        UNROLL for (int half = 0; half < 2; half++) {
            float larger = largest[half];
            UNROLL for (int at = 0; at < STEP / 4; at++) {
                float& score = weights.at[at / 2][2 * half + at % 2];
                score = sees(half, at / 2 * 8 + own_column() + at % 2) ? score * scale : -INFINITY;
                larger = fmaxf(larger, score);
            }
            larger = along_row(larger, [](float a, float b) { return fmaxf(a, b); });
            float factor = __expf(largest[half] - larger);
            largest[half] = larger;
            total[half] *= factor;
            UNROLL for (int at = 0; at < SIZE / 4; at++) sums.at[at / 2][2 * half + at % 2] *= factor;
            UNROLL for (int at = 0; at < STEP / 4; at++) {
                float& weight = weights.at[at / 2][2 * half + at % 2];
                weight = __expf(weight - larger);
                total[half] += weight;
            }
        }
        stage.value.add_to(sums, as_operand(weights));
    }

    // Turns a row's sums into its result, and gives its log-sum-exp.
    DEVICE float finish(int half) {
        float all = along_row(total[half], [](float a, float b) { return a + b; }), share = 1 / all;
        UNROLL for (int at = 0; at < SIZE / 4; at++) sums.at[at / 2][2 * half + at % 2] *= share;
        return largest[half] + logf(all);
    }
};

struct Shape {
    uint32_t tokens, query_heads, key_heads;
    float scale;
};
