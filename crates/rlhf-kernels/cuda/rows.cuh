// Kernels that move and add rows: embeddings and their gradient, KV cache writes, biases and casts.
#pragma once

#include "buffer.cuh"

// Computes `to[to_rows[i]] = from[from_rows[i]]`. A null list of rows means 0, 1, 2 and so on.
KERNEL copy_rows(Buffer to, const uint32_t* to_rows, Buffer from, const uint32_t* from_rows, uint32_t rows,
                 uint32_t width) {
    ChunkIndex p = thread_chunk(width);
    if (p.row >= rows) return;
    size_t source = from_rows ? from_rows[p.row] : p.row;
    size_t target = to_rows ? to_rows[p.row] : p.row;
    store(to, target * width + p.column, p.count, load(from, source * width + p.column, p.count));
}

// Computes `x += y`. `y_stride` is `width`, or 0 to add the same row of `y` to every row of `x`.
KERNEL add(Buffer x, Buffer y, uint32_t y_stride, uint32_t rows, uint32_t width) {
    ChunkIndex p = thread_chunk(width);
    if (p.row >= rows) return;
    Chunk sum = load(x, p.offset, p.count);
    sum += load(y, size_t(p.row) * y_stride + p.column, p.count);
    store(x, p.offset, p.count, sum);
}

// Computes `table[targets[i]] += x[i]`. Group `g` is the rows `order[starts[g]..starts[g + 1]]` of `x`, which all have
// the same target. One thread adds them in order, so there are no atomics and the result is deterministic.
KERNEL scatter_add(Buffer table, Buffer x, const uint32_t* targets, const uint32_t* order, const uint32_t* starts,
                   uint32_t groups, uint32_t width) {
    ChunkIndex p = thread_chunk(width);
    if (p.row >= groups) return;
    uint32_t first = starts[p.row];
    uint32_t end = starts[p.row + 1];
    size_t offset = size_t(targets[order[first]]) * width + p.column;
    Chunk sum = load(table, offset, p.count);
    for (uint32_t at = first; at < end; at++) sum += load(x, size_t(order[at]) * width + p.column, p.count);
    store(table, offset, p.count, sum);
}

// Sums each run of `strip` rows of `x` into one row of `sums`. With `accumulate`, it adds to that row.
KERNEL sum_strips(Buffer sums, uint32_t accumulate, Buffer x, uint32_t strip, uint32_t rows, uint32_t width) {
    ChunkIndex p = thread_chunk(width);
    uint32_t first = p.row * strip;
    if (first >= rows) return;
    Chunk sum = accumulate ? load(sums, p.offset, p.count) : Chunk{};
    for (uint32_t row = first; row < min(first + strip, rows); row++) {
        sum += load(x, size_t(row) * width + p.column, p.count);
    }
    store(sums, p.offset, p.count, sum);
}

// A three-dimensional view with arbitrary strides. `middle` and `width` are the lengths of its last two axes.
struct View {
    Buffer x;
    uint64_t strides[3];
    uint64_t middle;
    uint64_t width;
};

// Copies a view into `to` (`[rows, to_width]`), starting at column `first`. The view's first two axes become the rows.
KERNEL copy_view(Buffer to, uint32_t first, uint32_t to_width, View from, uint32_t rows) {
    ChunkIndex p = thread_chunk(from.width);
    if (p.row >= rows) return;
    size_t start = p.row / from.middle * from.strides[0] + p.row % from.middle * from.strides[1];
    Chunk chunk = {};
    EACH(i) if (i < p.count) chunk.at[i] = load_scalar(from.x, start + (p.column + i) * from.strides[2]);
    store(to, size_t(p.row) * to_width + first + p.column, p.count, chunk);
}
