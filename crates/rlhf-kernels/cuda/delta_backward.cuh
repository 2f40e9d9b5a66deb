// The backward pass of the chunked delta rule, in the notation of delta_chunks.cuh. dO is the gradient of the output,
// and dS' is the gradient of the state after a chunk:
//
//     dV = inverseᵀ × (scoresᵀ dO + Γ[last, :] β K dS')
//     dS = γ[last] dS' + Qᵀ γ dO - Kᵀ γ dV
//
// Only these two have to follow the tree. Once they are known, the chunks are independent. With
// `M = lower (Γ ⊙ dO Eᵀ) β` and `N = -strictly lower (Γ ⊙ dV Eᵀ) β`:
//
//     dQ = γ dO Sᵀ + M K
//     dK = Γ[last, :] β E dS'ᵀ - γ dV Sᵀ + (N + Nᵀ) K + Mᵀ Q
//
// A token's log decay gets a gradient from each path that crosses the token. A path starts at the state before the
// chunk or at an earlier token, and ends at this token, a later one or the state after the chunk. These terms are
// summed directly. Differences of running sums would be cheaper, but under a strong decay they would be mostly rounding
// error.
#pragma once

#include "delta_chunks.cuh"

// The workspace of the backward pass.
struct DeltaWork {
    // Each is [tokens, value heads × value size].
    float* errors;
    float* d_values;
    // The scan's table of states.
    float* states;
    // [runs, state size]: the gradient of the state before each run.
    float* d_states;
    // [tokens, value heads, 2, key size]: the gradients of the normalised query and key.
    float* d_normalized;
    // [tokens, value heads, KEY_TILES]: each tile's partial gradient of the log decay.
    float* d_log_decays;
    const uint32_t* children;
};

// Returns one tile of dS', which is the sum over this run's children.
template <class T>
DEVICE Square d_next_state(const HeadChunk<T>& chunk, DeltaWork work, uint32_t row, uint32_t column) {
    Square sum = {};
    for (uint32_t at = chunk.run.first_child; at < chunk.run.end_child; at++) {
        sum += chunk.state(work.d_states, work.children[at]).from(row, column).read();
    }
    return sum;
}

// Computes dV and dS over one level of the tree, on the same grid as `delta_chunks`. A thread reads only those elements
// of dS that it wrote itself, or that an earlier launch wrote.
template <class T>
DEVICE void delta_values_backward(T* d, DeltaWork work, Prepared prepared, T* qkv, DeltaHeads heads,
                                  const uint32_t* branches) {
    const uint32_t* branch = branches + blockIdx.x / heads.value * 2;
    uint32_t columns = blockIdx.y * TILE;
    auto multiplier = multiplier_for<T>();
    for (uint32_t run = branch[1]; run-- > branch[0];) {
        HeadChunk<T> chunk = {prepared, heads, qkv, prepared.runs[run], blockIdx.x % heads.value};
        const ChunkGates& gates = chunk.load_gates();
        Matrix<T> d_output = chunk.rows_of(d, heads.value_size).from(0, columns);

        Square d_state[KEY_TILES] = {};
        Square d_error = {};
        UNROLL for (uint32_t tile = 0; tile < KEY_TILES; tile++) {
            if (tile * TILE >= heads.key_size) break;
            d_state[tile] = d_next_state(chunk, work, tile * TILE, columns);
            Staged d_after = multiplier.right(d_state[tile]);
            Staged keys = multiplier.left(chunk.keys().from(0, tile * TILE));
            multiplier.add(d_error, keys, d_after, heads.key_size - tile * TILE);
            d_state[tile] = scaled_rows(d_state[tile], [&](uint32_t) { return gates.decay[TILE - 1]; });
        }
        d_error =
            scaled_rows(d_error, [&](uint32_t row) { return gates.into_next_state[row] * gates.key_factor[row]; });
        Staged staged_d_output = multiplier.right(d_output);
        multiplier.add(d_error, multiplier.left(chunk.scores()).t(), staged_d_output, chunk.tokens());

        Staged staged_d_error = multiplier.right(d_error);
        Square d_value = {};
        multiplier.add(d_value, multiplier.left(chunk.inverse()).t(), staged_d_error, chunk.tokens());
        chunk.rows_of(work.d_values, heads.value_size).from(0, columns).write(d_value);

        if (chunk.run.from == NOTHING) continue;
        auto add_to_d_state = [&](Matrix<T> vectors, const Square& weighted) {
            Staged right = multiplier.right(weighted);
            UNROLL for (uint32_t tile = 0; tile < KEY_TILES; tile++) {
                if (tile * TILE >= heads.key_size) break;
                multiplier.add(d_state[tile], multiplier.left(vectors.from(0, tile * TILE)).t(), right, chunk.tokens());
            }
        };
        auto key_weight = [&](uint32_t row) { return -gates.decay[row] * gates.key_factor[row]; };
        auto query_weight = [&](uint32_t row) { return gates.decay[row] * gates.query_factor[row]; };
        add_to_d_state(chunk.keys(), scaled_rows(d_value, key_weight));
        add_to_d_state(chunk.queries(), scaled_rows(d_output.read(), query_weight));
        UNROLL for (uint32_t tile = 0; tile < KEY_TILES; tile++) {
            chunk.state(work.d_states, run).from(tile * TILE, columns).write(d_state[tile]);
        }
    }
}

// The backward pass for one tile of the key dimension, in one chunk.
template <class T>
struct KeyTileBackward {
    const HeadChunk<T>& chunk;
    const ChunkGates& gates;
    Multiplier<Matrix<T>::IS_BF16> multiplier;
    DeltaWork work;
    T* d;
    uint32_t first;

    DEVICE uint32_t value_size() const { return chunk.heads.value_size; }
    DEVICE Matrix<T> d_output() const { return chunk.rows_of(d, value_size()); }
    DEVICE Matrix<float> d_values() const { return chunk.rows_of(work.d_values, value_size()); }
    DEVICE Matrix<float> errors() const { return chunk.rows_of(work.errors, value_size()); }
    DEVICE Matrix<T> queries() const { return chunk.queries().from(0, first); }
    DEVICE Matrix<T> keys() const { return chunk.keys().from(0, first); }

    DEVICE Square normalized_queries() const {
        return scaled_rows(queries().read(), [&](uint32_t row) { return gates.query_factor[row]; });
    }
    DEVICE Square normalized_keys() const {
        return scaled_rows(keys().read(), [&](uint32_t row) { return gates.key_factor[row]; });
    }

    // Computes the parts of dQ and dK that flow through the states.
    DEVICE void through_states(Square& d_query, Square& d_key, StatePaths& paths) const {
        Square d_key_after = {};
        float across = 0;
        for (uint32_t column = 0; column < value_size(); column += TILE) {
            uint32_t terms = value_size() - column;
            Matrix<float> state = chunk.state(work.states, chunk.run.from).from(first, column);
            Staged before = multiplier.right(state).t();
            multiplier.add(d_query, multiplier.left(d_output().from(0, column)), before, terms);
            multiplier.add(d_key, multiplier.left(d_values().from(0, column)), before, terms);

            Square d_state = d_next_state(chunk, work, first, column);
            Staged d_after = multiplier.right(d_state).t();
            add_elements(across, hadamard(d_state, state.read()));
            multiplier.add(d_key_after, multiplier.left(errors().from(0, column)), d_after, terms);
        }
        d_query = scaled_rows(d_query, [&](uint32_t row) { return gates.decay[row]; });
        d_key = scaled_rows(d_key, [&](uint32_t row) { return -gates.decay[row]; });
        d_key_after = scaled_rows(d_key_after, [&](uint32_t row) { return gates.into_next_state[row]; });

        across = block_sum(across) * gates.decay[TILE - 1];
        if (threadIdx.x == 0) paths.across = across;
        Square into_token = hadamard(normalized_queries(), d_query);
        Square own_keys = normalized_keys();
        into_token += hadamard(own_keys, d_key);
        for_each_row_sum(into_token, [&](uint32_t row, float sum) { paths.into_token[row] = sum; });
        Square out_of_token = hadamard(own_keys, d_key_after);
        for_each_row_sum(out_of_token, [&](uint32_t row, float sum) { paths.out_of_token[row] = sum; });
        d_key += d_key_after;
    }

    // Computes `lower (Γ ⊙ left Eᵀ) β`.
    template <class Left>
    DEVICE Square against_errors(Left left, bool with_diagonal) const {
        Square sums = {};
        for (uint32_t column = 0; column < value_size(); column += TILE) {
            Staged right = multiplier.right(errors().from(0, column)).t();
            multiplier.add(sums, multiplier.left(left.from(0, column)), right, value_size() - column);
        }
        return scaled(sums, [&](uint32_t row, uint32_t column) { return gates.lower(row, column, with_diagonal); });
    }

    // Computes this tile's part of `vectors × Kᵀ`, with both sides normalised.
    DEVICE Square against_keys(Matrix<T> vectors, const float* factors) const {
        Square sums = {};
        Staged right = multiplier.right(keys()).t();
        multiplier.add(sums, multiplier.left(vectors), right, chunk.heads.key_size - first);
        return scaled(sums, [&](uint32_t row, uint32_t column) { return factors[row] * gates.key_factor[column]; });
    }

    DEVICE void store_d_log_decays(const Square& between, const StatePaths& paths) const {
        float sum = crossing_paths(between, paths, chunk.tokens(), multiplier.sides);
        if (threadIdx.x < chunk.tokens()) work.d_log_decays[chunk.gate_at(threadIdx.x) * KEY_TILES + blockIdx.y] = sum;
    }

    DEVICE void run() const {
        __shared__ StatePaths paths;
        Square d_query = {};
        Square d_key = {};
        through_states(d_query, d_key, paths);
        uint32_t size = chunk.heads.key_size;
        Matrix<float> d_normalized = chunk.rows_of(work.d_normalized, 2 * size);
        Matrix<float> d_queries = {d_normalized.data, d_normalized.stride, d_normalized.rows, size};

        Square m = against_errors(d_output(), true);
        Staged staged_m = multiplier.left(m);
        multiplier.add(d_query, staged_m, multiplier.right(normalized_keys()), chunk.tokens());
        d_queries.from(0, first).write(scaled_rows(d_query, [&](uint32_t) { return chunk.heads.scale(); }));
        multiplier.add(d_key, staged_m.t(), multiplier.right(normalized_queries()), chunk.tokens());
        Square between = hadamard(m, against_keys(queries(), gates.query_factor));

        Square n = scaled_rows(against_errors(d_values(), false), [](uint32_t) { return -1.f; });
        Staged staged_n = multiplier.left(n);
        Staged staged_keys = multiplier.right(normalized_keys());
        multiplier.add(d_key, staged_n, staged_keys, chunk.tokens());
        multiplier.add(d_key, staged_n.t(), staged_keys, chunk.tokens());
        d_normalized.from(0, size + first).write(d_key);
        between += hadamard(n, against_keys(keys(), gates.key_factor));

        store_d_log_decays(between, paths);
    }
};

// Computes dQ, dK and the gradients of the log decays. The grid is `[runs × value heads, tiles of the key size]`.
template <class T>
DEVICE void delta_keys_backward(T* d, DeltaWork work, Prepared prepared, T* qkv, DeltaHeads heads) {
    HeadChunk<T> chunk = {prepared, heads, qkv, prepared.runs[blockIdx.x / heads.value], blockIdx.x % heads.value};
    KeyTileBackward<T>{chunk, chunk.load_gates(), multiplier_for<T>(), work, d, blockIdx.y * TILE}.run();
}

#define DELTA_BACKWARD_FOR(NAME, T)                                                                                  \
    KERNEL __launch_bounds__(TILE_THREADS) delta_values_backward_##NAME(T* d, DeltaWork work, Prepared prepared,     \
                                                                        T* qkv, DeltaHeads heads,                    \
                                                                        const uint32_t* branches) {                  \
        delta_values_backward<T>(d, work, prepared, qkv, heads, branches);                                           \
    }                                                                                                                \
    KERNEL __launch_bounds__(TILE_THREADS) delta_keys_backward_##NAME(T* d, DeltaWork work, Prepared prepared,       \
                                                                      T* qkv, DeltaHeads heads) {                    \
        delta_keys_backward<T>(d, work, prepared, qkv, heads);                                                       \
    }

DELTA_BACKWARD_FOR(bf16, uint16_t)
DELTA_BACKWARD_FOR(f32, float)

// Computes the gates' gradients, and copies dV into `d_qkv`. Each value head gets one line, and the grid is
// `[tokens, tiles of lines]`. `d_gates` is `[3, tokens, value heads]`: the gradients of the interval and of the
// strength, and each token's contribution to the gradient of `log_rate`.
KERNEL delta_gates_backward(float* d_gates, Buffer d_qkv, DeltaWork work, DeltaInput input, DeltaHeads heads) {
    uint32_t row = blockIdx.x;
    uint32_t head = min(line_index(), heads.value - 1);
    uint32_t size = heads.value_size;
    Token token = input.at(heads, row, head);
    Chunk d_value = load_line({work.d_values, false}, heads.output_at(row, head), size);
    float d_strength = line_dot(d_value, load_line({work.errors, false}, heads.output_at(row, head), size));
    if (head != line_index() || line_offset() >= size) return;
    store(d_qkv, heads.value_at(row, head) + line_offset(), size - line_offset(), d_value);
    if (line_offset() > 0) return;

    size_t gate = size_t(row) * heads.value + head;
    size_t gates = size_t(gridDim.x) * heads.value;
    float d_log_decay = 0;
    for (uint32_t tile = 0; tile * TILE < heads.key_size; tile++) {
        d_log_decay += work.d_log_decays[gate * KEY_TILES + tile];
    }
    d_gates[gate] = d_log_decay * token.slope;
    d_gates[gates + gate] = d_strength * (1 - token.strength);
    d_gates[2 * gates + gate] = d_log_decay * token.log_decay;
}

// Backpropagates through the L2 normalisation of the queries and keys. Each query head and each key head gets one line,
// and the grid is `[tokens, tiles of lines]`.
KERNEL delta_units_backward(Buffer d_qkv, DeltaWork work, DeltaInput input, DeltaHeads heads) {
    uint32_t own = min(line_index(), 2 * heads.key - 1);
    uint32_t group = heads.value / heads.key;
    uint32_t size = heads.key_size;
    size_t offset = blockIdx.x * heads.width() + own * size;
    Chunk x = load_line(input.qkv, offset, size);
    Chunk d = {};
    for (uint32_t head = own % heads.key * group; head < (own % heads.key + 1) * group; head++) {
        size_t unit = (size_t(blockIdx.x) * heads.value + head) * 2 + own / heads.key;
        d += load_line({work.d_normalized, false}, unit * size, size);
    }
    float factor = inverse_norm(x);
    float along = line_dot(d, x) * factor * factor;
    update(d, factor, -along * factor, x);
    if (own == line_index() && line_offset() < size) store(d_qkv, offset + line_offset(), size - line_offset(), d);
}
