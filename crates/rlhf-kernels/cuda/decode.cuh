// The kernels of a decode step that read its batch. The batch holds everything that changes between steps, including
// the KV cache's addresses, so one CUDA graph serves every step.
#pragma once

#include "reduce.cuh"
#include "sample.cuh"

constexpr uint32_t PAGE = 32;
// In `Batch::tokens`, this flag means the token that the previous step sampled for the row in the other bits.
constexpr uint32_t SAMPLED_FLAG = 1u << 31;
// In `Batch::starts`, this marks a row that only pads the batch.
constexpr uint32_t PADDING = UINT32_MAX;

struct Batch {
    // [rows]
    const uint32_t* tokens;
    const uint32_t* positions;
    // A row's page table is `pages[starts[row]..]`. In a recurrent layer, `starts[row]` is the row's state slot.
    const uint32_t* starts;
    const uint32_t* pages;
    // One layer's keys and values, each [slots, key heads × size]. In a recurrent layer, its tables of states.
    void* const* cache;
};

DEVICE uint32_t input_token(const Batch& batch, const SampledToken* sampled, uint32_t row) {
    uint32_t token = batch.tokens[row];
    return token & SAMPLED_FLAG ? uint32_t(sampled[token - SAMPLED_FLAG].token) : token;
}

// Looks up each row's embedding. `table` holds `vocabulary` tokens starting at `first`, which under tensor parallelism
// is this rank's partition. `learned` is the table of position embeddings, if the model has one.
KERNEL embed(Buffer x, Buffer table, uint32_t first, uint32_t vocabulary, Buffer learned, uint32_t context, Batch batch,
             const SampledToken* sampled, uint32_t rows, uint32_t width) {
    ChunkIndex p = thread_chunk(width);
    if (p.row >= rows) return;
    uint32_t token = input_token(batch, sampled, p.row);
    Chunk sum = {};
    if (token - first < vocabulary) sum = load(table, size_t(token - first) * width + p.column, p.count);
    size_t position = min(batch.positions[p.row], context - 1);
    if (learned.data) sum += load(learned, position * width + p.column, p.count);
    store(x, p.offset, p.count, sum);
}

// The output of the query, key or value projection, with its bias and the weight of its per-head norm.
struct Projected {
    // [rows, heads × size], with the row stride `stride`.
    Buffer x;
    uint64_t stride;
    uint64_t heads;
    const float* bias;
    const float* norm_weight;
};

struct Angles {
    // Each is [rows, half]. `half` is 0 if the layer has no rotary embedding.
    const float* cos;
    const float* sin;
    uint64_t half;
};

// Applies the bias, the per-head norm and the rotary embedding. Writes the queries to `query`, and the keys and values
// to the KV cache. Each head of each row gets one warp. It rounds at the same points as the separate kernels that a
// packed batch uses.
KERNEL cache_qkv(Buffer query, Projected queries, Projected keys, Projected values, float epsilon, float gain,
                 Angles angles, Batch batch, uint32_t rows, uint32_t size) {
    uint32_t warp = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    uint32_t all_heads = queries.heads + keys.heads + values.heads;
    uint32_t row = warp / all_heads;
    uint32_t head = warp % all_heads;
    if (row >= rows || batch.starts[row] == PADDING) return;
    // `kind` is 0 for a query, 1 for a key and 2 for a value.
    uint32_t kind = head < queries.heads ? 0 : head < queries.heads + keys.heads ? 1 : 2;
    Projected from = kind == 0 ? queries : kind == 1 ? keys : values;
    if (kind > 0) head = (head - queries.heads) % keys.heads;

    auto biased = [&](uint32_t column) {
        float x = load_scalar(from.x, row * from.stride + head * size + column);
        return from.bias ? rounded(query, x + from.bias[head * size + column]) : x;
    };
    float factor = 0;
    if (from.norm_weight) {
        for (uint32_t column = threadIdx.x % WARP; column < size; column += WARP) {
            factor += biased(column) * biased(column);
        }
        factor = rsqrtf(warp_sum(factor) / size + epsilon);
    }
    auto normed = [&](uint32_t column) {
        if (!from.norm_weight) return biased(column);
        return rounded(query, biased(column) * factor * (from.norm_weight[column] + gain));
    };

    uint32_t position = batch.positions[row];
    uint32_t half = angles.half;
    size_t place = kind == 0 ? row : size_t(batch.pages[batch.starts[row] + position / PAGE]) * PAGE + position % PAGE;
    Buffer to = {kind == 0 ? query.data : batch.cache[kind - 1], query.is_bf16};
    for (uint32_t column = threadIdx.x % WARP; column < size; column += WARP) {
        Chunk x = {{normed(column)}};
        if (column < 2 * half && kind < 2) {
            size_t angle = size_t(row) * half + column % half;
            float other = column < half ? -normed(column + half) : normed(column - half);
            x.at[0] = x.at[0] * angles.cos[angle] + other * angles.sin[angle];
        }
        store(to, (place * from.heads + head) * size + column, 1, x);
    }
}
