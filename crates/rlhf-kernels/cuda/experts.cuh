// Routing, sorting tokens by expert, and the weighted sum of experts' results. Terms are as in src/experts.rs.
#pragma once

#include "reduce.cuh"

constexpr uint32_t MOST_EXPERTS = 1024, UNROUTED = UINT32_MAX;
// The place of a pair whose expert is on another rank.
constexpr uint32_t NOT_LOCAL = UINT32_MAX;

struct Routing {
    const float* bias;
    uint32_t experts, chosen, is_softmax, normalises, sets, open_sets;
    float scale;
    uint32_t padding;
};

// Of this block's token, by one warp.
DEVICE void score(float* scores, const float* all_logits, Routing routing) {
    const float* logits = all_logits + size_t(blockIdx.x) * routing.experts;
    float largest = -INFINITY, total = 0;
    for (uint32_t at = threadIdx.x; at < routing.experts; at += WARP) largest = fmaxf(largest, logits[at]);
    largest = warp_max(largest);
    for (uint32_t at = threadIdx.x; at < routing.experts; at += WARP) total += expf(logits[at] - largest);
    total = warp_sum(total);
    for (uint32_t at = threadIdx.x; at < routing.experts; at += WARP) {
        scores[at] = routing.is_softmax ? expf(logits[at] - largest) / total : 1 / (1 + expf(-logits[at]));
    }
    __syncthreads();
}

// Takes the first of the largest out of the running. With NaNs it still gives a place.
DEVICE uint32_t take_best(float* merits, uint32_t count) {
    float largest = -INFINITY;
    uint32_t best = count - 1;
    for (uint32_t at = threadIdx.x; at < count; at += WARP) largest = fmaxf(largest, merits[at]);
    largest = warp_max(largest);
    for (uint32_t at = threadIdx.x; at < count; at += WARP) best = merits[at] == largest ? min(best, at) : best;
    best = warp_reduce(best, [](uint32_t a, uint32_t b) { return min(a, b); });
    __syncthreads();  // Every lane has read the merits. A shuffle does not order memory.
    if (threadIdx.x == 0) merits[best] = -INFINITY;
    __syncthreads();
    return best;
}

// Takes the experts of the closed sets out of the running.
DEVICE void close_sets(float* merits, Routing routing) {
    __shared__ float of_set[MOST_EXPERTS / 2];
    uint32_t size = routing.experts / routing.sets;
    for (uint32_t set = threadIdx.x; set < routing.sets; set += WARP) {
        float best = -INFINITY, second = -INFINITY;
        for (uint32_t at = set * size; at < (set + 1) * size; at++) {
            second = fmaxf(second, fminf(best, merits[at]));
            best = fmaxf(best, merits[at]);
        }
        of_set[set] = best + second;
    }
    __syncthreads();
    for (uint32_t turn = 0; turn < routing.open_sets; turn++) take_best(of_set, routing.sets);
    for (uint32_t at = threadIdx.x; at < routing.experts; at += WARP) {
        if (of_set[at / size] != -INFINITY) merits[at] = -INFINITY;
    }
    __syncthreads();
}

// A warp for each token. `given` may be null.
KERNEL __launch_bounds__(WARP) route(uint32_t* experts, float* weights, const float* logits, const uint32_t* given,
                                     Routing routing) {
    __shared__ float scores[MOST_EXPERTS], merits[MOST_EXPERTS];
    size_t first = size_t(blockIdx.x) * routing.chosen, end = first + routing.chosen;
    score(scores, logits, routing);
    for (uint32_t at = threadIdx.x; at < routing.experts; at += WARP) {
        merits[at] = scores[at] + (routing.bias ? routing.bias[at] : 0);
    }
    __syncthreads();
    bool chooses = !given || given[first] == UNROUTED;
    if (chooses && routing.sets > 1) close_sets(merits, routing);
    float total = 0;
    for (size_t pair = first; pair < end; pair++) {
        uint32_t expert = chooses ? take_best(merits, routing.experts) : min(given[pair], routing.experts - 1);
        total += scores[expert];
        if (threadIdx.x == 0) experts[pair] = expert;
    }
    for (size_t pair = first; pair < end && threadIdx.x == 0; pair++) {
        weights[pair] = scores[experts[pair]] / (routing.normalises ? total + 1e-20f : 1) * routing.scale;
    }
}

KERNEL __launch_bounds__(WARP) route_backward(float* d_logits, const float* d, const float* logits,
                                              const uint32_t* experts, Routing routing) {
    __shared__ float scores[MOST_EXPERTS];
    size_t first = size_t(blockIdx.x) * routing.chosen, end = first + routing.chosen;
    score(scores, logits, routing);
    float total = 0, along = 0;
    for (size_t pair = first; pair < end; pair++) {
        float own = scores[min(experts[pair], routing.experts - 1)];
        total += own;
        along += own * d[pair];
    }
    float divisor = routing.normalises ? total + 1e-20f : 1, mean = routing.normalises ? along / divisor : 0;
    float factor = routing.scale / divisor, along_scores = (along - mean * total) * factor;
    for (uint32_t at = threadIdx.x; at < routing.experts; at += WARP) {
        float d_score = 0;
        for (size_t pair = first; pair < end; pair++) d_score += experts[pair] == at ? (d[pair] - mean) * factor : 0;
        d_score = routing.is_softmax ? d_score - along_scores : d_score * (1 - scores[at]);
        d_logits[size_t(blockIdx.x) * routing.experts + at] = scores[at] * d_score;
    }
}

// A block for each of this rank's experts, which start at `first_expert`. Each thread takes a run of the pairs.
KERNEL sort_pairs(uint32_t* places, uint32_t* starts, const uint32_t* experts, uint32_t first_expert, uint32_t pairs) {
    uint32_t each = (pairs + blockDim.x - 1) / blockDim.x, first = threadIdx.x * each, end = min(first + each, pairs);
    // An earlier rank's expert wraps round to more than any group.
    auto group = [&](uint32_t pair) { return experts[pair] - first_expert; };
    uint32_t earlier = 0, own = 0;
    for (uint32_t pair = first; pair < end; pair++) {
        earlier += group(pair) < blockIdx.x;
        own += group(pair) == blockIdx.x;
    }
    uint32_t start = block_sum(earlier);
    Scan scan = block_scan(own);
    uint32_t place = start + scan.before;
    for (uint32_t pair = first; pair < end; pair++) {
        if (group(pair) == blockIdx.x) places[pair] = place++;
        if (group(pair) >= gridDim.x && blockIdx.x == 0) places[pair] = NOT_LOCAL;
    }
    if (threadIdx.x == 0) starts[blockIdx.x] = start;
    if (threadIdx.x == 0 && blockIdx.x + 1 == gridDim.x) starts[gridDim.x] = start + scan.total;
}

KERNEL dispatch(Buffer out, Buffer x, const uint32_t* places, uint32_t chosen, uint32_t pairs, uint32_t width) {
    Place p = own_place(width);
    if (p.row >= pairs || places[p.row] == NOT_LOCAL) return;
    Chunk row = load(x, size_t(p.row / chosen) * width + p.column, p.count);
    store(out, size_t(places[p.row]) * width + p.column, p.count, row);
}

// With null `places`, the pairs are not sorted.
KERNEL combine(Buffer out, Buffer x, const uint32_t* places, const float* weights, uint32_t chosen, uint32_t tokens,
               uint32_t width) {
    Place p = own_place(width);
    if (p.row >= tokens) return;
    Chunk sum = {};
    for (uint32_t pair = p.row * chosen; pair < (p.row + 1) * chosen; pair++) {
        uint32_t place = places ? places[pair] : pair;
        if (place == NOT_LOCAL) continue;
        Chunk term = load(x, size_t(place) * width + p.column, p.count);
        EACH(i) sum.at[i] += weights[pair] * term.at[i];
    }
    store(out, p.offset, p.count, sum);
}

// A warp for each pair.
KERNEL combine_backward(float* d_weights, Buffer d, Buffer x, const uint32_t* places, const float* weights,
                        uint32_t chosen, uint32_t pairs, uint32_t width) {
    uint32_t pair = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (pair >= pairs) return;
    float sum = 0;
    for (uint32_t column = threadIdx.x % WARP * CHUNK; column < width; column += WARP * CHUNK) {
        size_t offset = size_t(places[pair]) * width + column;
        Chunk d_x = load(d, size_t(pair / chosen) * width + column, width - column);
        sum += own_dot(d_x, load(x, offset, width - column));
        EACH(i) d_x.at[i] *= weights[pair];
        store(x, offset, width - column, d_x);
    }
    sum = warp_sum(sum);
    if (threadIdx.x % WARP == 0) d_weights[pair] = sum;
}
