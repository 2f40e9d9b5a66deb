// Moving and adding rows: embeddings and their gradient, KV writes, biases, and changes of type.
#pragma once

#include "buffer.cuh"

// `to[to_rows[i]] = from[from_rows[i]]`. A null list counts from 0.
KERNEL copy_rows(Buffer to, const uint32_t* to_rows, Buffer from, const uint32_t* from_rows, uint32_t rows,
                 uint32_t width) {
    Place p = own_place(width);
    if (p.row >= rows) return;
    size_t source = from_rows ? from_rows[p.row] : p.row, target = to_rows ? to_rows[p.row] : p.row;
    store(to, target * width + p.column, p.count, load(from, source * width + p.column, p.count));
}

// `y_stride` is `width`, or 0 to add one row to all.
KERNEL add(Buffer x, Buffer y, uint32_t y_stride, uint32_t rows, uint32_t width) {
    Place p = own_place(width);
    if (p.row >= rows) return;
    Chunk sum = load(x, p.offset, p.count);
    sum += load(y, size_t(p.row) * y_stride + p.column, p.count);
    store(x, p.offset, p.count, sum);
}

// `table[targets[i]] += x[i]`. Group `g` is the rows `order[starts[g]..starts[g + 1]]` of `x`, which have one target.
// One thread adds them up in order, so there are no atomics and the result repeats.
KERNEL scatter_add(Buffer table, Buffer x, const uint32_t* targets, const uint32_t* order, const uint32_t* starts,
                   uint32_t groups, uint32_t width) {
    Place p = own_place(width);
    if (p.row >= groups) return;
    uint32_t first = starts[p.row], end = starts[p.row + 1];
    size_t offset = size_t(targets[order[first]]) * width + p.column;
    Chunk sum = load(table, offset, p.count);
    for (uint32_t at = first; at < end; at++) sum += load(x, size_t(order[at]) * width + p.column, p.count);
    store(table, offset, p.count, sum);
}

// Row `s` of `sums` becomes, or gains, the sum of the `s`th `strip` rows of `x`.
KERNEL sum_strips(Buffer sums, uint32_t accumulate, Buffer x, uint32_t strip, uint32_t rows, uint32_t width) {
    Place p = own_place(width);
    uint32_t first = p.row * strip;
    if (first >= rows) return;
    Chunk sum = accumulate ? load(sums, p.offset, p.count) : Chunk{};
    for (uint32_t row = first; row < min(first + strip, rows); row++) {
        sum += load(x, size_t(row) * width + p.column, p.count);
    }
    store(sums, p.offset, p.count, sum);
}

// A view of rank 3, with any strides.
struct View {
    Buffer x;
    uint64_t strides[3], middle, width;
};

// Into the columns from `first` on of `to [rows, to_width]`, where a row is one index of the view's first two axes.
KERNEL copy_view(Buffer to, uint32_t first, uint32_t to_width, View from, uint32_t rows) {
    Place p = own_place(from.width);
    if (p.row >= rows) return;
    size_t start = p.row / from.middle * from.strides[0] + p.row % from.middle * from.strides[1];
    Chunk chunk = {};
    EACH(i) if (i < p.count) chunk.at[i] = get(from.x, start + (p.column + i) * from.strides[2]);
    store(to, size_t(p.row) * to_width + first + p.column, p.count, chunk);
}
