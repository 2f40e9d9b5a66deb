// Paged attention for decoding. Long contexts are split among blocks (split-K, as in flash-decoding).
//
// A block is one warp, which streams one *split* of one sequence's pages. `join_splits` then combines the splits'
// results. On tensor cores, the query heads that share a KV head are the rows of one product, so the KV cache is read
// only once.
//
// Block-sparse attention attends to a row's selected keys as if they were its whole sequence, and gathers them in place
// of each page. The same kernel is the forward pass of a packed batch's rows past the budget.
#pragma once

#include "attention_tiles.cuh"
#include "selection.cuh"

static_assert(STEP == PAGE && WARP == PAGE);
// The query heads in one block.
constexpr uint32_t GROUP_ROWS = 16;
constexpr uint32_t MIN_PAGES_PER_SPLIT = 4;

// The positions `first..end` that a row attends to, and how their pages are divided into splits.
struct VisibleKeys {
    uint32_t first;
    uint32_t end;
    uint32_t pages_per_split;

    DEVICE uint32_t splits() const { return ((end - 1) / PAGE - first / PAGE) / pages_per_split + 1; }
    // These describe this block's split.
    DEVICE uint32_t first_page() const { return first / PAGE + blockIdx.y * pages_per_split; }
    DEVICE uint32_t pages() const { return min(pages_per_split, (end - 1) / PAGE + 1 - first_page()); }
    DEVICE bool has(uint32_t step, uint32_t key) const {
        return (first_page() + step) * PAGE + key - first < end - first;
    }
};

struct Splits {
    // [rows, query heads, max_splits, size]. For a packed batch, which has one split, it is bfloat16.
    float* outputs;
    // [rows, query heads, max_splits]
    float* log_sum_exp;
    uint32_t max_splits;
    uint32_t query_heads;
    uint32_t key_heads;
    uint32_t window;
    Scaling scaling;

    DEVICE VisibleKeys visible_keys(uint32_t position) const {
        uint32_t first = position + 1 - min(window, position + 1);
        return {first, position + 1, max(MIN_PAGES_PER_SPLIT, (position / PAGE - first / PAGE) / max_splits + 1)};
    }
};

// This block's query heads, in a grid whose first axis is `rows × key heads × tiles of a GQA group`.
struct GroupTile {
    uint32_t group;
    uint32_t row;
    uint32_t key_head;
    // The index of the group's first head among the heads of all rows, and of the tile's first head within the group.
    size_t first_head;
    uint32_t first_member;

    DEVICE GroupTile(uint32_t query_heads, uint32_t key_heads) {
        group = query_heads / key_heads;
        uint32_t tiles = (group + GROUP_ROWS - 1) / GROUP_ROWS;
        row = blockIdx.x / tiles / key_heads;
        key_head = blockIdx.x / tiles % key_heads;
        first_head = size_t(row) * query_heads + key_head * group;
        first_member = blockIdx.x % tiles * GROUP_ROWS;
    }
};

// The grid is `[rows × key heads × tiles of a GQA group, max_splits]`.
template <int SIZE, bool SPARSE>
DEVICE void attend_split(const uint16_t* queries, Batch batch, Splits splits, Selection selection) {
    GroupTile own(splits.query_heads, splits.key_heads);
    RowKeys keys(batch, selection, own.row);
    VisibleKeys visible = splits.visible_keys(keys.count - 1);
    if (batch.starts[own.row] == PADDING || blockIdx.y >= visible.splits()) return;

    Operand<SIZE> query = load_tile(Head<SIZE>{queries + own.first_head * SIZE, 1, 0, own.group}, own.first_member);
    using Stage = KeysAndValues<SIZE, WARP>;
    auto fetch = [&](Stage& stage, uint32_t step) {
        uint32_t page = visible.first_page() + step;
        if constexpr (SPARSE) {
            uint32_t head = keys.slot(page * PAGE + threadIdx.x) * splits.key_heads + own.key_head;
            stage.key.gather(selection.table(batch, 0), head);
            stage.value.gather(selection.table(batch, 1), head);
        } else {
            size_t start = size_t(keys.pages[page]) * PAGE * splits.key_heads * SIZE;
            uint32_t count = min(PAGE, visible.end - page * PAGE);
            auto rows = [&](void* table) {
                return Head<SIZE>{(uint16_t*)table + start, splits.key_heads, own.key_head, count};
            };
            stage.key.template fetch<SIZE <= 128>(rows(batch.cache[0]), 0);
            stage.value.template fetch<SIZE <= 128>(rows(batch.cache[1]), 0);
        }
    };
    OnlineSoftmax<SIZE> softmax;
    stream<Stage>(visible.pages(), fetch, [&](auto& stage, uint32_t step) {
        softmax.add_step(query, stage, splits.scaling, [&](int, uint32_t key) { return visible.has(step, key); });
    });

    UNROLL for (int half = 0; half < 2; half++) {
        float log_sum = softmax.finish(half);
        uint32_t member = own.first_member + lane_row(half);
        if (member >= own.group) continue;
        size_t split = (own.first_head + member) * splits.max_splits + blockIdx.y;
        if (lane_column() == 0) splits.log_sum_exp[split] = log_sum;
        if (selection.is_packed()) store_row((uint16_t*)splits.outputs + split * SIZE, softmax.sums, half);
        else store_row(splits.outputs + split * SIZE, softmax.sums, half);
    }
}

#define SPLIT_FOR(SIZE)                                                                                         \
    KERNEL __launch_bounds__(WARP) attend_split_##SIZE(const uint16_t* queries, Batch batch, Splits splits) {   \
        attend_split<SIZE, false>(queries, batch, splits, {});                                                  \
    }                                                                                                           \
    KERNEL __launch_bounds__(WARP) attend_selected_##SIZE(const uint16_t* queries, Batch batch, Splits splits,  \
                                                          Selection selection) {                                \
        attend_split<SIZE, true>(queries, batch, splits, selection);                                            \
    }

SPLIT_FOR(64)
SPLIT_FOR(128)
SPLIT_FOR(256)

// The most chunks of a head's output that one lane accumulates.
constexpr uint32_t CHUNKS_IN_LANE = 4;

// Handles any head size and precision, without tensor cores. A lane scores one key of each page, and accumulates some
// columns of all the page's values. The grid is `[rows × query heads, max_splits]`.
KERNEL __launch_bounds__(WARP) attend_split_any(Buffer queries, Batch batch, Splits splits, Selection selection,
                                                uint32_t size) {
    uint32_t row = blockIdx.x / splits.query_heads;
    uint32_t lane = threadIdx.x;
    uint32_t key_head = blockIdx.x % splits.query_heads / (splits.query_heads / splits.key_heads);
    RowKeys row_keys(batch, selection, row);
    VisibleKeys visible = splits.visible_keys(row_keys.count - 1);
    if (batch.starts[row] == PADDING || blockIdx.y >= visible.splits()) return;

    Buffer keys = {batch.cache[0], queries.is_bf16};
    Buffer values = {batch.cache[1], queries.is_bf16};
    __shared__ float weights[PAGE];
    __shared__ size_t offsets[PAGE];
    float largest = -INFINITY;
    float total = 0;
    Chunk sums[CHUNKS_IN_LANE] = {};
    for (uint32_t step = 0; step < visible.pages(); step++) {
        size_t slot = row_keys.slot((visible.first_page() + step) * PAGE + lane);
        size_t offset = (slot * splits.key_heads + key_head) * size;
        float score = 0;
        for (uint32_t column = 0; column < size && visible.has(step, lane); column += CHUNK) {
            Chunk query = load(queries, size_t(blockIdx.x) * size + column, size - column);
            score += local_dot(query, load(keys, offset + column, size - column));
        }
        if (splits.scaling.cap != 0) score = splits.scaling.capped(score);
        score = visible.has(step, lane) ? score * splits.scaling.scale : -INFINITY;
        float new_max = fmaxf(largest, warp_max(score));
        float factor = expf(largest - new_max);
        __syncthreads();
        weights[lane] = expf(score - new_max);
        offsets[lane] = offset;
        __syncthreads();
        largest = new_max;
        total = total * factor + weights[lane];
        UNROLL for (uint32_t at = 0; at < CHUNKS_IN_LANE; at++) {
            uint32_t column = (at * WARP + lane) * CHUNK;
            EACH(i) sums[at].at[i] *= factor;
            for (uint32_t key = 0; key < PAGE && column < size; key++) {
                if (!visible.has(step, key)) continue;
                Chunk value = load(values, offsets[key] + column, size - column);
                EACH(i) sums[at].at[i] += weights[key] * value.at[i];
            }
        }
    }

    size_t split = size_t(blockIdx.x) * splits.max_splits + blockIdx.y;
    total = warp_sum(total);
    if (lane == 0) splits.log_sum_exp[split] = largest + logf(total);
    UNROLL for (uint32_t at = 0; at < CHUNKS_IN_LANE; at++) {
        uint32_t column = (at * WARP + lane) * CHUNK;
        EACH(i) sums[at].at[i] /= total;
        if (column < size) store({splits.outputs, false}, split * size + column, size - column, sums[at]);
    }
}

// Combines the splits into `out`, which is `[rows × query heads, size]`. A sink counts as one more split, with no
// values.
KERNEL join_splits(Buffer out, Batch batch, Splits splits, Selection selection, const float* sinks, uint32_t rows,
                   uint32_t size) {
    ChunkIndex p = thread_chunk(size);
    uint32_t row = p.row / splits.query_heads;
    if (row >= rows || batch.starts[row] == PADDING) return;
    uint32_t count = splits.visible_keys(RowKeys(batch, selection, row).count - 1).splits();
    size_t first = size_t(p.row) * splits.max_splits;

    float sink = sinks ? sinks[p.row % splits.query_heads] : -INFINITY;
    float largest = sink;
    for (uint32_t at = 0; at < count; at++) largest = fmaxf(largest, splits.log_sum_exp[first + at]);
    float total = __expf(sink - largest);
    Chunk sum = {};
    for (uint32_t at = 0; at < count; at++) {
        float weight = __expf(splits.log_sum_exp[first + at] - largest);
        Chunk part = load({splits.outputs, false}, (first + at) * size + p.column, p.count);
        total += weight;
        EACH(i) sum.at[i] += weight * part.at[i];
    }
    EACH(i) sum.at[i] /= total;
    store(out, p.offset, p.count, sum);
}
