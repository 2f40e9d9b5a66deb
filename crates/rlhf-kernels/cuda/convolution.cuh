// The short causal convolution, over a tree of prefixes. A weight is [channels, taps], and a state
// [taps - 1, channels].
#pragma once

#include "decode.cuh"

// What comes before a row is another row, a state with this mark, or nothing.
constexpr uint32_t STATE = 1u << 31, NOTHING = UINT32_MAX;

struct Convolution {
    Buffer x;
    const float* weight;
    uint32_t channels, taps;

    DEVICE Chunk weights(Place p, uint32_t tap) const {
        Chunk chunk;
        EACH(i) chunk.at[i] = i < p.count ? weight[(p.column + i) * taps + tap] : 0;
        return chunk;
    }

    DEVICE size_t in_state(Place p, uint32_t state, uint32_t at) const {
        return (size_t(state) * (taps - 1) + at) * channels + p.column;
    }

    // The input that lies so far before `row`.
    template <class Before>
    DEVICE Chunk earlier(Place p, uint32_t row, uint32_t distance, Buffer states, Before before) const {
        for (; distance > 0; distance--) {
            row = before(row);
            if (row == NOTHING) return {};
            if (row & STATE) return load(states, in_state(p, row - STATE, taps - 1 - distance), p.count);
        }
        return load(x, size_t(row) * channels + p.column, p.count);
    }

    // The state `to` may be the one that the row starts from.
    template <class Before>
    DEVICE void apply(Buffer out, Place p, Buffer states, uint32_t to, Before before) const {
        Chunk sum = {};
        for (uint32_t tap = 0; tap < taps; tap++) {
            Chunk input = earlier(p, p.row, taps - 1 - tap, states, before), factor = weights(p, tap);
            EACH(i) sum.at[i] += factor.at[i] * input.at[i];
            if (tap > 0 && to != NOTHING) store(states, in_state(p, to, tap - 1), p.count, input);
        }
        store(out, p.offset, p.count, sum);
    }
};

// For each row, what comes `before` it, and the state that is kept `after` it.
KERNEL convolve(Buffer out, Convolution of, Buffer states, const uint32_t* before, const uint32_t* after,
                uint32_t rows) {
    Place p = own_place(of.channels);
    if (p.row < rows) of.apply(out, p, states, after[p.row], [&](uint32_t row) { return before[row]; });
}

KERNEL convolve_step(Buffer out, Convolution of, Batch batch, uint32_t rows) {
    Place p = own_place(of.channels);
    if (p.row >= rows || batch.starts[p.row] == PADDING) return;
    uint32_t state = batch.starts[p.row];
    of.apply(out, p, {batch.cache[0], false}, state, [&](uint32_t) { return STATE | state; });
}

// Row `r` is read by `readers[starts[r]..starts[r + 1]]`, each of which is a row and a tap.
KERNEL convolve_backward(Buffer d_x, Buffer d, Convolution of, const uint32_t* starts, const uint32_t* readers,
                         uint32_t rows) {
    Place p = own_place(of.channels);
    if (p.row >= rows) return;
    Chunk sum = {};
    for (uint32_t at = starts[p.row]; at < starts[p.row + 1]; at++) {
        Chunk term = load(d, size_t(readers[2 * at]) * of.channels + p.column, p.count);
        Chunk factor = of.weights(p, readers[2 * at + 1]);
        EACH(i) sum.at[i] += factor.at[i] * term.at[i];
    }
    store(d_x, p.offset, p.count, sum);
}

// Each `strip` rows' share of the weight's gradient, [strips, channels, taps]. The grid has a row for each tap of each.
KERNEL convolve_weight_backward(float* sums, Buffer d, Convolution of, const uint32_t* before, uint32_t strip,
                                uint32_t rows) {
    Place p = own_place(of.channels);
    uint32_t own = p.row / of.taps, tap = p.row % of.taps;
    if (own * strip >= rows) return;
    Chunk sum = {};
    for (uint32_t row = own * strip; row < min((own + 1) * strip, rows); row++) {
        Chunk input = of.earlier(p, row, of.taps - 1 - tap, {}, [&](uint32_t at) { return before[at]; });
        Chunk term = load(d, size_t(row) * of.channels + p.column, p.count);
        EACH(i) sum.at[i] += input.at[i] * term.at[i];
    }
    EACH(i) if (i < p.count) sums[(size_t(own) * of.channels + p.column + i) * of.taps + tap] = sum.at[i];
}
