// The forward pass of attention where flash-attn's build has no kernel: with a window, or with heads of 256.
//
// As for flash-attn, each segment has its own copy of the keys that lead up to it. A block takes a tile of one
// segment's queries, and streams only the keys within their windows.
#pragma once

#include "attention_tiles.cuh"

// Copies ranges of rows end to end. Range `r` starts at `sources[r]` in the pack, and at `starts[r]` in the copies.
KERNEL copy_key_ranges(Buffer key_copies, Buffer value_copies, Buffer keys, Buffer values, const uint32_t* sources,
                       const uint32_t* starts, uint32_t ranges, uint32_t width) {
    Place p = own_place(width);
    if (p.row >= starts[ranges]) return;
    uint32_t range = group_of(p.row, starts, ranges);
    size_t source = size_t(sources[range] + p.row - starts[range]) * width + p.column;
    store(key_copies, p.offset, p.count, load(keys, source, p.count));
    store(value_copies, p.offset, p.count, load(values, source, p.count));
}

struct Unshared {
    // [segments + 1], and [tiles, 2]: a segment, and a row of the queries.
    const uint32_t *query_ends, *key_ends, *tiles;
};

// The grid is [tiles, query heads]. `log_sum_exp` is [query heads, tokens].
template <int SIZE>
DEVICE void attend(uint16_t* out, float* log_sum_exp, const uint16_t* queries, const uint16_t* keys,
                   const uint16_t* values, Shape shape, uint32_t window, Unshared layout) {
    uint32_t segment = layout.tiles[2 * blockIdx.x], tile = layout.tiles[2 * blockIdx.x + 1], head = blockIdx.y;
    uint32_t end = layout.query_ends[segment + 1], key_head = head / (shape.query_heads / shape.key_heads);
    // Among the keys: the first query's own, the first that it sees, and the end of those that any sees.
    uint32_t own = layout.key_ends[segment + 1] - (end - tile), last = own + min(TILE, end - tile);
    uint32_t first = own + 1 - min(window, own + 1 - layout.key_ends[segment]);
    Head<SIZE> of_query = {queries, shape.query_heads, head, end};
    Operand<SIZE> query = load_tile(of_query, tile);

    using Stage = KeysAndValues<SIZE, TILE_THREADS>;
    auto fetch = [&](Stage& stage, uint32_t step) {
        stage.key.fetch({keys, shape.key_heads, key_head, last}, first + step * STEP);
        stage.value.fetch({values, shape.key_heads, key_head, last}, first + step * STEP);
    };
    Softmax<SIZE> softmax;
    stream<Stage>((last - first + STEP - 1) / STEP, fetch, [&](auto& stage, uint32_t step) {
        // A later key's distance wraps round to more than any window.
        auto sees = [&](int half, uint32_t key) { return own + own_row(half) - (first + step * STEP + key) < window; };
        softmax.take_in(query, stage, shape.scale, sees);
    });

    UNROLL for (int half = 0; half < 2; half++) {
        float log_sum = softmax.finish(half);
        uint32_t row = tile + own_row(half);
        if (row >= end) continue;
        if (own_column() == 0) log_sum_exp[size_t(head) * shape.tokens + row] = log_sum;
        UNROLL for (int n = 0; n < SIZE / 8; n++) {
            const float* sums = softmax.sums.at[n] + 2 * half;
            *(uint32_t*)(out + of_query.offset(row) + 8 * n + own_column()) = pack(sums[0], sums[1]);
        }
    }
}

#define FORWARD_FOR(SIZE)                                                                                          \
    KERNEL __launch_bounds__(TILE_THREADS) attend_##SIZE(uint16_t* out, float* log_sum_exp, const uint16_t* queries, \
                                                         const uint16_t* keys, const uint16_t* values, Shape shape, \
                                                         uint32_t window, Unshared layout) {                       \
        attend<SIZE>(out, log_sum_exp, queries, keys, values, shape, window, layout);                              \
    }

FORWARD_FOR(64)
FORWARD_FOR(128)
FORWARD_FOR(256)
