// The backward pass of causal attention over a prefix tree, in bfloat16 on tensor cores.
//
// With weights `P = exp(S - log_sum_exp)` and `delta = dO · O`, the gradient of the scores is
// `dS = P × (dO · V - delta)`. One kernel computes `dQ = dS K`, and another computes `dK = dSᵀ Q` and `dV = Pᵀ dO`.
// Both recompute P. In return no two blocks add to the same element, so the result is deterministic.
//
// Query i attends to key j if `earliest[i] <= j <= i < reach[j]`. That one rule covers sequence boundaries, shared
// prefixes and sliding windows, so tiles are simply consecutive packed rows. In both kernels a block owns `TILE` rows,
// and streams the rows of the other operand. If a whole head's accumulators do not fit in registers, each `PART` of its
// columns gets a block of its own.
#pragma once

#include "attention_tiles.cuh"

struct BackwardInputs {
    // Each is [tokens, heads × size].
    const uint16_t* query;
    const uint16_t* key;
    const uint16_t* value;
    const uint16_t* output;
    const uint16_t* d_output;
    // [query heads, tokens]
    float* log_sum_exp;
    // [query heads, tokens]: dO · O. The kernel for dQ writes it, and the kernel for dK and dV reads it.
    float* delta;
    // [tokens]. It is null in block-sparse attention.
    const uint32_t* reach;
};

// Turns `weight` from a product of a query and a key into `P`, and `d` from `dO · V` into that product's gradient.
//
// Callers must combine the conditions of `sees` with `&`. With `&&`, or with the exponential inside the conditional,
// each score compiles to a branch of its own, and the exponentials no longer overlap.
DEVICE void softmax_backward(float& weight, float& d, bool sees, Scaling scaling, float log_sum_exp, float delta) {
    float exponent = weight * scaling.scale - log_sum_exp;
    weight = __expf(sees ? exponent : -INFINITY);
    d = weight * (d - delta) * scaling.scale;
}

// Returns the dot product of two operands in one of this lane's two rows.
template <int SIZE>
DEVICE float row_dot(const Operand<SIZE>& left, const Operand<SIZE>& right, int half) {
    float dot = 0;
    UNROLL for (int k = 0; k < SIZE / 8; k++) {
        uint32_t a = left.at[k / 2][k % 2 * 2 + half];
        uint32_t b = right.at[k / 2][k % 2 * 2 + half];
        dot += low_bf16(a) * low_bf16(b) + high_bf16(a) * high_bf16(b);
    }
    return row_reduce(dot, [](float a, float b) { return a + b; });
}

// Soft-caps the products, if there is a cap. It also applies the cap's derivative to `dS`, by scaling the distance of
// each `dO · V` in `d` from its `delta(n, i)`, so that the code that follows is the same with a cap and without.
template <class Delta>
DEVICE void soft_cap_backward(Scaling scaling, Accumulators<STEP>& products, Accumulators<STEP>& d, Delta delta) {
    if (scaling.cap == 0) return;
    UNROLL for (int n = 0; n < STEP / 8; n++) {
        UNROLL for (int i = 0; i < 4; i++) {
            products.at[n][i] = scaling.capped(products.at[n][i]);
            float ratio = products.at[n][i] * scaling.inverse_cap;
            d.at[n][i] = delta(n, i) + (d.at[n][i] - delta(n, i)) * (1 - ratio * ratio);
        }
    }
}

// Starts copying one number for each streamed row.
template <class T>
DEVICE void fetch_numbers(T (&to)[STEP], const T* from, uint32_t first, uint32_t tokens) {
    uint32_t row = first + threadIdx.x;
    if (threadIdx.x < STEP) start_copy<4>(&to[threadIdx.x], from + min(row, tokens - 1), row < tokens);
}

template <int SIZE>
struct KeyStage {
    Streamed<SIZE, TILE_THREADS> key;
    Streamed<SIZE, TILE_THREADS> value;
    uint32_t reach[STEP];
};

// Computes dQ. The grid is `[tiles, query heads × parts]`. A tile attends to the steps of keys that start at the rows
// `firsts[starts[tile]..starts[tile + 1]]`.
template <int SIZE, int PART>
DEVICE void query_gradients(uint16_t* d_query, BackwardInputs saved, Shape shape, const uint32_t* earliest,
                            const uint32_t* starts, const uint32_t* firsts) {
    uint32_t tile = blockIdx.x * TILE;
    uint32_t tokens = shape.tokens;
    uint32_t head = blockIdx.y / (SIZE / PART);
    uint32_t part = blockIdx.y % (SIZE / PART) * PART;
    uint32_t key_head = head / (shape.query_heads / shape.key_heads);
    auto query_rows = [&](const uint16_t* data) { return Head<SIZE>{data, shape.query_heads, head, tokens}; };
    auto key_rows = [&](const uint16_t* data) { return Head<SIZE>{data, shape.key_heads, key_head, tokens}; };
    Operand<SIZE> query = load_tile(query_rows(saved.query), tile);
    Operand<SIZE> output = load_tile(query_rows(saved.output), tile);
    Operand<SIZE> d_output = load_tile(query_rows(saved.d_output), tile);

    float log_sum_exp[2] = {};
    float delta[2] = {};
    uint32_t first_visible[2] = {};
    UNROLL for (int half = 0; half < 2; half++) {
        delta[half] = row_dot(output, d_output, half);
        uint32_t row = tile + lane_row(half);
        if (row < tokens) log_sum_exp[half] = saved.log_sum_exp[size_t(head) * tokens + row];
        if (row < tokens) first_visible[half] = earliest[row];
        if (row < tokens && lane_column() == 0 && part == 0) saved.delta[size_t(head) * tokens + row] = delta[half];
    }

    Accumulators<PART> sums = {};
    firsts += starts[blockIdx.x];
    auto fetch = [&](KeyStage<SIZE>& stage, uint32_t step) {
        stage.key.fetch(key_rows(saved.key), firsts[step]);
        stage.value.fetch(key_rows(saved.value), firsts[step]);
        fetch_numbers(stage.reach, saved.reach, firsts[step], tokens);
    };
    stream<KeyStage<SIZE>>(starts[blockIdx.x + 1] - starts[blockIdx.x], fetch, [&](auto& stage, uint32_t step) {
        uint32_t first = firsts[step];
        Accumulators<STEP> scores = stage.key.dot(query);
        Accumulators<STEP> d = stage.value.dot(d_output);
        soft_cap_backward(shape.scaling, scores, d, [&](int, int i) { return delta[i / 2]; });
        UNROLL for (int n = 0; n < STEP / 8; n++) {
            UNROLL for (int i = 0; i < 4; i++) {
                uint32_t row = tile + lane_row(i / 2);
                uint32_t column = 8 * n + lane_column() + i % 2;
                uint32_t key = first + column;
                bool sees = (first_visible[i / 2] <= key) & (key <= row) & (row < stage.reach[column]);
                softmax_backward(scores.at[n][i], d.at[n][i], sees, shape.scaling, log_sum_exp[i / 2], delta[i / 2]);
            }
        }
        stage.key.add_to(sums, as_operand(d), part);
    });

    UNROLL for (int half = 0; half < 2; half++) {
        if (tile + lane_row(half) >= tokens) continue;
        store_row(d_query + query_rows(d_query).offset(tile + lane_row(half)) + part, sums, half);
    }
}

template <int SIZE>
struct QueryStage {
    Streamed<SIZE, TILE_THREADS> query;
    Streamed<SIZE, TILE_THREADS> d_output;
    float log_sum_exp[STEP];
    float delta[STEP];
    uint32_t earliest[STEP];
};

// One block's work: a tile of keys, and some of the steps of queries that attend to it. A shared prefix has too many
// queries for one block.
struct KeyJob {
    uint32_t tile;
    uint32_t first_query;
    uint32_t steps;
};

// Computes dK and dV. The grid is `[jobs, key heads × parts]`. `d_key` and `d_value` get each job's partial gradients,
// as `[jobs, TILE, key heads × SIZE]`.
template <int SIZE, int PART>
DEVICE void key_gradients(float* d_key, float* d_value, BackwardInputs saved, Shape shape, const uint32_t* earliest,
                          const KeyJob* jobs) {
    KeyJob job = jobs[blockIdx.x];
    uint32_t key_head = blockIdx.y / (SIZE / PART);
    uint32_t part = blockIdx.y % (SIZE / PART) * PART;
    uint32_t tile = job.tile * TILE;
    uint32_t tokens = shape.tokens;
    uint32_t group = shape.query_heads / shape.key_heads;
    auto key_rows = [&](const uint16_t* data) { return Head<SIZE>{data, shape.key_heads, key_head, tokens}; };
    Operand<SIZE> key = load_tile(key_rows(saved.key), tile);
    Operand<SIZE> value = load_tile(key_rows(saved.value), tile);
    uint32_t reach[2];
    UNROLL for (int half = 0; half < 2; half++) {
        reach[half] = tile + lane_row(half) < tokens ? saved.reach[tile + lane_row(half)] : 0;
    }

    Accumulators<PART> key_sums = {};
    Accumulators<PART> value_sums = {};
    auto first_of = [&](uint32_t step) { return job.first_query + step % job.steps * STEP; };
    auto fetch = [&](QueryStage<SIZE>& stage, uint32_t step) {
        uint32_t head = key_head * group + step / job.steps;
        uint32_t first = first_of(step);
        stage.query.fetch({saved.query, shape.query_heads, head, tokens}, first);
        stage.d_output.fetch({saved.d_output, shape.query_heads, head, tokens}, first);
        fetch_numbers(stage.log_sum_exp, saved.log_sum_exp + size_t(head) * tokens, first, tokens);
        fetch_numbers(stage.delta, saved.delta + size_t(head) * tokens, first, tokens);
        fetch_numbers(stage.earliest, earliest, first, tokens);
    };
    stream<QueryStage<SIZE>>(group * job.steps, fetch, [&](auto& stage, uint32_t step) {
        uint32_t first = first_of(step);
        // With the largest heads, there are too few registers to keep the values from one step to the next.
        if constexpr (SIZE > 128) value = load_tile(key_rows(saved.value), tile);
        Accumulators<STEP> d = stage.d_output.dot(value);
        Accumulators<STEP> weights = stage.query.dot(key);
        auto delta = [&](int n, int i) { return stage.delta[8 * n + lane_column() + i % 2]; };
        soft_cap_backward(shape.scaling, weights, d, delta);
        UNROLL for (int n = 0; n < STEP / 8; n++) {
            UNROLL for (int i = 0; i < 4; i++) {
                uint32_t row = tile + lane_row(i / 2);
                uint32_t column = 8 * n + lane_column() + i % 2;
                uint32_t query = first + column;
                bool sees = (stage.earliest[column] <= row) & (row <= query) & (query < reach[i / 2]);
                softmax_backward(weights.at[n][i], d.at[n][i], sees, shape.scaling, stage.log_sum_exp[column],
                                 stage.delta[column]);
            }
        }
        stage.d_output.add_to(value_sums, as_operand(weights), part);
        stage.query.add_to(key_sums, as_operand(d), part);
    });

    UNROLL for (int half = 0; half < 2; half++) {
        size_t offset = key_rows(nullptr).offset(blockIdx.x * TILE + lane_row(half)) + part;
        store_row(d_key + offset, key_sums, half);
        store_row(d_value + offset, value_sums, half);
    }
}

#define BACKWARD_FOR(SIZE, PART)                                                                                  \
    KERNEL __launch_bounds__(TILE_THREADS) query_gradients_##SIZE(uint16_t* d_query, BackwardInputs saved,        \
                                                                  Shape shape, const uint32_t* earliest,          \
                                                                  const uint32_t* starts,                         \
                                                                  const uint32_t* firsts) {                       \
        query_gradients<SIZE, PART>(d_query, saved, shape, earliest, starts, firsts);                             \
    }                                                                                                             \
    KERNEL __launch_bounds__(TILE_THREADS) key_gradients_##SIZE(float* d_key, float* d_value,                     \
                                                                BackwardInputs saved, Shape shape,                \
                                                                const uint32_t* earliest, const KeyJob* jobs) {   \
        key_gradients<SIZE, PART>(d_key, d_value, saved, shape, earliest, jobs);                                  \
    }

BACKWARD_FOR(64, 64)
BACKWARD_FOR(128, 128)
BACKWARD_FOR(256, 64)
