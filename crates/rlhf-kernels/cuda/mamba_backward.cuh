// The backward pass of the chunked selective scan, in the notation of mamba_chunks.cuh. dO is the gradient of the
// output, and dS' is the gradient of the state after a chunk:
//
//     dS = γ[last] dS' + Cᵀ γ dO
//
// Only this follows the tree. Once it is known, the chunks are independent. With `M = (Γ ⊙ dO Xᵀ) Δ`:
//
//     d(Δ X) = Γ[last, :] B dS' + (Γ ⊙ C Bᵀ)ᵀ dO
//     dC     = γ dO Sᵀ + M B
//     dB     = Γ[last, :] Δ X dS'ᵀ + Mᵀ C
//
// One block sums dB and dC over the heads of a group, so they need no atomics and no buffer for each head.
#pragma once

#include "mamba_chunks.cuh"

// What the kernels of the backward pass share.
template <class T>
struct MambaWork {
    MambaScan scan;
    // [runs, state width]: the gradient of the state before each run.
    float* d_states;
    const uint32_t* children;
    T* d_output;

    // Returns one tile of dS', which is the sum over the run's children.
    DEVICE Square d_next_state(const MambaChunk<T>& chunk, uint32_t row, uint32_t column) const {
        Square sum = {};
        for (uint32_t at = chunk.run.first_child; at < chunk.run.end_child; at++) {
            sum += chunk.state(d_states, children[at]).from(row, column).read();
        }
        return sum;
    }

    // Returns `dO Xᵀ`. Every thread of the block must call this.
    DEVICE Square agreements(const MambaChunk<T>& chunk) const {
        auto multiplier = multiplier_for<T>();
        Square sums = {};
        for (uint32_t column = 0; column < chunk.heads.size; column += TILE) {
            Staged right = multiplier.right(chunk.x(column)).t();
            multiplier.add(sums, multiplier.left(chunk.output(d_output, column)), right, chunk.heads.size - column);
        }
        return sums;
    }
};

// Computes dS over one level of the tree, on the same grid as `mamba_states`. A thread reads only those elements of dS
// that it wrote itself, or that an earlier launch wrote.
template <class T>
DEVICE void mamba_states_backward(MambaWork<T> work, MambaInput input, MambaHeads heads, const uint32_t* branches) {
    const uint32_t* branch = branches + blockIdx.x / heads.heads * 2;
    StateTile tile = state_tile(heads);
    auto multiplier = multiplier_for<T>();
    for (uint32_t run = branch[1]; run-- > branch[0];) {
        MambaChunk<T> chunk = {input, heads, work.scan.runs[run], blockIdx.x % heads.heads};
        if (chunk.run.from == NOTHING) return;
        const MambaChunkGates& gates = chunk.load_gates();
        Square d_state = work.d_next_state(chunk, tile.row, tile.column);
        d_state = scaled_rows(d_state, [&](uint32_t) { return gates.chunk_decay(); });
        Staged d_output = multiplier.right(gates.times_from_start(chunk.output(work.d_output, tile.column).read()));
        multiplier.add(d_state, multiplier.left(chunk.c(tile.row)).t(), d_output, chunk.tokens());
        chunk.state(work.d_states, run).from(tile.row, tile.column).write(d_state);
    }
}

// Computes the gradients of X and of the gates. The grid is `[runs × heads]`. `d_gates` is `[3, tokens, heads]`: the
// gradient of the interval, and each token's terms of the gradients of `log_rate` and `skip`.
template <class T>
DEVICE void mamba_heads_backward(T* d_xbc, float* d_gates, MambaWork<T> work, MambaInput input, MambaHeads heads,
                                 uint32_t tokens) {
    __shared__ StatePaths paths;
    __shared__ float d_step_sizes[TILE];
    __shared__ float d_skips[TILE];
    MambaChunk<T> chunk = {input, heads, work.scan.runs[blockIdx.x / heads.heads], blockIdx.x % heads.heads};
    auto multiplier = multiplier_for<T>();
    uint32_t token = threadIdx.x;
    if (token < TILE) {
        paths.into_token[token] = 0;
        paths.out_of_token[token] = 0;
        d_step_sizes[token] = 0;
        d_skips[token] = 0;
    }
    const MambaChunkGates& gates = chunk.load_gates();
    Square weights = scaled(chunk.scores(), [&](uint32_t row, uint32_t column) { return gates.between(row, column); });

    float across = 0;
    for (uint32_t column = 0; column < heads.size; column += TILE) {
        Matrix<T> d_output = chunk.output(work.d_output, column);
        Square of_state = chunk.output_of_state(gates, work.scan.states, column);
        Square into_token = hadamard(of_state, d_output.read());
        for_each_row_sum(into_token, [&](uint32_t row, float sum) { paths.into_token[row] += sum; });

        Square d_update = {};
        for (uint32_t first = 0; first < heads.state_size && chunk.run.to != NOTHING; first += TILE) {
            Square d_state = work.d_next_state(chunk, first, column);
            Staged right = multiplier.right(d_state);
            Matrix<float> state = chunk.state(work.scan.states, chunk.run.from).from(first, column);
            add_elements(across, hadamard(d_state, state.read()));
            multiplier.add(d_update, multiplier.left(chunk.b(first)), right, heads.state_size - first);
        }
        d_update = scaled_rows(d_update, [&](uint32_t row) { return gates.to_end[row]; });
        for_each_row_sum(hadamard(d_update, chunk.x(column).read()),
                         [&](uint32_t row, float sum) { paths.out_of_token[row] += gates.step_size[row] * sum; });
        Staged staged_d_output = multiplier.right(d_output);
        multiplier.add(d_update, multiplier.left(weights).t(), staged_d_output, chunk.tokens());

        Square x = chunk.x(column).read();
        Square d = d_output.read();
        for_each_row_sum(hadamard(x, d_update), [&](uint32_t row, float sum) { d_step_sizes[row] += sum; });
        for_each_row_sum(hadamard(x, d), [&](uint32_t row, float sum) { d_skips[row] += sum; });
        Square d_x = scaled_rows(d_update, [&](uint32_t row) { return gates.step_size[row]; });
        d_x += chunk.times_skip(d);
        chunk.x_in(d_xbc).from(0, column).write(d_x);
    }
    across = block_sum(across) * gates.chunk_decay();
    if (token == 0) paths.across = across;

    Square between = hadamard(weights, work.agreements(chunk));
    between = scaled(between, [&](uint32_t, uint32_t column) { return gates.step_size[column]; });
    float d_log_decay = crossing_paths(between, paths, chunk.tokens(), multiplier.sides);
    if (token >= chunk.tokens()) return;
    MambaGates own = input.gates(heads, chunk.run.first + token, chunk.head);
    size_t gate = heads.gate_at(chunk.run.first + token, chunk.head);
    size_t gate_count = size_t(tokens) * heads.heads;
    d_gates[gate] = own.slope * (d_step_sizes[token] - own.rate * d_log_decay);
    d_gates[gate_count + gate] = d_log_decay * own.log_decay();
    d_gates[2 * gate_count + gate] = d_skips[token];
}

// Computes dB and dC. The grid is `[runs × groups, tiles of the state size]`.
template <class T>
DEVICE void mamba_groups_backward(T* d_xbc, MambaWork<T> work, MambaInput input, MambaHeads heads) {
    uint32_t first_head = blockIdx.x % heads.groups * heads.heads_per_group();
    uint32_t first = blockIdx.y * TILE;
    MambaChunk<T> chunk = {input, heads, work.scan.runs[blockIdx.x / heads.groups], first_head};
    auto multiplier = multiplier_for<T>();
    Square d_scores = {};
    Square d_b = {};
    Square d_c = {};
    for (; chunk.head < first_head + heads.heads_per_group(); chunk.head++) {
        const MambaChunkGates& gates = chunk.load_gates();
        d_scores += gates.masked(work.agreements(chunk));
        for (uint32_t column = 0; column < heads.size; column += TILE) {
            if (chunk.run.from != NOTHING) {
                Staged state = multiplier.right(chunk.state(work.scan.states, chunk.run.from).from(first, column));
                Staged d_output = multiplier.left(gates.times_from_start(chunk.output(work.d_output, column).read()));
                multiplier.add(d_c, d_output, state.t(), heads.size - column);
            }
            if (chunk.run.to != NOTHING) {
                Staged d_state = multiplier.right(work.d_next_state(chunk, first, column));
                Staged updates = multiplier.left(gates.times_update_weights(chunk.x(column).read()));
                multiplier.add(d_b, updates, d_state.t(), heads.size - column);
            }
        }
    }
    chunk.head = first_head;
    Staged staged = multiplier.left(d_scores);
    multiplier.add(d_c, staged, multiplier.right(chunk.b(first)), chunk.tokens());
    multiplier.add(d_b, staged.t(), multiplier.right(chunk.c(first)), chunk.tokens());
    chunk.b_in(d_xbc).from(0, first).write(d_b);
    chunk.c_in(d_xbc).from(0, first).write(d_c);
}

#define MAMBA_BACKWARD_FOR(NAME, T)                                                                                   \
    KERNEL __launch_bounds__(TILE_THREADS) mamba_states_backward_##NAME(MambaWork<T> work, MambaInput input,          \
                                                                        MambaHeads heads, const uint32_t* branches) { \
        mamba_states_backward<T>(work, input, heads, branches);                                                       \
    }                                                                                                                 \
    KERNEL __launch_bounds__(TILE_THREADS) mamba_heads_backward_##NAME(T* d_xbc, float* d_gates, MambaWork<T> work,   \
                                                                       MambaInput input, MambaHeads heads,            \
                                                                       uint32_t tokens) {                             \
        mamba_heads_backward<T>(d_xbc, d_gates, work, input, heads, tokens);                                          \
    }                                                                                                                 \
    KERNEL __launch_bounds__(TILE_THREADS) mamba_groups_backward_##NAME(T* d_xbc, MambaWork<T> work,                  \
                                                                        MambaInput input, MambaHeads heads) {         \
        mamba_groups_backward<T>(d_xbc, work, input, heads);                                                          \
    }

MAMBA_BACKWARD_FOR(bf16, uint16_t)
MAMBA_BACKWARD_FOR(f32, float)
