// The indexer of block-sparse attention, for a packed batch and for a decode step. One kernel scores the blocks of each
// row that is past the budget, and another keeps the best.
#pragma once

#include "attention_tiles.cuh"
#include "selection.cuh"

// The number of blocks of keys that one thread block scores.
constexpr uint32_t SCORED_BLOCKS = 256;

struct Indexer {
    // [rows, heads × size]
    Buffer queries;
    // [rows of this launch, stride]. No score is negative or NaN.
    float* scores;
    uint32_t stride;
    uint32_t first_row;
    uint32_t heads;
    uint32_t size;

    DEVICE uint32_t row() const { return first_row + blockIdx.x; }
    DEVICE float* row_scores() const { return scores + size_t(blockIdx.x) * stride; }
};

// Stores each row's key at its slot in the indexer's cache.
KERNEL cache_indexer_keys(Buffer keys, Batch batch, uint32_t rows, uint32_t size) {
    ChunkIndex p = thread_chunk(size);
    if (p.row >= rows || batch.starts[p.row] == PADDING) return;
    Selection dense = {};
    size_t slot = RowKeys(batch, dense, p.row).slot_at(batch.positions[p.row]);
    store({batch.cache[0], keys.is_bf16}, slot * size + p.column, p.count, load(keys, p.offset, p.count));
}

// Scores blocks on tensor cores, with up to 16 heads as the rows of one product. The grid is `[rows, parts]`.
KERNEL __launch_bounds__(WARP) score_blocks_128(Indexer indexer, Batch batch, Selection selection) {
    constexpr int SIZE = 128;
    uint32_t row = indexer.row();
    if (batch.starts[row] == PADDING) return;
    RowKeys keys(batch, selection, row);
    uint32_t first = blockIdx.y * SCORED_BLOCKS;
    if (first >= keys.candidates) return;

    const uint16_t* heads = (const uint16_t*)indexer.queries.data + size_t(row) * indexer.heads * SIZE;
    Operand<SIZE> query = load_tile(Head<SIZE>{heads, 1, 0, indexer.heads}, 0);
    using Stage = Streamed<SIZE, WARP>;
    auto fetch = [&](Stage& stage, uint32_t step) {
        stage.gather(selection.table(batch, 0), keys.indexer_slot(first + step * STEP + threadIdx.x));
    };
    uint32_t steps = (min(SCORED_BLOCKS, keys.candidates - first) + STEP - 1) / STEP;
    stream<Stage>(steps, fetch, [&](auto& stage, uint32_t step) {
        Accumulators<STEP> products = stage.dot(query);
        UNROLL for (int at = 0; at < STEP / 4; at++) {
            float score = fmaxf(products.at[at / 2][at % 2], 0) + fmaxf(products.at[at / 2][2 + at % 2], 0);
            UNROLL for (uint32_t lanes = 4; lanes < WARP; lanes *= 2) score += __shfl_xor_sync(ALL_LANES, score, lanes);
            uint32_t block = first + step * STEP + at / 2 * 8 + lane_column() + at % 2;
            if (threadIdx.x < 4 && block < keys.candidates) indexer.row_scores()[block] = score;
        }
    });
}

// Scores blocks for any heads and precision, with a thread for each block. The grid is `[rows, parts]`.
KERNEL __launch_bounds__(SCORED_BLOCKS) score_blocks_any(Indexer indexer, Batch batch, Selection selection) {
    uint32_t row = indexer.row();
    if (batch.starts[row] == PADDING) return;
    RowKeys keys(batch, selection, row);
    uint32_t block = blockIdx.y * SCORED_BLOCKS + threadIdx.x;
    if (block >= keys.candidates) return;

    Buffer table = {selection.table(batch, 0), indexer.queries.is_bf16};
    uint32_t size = indexer.size;
    size_t key = size_t(keys.indexer_slot(block)) * size;
    float score = 0;
    for (uint32_t head = 0; head < indexer.heads; head++) {
        size_t query = (size_t(row) * indexer.heads + head) * size;
        float product = 0;
        for (uint32_t column = 0; column < size; column += CHUNK) {
            uint32_t count = size - column;
            product += local_dot(load(indexer.queries, query + column, count), load(table, key + column, count));
        }
        score += fmaxf(product, 0);
    }
    indexer.row_scores()[block] = score;
}

// The radix select has a thread for each value of a byte.
constexpr uint32_t SELECT_THREADS = 256;

// A selection takes every score whose bits exceed `bits`, and the first `ties` of those that equal it.
struct Threshold {
    uint32_t bits;
    uint32_t ties;
};

// Finds the `budget`th largest score by a radix select. The bits of the scores have the order of their values.
DEVICE Threshold find_threshold(const float* scores, uint32_t count, uint32_t budget) {
    __shared__ uint32_t counts[SELECT_THREADS];
    // This holds the bytes that are known so far, and how many scores that start with them are still to be taken.
    Threshold found = {0, budget};
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[threadIdx.x] = 0;
        __syncthreads();
        for (uint32_t block = threadIdx.x; block < count; block += SELECT_THREADS) {
            uint32_t bytes = __float_as_uint(scores[block]) >> shift;
            if (bytes >> 8 == found.bits) atomicAdd(&counts[bytes & 0xff], 1u);
        }
        __syncthreads();
        uint32_t byte = 0xff - threadIdx.x;
        uint32_t equal = counts[byte];
        uint32_t larger = block_scan(equal).before;
        Threshold own = {found.bits << 8 | byte, found.ties - larger};
        found = broadcast(larger < found.ties && found.ties <= larger + equal, own);
    }
    return found;
}

// Writes each row's best blocks in ascending order. Each row gets one thread block.
KERNEL __launch_bounds__(SELECT_THREADS) keep_best_blocks(Indexer indexer, Batch batch, Selection selection) {
    uint32_t row = indexer.row();
    uint32_t* selected = selection.blocks + size_t(row) * selection.budget;
    uint32_t count = batch.starts[row] == PADDING ? 0 : RowKeys(batch, selection, row).candidates;
    if (count == 0) {
        for (uint32_t block = threadIdx.x; block < selection.budget; block += SELECT_THREADS) selected[block] = block;
        return;
    }
    const float* scores = indexer.row_scores();
    Threshold threshold = find_threshold(scores, count, selection.budget);

    // Each thread takes consecutive blocks. One scan counts the earlier threads' larger scores and their ties.
    uint32_t share = (count + SELECT_THREADS - 1) / SELECT_THREADS;
    uint32_t first = threadIdx.x * share;
    uint32_t end = min(first + share, count);
    uint64_t own = 0;
    for (uint32_t block = first; block < end; block++) {
        uint32_t bits = __float_as_uint(scores[block]);
        own += uint64_t(bits > threshold.bits) << 32 | (bits == threshold.bits);
    }
    uint64_t before = block_scan(own).before;
    uint32_t ties = uint32_t(before);
    uint32_t place = uint32_t(before >> 32) + min(ties, threshold.ties);
    for (uint32_t block = first; block < end; block++) {
        uint32_t bits = __float_as_uint(scores[block]);
        if (bits > threshold.bits || (bits == threshold.bits && ties < threshold.ties)) selected[place++] = block;
        ties += bits == threshold.bits;
    }
}
