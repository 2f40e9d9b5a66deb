// The short causal depthwise convolution of recurrent layers, over a prefix tree. The weight is `[channels, taps]`. A
// state holds a sequence's last inputs, as `[history, channels]`.
#pragma once

#include "decode.cuh"

// A row's predecessor is another row, a stored state (marked with the flag `STATE`), or `NOTHING`.
constexpr uint32_t STATE = 1u << 31;
constexpr uint32_t NOTHING = UINT32_MAX;

struct Convolution {
    Buffer x;
    const float* weight;
    uint32_t channels;
    uint32_t taps;
    uint32_t dilation;
    // `(taps - 1) × dilation`, which is how far back the first tap reads.
    uint32_t history;

    DEVICE Chunk weights(ChunkIndex p, uint32_t tap) const {
        Chunk chunk;
        EACH(i) chunk.at[i] = i < p.count ? weight[(p.column + i) * taps + tap] : 0;
        return chunk;
    }

    DEVICE size_t in_state(ChunkIndex p, uint32_t state, uint32_t at) const {
        return (size_t(state) * history + at) * channels + p.column;
    }

    // Loads the input that is `distance` tokens before `row`.
    template <class Before>
    DEVICE Chunk earlier(ChunkIndex p, uint32_t row, uint32_t distance, Buffer states, Before before) const {
        for (; distance > 0; distance--) {
            row = before(row);
            if (row == NOTHING) return {};
            if (row & STATE) return load(states, in_state(p, row - STATE, history - distance), p.count);
        }
        return load(x, size_t(row) * channels + p.column, p.count);
    }

    // Computes one chunk of the output, and saves the new state in slot `to`. That may be the slot that the row starts
    // from.
    template <class Before>
    DEVICE void apply(Buffer out, ChunkIndex p, Buffer states, uint32_t to, Before before) const {
        Chunk sum = {};
        for (uint32_t tap = 0; tap < taps; tap++) {
            uint32_t position = tap * dilation;
            Chunk input = earlier(p, p.row, history - position, states, before);
            Chunk factor = weights(p, tap);
            EACH(i) sum.at[i] += factor.at[i] * input.at[i];
            if (tap == 0 || to == NOTHING) continue;
            // The inputs move up one place, the oldest first. No tap reads those between this tap and the previous one.
            for (uint32_t between = position - dilation + 1; between < position; between++) {
                Chunk skipped = earlier(p, p.row, history - between, states, before);
                store(states, in_state(p, to, between - 1), p.count, skipped);
            }
            store(states, in_state(p, to, position - 1), p.count, input);
        }
        store(out, p.offset, p.count, sum);
    }
};

// `before` gives each row's predecessor, and `after` gives the slot in which to save the state after it.
KERNEL convolve(Buffer out, Convolution convolution, Buffer states, const uint32_t* before, const uint32_t* after,
                uint32_t rows) {
    ChunkIndex p = thread_chunk(convolution.channels);
    if (p.row < rows) convolution.apply(out, p, states, after[p.row], [&](uint32_t row) { return before[row]; });
}

// The convolution for one decode step, which updates each row's state in place.
KERNEL convolve_step(Buffer out, Convolution convolution, Batch batch, uint32_t rows) {
    ChunkIndex p = thread_chunk(convolution.channels);
    if (p.row >= rows || batch.starts[p.row] == PADDING) return;
    uint32_t state = batch.starts[p.row];
    convolution.apply(out, p, {batch.cache[0], false}, state, [&](uint32_t) { return STATE | state; });
}

// Computes the input's gradient. Input row `r` is read by `readers[starts[r]..starts[r + 1]]`, each of which is a pair
// of an output row and a tap.
KERNEL convolve_backward(Buffer d_x, Buffer d, Convolution convolution, const uint32_t* starts, const uint32_t* readers,
                         uint32_t rows) {
    ChunkIndex p = thread_chunk(convolution.channels);
    if (p.row >= rows) return;
    Chunk sum = {};
    for (uint32_t at = starts[p.row]; at < starts[p.row + 1]; at++) {
        Chunk term = load(d, size_t(readers[2 * at]) * convolution.channels + p.column, p.count);
        Chunk factor = convolution.weights(p, readers[2 * at + 1]);
        EACH(i) sum.at[i] += factor.at[i] * term.at[i];
    }
    store(d_x, p.offset, p.count, sum);
}

// Computes a partial gradient of the weight for each run of `strip` rows, as `[strips, channels, taps]`. The grid has
// one row for each tap of each strip.
KERNEL convolve_weight_backward(float* sums, Buffer d, Convolution convolution, const uint32_t* before, uint32_t strip,
                                uint32_t rows) {
    ChunkIndex p = thread_chunk(convolution.channels);
    uint32_t strip_index = p.row / convolution.taps;
    uint32_t tap = p.row % convolution.taps;
    if (strip_index * strip >= rows) return;
    uint32_t distance = convolution.history - tap * convolution.dilation;
    Chunk sum = {};
    for (uint32_t row = strip_index * strip; row < min((strip_index + 1) * strip, rows); row++) {
        Chunk input = convolution.earlier(p, row, distance, {}, [&](uint32_t at) { return before[at]; });
        Chunk term = load(d, size_t(row) * convolution.channels + p.column, p.count);
        EACH(i) sum.at[i] += input.at[i] * term.at[i];
    }
    EACH(i) if (i < p.count) {
        sums[(size_t(strip_index) * convolution.channels + p.column + i) * convolution.taps + tap] = sum.at[i];
    }
}
