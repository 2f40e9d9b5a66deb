// The MoE kernels other than the GEMMs: routing, dispatch and combine. A *pair* is a token and one of its chosen
// experts. The other terms are those of src/experts.rs.
#pragma once

#include "reduce.cuh"

constexpr uint32_t MAX_EXPERTS = 1024;
constexpr uint32_t UNROUTED = UINT32_MAX;
// The sorted position of a pair whose expert is on another rank.
constexpr uint32_t NOT_LOCAL = UINT32_MAX;

struct Routing {
    const float* bias;
    const float* expert_scales;
    uint32_t experts;
    uint32_t chosen;
    uint32_t is_softmax;
    uint32_t normalises;
    uint32_t sets;
    uint32_t open_sets;
    float scale;
    uint32_t padding;
};

// Computes the router's scores for this block's token. The block is one warp.
DEVICE void score(float* scores, const float* all_logits, Routing routing) {
    const float* logits = all_logits + size_t(blockIdx.x) * routing.experts;
    float largest = -INFINITY;
    float total = 0;
    for (uint32_t at = threadIdx.x; at < routing.experts; at += WARP) largest = fmaxf(largest, logits[at]);
    largest = warp_max(largest);
    for (uint32_t at = threadIdx.x; at < routing.experts; at += WARP) total += expf(logits[at] - largest);
    total = warp_sum(total);
    for (uint32_t at = threadIdx.x; at < routing.experts; at += WARP) {
        scores[at] = routing.is_softmax ? expf(logits[at] - largest) / total : 1 / (1 + expf(-logits[at]));
    }
    __syncthreads();
}

// Returns the index of the first maximum, and sets that element to -∞. It returns a valid index even if there are NaNs.
DEVICE uint32_t take_best(float* biased_scores, uint32_t count) {
    float largest = -INFINITY;
    uint32_t best = count - 1;
    for (uint32_t at = threadIdx.x; at < count; at += WARP) largest = fmaxf(largest, biased_scores[at]);
    largest = warp_max(largest);
    for (uint32_t at = threadIdx.x; at < count; at += WARP) best = biased_scores[at] == largest ? min(best, at) : best;
    best = warp_reduce(best, [](uint32_t a, uint32_t b) { return min(a, b); });
    __syncthreads();  // Wait until every lane has read the array. A shuffle does not order memory.
    if (threadIdx.x == 0) biased_scores[best] = -INFINITY;
    __syncthreads();
    return best;
}

// Group-limited routing: ranks the sets of experts by the sum of their two best scores, and masks the experts outside
// the best `open_sets`.
DEVICE void mask_expert_sets(float* biased_scores, Routing routing) {
    __shared__ float set_scores[MAX_EXPERTS / 2];
    uint32_t size = routing.experts / routing.sets;
    for (uint32_t set = threadIdx.x; set < routing.sets; set += WARP) {
        float best = -INFINITY;
        float second = -INFINITY;
        for (uint32_t at = set * size; at < (set + 1) * size; at++) {
            second = fmaxf(second, fminf(best, biased_scores[at]));
            best = fmaxf(best, biased_scores[at]);
        }
        set_scores[set] = best + second;
    }
    __syncthreads();
    for (uint32_t iteration = 0; iteration < routing.open_sets; iteration++) take_best(set_scores, routing.sets);
    for (uint32_t at = threadIdx.x; at < routing.experts; at += WARP) {
        if (set_scores[at / size] != -INFINITY) biased_scores[at] = -INFINITY;
    }
    __syncthreads();
}

// Chooses each token's experts and their weights, with one warp for each token. `given`, which may be null, holds
// experts to replay.
KERNEL __launch_bounds__(WARP) route(uint32_t* experts, float* weights, const float* logits, const uint32_t* given,
                                     Routing routing) {
    __shared__ float scores[MAX_EXPERTS];
    __shared__ float biased_scores[MAX_EXPERTS];
    size_t first = size_t(blockIdx.x) * routing.chosen;
    size_t end = first + routing.chosen;
    score(scores, logits, routing);
    for (uint32_t at = threadIdx.x; at < routing.experts; at += WARP) {
        biased_scores[at] = scores[at] + (routing.bias ? routing.bias[at] : 0);
    }
    __syncthreads();
    bool chooses = !given || given[first] == UNROUTED;
    if (chooses && routing.sets > 1) mask_expert_sets(biased_scores, routing);
    float total = 0;
    for (size_t pair = first; pair < end; pair++) {
        uint32_t expert = chooses ? take_best(biased_scores, routing.experts) : min(given[pair], routing.experts - 1);
        total += scores[expert];
        if (threadIdx.x == 0) experts[pair] = expert;
    }
    for (size_t pair = first; pair < end && threadIdx.x == 0; pair++) {
        weights[pair] = scores[experts[pair]] / (routing.normalises ? total + 1e-20f : 1) * routing.scale;
        if (routing.expert_scales) weights[pair] *= routing.expert_scales[experts[pair]];
    }
}

KERNEL __launch_bounds__(WARP) route_backward(float* d_logits, const float* d, const float* logits,
                                              const uint32_t* experts, Routing routing) {
    __shared__ float scores[MAX_EXPERTS];
    size_t first = size_t(blockIdx.x) * routing.chosen;
    size_t end = first + routing.chosen;
    score(scores, logits, routing);
    float total = 0;
    float along = 0;
    for (size_t pair = first; pair < end; pair++) {
        float own = scores[min(experts[pair], routing.experts - 1)];
        total += own;
        along += own * d[pair];
    }
    float divisor = routing.normalises ? total + 1e-20f : 1;
    float mean = routing.normalises ? along / divisor : 0;
    float factor = routing.scale / divisor;
    float along_scores = (along - mean * total) * factor;
    for (uint32_t at = threadIdx.x; at < routing.experts; at += WARP) {
        float d_score = 0;
        for (size_t pair = first; pair < end; pair++) d_score += experts[pair] == at ? (d[pair] - mean) * factor : 0;
        d_score = routing.is_softmax ? d_score - along_scores : d_score * (1 - scores[at]);
        d_logits[size_t(blockIdx.x) * routing.experts + at] = scores[at] * d_score;
    }
}

// Computes each pair's position when the pairs are sorted by expert, and where each expert's pairs start. Each of this
// rank's experts, which start at `first_expert`, gets one block. Each thread takes a run of the pairs.
KERNEL sort_pairs(uint32_t* places, uint32_t* starts, const uint32_t* experts, uint32_t first_expert, uint32_t pairs) {
    uint32_t each = (pairs + blockDim.x - 1) / blockDim.x;
    uint32_t first = threadIdx.x * each;
    uint32_t end = min(first + each, pairs);
    // For an earlier rank's expert the subtraction wraps around, to a number beyond every group.
    auto group = [&](uint32_t pair) { return experts[pair] - first_expert; };
    uint32_t earlier = 0;
    uint32_t own = 0;
    for (uint32_t pair = first; pair < end; pair++) {
        earlier += group(pair) < blockIdx.x;
        own += group(pair) == blockIdx.x;
    }
    uint32_t start = block_sum(earlier);
    PrefixSum scan = block_scan(own);
    uint32_t place = start + scan.before;
    for (uint32_t pair = first; pair < end; pair++) {
        if (group(pair) == blockIdx.x) places[pair] = place++;
        if (group(pair) >= gridDim.x && blockIdx.x == 0) places[pair] = NOT_LOCAL;
    }
    if (threadIdx.x == 0) starts[blockIdx.x] = start;
    if (threadIdx.x == 0 && blockIdx.x + 1 == gridDim.x) starts[gridDim.x] = start + scan.total;
}

// Copies each token's row to the sorted position of each of its pairs.
KERNEL dispatch(Buffer out, Buffer x, const uint32_t* places, uint32_t chosen, uint32_t pairs, uint32_t width) {
    ChunkIndex p = thread_chunk(width);
    if (p.row >= pairs || places[p.row] == NOT_LOCAL) return;
    Chunk row = load(x, size_t(p.row / chosen) * width + p.column, p.count);
    store(out, size_t(places[p.row]) * width + p.column, p.count, row);
}

// Computes each token's weighted sum of its experts' outputs. If `places` is null, the pairs are not sorted.
KERNEL combine(Buffer out, Buffer x, const uint32_t* places, const float* weights, uint32_t chosen, uint32_t tokens,
               uint32_t width) {
    ChunkIndex p = thread_chunk(width);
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

// Writes the weights' gradient, and replaces `x` with its own gradient. Each pair gets one warp.
KERNEL combine_backward(float* d_weights, Buffer d, Buffer x, const uint32_t* places, const float* weights,
                        uint32_t chosen, uint32_t pairs, uint32_t width) {
    uint32_t pair = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (pair >= pairs) return;
    float sum = 0;
    for (uint32_t column = threadIdx.x % WARP * CHUNK; column < width; column += WARP * CHUNK) {
        size_t offset = size_t(places[pair]) * width + column;
        Chunk d_x = load(d, size_t(pair / chosen) * width + column, width - column);
        sum += local_dot(d_x, load(x, offset, width - column));
        EACH(i) d_x.at[i] *= weights[pair];
        store(x, offset, width - column, d_x);
    }
    sum = warp_sum(sum);
    if (threadIdx.x % WARP == 0) d_weights[pair] = sum;
}
