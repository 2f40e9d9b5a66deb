// RMS and layer normalisation with the residual connection.
#pragma once

#include "reduce.cuh"

// This lane's chunks of a row.
#define EACH_COLUMN(column, width) \
    for (uint32_t column = threadIdx.x % WARP * CHUNK; column < width; column += WARP * CHUNK)

struct Spread {
    // 0 under RMS.
    float mean;
    // What gives the centred row a mean square of 1.
    float factor;

    DEVICE float unit(float x) const { return (x - mean) * factor; }
};

// By one warp, which reads the row again from the cache for each sum.
DEVICE Spread measure(Buffer input, size_t start, uint32_t width, bool centres, float epsilon) {
    float mean = 0, squares = 0;
    if (centres) {
        EACH_COLUMN(column, width) {
            Chunk x = load(input, start + column, width - column);
            EACH(i) mean += x.at[i];
        }
        mean = warp_sum(mean) / width;
    }
    EACH_COLUMN(column, width) {
        Chunk x = load(input, start + column, width - column);
        EACH(i) if (column + i < width) squares += (x.at[i] - mean) * (x.at[i] - mean);
    }
    return {mean, rsqrtf(warp_sum(squares) / width + epsilon)};
}

// By a mask, since the compiler would move the load of `x` into the branch of a condition.
DEVICE float zero_unless(bool condition, float x) { return __uint_as_float(__float_as_uint(x) & -uint32_t(condition)); }

// `input += residual`, then `out = norm(input)`. `gain` is added to the weights.
//
// For aligned rows of bfloat16. Each thread keeps one chunk in registers, so a row makes one trip to memory. A warp
// takes a row if it has a lane for every chunk, and otherwise the whole block does.
KERNEL __launch_bounds__(1024) norm_forward_fast(Buffer out, Buffer input, Buffer residual, Buffer weights, float gain,
                                                 Buffer bias, uint32_t centres, float epsilon, uint32_t rows,
                                                 uint32_t width) {
    bool is_narrow = width <= WARP * CHUNK;
    uint32_t row = is_narrow ? (blockIdx.x * blockDim.x + threadIdx.x) / WARP : blockIdx.x;
    uint32_t column = (is_narrow ? threadIdx.x % WARP : threadIdx.x) * CHUNK;
    if (row >= rows) return;
    bool is_real = column < width;
    bool adds = is_real && residual.data;
    size_t offset = size_t(row) * width + column;

    // A load that is not wanted reads a weight instead, so that no branch keeps the four from overlapping.
    const float* weight_at = (const float*)weights.data + (is_real ? column : 0);
    const uint16_t* unwanted = (const uint16_t*)weight_at;
    Chunk x = load_aligned(is_real ? (const uint16_t*)input.data + offset : unwanted);
    Chunk added = load_aligned(adds ? (const uint16_t*)residual.data + offset : unwanted);
    Chunk weight = load_aligned(weight_at);
    Chunk shift = load_aligned(is_real && bias.data ? (const float*)bias.data + column : weight_at);

    EACH(i) x.at[i] = low(narrow(zero_unless(is_real, x.at[i]) + zero_unless(adds, added.at[i])));
    if (adds) store_aligned((uint16_t*)input.data + offset, x);
    auto row_mean = [&](float own) { return (is_narrow ? warp_sum(own) : block_sum(own)) / width; };
    if (centres) {
        float mean = row_mean(own_dot(x, {{1, 1, 1, 1, 1, 1, 1, 1}}));
        EACH(i) x.at[i] -= is_real ? mean : 0;
    }
    float factor = rsqrtf(row_mean(own_dot(x, x)) + epsilon);
    EACH(i) x.at[i] = x.at[i] * factor * (weight.at[i] + gain) + zero_unless(bias.data, shift.at[i]);
    if (is_real) store_aligned((uint16_t*)out.data + offset, x);
}

// The same for any width and precision, with a warp for each row.
KERNEL norm_forward_any(Buffer out, Buffer input, Buffer residual, Buffer weights, float gain, Buffer bias,
                        uint32_t centres, float epsilon, uint32_t rows, uint32_t width) {
    uint32_t row = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (row >= rows) return;
    size_t start = size_t(row) * width;
    if (residual.data) {
        EACH_COLUMN(column, width) {
            Chunk x = load(input, start + column, width - column);
            x += load(residual, start + column, width - column);
            store(input, start + column, width - column, x);
        }
    }
    Spread spread = measure(input, start, width, centres, epsilon);
    EACH_COLUMN(column, width) {
        Chunk x = load(input, start + column, width - column), weight = load(weights, column, width - column);
        EACH(i) x.at[i] = spread.unit(x.at[i]) * (weight.at[i] + gain);
        if (bias.data) x += load(bias, column, width - column);
        store(out, start + column, width - column, x);
    }
}

constexpr uint32_t MOST_BLOCK_ROWS = 256;

// Turns `d` into the input's gradient plus `d_residual`. Each `strip` rows give one row of `d_weights` and `d_biases`.
//
// A block takes `block_rows`, a whole number of strips: warps measure its rows, and then each thread goes down a strip.
KERNEL norm_backward(Buffer d, Buffer input, Buffer d_residual, Buffer weights, float gain, Buffer d_weights,
                     Buffer d_biases, uint32_t centres, float epsilon, uint32_t strip, uint32_t block_rows,
                     uint32_t rows, uint32_t width) {
    // The means are of the unit row's gradient, and of its product with the unit row.
    __shared__ struct {
        Spread spread;
        float mean, along_unit;
    } measured[MOST_BLOCK_ROWS];
    uint32_t first = blockIdx.x * block_rows, end = min(first + block_rows, rows);

    for (uint32_t row = first + threadIdx.x / WARP; row < end; row += blockDim.x / WARP) {
        size_t start = size_t(row) * width;
        Spread spread = measure(input, start, width, centres, epsilon);
        float sum = 0, along_unit = 0;
        EACH_COLUMN(column, width) {
            Chunk x = load(input, start + column, width - column), d_out = load(d, start + column, width - column);
            Chunk weight = load(weights, column, width - column);
            EACH(i) weight.at[i] += gain;
            EACH(i) {
                sum += d_out.at[i] * weight.at[i];
                along_unit += d_out.at[i] * weight.at[i] * spread.unit(x.at[i]);
            }
        }
        sum = centres ? warp_sum(sum) : 0;
        along_unit = warp_sum(along_unit);
        if (threadIdx.x % WARP == 0) measured[row - first] = {spread, sum / width, along_unit / width};
    }
    __syncthreads();

    for (uint32_t at = first / strip * chunks_in(width) + threadIdx.x;; at += blockDim.x) {
        Place p = place_of(at, width);  // in `d_weights`
        if (p.row * strip >= end) return;
        Chunk weight = load(weights, p.column, p.count), d_weight = {}, d_bias = {};
        EACH(i) weight.at[i] += gain;
        for (uint32_t row = p.row * strip; row < min((p.row + 1) * strip, end); row++) {
            size_t offset = size_t(row) * width + p.column;
            auto of_row = measured[row - first];
            Chunk x = load(input, offset, p.count), d_x = load(d, offset, p.count);
            d_bias += d_x;
            EACH(i) {
                float unit = of_row.spread.unit(x.at[i]);
                d_weight.at[i] += d_x.at[i] * unit;
                d_x.at[i] = (d_x.at[i] * weight.at[i] - of_row.mean - unit * of_row.along_unit) * of_row.spread.factor;
            }
            if (d_residual.data) d_x += load(d_residual, offset, p.count);
            store(d, offset, p.count, d_x);
        }
        if (d_weights.data) store(d_weights, p.offset, p.count, d_weight);
        if (d_biases.data) store(d_biases, p.offset, p.count, d_bias);
    }
}
