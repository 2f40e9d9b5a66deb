// The forward pass of attention for the cases that our build of flash-attn lacks: sliding windows, soft caps, and
// heads of 256.
//
// As with flash-attn, each segment has its own copy of the keys that it attends to. A block takes one tile of a
// segment's queries, and streams only the keys within their windows.
#pragma once

#include "attention_tiles.cuh"

// Concatenates ranges of rows. Range `r` starts at `sources[r]` in the packed batch, and at `starts[r]` in the copies.
KERNEL copy_key_ranges(Buffer key_copies, Buffer value_copies, Buffer keys, Buffer values, const uint32_t* sources,
                       const uint32_t* starts, uint32_t ranges, uint32_t width) {
    ChunkIndex p = thread_chunk(width);
    if (p.row >= starts[ranges]) return;
    uint32_t range = group_of(p.row, starts, ranges);
    size_t source = size_t(sources[range] + p.row - starts[range]) * width + p.column;
    store(key_copies, p.offset, p.count, load(keys, source, p.count));
    store(value_copies, p.offset, p.count, load(values, source, p.count));
}

struct Unshared {
    // [segments + 1]: the cumulative lengths of the queries and of the keys.
    const uint32_t* query_ends;
    const uint32_t* key_ends;
    // [tiles, 2]: each tile's segment, and its first row of queries.
    const uint32_t* tiles;
};

// The grid is `[tiles, query heads]`. `log_sum_exp` is `[query heads, tokens]`.
template <int SIZE>
DEVICE void attend(uint16_t* out, float* log_sum_exp, const uint16_t* queries, const uint16_t* keys,
                   const uint16_t* values, Shape shape, uint32_t window, Unshared layout) {
    uint32_t segment = layout.tiles[2 * blockIdx.x];
    uint32_t tile = layout.tiles[2 * blockIdx.x + 1];
    uint32_t head = blockIdx.y;
    uint32_t end = layout.query_ends[segment + 1];
    uint32_t key_head = head / (shape.query_heads / shape.key_heads);
    // These are rows of the keys. `diagonal` belongs to the tile's first query, and the tile attends to `first..last`.
    uint32_t diagonal = layout.key_ends[segment + 1] - (end - tile);
    uint32_t last = diagonal + min(TILE, end - tile);
    uint32_t first = diagonal + 1 - min(window, diagonal + 1 - layout.key_ends[segment]);
    Head<SIZE> query_rows = {queries, shape.query_heads, head, end};
    Operand<SIZE> query = load_tile(query_rows, tile);

    using Stage = KeysAndValues<SIZE, TILE_THREADS>;
    auto fetch = [&](Stage& stage, uint32_t step) {
        stage.key.fetch({keys, shape.key_heads, key_head, last}, first + step * STEP);
        stage.value.fetch({values, shape.key_heads, key_head, last}, first + step * STEP);
    };
    OnlineSoftmax<SIZE> softmax;
    stream<Stage>((last - first + STEP - 1) / STEP, fetch, [&](auto& stage, uint32_t step) {
        // The distance to a later key is negative, so as an unsigned number it exceeds any window.
        auto sees = [&](int half, uint32_t key) {
            return diagonal + lane_row(half) - (first + step * STEP + key) < window;
        };
        softmax.add_step(query, stage, shape.scaling, sees);
    });

    // The largest heads have no register to keep this in during the loop, so it is read again.
    tile = ((const volatile uint32_t*)layout.tiles)[2 * blockIdx.x + 1];
    UNROLL for (int half = 0; half < 2; half++) {
        float log_sum = softmax.finish(half);
        uint32_t row = tile + lane_row(half);
        if (row >= end) continue;
        if (lane_column() == 0) log_sum_exp[size_t(head) * shape.tokens + row] = log_sum;
        store_row(out + query_rows.offset(row), softmax.sums, half);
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
