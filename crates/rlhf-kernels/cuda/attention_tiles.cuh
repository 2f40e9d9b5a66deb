// The building blocks of attention on tensor cores. Each warp *owns* 16 rows of one operand, which it keeps in
// registers. The block *streams* the rows of the other operand through shared memory, `STEP` rows at a time.
#pragma once

#include "ptx.cuh"
#include "reduce.cuh"

constexpr uint32_t STEP = 32;
constexpr uint32_t TILE = 64;
constexpr uint32_t TILE_THREADS = TILE / 16 * WARP;

// A lane holds two of the block's rows (`half` is 0 or 1), and two adjacent columns out of every 8.
DEVICE uint32_t lane_row(uint32_t half) { return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + 8 * half; }
DEVICE uint32_t lane_column() { return threadIdx.x % 4 * 2; }

// One head of a `[tokens, heads × SIZE]` tensor.
template <int SIZE>
struct Head {
    const uint16_t* data;
    uint32_t heads;
    uint32_t head;
    uint32_t tokens;

    DEVICE size_t offset(uint32_t row) const { return (size_t(row) * heads + head) * SIZE; }
};

// A warp's 16 rows of `COLUMNS` elements in registers, as bfloat16 fragments for the left operand of `mma`.
template <int COLUMNS>
struct Operand {
    uint32_t at[COLUMNS / 16][4];
};

// A warp's 16 rows of `COLUMNS` float32 results.
template <int COLUMNS>
struct Accumulators {
    float at[COLUMNS / 8][4];
};

// Loads the warp's rows of the tile that starts at row `first`. Rows past the last token are zeros.
template <int SIZE>
DEVICE Operand<SIZE> load_tile(Head<SIZE> from, uint32_t first) {
    Operand<SIZE> tile;
    UNROLL for (int k = 0; k < SIZE / 16; k++) {
        UNROLL for (int i = 0; i < 4; i++) {
            uint32_t row = first + lane_row(i % 2);
            uint32_t column = 16 * k + 8 * (i / 2) + lane_column();
            tile.at[k][i] = row < from.tokens ? *(const uint32_t*)(from.data + from.offset(row) + column) : 0;
        }
    }
    return tile;
}

// Stores this lane's part of one of its two rows of results, in bfloat16 or in float32. `to` is the row's start.
template <int COLUMNS>
DEVICE void store_row(uint16_t* to, const Accumulators<COLUMNS>& sums, int half) {
    UNROLL for (int n = 0; n < COLUMNS / 8; n++) {
        *(uint32_t*)(to + lane_column() + 8 * n) = pack_bf16(sums.at[n][2 * half], sums.at[n][2 * half + 1]);
    }
}

template <int COLUMNS>
DEVICE void store_row(float* to, const Accumulators<COLUMNS>& sums, int half) {
    UNROLL for (int n = 0; n < COLUMNS / 8; n++) {
        *(float2*)(to + lane_column() + 8 * n) = {sums.at[n][2 * half], sums.at[n][2 * half + 1]};
    }
}

// Rounds results to bfloat16, so that they can be the left operand of the next product.
DEVICE Operand<STEP> as_operand(const Accumulators<STEP>& sums) {
    Operand<STEP> operand;
    UNROLL for (int n = 0; n < STEP / 8; n++) {
        operand.at[n / 2][n % 2 * 2] = pack_bf16(sums.at[n][0], sums.at[n][1]);
        operand.at[n / 2][n % 2 * 2 + 1] = pack_bf16(sums.at[n][2], sums.at[n][3]);
    }
    return operand;
}

// Loads the 16 × 16 block at `[row, term]` of a left operand. Shared memory holds that operand, or its transpose.
template <bool TRANSPOSED, int WIDTH>
DEVICE void load_left(uint32_t (&a)[4], const uint16_t (*tile)[WIDTH], uint32_t row, uint32_t term) {
    uint32_t lane = threadIdx.x % WARP;
    if constexpr (TRANSPOSED) load_matrices<true>(a, &tile[term + lane % 8 + lane / 16 * 8][row + lane / 8 % 2 * 8]);
    else load_matrices<false>(a, &tile[row + lane % 16][term + lane / 16 * 8]);
}

// Loads the 16 × 16 block at `[term, column]` of a right operand. Shared memory holds that operand, or its transpose.
template <bool TRANSPOSED, int WIDTH>
DEVICE void load_right(uint32_t (&b)[4], const uint16_t (*tile)[WIDTH], uint32_t term, uint32_t column) {
    uint32_t lane = threadIdx.x % WARP;
    if constexpr (TRANSPOSED) {
        load_matrices<false>(b, &tile[column + lane % 8 + lane / 16 * 8][term + lane / 8 % 2 * 8]);
    } else {
        load_matrices<true>(b, &tile[term + lane % 16][column + lane / 16 * 8]);
    }
}

// Adds the product of two 16 × 16 blocks to the `n`th group of 16 columns of `sums`.
template <int COLUMNS>
DEVICE void mma_wide(Accumulators<COLUMNS>& sums, int n, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    mma(sums.at[2 * n], a, b[0], b[1]);
    mma(sums.at[2 * n + 1], a, b[2], b[3]);
}

// `STEP` streamed rows in shared memory, for a block of `THREADS` threads. The padding puts consecutive rows in
// different banks.
template <int SIZE, int THREADS>
struct alignas(16) Streamed {
    uint16_t at[STEP][SIZE + 8];

    // Starts copying rows from `first` on. The unrolled loop keeps every iteration's address in a register, which the
    // largest heads may not have to spare.
    template <bool UNROLLS = true>
    DEVICE void fetch(Head<SIZE> from, uint32_t first) {
        _Pragma("unroll(UNROLLS ? STEP : 1)")
        for (uint32_t iteration = 0; iteration < STEP * SIZE / 8 / THREADS; iteration++) {
            uint32_t index = (iteration * THREADS + threadIdx.x) * 8;
            uint32_t row = index / SIZE;
            uint32_t column = index % SIZE;
            const uint16_t* source = from.data + from.offset(min(first + row, from.tokens - 1)) + column;
            start_copy<16>(&at[row][column], source, first + row < from.tokens);
        }
    }

    // Starts copying rows of a `[_, SIZE]` table. Lane `r` of every warp passes the index of row `r`.
    DEVICE void gather(const void* table, uint32_t own_row) {
        _Pragma("unroll 4")
        for (uint32_t iteration = 0; iteration < STEP * SIZE / 8 / THREADS; iteration++) {
            uint32_t index = (iteration * THREADS + threadIdx.x) * 8;
            size_t row = __shfl_sync(ALL_LANES, own_row, index / SIZE);
            start_copy<16>(&at[index / SIZE][index % SIZE], (const uint16_t*)table + row * SIZE + index % SIZE, true);
        }
    }

    // Starts copying the window at `[first_row, first_column]` of a matrix, with zeros past its edges. `columns` must
    // be a multiple of 8.
    DEVICE void fetch_window(const uint16_t* from, uint32_t rows, uint32_t columns, uint32_t first_row,
                             uint32_t first_column) {
        UNROLL for (uint32_t iteration = 0; iteration < STEP * SIZE / 8 / THREADS; iteration++) {
            uint32_t index = (iteration * THREADS + threadIdx.x) * 8;
            uint32_t row = first_row + index / SIZE;
            uint32_t column = first_column + index % SIZE;
            const uint16_t* source = from + size_t(min(row, rows - 1)) * columns + min(column, columns - 8);
            start_copy<16>(&at[index / SIZE][index % SIZE], source, (row < rows) & (column < columns));
        }
    }

    // Computes `owned × streamedᵀ`.
    DEVICE Accumulators<STEP> dot(const Operand<SIZE>& owned) const {
        Accumulators<STEP> sums = {};
        uint32_t b[4];
        UNROLL for (int k = 0; k < SIZE / 16; k++) {
            UNROLL for (int n = 0; n < STEP / 16; n++) {
                load_right<true>(b, at, 16 * k, 16 * n);
                mma_wide(sums, n, owned.at[k], b);
            }
        }
        return sums;
    }

    // Computes `sums += weights × streamed`, over the `PART` columns that start at `first`.
    template <int PART>
    DEVICE void add_to(Accumulators<PART>& sums, const Operand<STEP>& weights, uint32_t first = 0) const {
        uint32_t b[4];
        UNROLL for (int k = 0; k < STEP / 16; k++) {
            UNROLL for (int n = 0; n < PART / 16; n++) {
                load_right<false>(b, at, 16 * k, first + 16 * n);
                mma_wide(sums, n, weights.at[k], b);
            }
        }
    }
};

// Calls `fetch` and then `use` for each step. With double buffering, the next step is fetched while the current one is
// used. If two stages do not fit in shared memory, it uses one.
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

// Reduces over the four lanes that hold one row.
template <class Combine>
DEVICE float row_reduce(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

template <int SIZE, int THREADS>
struct KeysAndValues {
    Streamed<SIZE, THREADS> key;
    Streamed<SIZE, THREADS> value;
};

// Turns a product of a query and a key into a score.
struct Scaling {
    float scale;
    // The soft cap divided by `scale`, since it applies to the product. It is 0 if there is no cap.
    float cap;
    float inverse_cap;

    DEVICE float capped(float product) const { return cap * tanhf(product * inverse_cap); }
};

// The online softmax and the output of a warp's queries, which advance one step of keys at a time.
template <int SIZE>
struct OnlineSoftmax {
    // For each of this lane's two rows: the largest score so far, and this lane's share of the sum of the weights. The
    // maximum starts finite, because a sliding window may hide a whole step from a row.
    float largest[2] = {-1e30f, -1e30f};
    float total[2] = {};
    Accumulators<SIZE> sums = {};

    // Adds one step of keys and values. `sees(half, key)` says whether a row attends to a key of this step.
    template <class Stage, class Sees>
    DEVICE void add_step(const Operand<SIZE>& query, const Stage& stage, Scaling scaling, Sees sees) {
        Accumulators<STEP> weights = stage.key.dot(query);
        if (scaling.cap != 0) {
            UNROLL for (int at = 0; at < STEP / 2; at++) {
                float& product = weights.at[at / 4][at % 4];
                product = scaling.capped(product);
            }
        }
        UNROLL for (int half = 0; half < 2; half++) {
            float new_max = largest[half];
            UNROLL for (int at = 0; at < STEP / 4; at++) {
                float& score = weights.at[at / 2][2 * half + at % 2];
                score = sees(half, at / 2 * 8 + lane_column() + at % 2) ? score * scaling.scale : -INFINITY;
                new_max = fmaxf(new_max, score);
            }
            new_max = row_reduce(new_max, [](float a, float b) { return fmaxf(a, b); });
            float factor = __expf(largest[half] - new_max);
            largest[half] = new_max;
            total[half] *= factor;
            UNROLL for (int at = 0; at < SIZE / 4; at++) sums.at[at / 2][2 * half + at % 2] *= factor;
            UNROLL for (int at = 0; at < STEP / 4; at++) {
                float& weight = weights.at[at / 2][2 * half + at % 2];
                weight = __expf(weight - new_max);
                total[half] += weight;
            }
        }
        stage.value.add_to(sums, as_operand(weights));
    }

    // Normalises one row's output, and returns its log-sum-exp.
    DEVICE float finish(int half) {
        float all = row_reduce(total[half], [](float a, float b) { return a + b; }), share = 1 / all;
        UNROLL for (int at = 0; at < SIZE / 4; at++) sums.at[at / 2][2 * half + at % 2] *= share;
        return largest[half] + logf(all);
    }
};

struct Shape {
    uint32_t tokens;
    uint32_t query_heads;
    uint32_t key_heads;
    Scaling scaling;
};
