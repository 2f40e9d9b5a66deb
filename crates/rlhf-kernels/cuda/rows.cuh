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
