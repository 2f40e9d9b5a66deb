// Decoding's attention over the paged cache, in bfloat16 on tensor cores, with long contexts split (split-K).
//
// A block is one warp. It takes the query heads that share a key head as the rows of one product, so the cache is read
// once, and streams one *split* of one sequence's pages. `join_splits` then weighs the splits' results together.
#pragma once

#include "attention_tiles.cuh"
#include "decode.cuh"

static_assert(STEP == PAGE);
// Of query heads in a block, and of pages in a split.
constexpr uint32_t GROUP_ROWS = 16, FEWEST_PAGES = 4;

struct Splits {
    // [rows, query heads, most, size], and [rows, query heads, most].
    float *outputs, *log_sum_exp;
    uint32_t most, query_heads, key_heads;
    float scale;

    DEVICE uint32_t pages_in_each(uint32_t position) const { return max(FEWEST_PAGES, position / PAGE / most + 1); }
};

template <int SIZE>
struct PageStage {
    Streamed<SIZE, WARP> key, value;
};

// The largest or the sum over the four lanes that hold a row.
template <class Combine>
DEVICE float along_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// The grid is [rows × key heads × tiles of a group, most splits].
template <int SIZE>
DEVICE void attend_split(const uint16_t* queries, Batch batch, Splits splits) {
    uint32_t group = splits.query_heads / splits.key_heads, tiles = (group + GROUP_ROWS - 1) / GROUP_ROWS;
    uint32_t row = blockIdx.x / tiles / splits.key_heads, key_head = blockIdx.x / tiles % splits.key_heads;
    if (batch.starts[row] == PADDING) return;
    uint32_t keys = batch.positions[row] + 1, each = splits.pages_in_each(keys - 1), first_page = blockIdx.y * each;
    if (first_page * PAGE >= keys) return;

    size_t first_head = size_t(row) * splits.query_heads + key_head * group;
    uint32_t first_member = blockIdx.x % tiles * GROUP_ROWS;
    Operand<SIZE> query = load_tile(Head<SIZE>{queries + first_head * SIZE, 1, 0, group}, first_member);
    const uint32_t* pages = batch.pages + batch.starts[row] + first_page;
    const uint16_t *key_cache = (const uint16_t*)batch.cache[0], *value_cache = (const uint16_t*)batch.cache[1];
    auto keys_in = [&](uint32_t step) { return min(PAGE, keys - (first_page + step) * PAGE); };
    auto fetch = [&](PageStage<SIZE>& stage, uint32_t step) {
        size_t start = size_t(pages[step]) * PAGE * splits.key_heads * SIZE;
        stage.key.fetch({key_cache + start, splits.key_heads, key_head, keys_in(step)}, 0);
        stage.value.fetch({value_cache + start, splits.key_heads, key_head, keys_in(step)}, 0);
    };

    // For this lane's two rows: the largest score so far, and this lane's share of the weights under it.
    float largest[2] = {-INFINITY, -INFINITY}, total[2] = {};
    Sums<SIZE> sums = {};
    stream<PageStage<SIZE>>(min(each, (keys - 1) / PAGE + 1 - first_page), fetch, [&](auto& stage, uint32_t step) {
        Sums<STEP> weights = stage.key.dot(query);
        UNROLL for (int half = 0; half < 2; half++) {
            float larger = largest[half];
            UNROLL for (int at = 0; at < STEP / 4; at++) {
                float& score = weights.at[at / 2][2 * half + at % 2];
                score = at / 2 * 8 + own_column() + at % 2 < keys_in(step) ? score * splits.scale : -INFINITY;
                larger = fmaxf(larger, score);
            }
            larger = along_row(larger, [](float a, float b) { return fmaxf(a, b); });
            float factor = __expf(largest[half] - larger);
            largest[half] = larger;
            total[half] *= factor;
            UNROLL for (int at = 0; at < SIZE / 4; at++) sums.at[at / 2][2 * half + at % 2] *= factor;
            UNROLL for (int at = 0; at < STEP / 4; at++) {
                float& weight = weights.at[at / 2][2 * half + at % 2];
                weight = __expf(weight - larger);
                total[half] += weight;
            }
        }
        stage.value.add_to(sums, as_operand(weights));
    });

    UNROLL for (int half = 0; half < 2; half++) {
        float all = along_row(total[half], [](float a, float b) { return a + b; }), share = 1 / all;
        uint32_t member = first_member + own_row(half);
        if (member >= group) continue;
        size_t split = (first_head + member) * splits.most + blockIdx.y;
        if (own_column() == 0) splits.log_sum_exp[split] = largest[half] + logf(all);
        UNROLL for (int n = 0; n < SIZE / 8; n++) {
            float2 pair = {sums.at[n][2 * half] * share, sums.at[n][2 * half + 1] * share};
            *(float2*)(splits.outputs + split * SIZE + 8 * n + own_column()) = pair;
        }
    }
}

KERNEL __launch_bounds__(WARP) attend_split_64(const uint16_t* queries, Batch batch, Splits splits) {
    attend_split<64>(queries, batch, splits);
}

KERNEL __launch_bounds__(WARP) attend_split_128(const uint16_t* queries, Batch batch, Splits splits) {
    attend_split<128>(queries, batch, splits);
}

// `out` is [rows × query heads, size].
KERNEL join_splits(Buffer out, Batch batch, Splits splits, uint32_t rows, uint32_t size) {
    Place p = own_place(size);
    uint32_t row = p.row / splits.query_heads;
    if (row >= rows || batch.starts[row] == PADDING) return;
    uint32_t position = batch.positions[row], count = position / PAGE / splits.pages_in_each(position) + 1;
    size_t first = size_t(p.row) * splits.most;

    float largest = -INFINITY, total = 0;
    for (uint32_t at = 0; at < count; at++) largest = fmaxf(largest, splits.log_sum_exp[first + at]);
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
