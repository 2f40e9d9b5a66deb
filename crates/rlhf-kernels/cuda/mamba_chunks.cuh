// The chunked form of the selective scan (the Mamba-2 paper's state space duality), which uses GEMMs.
//
// Within a chunk, γ is the cumulative decay since the chunk's start, and `Γ[i, j] = γ[i] / γ[j]` for j ≤ i and 0
// elsewhere. Given the state S before the chunk:
//
//     next S = γ[last] S + Bᵀ (Γ[last, :] Δ X)
//     output = γ C S + (Γ ⊙ C Bᵀ) Δ X + skip X
//
// Only the first follows the prefix tree. The outputs of all chunks are then computed in parallel. Every size is cut
// into tiles, so none is limited.
#pragma once

#include "mamba_step.cuh"

// The scan's runs, and its table of states.
struct MambaScan {
    const ScanRun* runs;
    float* states;
};

// A chunk's gates in shared memory. Rows past the chunk's end have a Δ of 0, and so no further decay.
struct MambaChunkGates {
    // This is log γ. It can reach thousands, where float32 would lose the small differences that Γ is made of.
    double log_decay[TILE];
    float step_size[TILE];
    // `from_start` is γ, and `to_end` is `Γ[last, :]`.
    float from_start[TILE];
    float to_end[TILE];

    DEVICE float chunk_decay() const { return from_start[TILE - 1]; }
    // Returns `Γ[row, column]`.
    DEVICE float between(uint32_t row, uint32_t column) const {
        float exponent = log_decay[row] - log_decay[column];
        return __expf(column <= row ? exponent : -INFINITY);
    }

    // These three return `γ × square`, `Γ[last, :] Δ × square` and `Γ ⊙ square × Δ`.
    DEVICE Square times_from_start(const Square& square) const {
        return scaled_rows(square, [&](uint32_t row) { return from_start[row]; });
    }
    DEVICE Square times_update_weights(const Square& square) const {
        return scaled_rows(square, [&](uint32_t row) { return to_end[row] * step_size[row]; });
    }
    DEVICE Square masked(const Square& square) const {
        return scaled(square, [&](uint32_t row, uint32_t column) { return between(row, column) * step_size[column]; });
    }
};

// One chunk of one head, as matrices with a row for each token. `T` is the type of the activations.
template <class T>
struct MambaChunk {
    MambaInput input;
    MambaHeads heads;
    ScanRun run;
    uint32_t head;

    DEVICE uint32_t tokens() const { return run.end - run.first; }

    // These three return parts of a tensor in the shape of `xbc`.
    DEVICE Matrix<T> x_in(T* xbc) const {
        return {xbc + heads.x_at(run.first, head), heads.width(), tokens(), heads.size};
    }
    DEVICE Matrix<T> b_in(T* xbc) const {
        return {xbc + heads.b_at(run.first, head), heads.width(), tokens(), heads.state_size};
    }
    DEVICE Matrix<T> c_in(T* xbc) const {
        return {xbc + heads.c_at(run.first, head), heads.width(), tokens(), heads.state_size};
    }
    // These three return the input from column `first` on.
    DEVICE Matrix<T> x(uint32_t first) const { return x_in((T*)input.xbc.data).from(0, first); }
    DEVICE Matrix<T> b(uint32_t first) const { return b_in((T*)input.xbc.data).from(0, first); }
    DEVICE Matrix<T> c(uint32_t first) const { return c_in((T*)input.xbc.data).from(0, first); }

    // Returns this head's part of the output or of its gradient, from column `first` on.
    DEVICE Matrix<T> output(T* all, uint32_t first) const {
        Matrix<T> own = {all + heads.output_at(run.first, head), heads.heads * heads.size, tokens(), heads.size};
        return own.from(0, first);
    }

    // Returns this head's state in slot `index` of a table. NOTHING reads as zeros, and ignores writes.
    DEVICE Matrix<float> state(float* table, uint32_t index) const {
        if (index == NOTHING) return {table, 0, 0, 0};
        return {table + heads.state_at(index, head), heads.size, heads.state_size, heads.size};
    }

    DEVICE Square times_skip(const Square& square) const {
        float skip = input.skip[head];
        return scaled_rows(square, [&](uint32_t) { return skip; });
    }

    // Computes the chunk's gates. Every thread of the block must call this, and the two functions below.
    DEVICE const MambaChunkGates& load_gates() const {
        __shared__ MambaChunkGates shared;
        __shared__ float log_decays[TILE];
        uint32_t row = threadIdx.x;
        __syncthreads();  // Wait until the previous chunk's gates have been read.
        if (row < TILE) {
            MambaGates own = row < tokens() ? input.gates(heads, run.first + row, head) : MambaGates{0, 0, 0};
            shared.step_size[row] = own.step_size;
            log_decays[row] = own.log_decay();
        }
        __syncthreads();
        if (row < TILE) {
            double sum = 0;
            double own = 0;
            for (uint32_t other = 0; other < tokens(); other++) {
                sum += log_decays[other];
                if (other <= row) own = sum;
            }
            shared.log_decay[row] = own;
            shared.from_start[row] = expf(own);
            shared.to_end[row] = expf(sum - own);
        }
        __syncthreads();
        return shared;
    }

    // Returns `C Bᵀ`.
    DEVICE Square scores() const {
        auto multiplier = multiplier_for<T>();
        Square sums = {};
        for (uint32_t first = 0; first < heads.state_size; first += TILE) {
            Staged right = multiplier.right(b(first)).t();
            multiplier.add(sums, multiplier.left(c(first)), right, heads.state_size - first);
        }
        return sums;
    }

    // Returns the tile of `γ C S` that starts at `column`.
    DEVICE Square output_of_state(const MambaChunkGates& gates, float* states, uint32_t column) const {
        auto multiplier = multiplier_for<T>();
        Square sums = {};
        if (run.from == NOTHING) return sums;
        for (uint32_t first = 0; first < heads.state_size; first += TILE) {
            Staged right = multiplier.right(state(states, run.from).from(first, column));
            multiplier.add(sums, multiplier.left(c(first)), right, heads.state_size - first);
        }
        return gates.times_from_start(sums);
    }
};

// The corner of this block's tile of a state, in a grid whose second dimension counts those tiles.
struct StateTile {
    uint32_t row;
    uint32_t column;
};

DEVICE StateTile state_tile(MambaHeads heads) {
    uint32_t across = (heads.size + TILE - 1) / TILE;
    return {blockIdx.y / across * TILE, blockIdx.y % across * TILE};
}

// Fills in the states of one level of the tree. Each branch is given as the range of its runs. The grid is
// `[branches × heads, tiles of the state]`.
template <class T>
DEVICE void mamba_states(MambaScan scan, MambaInput input, MambaHeads heads, const uint32_t* branches) {
    const uint32_t* branch = branches + blockIdx.x / heads.heads * 2;
    StateTile tile = state_tile(heads);
    MambaChunk<T> chunk = {input, heads, scan.runs[branch[0]], blockIdx.x % heads.heads};
    auto multiplier = multiplier_for<T>();
    Square state = chunk.state(scan.states, chunk.run.from).from(tile.row, tile.column).read();
    for (uint32_t run = branch[0]; run < branch[1]; run++) {
        chunk.run = scan.runs[run];
        // The last run of a branch need not save a state.
        if (chunk.run.to == NOTHING) return;
        const MambaChunkGates& gates = chunk.load_gates();
        state = scaled_rows(state, [&](uint32_t) { return gates.chunk_decay(); });
        Staged updates = multiplier.right(gates.times_update_weights(chunk.x(tile.column).read()));
        multiplier.add(state, multiplier.left(chunk.b(tile.row)).t(), updates, chunk.tokens());
        chunk.state(scan.states, chunk.run.to).from(tile.row, tile.column).write(state);
    }
}

// Computes the output. The grid is `[runs × heads, tiles of columns]`.
template <class T>
DEVICE void mamba_outputs(T* out, MambaScan scan, MambaInput input, MambaHeads heads) {
    MambaChunk<T> chunk = {input, heads, scan.runs[blockIdx.x / heads.heads], blockIdx.x % heads.heads};
    uint32_t column = blockIdx.y * TILE;
    auto multiplier = multiplier_for<T>();
    const MambaChunkGates& gates = chunk.load_gates();
    Square output = chunk.output_of_state(gates, scan.states, column);
    Staged weights = multiplier.left(gates.masked(chunk.scores()));
    multiplier.add(output, weights, multiplier.right(chunk.x(column)), chunk.tokens());
    output += chunk.times_skip(chunk.x(column).read());
    chunk.output(out, column).write(output);
}

#define MAMBA_CHUNKS_FOR(NAME, T)                                                                                  \
    KERNEL __launch_bounds__(TILE_THREADS) mamba_states_##NAME(MambaScan scan, MambaInput input, MambaHeads heads, \
                                                               const uint32_t* branches) {                         \
        mamba_states<T>(scan, input, heads, branches);                                                             \
    }                                                                                                              \
    KERNEL __launch_bounds__(TILE_THREADS) mamba_outputs_##NAME(T* out, MambaScan scan, MambaInput input,          \
                                                                MambaHeads heads) {                                \
        mamba_outputs<T>(out, scan, input, heads);                                                                 \
    }

MAMBA_CHUNKS_FOR(bf16, uint16_t)
MAMBA_CHUNKS_FOR(f32, float)
