// Samples a token from a row of logits, with top-k and top-p, in a few passes over the row and without sorting.
//
// A token's *mass* is its weight in fixed point, so that sums are exact and do not depend on their order. Its *rank* is
// a key that orders the likeliest token first, and breaks ties by id. Top-k and top-p both keep the ranks up to some
// cutoff, which a radix select finds one digit at a time.
#pragma once

#include "logits.cuh"

// A block has one thread for each value of a digit.
constexpr uint32_t DIGIT_BITS = 10;
constexpr uint32_t DIGITS = 1 << DIGIT_BITS;
constexpr uint32_t TOKEN_BITS = 22;
constexpr uint32_t RANK_BITS = 50;
constexpr float FULL_MASS = 1ull << 40;

DEVICE uint64_t mass_of(const Distribution& row, uint32_t token) {
    return uint64_t(__expf(row.log_weight(token)) * FULL_MASS);
}

// The rank is valid only for a token whose mass is not zero, which is within 28 nats of the likeliest.
DEVICE uint64_t rank_of(const Distribution& row, uint32_t token) {
    return uint64_t(uint32_t(-row.log_weight(token) * (1 << 23))) << TOKEN_BITS | token;
}

// Returns the fraction `share` of `mass`, but always less than `mass`.
DEVICE uint64_t share_of(uint64_t mass, double share) { return min(uint64_t(share * double(mass)), mass - 1); }

// The tokens whose rank is at most `last_rank`.
struct Cutoff {
    uint64_t last_rank;
    uint64_t count;
    uint64_t mass;
};

// Finds the smallest set of the likeliest tokens whose mass (or count) exceeds `target`. The mass (or count) of the
// whole row must exceed it.
DEVICE Cutoff find_cutoff(const Distribution& row, bool by_mass, uint64_t target) {
    __shared__ uint32_t counts[DIGITS];
    __shared__ unsigned long long masses[DIGITS];
    // This holds the digits of the cutoff that are known so far, and the totals of the tokens that rank before every
    // token with those digits.
    Cutoff found = {};
    for (uint32_t shift = RANK_BITS - DIGIT_BITS;; shift -= DIGIT_BITS) {
        __syncthreads();
        counts[threadIdx.x] = masses[threadIdx.x] = 0;
        __syncthreads();
        for (uint32_t token = threadIdx.x; token < row.size; token += DIGITS) {
            uint64_t mass = mass_of(row, token);
            uint64_t digits = rank_of(row, token) >> shift;
            if (mass == 0 || digits >> DIGIT_BITS != found.last_rank) continue;
            atomicAdd(&counts[digits % DIGITS], 1u);
            atomicAdd(&masses[digits % DIGITS], (unsigned long long)mass);
        }
        __syncthreads();
        uint64_t count = counts[threadIdx.x];
        uint64_t mass = masses[threadIdx.x];
        Cutoff own = {found.last_rank << DIGIT_BITS | threadIdx.x, found.count + block_scan(count).before,
                         found.mass + block_scan(mass).before};
        uint64_t start = by_mass ? own.mass : own.count;
        found = broadcast(start <= target && target < start + (by_mass ? mass : count), own);
        uint32_t digit = found.last_rank % DIGITS;
        if (counts[digit] == 1 || shift == 0) {
            return {((found.last_rank + 1) << shift) - 1, found.count + 1, found.mass + masses[digit]};
        }
    }
}

// Returns the rank of the last token that survives top-k and then top-p.
DEVICE uint64_t last_kept_rank(const Distribution& row, uint32_t top_k, float top_p) {
    Cutoff kept = {UINT64_MAX, 0, 0};
    if (top_k >= row.size && top_p >= 1) return kept.last_rank;
    for (uint32_t token = threadIdx.x; token < row.size; token += DIGITS) {
        uint64_t mass = mass_of(row, token);
        kept.count += mass > 0;
        kept.mass += mass;
    }
    kept.count = block_sum(kept.count);
    kept.mass = block_sum(kept.mass);
    if (top_k < kept.count) kept = find_cutoff(row, false, top_k - 1);
    if (top_p < 1) kept = find_cutoff(row, true, share_of(kept.mass, top_p));
    return kept.last_rank;
}

// A `top_k` of 1 means greedy sampling. A `top_k` of 0 marks a padding row, for which nothing is sampled.
struct SampleRequest {
    double uniform;
    uint32_t row;
    uint32_t top_k;
    float inverse_temperature;
    float top_p;
};

struct SampledToken {
    float token;
    float filtered_log_prob;
    TokenStats stats;
};

// Each request gets one block.
KERNEL __launch_bounds__(DIGITS) sample(SampledToken* out, const float* logits, const SampleRequest* requests,
                                        uint32_t vocabulary) {
    SampleRequest request = requests[blockIdx.x];
    uint32_t top_k = request.top_k;
    if (top_k == 0) return;
    Distribution row =
        row_distribution(logits + size_t(request.row) * vocabulary, vocabulary, request.inverse_temperature);
    if (!isfinite(row.total)) {
        if (threadIdx.x == 0) out[blockIdx.x] = {0, NAN, row.stats(0)};
        return;
    }
    uint64_t last_rank = top_k == 1 ? UINT64_MAX : last_kept_rank(row, top_k, request.top_p);
    auto kept_mass = [&](uint32_t token) -> uint64_t {
        if (token >= vocabulary) return 0;
        if (top_k == 1) return row.logits[token] == row.largest;
        return rank_of(row, token) <= last_rank ? mass_of(row, token) : 0;
    };

    // Each warp sums the mass of one run of tokens. Then the whole block searches the run that contains the target.
    uint32_t run = (vocabulary + DIGITS - 1) / DIGITS * WARP;
    uint32_t first = threadIdx.x / WARP * run;
    uint64_t own = 0;
    for (uint32_t at = threadIdx.x % WARP; at < run; at += WARP) own += kept_mass(first + at);
    PrefixSum all = block_scan(own);
    uint64_t target = top_k == 1 ? 0 : share_of(all.total, request.uniform);
    bool holds_target = all.before <= target && target < all.before + own;
    first = broadcast(holds_target, first);
    uint64_t before = broadcast(holds_target, __shfl_sync(ALL_LANES, all.before, 0));

    for (uint32_t token = first + threadIdx.x; before <= target; token += DIGITS) {
        uint64_t mass = kept_mass(token);
        PrefixSum scan = block_scan(mass);
        if (before + scan.before <= target && target < before + scan.before + mass) {
            float total = last_rank == UINT64_MAX ? row.total : all.total / FULL_MASS;
            float filtered_log_prob = top_k == 1 ? 0 : fminf(row.log_weight(token) - logf(total), 0);
            out[blockIdx.x] = {float(token), filtered_log_prob, row.stats(token)};
        }
        before += scan.total;
    }
}

struct TopToken {
    float token;
    float log_prob;
};

// Finds the `top_k` likeliest tokens of each request's row, in order, with ties broken by id. Each request gets one
// block, which reads the row once for each token. `out` is `[requests, max_count]`.
KERNEL __launch_bounds__(DIGITS) top_tokens(TopToken* out, const float* logits, const SampleRequest* requests,
                                            uint32_t max_count, uint32_t vocabulary) {
    SampleRequest request = requests[blockIdx.x];
    Distribution row =
        row_distribution(logits + size_t(request.row) * vocabulary, vocabulary, request.inverse_temperature);
    // Keys are distinct, and a larger key comes earlier in the result. The bits of a negative float sort in reverse, so
    // they are inverted.
    auto key_of = [&](uint32_t token) {
        uint32_t bits = __float_as_uint(row.logits[token]);
        return uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~token;
    };
    uint64_t last = UINT64_MAX;
    for (uint32_t place = 0; place < request.top_k; place++) {
        uint64_t best = 0;
        for (uint32_t token = threadIdx.x; token < vocabulary; token += blockDim.x) {
            uint64_t key = key_of(token);
            best = key < last || place == 0 ? max(best, key) : best;
        }
        last = block_reduce(best, [](uint64_t a, uint64_t b) { return max(a, b); });
        uint32_t token = ~uint32_t(last);
        if (threadIdx.x == 0) out[size_t(blockIdx.x) * max_count + place] = {float(token), row.stats(token).log_prob};
    }
}
