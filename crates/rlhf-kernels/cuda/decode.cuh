// The kernels of a decoding step that read its batch. All that changes between steps is there, the cache's addresses
// too, so a graph of them serves every step.
#pragma once

#include "reduce.cuh"
#include "sample.cuh"

constexpr uint32_t PAGE = 32;
// In `tokens`, marks the row whose last draw is meant. In `starts`, a row that only pads the batch.
constexpr uint32_t DRAWN = 1u << 31, PADDING = UINT32_MAX;

struct Batch {
    // [rows]. A row's pages are `pages[starts[row]..]`. In a recurrent layer, `starts[row]` is its state.
    const uint32_t *tokens, *positions, *starts, *pages;
    // One layer's keys and values, each [slots, key heads × size]; or its states.
    void* const* cache;
};

// `table` has so many tokens from the `first` on. `learned` is the table of positions, if the model has one.
KERNEL embed(Buffer x, Buffer table, uint32_t first, uint32_t vocabulary, Buffer learned, uint32_t context, Batch batch,
             const Sampled* drawn, uint32_t rows, uint32_t width) {
    Place p = own_place(width);
    if (p.row >= rows) return;
    uint32_t token = batch.tokens[p.row];
    if (token & DRAWN) token = uint32_t(drawn[token - DRAWN].token);
    Chunk sum = {};
    if (token - first < vocabulary) sum = load(table, size_t(token - first) * width + p.column, p.count);
    size_t position = min(batch.positions[p.row], context - 1);
    if (learned.data) sum += load(learned, position * width + p.column, p.count);
    store(x, p.offset, p.count, sum);
}

// The queries, the keys or the values.
struct Projected {
    // [rows, heads × size], with `stride` from row to row.
    Buffer x;
    uint64_t stride, heads;
    const float *bias, *norm_weight;
};

struct Angles {
    // [rows, half], which is 0 where nothing is rotated.
    const float *cos, *sin;
    uint64_t half;
};

// A warp for each head of each row. It rounds wherever the separate kernels of a pass would.
KERNEL cache_qkv(Buffer query, Projected queries, Projected keys, Projected values, float epsilon, float gain,
                 Angles angles, Batch batch, uint32_t rows, uint32_t size) {
    uint32_t warp = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    uint32_t all_heads = queries.heads + keys.heads + values.heads;
    uint32_t row = warp / all_heads, head = warp % all_heads;
    if (row >= rows || batch.starts[row] == PADDING) return;
    uint32_t kind = head < queries.heads ? 0 : head < queries.heads + keys.heads ? 1 : 2;
    Projected from = kind == 0 ? queries : kind == 1 ? keys : values;
    if (kind > 0) head = (head - queries.heads) % keys.heads;

    auto biased = [&](uint32_t column) {
        float x = get(from.x, row * from.stride + head * size + column);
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

    uint32_t position = batch.positions[row], half = angles.half;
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
