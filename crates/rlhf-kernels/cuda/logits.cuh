// Computes log-probabilities and entropy from rows of float32 logits, and their gradient.
#pragma once

#include "reduce.cuh"

struct TokenStats {
    float log_prob;
    float entropy;
    float sum_pi_squared;
    float log_sum_exp;
};

// The distribution `softmax(logits / temperature)` of one row. A token's *weight* is its unnormalised probability,
// scaled so that the largest is 1.
struct Distribution {
    const float* logits;
    uint32_t size;
    float inverse_temperature;
    float largest;
    // These are `Σ weight`, `Σ weight × log(weight)` and `Σ weight²`.
    float total;
    float weighted;
    float squares;

    DEVICE float log_weight(uint32_t token) const { return (logits[token] - largest) * inverse_temperature; }

    DEVICE TokenStats stats(uint32_t token) const {
        float log_total = logf(total);
        return {log_weight(token) - log_total, log_total - weighted / total, squares / (total * total),
                largest * inverse_temperature + log_total};
    }

    // Makes the sums relative to a new maximum.
    DEVICE void rescale(float new_max) {
        float shift = (largest - new_max) * inverse_temperature;
        float factor = __expf(shift);
        weighted = (weighted + total * shift) * factor;
        total *= factor;
        squares *= factor * factor;
        largest = new_max;
    }
};

// Computes a row's distribution with an online softmax. The whole block reads the row once.
DEVICE Distribution row_distribution(const float* logits, uint32_t size, float inverse_temperature) {
    Distribution row = {logits, size, inverse_temperature, logits[0], 0, 0, 0};
    for (uint32_t first = threadIdx.x * CHUNK; first < size; first += blockDim.x * CHUNK) {
        Chunk x = load({(void*)logits, false}, first, size - first);
        float largest = row.largest;
        EACH(i) if (first + i < size) largest = fmaxf(largest, x.at[i]);
        row.rescale(largest);
        EACH(i) if (first + i < size) {
            float log_weight = (x.at[i] - largest) * inverse_temperature;
            float weight = __expf(log_weight);
            row.total += weight;
            row.weighted += weight * log_weight;
            row.squares += weight * weight;
        }
    }
    row.rescale(block_reduce(row.largest, [](float a, float b) { return fmaxf(a, b); }));
    row.total = block_sum(row.total);
    row.weighted = block_sum(row.weighted);
    row.squares = block_sum(row.squares);
    return row;
}

// Each row gets one block.
KERNEL __launch_bounds__(1024) token_stats(TokenStats* out, const float* logits, const uint32_t* targets,
                                           float inverse_temperature, uint32_t vocabulary) {
    Distribution row = row_distribution(logits + size_t(blockIdx.x) * vocabulary, vocabulary, inverse_temperature);
    if (threadIdx.x == 0) out[blockIdx.x] = row.stats(targets[blockIdx.x]);
}

struct TokenGradient {
    uint32_t target;
    float log_prob;
    float entropy;
    float log_sum_exp;
    float d_log_prob;
    float d_entropy;
};

// `out` may be the same tensor as `logits`.
KERNEL token_stats_backward(Buffer out, Buffer logits, const TokenGradient* tokens, float inverse_temperature,
                            uint32_t rows, uint32_t vocabulary) {
    ChunkIndex p = thread_chunk(vocabulary);
    if (p.row >= rows) return;
    TokenGradient token = tokens[p.row];
    Chunk x = load(logits, p.offset, p.count);
    EACH(i) {
        // The target has a formula of its own, because `1 - p` loses precision when the target is nearly certain.
        bool is_target = p.column + i == token.target;
        float log_prob = is_target ? token.log_prob : x.at[i] * inverse_temperature - token.log_sum_exp;
        float prob = __expf(log_prob);
        float excess = is_target ? expm1f(log_prob) : prob;
        x.at[i] = -(excess * token.d_log_prob + prob * (log_prob + token.entropy) * token.d_entropy) *
                  inverse_temperature;
    }
    store(out, p.offset, p.count, x);
}
