// The backward pass of block-sparse attention for the rows past the budget, in bfloat16 on tensor cores. The forward
// pass is in attention_paged.cuh.
//
// The equations are those of attention_backward.cuh, and again no two blocks add to the same element. For dQ, a block
// owns one token's GQA group and streams its selected keys. For dK and dV, a block owns `KEY_TILE` consecutive keys and
// streams only the queries that attend to any of them. In both, all warps own the same rows, and each accumulates
// `WARP_COLUMNS` of their columns.
#pragma once

#include "attention_backward.cuh"
#include "attention_paged.cuh"

constexpr uint32_t WARP_COLUMNS = 64;
constexpr uint32_t KEY_TILE = 16;
// The most rows of queries that one launch for dK and dV covers.
constexpr uint32_t MAX_CHUNK_ROWS = 2048;

template <int SIZE>
constexpr uint32_t SPARSE_THREADS = SIZE / WARP_COLUMNS * WARP;

// `load_tile` and `lane_row` give each warp its own rows. Counting from this row gives every warp those from `first`.
DEVICE uint32_t same_rows(uint32_t first) { return first - threadIdx.x / WARP * 16; }
DEVICE uint32_t warp_column() { return threadIdx.x / WARP * WARP_COLUMNS; }

// Computes dQ. The grid is `[tokens × key heads × tiles of a GQA group]`.
template <int SIZE>
DEVICE void sparse_query_gradients(uint16_t* d_query, BackwardInputs saved, Shape shape, Batch batch,
                                   Selection selection) {
    GroupTile own(shape.query_heads, shape.key_heads);
    if (batch.starts[own.row] == PADDING) return;
    RowKeys keys(batch, selection, own.row);
    uint32_t first = same_rows(own.first_member);
    auto members = [&](const uint16_t* data) { return Head<SIZE>{data + own.first_head * SIZE, 1, 0, own.group}; };
    Operand<SIZE> query = load_tile(members(saved.query), first);
    Operand<SIZE> output = load_tile(members(saved.output), first);
    Operand<SIZE> d_output = load_tile(members(saved.d_output), first);

    float log_sum_exp[2] = {};
    float delta[2];
    UNROLL for (int half = 0; half < 2; half++) {
        delta[half] = row_dot(output, d_output, half);
        uint32_t member = first + lane_row(half);
        if (member >= own.group) continue;
        size_t index = size_t(own.key_head * own.group + member) * shape.tokens + own.row;
        log_sum_exp[half] = saved.log_sum_exp[index];
        if (threadIdx.x < WARP && lane_column() == 0) saved.delta[index] = delta[half];
    }

    Accumulators<WARP_COLUMNS> sums = {};
    using Stage = KeysAndValues<SIZE, SPARSE_THREADS<SIZE>>;
    auto fetch = [&](Stage& stage, uint32_t step) {
        uint32_t head = keys.slot(step * STEP + threadIdx.x % WARP) * shape.key_heads + own.key_head;
        stage.key.gather(saved.key, head);
        stage.value.gather(saved.value, head);
    };
    stream<Stage>((keys.count + STEP - 1) / STEP, fetch, [&](auto& stage, uint32_t step) {
        Accumulators<STEP> scores = stage.key.dot(query);
        Accumulators<STEP> d = stage.value.dot(d_output);
        UNROLL for (int n = 0; n < STEP / 8; n++) {
            UNROLL for (int i = 0; i < 4; i++) {
                bool sees = step * STEP + 8 * n + lane_column() + i % 2 < keys.count;
                softmax_backward(scores.at[n][i], d.at[n][i], sees, shape.scaling, log_sum_exp[i / 2], delta[i / 2]);
            }
        }
        stage.key.add_to(sums, as_operand(d), warp_column());
    });

    UNROLL for (int half = 0; half < 2; half++) {
        uint32_t member = first + lane_row(half);
        if (member < own.group) store_row(d_query + (own.first_head + member) * SIZE + warp_column(), sums, half);
    }
}

// The transpose of the selection, for a chunk of consecutive rows of queries.
struct KeyMasks {
    // [tiles of keys, rows]: bit `k` says whether the query attends to key `k` of the tile.
    uint32_t* masks;
    uint32_t first_row;
    uint32_t rows;
};

// Fills in the masks, which start as zeros. Each row of the chunk gets one block. Each bit is added once.
KERNEL mark_selected_keys(KeyMasks chunk, Batch batch, Selection selection) {
    uint32_t row = chunk.first_row + blockIdx.x;
    if (batch.starts[row] == PADDING) return;
    RowKeys keys(batch, selection, row);
    for (uint32_t index = threadIdx.x; index < keys.count; index += blockDim.x) {
        uint32_t key = keys.slot(index);
        atomicAdd(&chunk.masks[size_t(key / KEY_TILE) * chunk.rows + blockIdx.x], 1u << key % KEY_TILE);
    }
}

// Lists the chunk's queries that attend to this block's tile of keys, in order, and returns their number. An entry has
// the query's index in the chunk above its mask.
DEVICE uint32_t list_queries(uint32_t* list, KeyMasks chunk) {
    const uint32_t* masks = chunk.masks + size_t(blockIdx.x) * chunk.rows;
    uint32_t share = (chunk.rows + blockDim.x - 1) / blockDim.x;
    uint32_t first = threadIdx.x * share;
    uint32_t end = min(first + share, chunk.rows);
    uint32_t own = 0;
    for (uint32_t query = first; query < end; query++) own += masks[query] != 0;
    PrefixSum scan = block_scan(own);
    uint32_t place = scan.before;
    for (uint32_t query = first; query < end; query++) {
        if (masks[query] != 0) list[place++] = query << KEY_TILE | masks[query] % (1 << KEY_TILE);
    }
    __syncthreads();
    return scan.total;
}

template <int SIZE>
struct SelectingQueries {
    Streamed<SIZE, SPARSE_THREADS<SIZE>> query;
    Streamed<SIZE, SPARSE_THREADS<SIZE>> d_output;
    float log_sum_exp[STEP];
    float delta[STEP];
    uint32_t mask[STEP];
};

// Adds one chunk of queries' part to dK and dV. The grid is `[tiles of keys, key heads]`.
template <int SIZE>
DEVICE void sparse_key_gradients(float* d_key, float* d_value, BackwardInputs saved, Shape shape, KeyMasks chunk) {
    __shared__ uint32_t list[MAX_CHUNK_ROWS];
    uint32_t group = shape.query_heads / shape.key_heads;
    // The streamed rows are the heads of the listed queries.
    uint32_t count = list_queries(list, chunk) * group;
    if (count == 0) return;
    uint32_t first = same_rows(blockIdx.x * KEY_TILE);
    auto key_rows = [&](const uint16_t* data) { return Head<SIZE>{data, shape.key_heads, blockIdx.y, shape.tokens}; };
    Operand<SIZE> key = load_tile(key_rows(saved.key), first);
    Operand<SIZE> value = load_tile(key_rows(saved.value), first);

    Accumulators<WARP_COLUMNS> key_sums = {};
    Accumulators<WARP_COLUMNS> value_sums = {};
    auto fetch = [&](SelectingQueries<SIZE>& stage, uint32_t step) {
        uint32_t index = step * STEP + threadIdx.x % WARP;
        uint32_t entry = list[min(index, count - 1) / group];
        uint32_t row = chunk.first_row + (entry >> KEY_TILE);
        uint32_t head = blockIdx.y * group + index % group;
        stage.query.gather(saved.query, row * shape.query_heads + head);
        stage.d_output.gather(saved.d_output, row * shape.query_heads + head);
        if (threadIdx.x >= STEP) return;
        start_copy<4>(&stage.log_sum_exp[threadIdx.x], saved.log_sum_exp + size_t(head) * shape.tokens + row, true);
        start_copy<4>(&stage.delta[threadIdx.x], saved.delta + size_t(head) * shape.tokens + row, true);
        stage.mask[threadIdx.x] = index < count ? entry : 0;
    };
    stream<SelectingQueries<SIZE>>((count + STEP - 1) / STEP, fetch, [&](auto& stage, uint32_t) {
        // With the largest heads, there are too few registers to keep the values from one step to the next.
        if constexpr (SIZE > 128) value = load_tile(key_rows(saved.value), first);
        Accumulators<STEP> d = stage.d_output.dot(value);
        Accumulators<STEP> weights = stage.query.dot(key);
        UNROLL for (int n = 0; n < STEP / 8; n++) {
            UNROLL for (int i = 0; i < 4; i++) {
                uint32_t column = 8 * n + lane_column() + i % 2;
                bool sees = stage.mask[column] >> lane_row(i / 2) % KEY_TILE & 1;
                softmax_backward(weights.at[n][i], d.at[n][i], sees, shape.scaling, stage.log_sum_exp[column],
                                 stage.delta[column]);
            }
        }
        stage.d_output.add_to(value_sums, as_operand(weights), warp_column());
        stage.query.add_to(key_sums, as_operand(d), warp_column());
    });

    UNROLL for (int half = 0; half < 2; half++) {
        if (first + lane_row(half) >= shape.tokens) continue;
        size_t offset = key_rows(nullptr).offset(first + lane_row(half)) + warp_column() + lane_column();
        UNROLL for (int at = 0; at < WARP_COLUMNS / 4; at++) {
            d_key[offset + at / 2 * 8 + at % 2] += key_sums.at[at / 2][2 * half + at % 2];
            d_value[offset + at / 2 * 8 + at % 2] += value_sums.at[at / 2][2 * half + at % 2];
        }
    }
}

#define SPARSE_BACKWARD_FOR(SIZE)                                                                  \
    KERNEL __launch_bounds__(SPARSE_THREADS<SIZE>) sparse_query_gradients_##SIZE(                  \
        uint16_t* d_query, BackwardInputs saved, Shape shape, Batch batch, Selection selection) {  \
        sparse_query_gradients<SIZE>(d_query, saved, shape, batch, selection);                     \
    }                                                                                              \
    KERNEL __launch_bounds__(SPARSE_THREADS<SIZE>) sparse_key_gradients_##SIZE(                    \
        float* d_key, float* d_value, BackwardInputs saved, Shape shape, KeyMasks chunk) {         \
        sparse_key_gradients<SIZE>(d_key, d_value, saved, shape, chunk);                           \
    }

SPARSE_BACKWARD_FOR(64)
SPARSE_BACKWARD_FOR(128)
SPARSE_BACKWARD_FOR(256)
