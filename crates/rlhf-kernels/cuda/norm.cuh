// RMSNorm and LayerNorm, fused with the residual connection.
#pragma once

#include "reduce.cuh"

// Loops over this lane's chunks of a row.
#define EACH_COLUMN(column, width) \
    for (uint32_t column = threadIdx.x % WARP * CHUNK; column < width; column += WARP * CHUNK)

struct RowStats {
    // The mean to subtract, which is 0 for RMSNorm.
    float mean;
    // The reciprocal of the standard deviation around that mean.
    float factor;

    DEVICE float normalize(float x) const { return (x - mean) * factor; }
};

// One warp computes a row's statistics. It reads the row again, from the cache, for each sum.
DEVICE RowStats compute_row_stats(Buffer input, size_t start, uint32_t width, bool subtracts_mean, float epsilon) {
    float mean = 0;
    float squares = 0;
    if (subtracts_mean) {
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

// This uses a bit mask, because with a conditional the compiler would move the load of `x` into a branch.
DEVICE float zero_unless(bool condition, float x) { return __uint_as_float(__float_as_uint(x) & -uint32_t(condition)); }

// Computes `input += residual`, and then `out = norm(input)`. `gain` is added to the weights. Consecutive rows use the
// weights' `groups` parts in turn.
//
// This kernel needs aligned rows of bfloat16. Each thread keeps one chunk in registers, so a row is read from memory
// once. A row gets one warp if that has a lane for every chunk, and a whole block otherwise.
KERNEL __launch_bounds__(1024) norm_forward_fast(Buffer out, Buffer input, Buffer residual, Buffer weights, float gain,
                                                 Buffer bias, uint32_t subtracts_mean, float epsilon, uint32_t groups,
                                                 uint32_t rows, uint32_t width) {
    bool is_narrow = width <= WARP * CHUNK;
    uint32_t row = is_narrow ? (blockIdx.x * blockDim.x + threadIdx.x) / WARP : blockIdx.x;
    uint32_t column = (is_narrow ? threadIdx.x % WARP : threadIdx.x) * CHUNK;
    if (row >= rows) return;
    bool is_real = column < width;
    bool adds = is_real && residual.data;
    size_t offset = size_t(row) * width + column;

    // A load that is not needed reads a weight instead, so that no branch stops the four loads from overlapping.
    uint32_t weight_column = row % groups * width + column;
    const float* weight_at = (const float*)weights.data + (is_real ? weight_column : 0);
    const uint16_t* unused_load = (const uint16_t*)weight_at;
    Chunk x = load_aligned(is_real ? (const uint16_t*)input.data + offset : unused_load);
    Chunk added = load_aligned(adds ? (const uint16_t*)residual.data + offset : unused_load);
    Chunk weight = load_aligned(weight_at);
    Chunk shift = load_aligned(is_real && bias.data ? (const float*)bias.data + weight_column : weight_at);

    EACH(i) x.at[i] = low_bf16(to_bf16_bits(zero_unless(is_real, x.at[i]) + zero_unless(adds, added.at[i])));
    if (adds) store_aligned((uint16_t*)input.data + offset, x);
    auto row_mean = [&](float own) { return (is_narrow ? warp_sum(own) : block_sum(own)) / width; };
    if (subtracts_mean) {
        float mean = row_mean(local_dot(x, {{1, 1, 1, 1, 1, 1, 1, 1}}));
        EACH(i) x.at[i] -= is_real ? mean : 0;
    }
    float factor = rsqrtf(row_mean(local_dot(x, x)) + epsilon);
    EACH(i) x.at[i] = x.at[i] * factor * (weight.at[i] + gain) + zero_unless(bias.data, shift.at[i]);
    if (is_real) store_aligned((uint16_t*)out.data + offset, x);
}

// Computes the same as `norm_forward_fast` for any width and precision, with one warp for each row.
KERNEL norm_forward_any(Buffer out, Buffer input, Buffer residual, Buffer weights, float gain, Buffer bias,
                        uint32_t subtracts_mean, float epsilon, uint32_t groups, uint32_t rows, uint32_t width) {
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
    RowStats row_stats = compute_row_stats(input, start, width, subtracts_mean, epsilon);
    uint32_t first_weight = row % groups * width;
    EACH_COLUMN(column, width) {
        Chunk x = load(input, start + column, width - column);
        Chunk weight = load(weights, first_weight + column, width - column);
        EACH(i) x.at[i] = row_stats.normalize(x.at[i]) * (weight.at[i] + gain);
        if (bias.data) x += load(bias, first_weight + column, width - column);
        store(out, start + column, width - column, x);
    }
}

constexpr uint32_t MAX_BLOCK_ROWS = 256;

// Replaces `d` with the input's gradient plus `d_residual`. Each run of `strip` rows produces one row of partial
// gradients in `d_weights` and `d_biases`.
//
// A block takes `block_rows` rows, which is a whole number of strips. First its warps compute the rows' statistics, and
// then each thread walks down one chunk of columns of one strip. A row has `gridDim.y` groups of `width` columns, and a
// block takes one of them.
KERNEL norm_backward(Buffer d, Buffer input, Buffer d_residual, Buffer weights, float gain, Buffer d_weights,
                     Buffer d_biases, uint32_t subtracts_mean, float epsilon, uint32_t strip, uint32_t block_rows,
                     uint32_t rows, uint32_t width) {
    // `mean` is the mean of the normalised row's gradient. `projection` is the mean of that gradient times the
    // normalised row.
    __shared__ struct {
        RowStats row_stats;
        float mean;
        float projection;
    } saved_stats[MAX_BLOCK_ROWS];
    uint32_t first = blockIdx.x * block_rows;
    uint32_t end = min(first + block_rows, rows);
    uint32_t first_weight = blockIdx.y * width;
    auto row_start = [&](uint32_t row) { return size_t(row) * gridDim.y * width + first_weight; };

    for (uint32_t row = first + threadIdx.x / WARP; row < end; row += blockDim.x / WARP) {
        size_t start = row_start(row);
        RowStats row_stats = compute_row_stats(input, start, width, subtracts_mean, epsilon);
        float sum = 0;
        float projection = 0;
        EACH_COLUMN(column, width) {
            Chunk x = load(input, start + column, width - column);
            Chunk d_out = load(d, start + column, width - column);
            Chunk weight = load(weights, first_weight + column, width - column);
            EACH(i) weight.at[i] += gain;
            EACH(i) {
                sum += d_out.at[i] * weight.at[i];
                projection += d_out.at[i] * weight.at[i] * row_stats.normalize(x.at[i]);
            }
        }
        sum = subtracts_mean ? warp_sum(sum) : 0;
        projection = warp_sum(projection);
        if (threadIdx.x % WARP == 0) saved_stats[row - first] = {row_stats, sum / width, projection / width};
    }
    __syncthreads();

    for (uint32_t at = first / strip * chunks_in(width) + threadIdx.x;; at += blockDim.x) {
        ChunkIndex p = chunk_index(at, width);  // This is a chunk of `d_weights`.
        if (p.row * strip >= end) return;
        Chunk weight = load(weights, first_weight + p.column, p.count);
        Chunk d_weight = {};
        Chunk d_bias = {};
        EACH(i) weight.at[i] += gain;
        for (uint32_t row = p.row * strip; row < min((p.row + 1) * strip, end); row++) {
            size_t offset = row_start(row) + p.column;
            auto saved = saved_stats[row - first];
            Chunk x = load(input, offset, p.count);
            Chunk d_x = load(d, offset, p.count);
            d_bias += d_x;
            EACH(i) {
                float normalized = saved.row_stats.normalize(x.at[i]);
                d_weight.at[i] += d_x.at[i] * normalized;
                d_x.at[i] =
                    (d_x.at[i] * weight.at[i] - saved.mean - normalized * saved.projection) * saved.row_stats.factor;
            }
            if (d_residual.data) d_x += load(d_residual, offset, p.count);
            store(d, offset, p.count, d_x);
        }
        if (d_weights.data) store(d_weights, row_start(p.row) + p.column, p.count, d_weight);
        if (d_biases.data) store(d_biases, row_start(p.row) + p.column, p.count, d_bias);
    }
}
