// The gradients of causal attention over a tree of prefixes, in bfloat16 on tensor cores.
//
// With weights P = exp(S - log_sum_exp), the gradient of the scores is dS = P × (dO · V - dO · O). One kernel adds up
// dQ = dS K, and another dK = dSᵀ Q and dV = Pᵀ dO. Each computes P again; in return no two blocks add to the same
// place, so the result repeats.
//
// Query i sees key j if earliest[i] <= j <= i < reach[j], which covers sequences, shared prefixes and windows alike. So
// tiles simply divide the packed rows. In both kernels a block owns TILE rows, and streams those of the other kind.
// Where the registers cannot hold a whole head's sums, each PART of its columns has a block.
#pragma once

#include "attention_tiles.cuh"

struct Saved {
    // [tokens, heads × size]
    const uint16_t *query, *key, *value, *output, *d_output;
    // [query heads, tokens]. The second is dO · O, which the queries' kernel writes for the keys'.
    float *log_sum_exp, *along_output;
    // [tokens]
    const uint32_t* reach;
};

// Callers join the conditions of `sees` with `&`. With `&&`, or with the exponential under the condition, each score
// compiles to a branch of its own, and the exponentials no longer overlap.
DEVICE float masked_exp(bool sees, float exponent) { return __expf(sees ? exponent : -INFINITY); }

// One number for each streamed row.
template <class T>
DEVICE void fetch_numbers(T (&to)[STEP], const T* from, uint32_t first, uint32_t tokens) {
    uint32_t row = first + threadIdx.x;
    if (threadIdx.x < STEP) start_copy<4>(&to[threadIdx.x], from + min(row, tokens - 1), row < tokens);
}

template <int SIZE>
struct KeyStage {
    Streamed<SIZE, TILE_THREADS> key, value;
    uint32_t reach[STEP];
};

// The grid is [tiles, query heads × parts]. A tile sees keys in the steps that start at
// `firsts[starts[tile]..starts[tile + 1]]`.
template <int SIZE, int PART>
DEVICE void query_gradients(uint16_t* d_query, Saved saved, Shape shape, const uint32_t* earliest,
                            const uint32_t* starts, const uint32_t* firsts) {
    uint32_t tile = blockIdx.x * TILE, tokens = shape.tokens;
    uint32_t head = blockIdx.y / (SIZE / PART), part = blockIdx.y % (SIZE / PART) * PART;
    uint32_t key_head = head / (shape.query_heads / shape.key_heads);
    auto of_query = [&](const uint16_t* data) { return Head<SIZE>{data, shape.query_heads, head, tokens}; };
    auto of_key = [&](const uint16_t* data) { return Head<SIZE>{data, shape.key_heads, key_head, tokens}; };
    Operand<SIZE> query = load_tile(of_query(saved.query), tile), output = load_tile(of_query(saved.output), tile);
    Operand<SIZE> d_output = load_tile(of_query(saved.d_output), tile);

    float log_sum_exp[2] = {}, along_output[2] = {};
    uint32_t first_seen[2] = {};
    UNROLL for (int half = 0; half < 2; half++) {
        float& dot = along_output[half];
        UNROLL for (int k = 0; k < SIZE / 8; k++) {
            uint32_t a = output.at[k / 2][k % 2 * 2 + half], b = d_output.at[k / 2][k % 2 * 2 + half];
            dot += low(a) * low(b) + high(a) * high(b);
        }
        dot += __shfl_xor_sync(ALL_LANES, dot, 1);
        dot += __shfl_xor_sync(ALL_LANES, dot, 2);
        uint32_t row = tile + own_row(half);
        if (row < tokens) log_sum_exp[half] = saved.log_sum_exp[size_t(head) * tokens + row];
        if (row < tokens) first_seen[half] = earliest[row];
        if (row < tokens && own_column() == 0 && part == 0) saved.along_output[size_t(head) * tokens + row] = dot;
    }

    Sums<PART> sums = {};
    firsts += starts[blockIdx.x];
    auto fetch = [&](KeyStage<SIZE>& stage, uint32_t step) {
        stage.key.fetch(of_key(saved.key), firsts[step]);
        stage.value.fetch(of_key(saved.value), firsts[step]);
        fetch_numbers(stage.reach, saved.reach, firsts[step], tokens);
    };
    stream<KeyStage<SIZE>>(starts[blockIdx.x + 1] - starts[blockIdx.x], fetch, [&](auto& stage, uint32_t step) {
        uint32_t first = firsts[step];
        Sums<STEP> scores = stage.key.dot(query), d = stage.value.dot(d_output);
        UNROLL for (int n = 0; n < STEP / 8; n++) {
            UNROLL for (int i = 0; i < 4; i++) {
                uint32_t row = tile + own_row(i / 2), column = 8 * n + own_column() + i % 2;
                uint32_t key = first + column;
                bool sees = (first_seen[i / 2] <= key) & (key <= row) & (row < stage.reach[column]);
                float weight = masked_exp(sees, scores.at[n][i] * shape.scale - log_sum_exp[i / 2]);
                d.at[n][i] = weight * (d.at[n][i] - along_output[i / 2]) * shape.scale;
            }
        }
        stage.key.add_to(sums, as_operand(d), part);
    });

    UNROLL for (int half = 0; half < 2; half++) {
        if (tile + own_row(half) >= tokens) continue;
        uint16_t* to = d_query + of_query(d_query).offset(tile + own_row(half)) + part + own_column();
        UNROLL for (int n = 0; n < PART / 8; n++) {
            *(uint32_t*)(to + 8 * n) = pack(sums.at[n][2 * half], sums.at[n][2 * half + 1]);
        }
    }
}

template <int SIZE>
struct QueryStage {
    Streamed<SIZE, TILE_THREADS> query, d_output;
    float log_sum_exp[STEP], along_output[STEP];
    uint32_t earliest[STEP];
};

// A tile of keys, and some of the steps of queries that see it. A shared prefix is seen by too many for one block.
struct Job {
    uint32_t tile, first_query, steps;
};

// The grid is [jobs, key heads × parts]. `d_key` and `d_value` are each job's share, [jobs, TILE, key heads × SIZE].
template <int SIZE, int PART>
DEVICE void key_gradients(float* d_key, float* d_value, Saved saved, Shape shape, const uint32_t* earliest,
                          const Job* jobs) {
    Job job = jobs[blockIdx.x];
    uint32_t key_head = blockIdx.y / (SIZE / PART), part = blockIdx.y % (SIZE / PART) * PART;
    uint32_t tile = job.tile * TILE, tokens = shape.tokens, group = shape.query_heads / shape.key_heads;
    auto of_key = [&](const uint16_t* data) { return Head<SIZE>{data, shape.key_heads, key_head, tokens}; };
    Operand<SIZE> key = load_tile(of_key(saved.key), tile), value = load_tile(of_key(saved.value), tile);
    uint32_t reach[2];
    UNROLL for (int half = 0; half < 2; half++) {
        reach[half] = tile + own_row(half) < tokens ? saved.reach[tile + own_row(half)] : 0;
    }

    Sums<PART> key_sums = {}, value_sums = {};
    auto first_of = [&](uint32_t step) { return job.first_query + step % job.steps * STEP; };
    auto fetch = [&](QueryStage<SIZE>& stage, uint32_t step) {
        uint32_t head = key_head * group + step / job.steps, first = first_of(step);
        stage.query.fetch({saved.query, shape.query_heads, head, tokens}, first);
        stage.d_output.fetch({saved.d_output, shape.query_heads, head, tokens}, first);
        fetch_numbers(stage.log_sum_exp, saved.log_sum_exp + size_t(head) * tokens, first, tokens);
        fetch_numbers(stage.along_output, saved.along_output + size_t(head) * tokens, first, tokens);
        fetch_numbers(stage.earliest, earliest, first, tokens);
    };
    stream<QueryStage<SIZE>>(group * job.steps, fetch, [&](auto& stage, uint32_t step) {
        uint32_t first = first_of(step);
        // The registers cannot keep the largest heads' values from step to step.
        if constexpr (SIZE > 128) value = load_tile(of_key(saved.value), tile);
        Sums<STEP> d = stage.d_output.dot(value), weights = stage.query.dot(key);
        UNROLL for (int n = 0; n < STEP / 8; n++) {
            UNROLL for (int i = 0; i < 4; i++) {
                uint32_t row = tile + own_row(i / 2), column = 8 * n + own_column() + i % 2, query = first + column;
                bool sees = (stage.earliest[column] <= row) & (row <= query) & (query < reach[i / 2]);
                float& weight = weights.at[n][i];
                weight = masked_exp(sees, weight * shape.scale - stage.log_sum_exp[column]);
                d.at[n][i] = weight * (d.at[n][i] - stage.along_output[column]) * shape.scale;
            }
        }
        stage.d_output.add_to(value_sums, as_operand(weights), part);
        stage.query.add_to(key_sums, as_operand(d), part);
    });

    UNROLL for (int half = 0; half < 2; half++) {
        size_t offset = of_key(nullptr).offset(blockIdx.x * TILE + own_row(half)) + part + own_column();
        UNROLL for (int n = 0; n < PART / 8; n++) {
            *(float2*)(d_key + offset + 8 * n) = {key_sums.at[n][2 * half], key_sums.at[n][2 * half + 1]};
            *(float2*)(d_value + offset + 8 * n) = {value_sums.at[n][2 * half], value_sums.at[n][2 * half + 1]};
        }
    }
}

#define BACKWARD_FOR(SIZE, PART)                                                                                  \
    KERNEL __launch_bounds__(TILE_THREADS) query_gradients_##SIZE(uint16_t* d_query, Saved saved, Shape shape,    \
                                                                  const uint32_t* earliest, const uint32_t* starts, \
                                                                  const uint32_t* firsts) {                       \
        query_gradients<SIZE, PART>(d_query, saved, shape, earliest, starts, firsts);                             \
    }                                                                                                             \
    KERNEL __launch_bounds__(TILE_THREADS) key_gradients_##SIZE(float* d_key, float* d_value, Saved saved,        \
                                                                Shape shape, const uint32_t* earliest,            \
                                                                const Job* jobs) {                                \
        key_gradients<SIZE, PART>(d_key, d_value, saved, shape, earliest, jobs);                                  \
    }

BACKWARD_FOR(64, 64)
BACKWARD_FOR(128, 128)
BACKWARD_FOR(256, 64)
