// Attention's sinks in a pass. Each log-sum-exp is [query heads, tokens].
#pragma once

#include "buffer.cuh"

// A row of `out` is one head of one token.
KERNEL sink(Buffer out, float* with, const float* without, const float* sinks, uint32_t tokens, uint32_t heads,
            uint32_t size) {
    Place p = own_place(size);
    if (p.row >= tokens * heads) return;
    size_t at = size_t(p.row % heads) * tokens + p.row / heads;
    float own = without[at], other = sinks[p.row % heads], sum = fmaxf(own, other) + log1pf(expf(-fabsf(own - other)));
    Chunk x = load(out, p.offset, p.count);
    EACH(i) x.at[i] *= expf(own - sum);
    store(out, p.offset, p.count, x);
    if (p.column == 0) with[at] = sum;
}

// Each token's term of the gradient, [tokens, query heads].
KERNEL sink_backward(float* terms, Buffer d, Buffer out, const float* log_sum_exp, const float* sinks, uint32_t tokens,
                     uint32_t heads, uint32_t size) {
    uint32_t row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= tokens * heads) return;
    float along_output = 0;
    for (uint32_t column = 0; column < size; column += CHUNK) {
        size_t offset = size_t(row) * size + column;
        along_output += own_dot(load(d, offset, size - column), load(out, offset, size - column));
    }
    terms[row] = -along_output * expf(sinks[row % heads] - log_sum_exp[size_t(row % heads) * tokens + row / heads]);
}
