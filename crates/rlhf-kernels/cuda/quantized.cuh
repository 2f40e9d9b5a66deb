// GEMMs with int8 and int4 weights. `Quantization` in src/weight.rs describes the formats.
//
// A packed batch dequantizes a matrix and calls cuBLAS. A decode step dequantizes in registers instead, with the loops
// of the grouped GEMM. Both round the weights to the activations' precision, so they multiply by the same numbers.
#pragma once

#include "grouped.cuh"

constexpr uint32_t INT4_GROUP = 32;

// One stored row of an int8 matrix.
struct Int8Row {
    const int8_t* values;
    float scale;

    DEVICE float at(uint32_t index) const { return values[index] * scale; }

    // Returns the eight elements from `index` on, in bfloat16. Their address must be a multiple of 8.
    DEVICE uint4 load_chunk(uint32_t index) const {
        uint64_t bytes = *(const uint64_t*)(values + index);
        Chunk chunk;
        EACH(i) chunk.at[i] = int8_t(bytes >> 8 * i) * scale;
        return pack_chunk(chunk);
    }
};

// One stored row of an int4 matrix.
struct Int4Row {
    const uint32_t* words;
    // Each holds a group's scale and its minimum.
    const uint32_t* grids;

    // Returns the value of the level in the low four bits of `bits`, by the same formula as on the CPU.
    static DEVICE float value(uint32_t grid, uint32_t bits) {
        float sixteen_plus_level = __uint_as_float(0x41800000 | (bits & 15) << 19);
        return fmaf(sixteen_plus_level, low_bf16(grid), fmaf(low_bf16(grid), -16.0f, high_bf16(grid)));
    }

    DEVICE float at(uint32_t index) const {
        return value(grids[index / INT4_GROUP], words[index / CHUNK] >> index % CHUNK * 4);
    }

    // Returns the eight elements from `index` on, in bfloat16. `index` must be a multiple of 8.
    DEVICE uint4 load_chunk(uint32_t index) const {
        uint32_t grid = grids[index / INT4_GROUP];
        uint32_t word = words[index / CHUNK];
        Chunk chunk;
        EACH(i) chunk.at[i] = value(grid, word >> 4 * i);
        return pack_chunk(chunk);
    }
};

// The stored rows of a matrix, or of a stack of them.
struct Quantized {
    const uint8_t* values;
    const void* scales;
    uint64_t is_int4;
    uint64_t row_length;
    // The stored rows between one group's matrix and the next.
    uint64_t group_rows;
    // Each group's matrix is [terms, columns]. If it is transposed, each column is a stored row.
    uint64_t terms;
    uint64_t columns;
    uint64_t is_transposed;

    DEVICE Int8Row int8_row(size_t row) const {
        return {(const int8_t*)values + row * row_length, ((const float*)scales)[row]};
    }

    DEVICE Int4Row int4_row(size_t row) const {
        size_t first_group = row * ((row_length + INT4_GROUP - 1) / INT4_GROUP);
        return {(const uint32_t*)values + first_group * (INT4_GROUP / CHUNK), (const uint32_t*)scales + first_group};
    }

    DEVICE float at(size_t row, uint32_t index) const {
        return is_int4 ? int4_row(row).at(index) : int8_row(row).at(index);
    }
};

// Writes `rows` stored rows to `out`. The grid has one thread for each chunk of `out`.
KERNEL dequantize(Buffer out, Quantized b, uint32_t rows) {
    ChunkIndex p = thread_chunk(b.row_length);
    if (p.row >= rows) return;
    Chunk chunk;
    EACH(i) chunk.at[i] = i < p.count ? b.at(p.row, p.column + i) : 0;
    store(out, p.offset, p.count, chunk);
}

// These two have the requirements of `matmul_groups_fast`.
KERNEL matmul_int8_fast(Buffer c, Buffer a, Quantized b, Grouping groups) {
    auto column = [&](uint32_t index) { return b.int8_row(blockIdx.y * b.group_rows + index); };
    multiply_group_fast(c, a, column, b.terms, b.columns, groups);
}

KERNEL matmul_int4_fast(Buffer c, Buffer a, Quantized b, Grouping groups) {
    auto column = [&](uint32_t index) { return b.int4_row(blockIdx.y * b.group_rows + index); };
    multiply_group_fast(c, a, column, b.terms, b.columns, groups);
}

KERNEL matmul_quantized_any(Buffer c, Buffer a, Quantized b, Grouping groups) {
    auto weight = [&](uint32_t term, uint32_t column) {
        size_t first_row = blockIdx.y * b.group_rows;
        return rounded(a, b.is_transposed ? b.at(first_row + column, term) : b.at(first_row + term, column));
    };
    multiply_group_any(c, a, weight, b.terms, b.columns, groups);
}
