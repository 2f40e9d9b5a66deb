// Products of 64 × 64 matrices (*squares*) by a block of four warps, for kernels that chain many small GEMMs.
//
// If the activations are bfloat16, the products run on tensor cores. A float32 operand is then split into its rounded
// value and its rounded remainder, and both are multiplied, which keeps 16 bits of its precision. If the activations
// are float32, the products are plain loops.
#pragma once

#include "attention_tiles.cuh"

// A square in the block's registers. Each warp holds 16 rows.
using Square = Accumulators<TILE>;

// Calls `visit(elements, row, column)` for each pair of adjacent elements that this thread holds.
template <class Own, class Visit>
DEVICE void for_each_pair(Own& square, Visit visit) {
    UNROLL for (int n = 0; n < TILE / 8; n++) {
        UNROLL for (int half = 0; half < 2; half++) {
            visit(square.at[n] + 2 * half, lane_row(half), 8 * n + lane_column());
        }
    }
}

// Multiplies each element by `factor(row, column)`.
template <class Factor>
DEVICE Square scaled(Square square, Factor factor) {
    for_each_pair(square, [&](float* x, uint32_t row, uint32_t column) {
        x[0] *= factor(row, column);
        x[1] *= factor(row, column + 1);
    });
    return square;
}

template <class Factor>
DEVICE Square scaled_rows(const Square& square, Factor factor) {
    return scaled(square, [&](uint32_t row, uint32_t) { return factor(row); });
}

DEVICE void operator+=(Square& sum, const Square& term) {
    UNROLL for (int at = 0; at < TILE / 2; at++) sum.at[at / 4][at % 4] += term.at[at / 4][at % 4];
}

// A strided view of a matrix in global memory. `T` is `float`, or `uint16_t` for bfloat16.
template <class T>
struct Matrix {
    static constexpr bool IS_BF16 = sizeof(T) == 2;
    T* data;
    size_t stride;
    uint32_t rows;
    uint32_t columns;

    // Returns the submatrix that starts at this row and column.
    DEVICE Matrix from(uint32_t row, uint32_t column) const {
        return {data + row * stride + column, stride, rows - min(row, rows), columns - min(column, columns)};
    }

    // Whether pairs of elements can be moved as one word, which is true for the sizes of any real model.
    DEVICE bool is_paired() const { return (stride | columns | uintptr_t(data) / sizeof(T)) % 2 == 0; }

    // Reads the first 64 rows and columns, with zeros past the matrix's edges.
    DEVICE Square read() const {
        Square square;
        if (is_paired()) {
            for_each_pair(square, [&](float* x, uint32_t row, uint32_t column) {
                const T* at = data + row * stride + column;
                bool is_real = (row < rows) & (column < columns);
                if constexpr (IS_BF16) {
                    uint32_t pair = is_real ? *(const uint32_t*)at : 0;
                    x[0] = low_bf16(pair);
                    x[1] = high_bf16(pair);
                } else {
                    float2 pair = is_real ? *(const float2*)at : float2{0, 0};
                    x[0] = pair.x;
                    x[1] = pair.y;
                }
            });
        } else {
            for_each_pair(square, [&](float* x, uint32_t row, uint32_t column) {
                UNROLL for (int i = 0; i < 2; i++) {
                    T element = (row < rows) & (column + i < columns) ? data[row * stride + column + i] : T(0);
                    x[i] = IS_BF16 ? low_bf16(element) : element;
                }
            });
        }
        return square;
    }

    DEVICE void write(const Square& square) const {
        for_each_pair(square, [&](const float* x, uint32_t row, uint32_t column) {
            UNROLL for (int i = 0; i < 2; i++) {
                T element = IS_BF16 ? T(to_bf16_bits(x[i])) : T(x[i]);
                if ((row < rows) & (column + i < columns)) data[row * stride + column + i] = element;
            }
        });
    }
};

// A square in shared memory. The padding puts consecutive rows in different banks.
union alignas(16) SharedSquare {
    // On tensor cores: the values rounded to bfloat16, and their remainders.
    uint16_t parts[2][TILE][TILE + 8];
    float exact[TILE][TILE + 8];
};

// An operand that has been staged in shared memory.
struct Staged {
    const SharedSquare& square;
    bool has_remainders;
    bool is_transposed;

    DEVICE Staged t() const { return {square, has_remainders, !is_transposed}; }

    DEVICE float exact(uint32_t row, uint32_t column) const {
        return is_transposed ? square.exact[column][row] : square.exact[row][column];
    }

    DEVICE void as_left(uint32_t (&a)[4], int part, uint32_t term) const {
        uint32_t row = threadIdx.x / WARP * 16;
        if (is_transposed) load_left<true>(a, square.parts[part], row, term);
        else load_left<false>(a, square.parts[part], row, term);
    }

    DEVICE void as_right(uint32_t (&b)[4], int part, uint32_t term, uint32_t column) const {
        if (is_transposed) load_right<true>(b, square.parts[part], term, column);
        else load_right<false>(b, square.parts[part], term, column);
    }
};

// Shared memory for a left and a right operand. Each stays valid until another is staged on the same side. Every thread
// of the block must make every call.
template <bool ON_TENSOR_CORES>
struct Multiplier {
    SharedSquare (&sides)[2];

    DEVICE Staged left(const Square& square) const { return stage(sides[0], square, true); }
    DEVICE Staged right(const Square& square) const { return stage(sides[1], square, true); }

    template <class T>
    DEVICE Staged left(Matrix<T> matrix) const {
        return stage(sides[0], matrix.read(), !matrix.IS_BF16);
    }

    template <class T>
    DEVICE Staged right(Matrix<T> matrix) const {
        return stage(sides[1], matrix.read(), !matrix.IS_BF16);
    }

    DEVICE Staged stage(SharedSquare& to, const Square& square, bool has_remainders) const {
        __syncthreads();  // Wait until the previous product has read this side.
        for_each_pair(square, [&](const float* x, uint32_t row, uint32_t column) {
            if constexpr (ON_TENSOR_CORES) {
                uint32_t pair = pack_bf16(x[0], x[1]);
                *(uint32_t*)&to.parts[0][row][column] = pair;
                if (has_remainders) {
                    *(uint32_t*)&to.parts[1][row][column] = pack_bf16(x[0] - low_bf16(pair), x[1] - high_bf16(pair));
                }
            } else {
                *(float2*)&to.exact[row][column] = {x[0], x[1]};
            }
        });
        return {to, has_remainders, false};
    }

    // Computes `sums += a × b`. Any terms after the first `terms` must be zeros.
    DEVICE void add(Square& sums, Staged a, Staged b, uint32_t terms) const {
        __syncthreads();  // Wait until both operands have been written.
        _Pragma("unroll 1") for (uint32_t term = 0; term < min(terms, TILE); term += ON_TENSOR_CORES ? 16 : 1) {
            if constexpr (ON_TENSOR_CORES) {
                add_16_terms(sums, a, b, term);
            } else {
                for_each_pair(sums, [&](float* x, uint32_t row, uint32_t column) {
                    x[0] += a.exact(row, term) * b.exact(term, column);
                    x[1] += a.exact(row, term) * b.exact(term, column + 1);
                });
            }
        }
    }

    // The product of the two remainders is negligible, so it is skipped.
    DEVICE void add_16_terms(Square& sums, Staged a, Staged b, uint32_t term) const {
        uint32_t rounded[4];
        uint32_t remainders[4];
        uint32_t other[4];
        a.as_left(rounded, 0, term);
        if (a.has_remainders) a.as_left(remainders, 1, term);
        UNROLL for (int n = 0; n < TILE / 16; n++) {
            b.as_right(other, 0, term, 16 * n);
            mma_wide(sums, n, rounded, other);
            if (a.has_remainders) mma_wide(sums, n, remainders, other);
            if (b.has_remainders) {
                b.as_right(other, 1, term, 16 * n);
                mma_wide(sums, n, rounded, other);
            }
        }
    }
};

template <class T>
DEVICE Multiplier<Matrix<T>::IS_BF16> multiplier_for() {
    __shared__ SharedSquare sides[2];
    return {sides};
}
