// Decoding's attention over the paged cache, with long contexts split (split-K).
//
// A block is one warp, which streams one *split* of one sequence's pages. `join_splits` then weighs the splits' results
// together. On tensor cores, the query heads that share a key head are the rows of one product, so the cache is read
// once.
#pragma once

#include "attention_tiles.cuh"
#include "decode.cuh"

static_assert(STEP == PAGE && WARP == PAGE);
// Of query heads in a block, and of pages in a split.
constexpr uint32_t GROUP_ROWS = 16, FEWEST_PAGES = 4;

// The keys that a row sees, and how their pages are divided.
struct Seen {
    uint32_t first, end, pages_in_each;

    DEVICE uint32_t splits() const { return ((end - 1) / PAGE - first / PAGE) / pages_in_each + 1; }
    // Those of this block's split.
    DEVICE uint32_t first_page() const { return first / PAGE + blockIdx.y * pages_in_each; }
    DEVICE uint32_t pages() const { return min(pages_in_each, (end - 1) / PAGE + 1 - first_page()); }
    DEVICE bool has(uint32_t step, uint32_t key) const {
        return (first_page() + step) * PAGE + key - first < end - first;
    }
};

struct Splits {
    // [rows, query heads, most, size], and [rows, query heads, most].
    float *outputs, *log_sum_exp;
    uint32_t most, query_heads, key_heads;
    float scale;
    uint64_t window;

    DEVICE Seen seen_from(uint32_t position) const {
        uint32_t first = position + 1 - min(uint32_t(window), position + 1);
        return {first, position + 1, max(FEWEST_PAGES, (position / PAGE - first / PAGE) / most + 1)};
    }
};

// The grid is [rows × key heads × tiles of a group, most splits].
template <int SIZE>
DEVICE void attend_split(const uint16_t* queries, Batch batch, Splits splits) {
    uint32_t group = splits.query_heads / splits.key_heads, tiles = (group + GROUP_ROWS - 1) / GROUP_ROWS;
    uint32_t row = blockIdx.x / tiles / splits.key_heads, key_head = blockIdx.x / tiles % splits.key_heads;
    Seen seen = splits.seen_from(batch.positions[row]);
    if (batch.starts[row] == PADDING || blockIdx.y >= seen.splits()) return;

    size_t first_head = size_t(row) * splits.query_heads + key_head * group;
    uint32_t first_member = blockIdx.x % tiles * GROUP_ROWS;
    Operand<SIZE> query = load_tile(Head<SIZE>{queries + first_head * SIZE, 1, 0, group}, first_member);
    const uint32_t* pages = batch.pages + batch.starts[row] + seen.first_page();
    using Stage = KeysAndValues<SIZE, WARP>;
    auto fetch = [&](Stage& stage, uint32_t step) {
        size_t start = size_t(pages[step]) * PAGE * splits.key_heads * SIZE;
        uint32_t keys = min(PAGE, seen.end - (seen.first_page() + step) * PAGE);
        auto page = [&](void* table) { return Head<SIZE>{(uint16_t*)table + start, splits.key_heads, key_head, keys}; };
        stage.key.template fetch<SIZE <= 128>(page(batch.cache[0]), 0);
        stage.value.template fetch<SIZE <= 128>(page(batch.cache[1]), 0);
    };
    Softmax<SIZE> softmax;
    stream<Stage>(seen.pages(), fetch, [&](auto& stage, uint32_t step) {
        softmax.take_in(query, stage, splits.scale, [&](int, uint32_t key) { return seen.has(step, key); });
    });

    UNROLL for (int half = 0; half < 2; half++) {
        float log_sum = softmax.finish(half);
        uint32_t member = first_member + own_row(half);
        if (member >= group) continue;
        size_t split = (first_head + member) * splits.most + blockIdx.y;
        if (own_column() == 0) splits.log_sum_exp[split] = log_sum;
        UNROLL for (int n = 0; n < SIZE / 8; n++) {
            const float* sums = softmax.sums.at[n] + 2 * half;
            *(float2*)(splits.outputs + split * SIZE + 8 * n + own_column()) = {sums[0], sums[1]};
        }
    }
}

#define SPLIT_FOR(SIZE)                                                                                       \
    KERNEL __launch_bounds__(WARP) attend_split_##SIZE(const uint16_t* queries, Batch batch, Splits splits) { \
        attend_split<SIZE>(queries, batch, splits);                                                           \
    }

SPLIT_FOR(64)
SPLIT_FOR(128)
SPLIT_FOR(256)

// The chunks of a head that a lane can add up.
constexpr uint32_t CHUNKS_IN_LANE = 4;

// For any size and precision, without tensor cores. A lane scores one key of each page, and adds up some columns of all
// its values. The grid is [rows × query heads, most splits].
KERNEL __launch_bounds__(WARP) attend_split_any(Buffer queries, Batch batch, Splits splits, uint32_t size) {
    uint32_t row = blockIdx.x / splits.query_heads, lane = threadIdx.x;
    uint32_t key_head = blockIdx.x % splits.query_heads / (splits.query_heads / splits.key_heads);
    Seen seen = splits.seen_from(batch.positions[row]);
    if (batch.starts[row] == PADDING || blockIdx.y >= seen.splits()) return;

    Buffer keys = {batch.cache[0], queries.is_bf16}, values = {batch.cache[1], queries.is_bf16};
    __shared__ float weights[PAGE];
    float largest = -INFINITY, total = 0;
    Chunk sums[CHUNKS_IN_LANE] = {};
    for (uint32_t step = 0; step < seen.pages(); step++) {
        size_t page = batch.pages[batch.starts[row] + seen.first_page() + step];
        auto offset = [&](uint32_t key) { return ((page * PAGE + key) * splits.key_heads + key_head) * size; };
        float score = 0;
        for (uint32_t column = 0; column < size && seen.has(step, lane); column += CHUNK) {
            Chunk query = load(queries, size_t(blockIdx.x) * size + column, size - column);
            score += own_dot(query, load(keys, offset(lane) + column, size - column));
        }
        score = seen.has(step, lane) ? score * splits.scale : -INFINITY;
        float larger = fmaxf(largest, warp_max(score)), factor = expf(largest - larger);
        __syncthreads();
        weights[lane] = expf(score - larger);
        __syncthreads();
        largest = larger;
        total = total * factor + weights[lane];
        UNROLL for (uint32_t at = 0; at < CHUNKS_IN_LANE; at++) {
            uint32_t column = (at * WARP + lane) * CHUNK;
            EACH(i) sums[at].at[i] *= factor;
            for (uint32_t key = 0; key < PAGE && column < size; key++) {
                if (!seen.has(step, key)) continue;
                Chunk value = load(values, offset(key) + column, size - column);
                EACH(i) sums[at].at[i] += weights[key] * value.at[i];
            }
        }
    }

    size_t split = size_t(blockIdx.x) * splits.most + blockIdx.y;
    total = warp_sum(total);
    if (lane == 0) splits.log_sum_exp[split] = largest + logf(total);
    UNROLL for (uint32_t at = 0; at < CHUNKS_IN_LANE; at++) {
        uint32_t column = (at * WARP + lane) * CHUNK;
        EACH(i) sums[at].at[i] /= total;
        if (column < size) store({splits.outputs, false}, split * size + column, size - column, sums[at]);
    }
}

// `out` is [rows × query heads, size]. A sink is one more split, with no values.
KERNEL join_splits(Buffer out, Batch batch, Splits splits, const float* sinks, uint32_t rows, uint32_t size) {
    Place p = own_place(size);
    uint32_t row = p.row / splits.query_heads;
    if (row >= rows || batch.starts[row] == PADDING) return;
    uint32_t count = splits.seen_from(batch.positions[row]).splits();
    size_t first = size_t(p.row) * splits.most;

    float sink = sinks ? sinks[p.row % splits.query_heads] : -INFINITY, largest = sink;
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
