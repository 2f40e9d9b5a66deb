// From rows of float32 logits to log-probabilities and entropy, and back.
#pragma once

#include "reduce.cuh"

struct TokenStats {
    float log_prob, entropy, sum_pi_squared, log_sum_exp;
};

// softmax(logits × sharpness) for one row. A token's weight is proportional to its probability, and the largest is 1.
struct Distribution {
    const float* logits;
    uint32_t size;
    float sharpness, largest;
    // Sums of the weights, of each times its log, and of their squares.
    float total, weighted, squares;

    DEVICE float log_weight(uint32_t token) const { return (logits[token] - largest) * sharpness; }

    DEVICE TokenStats stats(uint32_t token) const {
        float log_total = logf(total);
        return {log_weight(token) - log_total, log_total - weighted / total, squares / (total * total),
                largest * sharpness + log_total};
    }

    DEVICE void rescale(float larger) {
        float shift = (largest - larger) * sharpness, factor = __expf(shift);
        weighted = (weighted + total * shift) * factor;
        total *= factor;
        squares *= factor * factor;
        largest = larger;
    }
};

// The whole block reads the row, once.
DEVICE Distribution describe(const float* logits, uint32_t size, float sharpness) {
    Distribution row = {logits, size, sharpness, logits[0], 0, 0, 0};
    for (uint32_t first = threadIdx.x * CHUNK; first < size; first += blockDim.x * CHUNK) {
        Chunk x = load({(void*)logits, false}, first, size - first);
        float largest = row.largest;
        EACH(i) if (first + i < size) largest = fmaxf(largest, x.at[i]);
        row.rescale(largest);
        EACH(i) if (first + i < size) {
            float log_weight = (x.at[i] - largest) * sharpness, weight = __expf(log_weight);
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

// A block for each row.
KERNEL __launch_bounds__(1024) token_stats(TokenStats* out, const float* logits, const uint32_t* targets,
                                           float sharpness, uint32_t vocabulary) {
    Distribution row = describe(logits + size_t(blockIdx.x) * vocabulary, vocabulary, sharpness);
    if (threadIdx.x == 0) out[blockIdx.x] = row.stats(targets[blockIdx.x]);
}

struct TokenGradient {
    uint32_t target;
    float log_prob, entropy, log_sum_exp, d_log_prob, d_entropy;
};

// `out` may be `logits`.
KERNEL token_stats_backward(Buffer out, Buffer logits, const TokenGradient* tokens, float sharpness, uint32_t rows,
                            uint32_t vocabulary) {
    Place p = own_place(vocabulary);
    if (p.row >= rows) return;
    TokenGradient token = tokens[p.row];
    Chunk x = load(logits, p.offset, p.count);
    EACH(i) {
        // The target's own figures are used, because 1 - p loses its digits when it is nearly certain.
        bool is_target = p.column + i == token.target;
        float log_prob = is_target ? token.log_prob : x.at[i] * sharpness - token.log_sum_exp, prob = __expf(log_prob);
        float excess = is_target ? expm1f(log_prob) : prob;
        x.at[i] = -(excess * token.d_log_prob + prob * (log_prob + token.entropy) * token.d_entropy) * sharpness;
    }
    store(out, p.offset, p.count, x);
}
