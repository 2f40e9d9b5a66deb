// Attention sinks over a packed batch. A sink is a learned logit for each head that joins the softmax's denominator.
// Every log-sum-exp here is `[query heads, tokens]`.
#pragma once

#include "buffer.cuh"

// Rescales `out`, which was computed without sinks, and writes the new log-sum-exp. A row of `out` is one head of one
// token.
KERNEL sink(Buffer out, float* new_log_sum_exp, const float* old_log_sum_exp, const float* sinks, uint32_t tokens,
            uint32_t heads, uint32_t size) {
    ChunkIndex p = thread_chunk(size);
    if (p.row >= tokens * heads) return;
    size_t at = size_t(p.row % heads) * tokens + p.row / heads;
    float old_sum = old_log_sum_exp[at];
    float sink_logit = sinks[p.row % heads];
    float sum = fmaxf(old_sum, sink_logit) + log1pf(expf(-fabsf(old_sum - sink_logit)));
    Chunk x = load(out, p.offset, p.count);
    EACH(i) x.at[i] *= expf(old_sum - sum);
    store(out, p.offset, p.count, x);
    if (p.column == 0) new_log_sum_exp[at] = sum;
}

// Writes each token's contribution to the sinks' gradient, as `[tokens, query heads]`.
KERNEL sink_backward(float* terms, Buffer d, Buffer out, const float* log_sum_exp, const float* sinks, uint32_t tokens,
                     uint32_t heads, uint32_t size) {
    uint32_t row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= tokens * heads) return;
    float delta = 0;
    for (uint32_t column = 0; column < size; column += CHUNK) {
        size_t offset = size_t(row) * size + column;
        delta += local_dot(load(d, offset, size - column), load(out, offset, size - column));
    }
    terms[row] = -delta * expf(sinks[row % heads] - log_sum_exp[size_t(row % heads) * tokens + row / heads]);
}
