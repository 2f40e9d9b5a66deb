// The chunked form of the gated delta rule, which processes whole sequences with GEMMs. A chunk has up to 64 tokens,
// and is one run of the scan in src/layout/scan.rs.
//
// Within a chunk, Q and K are the L2-normalised queries (times the head's scale) and keys, β is the strength, γ is the
// cumulative decay since the chunk's start, and `Γ[i, j] = γ[i] / γ[j]`. Given the state S before the chunk:
//
//     inverse = (I + strictly lower (Γ ⊙ K Kᵀ) β)⁻¹
//     scores  = lower (Γ ⊙ Q Kᵀ) β
//     E       = inverse × (V - γ K S)                 each value minus the state's prediction of it
//     output  = γ Q S + scores × E
//     next S  = γ[last] S + Kᵀ (Γ[last, :] β E)
//
// `inverse` and `scores` do not depend on the state, so all chunks compute them in parallel. The rest runs along each
// branch of the prefix tree in order.
#pragma once

#include "delta.cuh"

// The number of tiles in the rows of a state, which has at most 128 rows.
constexpr uint32_t KEY_TILES = LINE * CHUNK / TILE;

// The gates of one token and one value head.
struct TokenGates {
    // This is log γ. It can reach thousands, where float32 would lose the small differences that Γ is made of.
    double log_decay;
    // These two factors L2-normalise the query and the key. `query_factor` also includes the head's scale.
    float query_factor;
    float key_factor;
    float strength;
    float unused;
};

// The values that `delta_prepare` computes for the other kernels.
struct Prepared {
    // [tokens, value heads]
    TokenGates* gates;
    // Each is [tokens, value heads, 64].
    float* inverse;
    float* scores;
    const ScanRun* runs;
};

// A chunk's gates in shared memory. Rows past the chunk's end have factors of 0, and no further decay.
struct ChunkGates {
    double log_decay[TILE];
    float query_factor[TILE];
    float key_factor[TILE];
    float strength[TILE];
    // `decay` is γ, and `into_next_state` is `Γ[last, :] β`.
    float decay[TILE];
    float into_next_state[TILE];

    // Returns `Γ[row, column] β[column]` below the diagonal, and on it if `with_diagonal` is set. Returns 0 elsewhere.
    DEVICE float lower(uint32_t row, uint32_t column, bool with_diagonal) const {
        float exponent = log_decay[row] - log_decay[column];
        return __expf(column < row + with_diagonal ? exponent : -INFINITY) * strength[column];
    }
};

// One chunk of one value head, as matrices with a row for each token. `T` is the type of the activations.
template <class T>
struct HeadChunk {
    Prepared prepared;
    DeltaHeads heads;
    T* qkv;
    ScanRun run;
    uint32_t head;

    DEVICE uint32_t tokens() const { return run.end - run.first; }
    DEVICE size_t gate_at(uint32_t token) const { return size_t(run.first + token) * heads.value + head; }

    DEVICE Matrix<T> within_qkv(size_t start, uint32_t size) const {
        return {qkv + start, heads.width(), tokens(), size};
    }
    DEVICE Matrix<T> queries() const { return within_qkv(heads.query_at(run.first, head), heads.key_size); }
    DEVICE Matrix<T> keys() const { return within_qkv(heads.key_at(run.first, head), heads.key_size); }
    DEVICE Matrix<T> values() const { return within_qkv(heads.value_at(run.first, head), heads.value_size); }

    // Returns this chunk's rows of a `[tokens, value heads, size]` tensor.
    template <class Element>
    DEVICE Matrix<Element> rows_of(Element* all, uint32_t size) const {
        return {all + gate_at(0) * size, size_t(heads.value) * size, tokens(), size};
    }
    DEVICE Matrix<float> inverse() const { return rows_of(prepared.inverse, TILE); }
    DEVICE Matrix<float> scores() const { return rows_of(prepared.scores, TILE); }

    // Returns this head's state in slot `index` of a table. NOTHING reads as zeros, and ignores writes.
    DEVICE Matrix<float> state(float* table, uint32_t index) const {
        if (index == NOTHING) return {table, 0, 0, 0};
        return {table + heads.state_at(index, head), heads.value_size, heads.key_size, heads.value_size};
    }

    // Copies the chunk's gates to shared memory. Every thread of the block must call this.
    DEVICE const ChunkGates& load_gates() const {
        __shared__ ChunkGates shared;
        // Wait until the previous chunk's gates have been read and, in `delta_prepare`, this chunk's have been written.
        __syncthreads();
        if (uint32_t row = threadIdx.x; row < TILE) {
            double last = prepared.gates[gate_at(tokens() - 1)].log_decay;
            TokenGates own = row < tokens() ? prepared.gates[gate_at(row)] : TokenGates{last, 0, 0, 0, 0};
            shared.log_decay[row] = own.log_decay;
            shared.query_factor[row] = own.query_factor;
            shared.key_factor[row] = own.key_factor;
            shared.strength[row] = own.strength;
            shared.decay[row] = expf(own.log_decay);
            shared.into_next_state[row] = expf(last - own.log_decay) * own.strength;
        }
        __syncthreads();
        return shared;
    }
};

// Computes and stores each token's norms and gates, with one line for each token.
template <class T>
DEVICE void store_gates(const HeadChunk<T>& chunk, DeltaInput input) {
    __shared__ float log_decays[TILE];
    TokenGates* gates = chunk.prepared.gates;
    for (uint32_t first = 0; first < chunk.tokens(); first += TILE_THREADS / LINE) {
        uint32_t row = first + threadIdx.x / LINE;
        Token token = input.at(chunk.heads, min(chunk.run.first + row, chunk.run.end - 1), chunk.head);
        if (row >= chunk.tokens() || line_offset() > 0) continue;
        gates[chunk.gate_at(row)] = {0, token.query_factor * chunk.heads.scale(), token.key_factor, token.strength, 0};
        log_decays[row] = token.log_decay;
    }
    __syncthreads();
    if (threadIdx.x >= chunk.tokens()) return;
    double sum = 0;
    for (uint32_t row = 0; row <= threadIdx.x; row++) sum += log_decays[row];
    gates[chunk.gate_at(threadIdx.x)].log_decay = sum;
}

// Computes `to = (I + lower)⁻¹` by forward substitution in float32, with one thread for each column.
DEVICE void store_inverse(Matrix<float> to, const Square& lower, SharedSquare (&shared_squares)[2]) {
    Staged staged = Multiplier<false>{shared_squares}.left(lower);
    __syncthreads();
    if (threadIdx.x >= TILE) return;
    float column[TILE];
    UNROLL for (uint32_t row = 0; row < TILE; row++) {
        if (row >= to.rows) break;
        column[row] = row == threadIdx.x;
        UNROLL for (uint32_t earlier = 0; earlier < row; earlier++) {
            column[row] -= staged.exact(row, earlier) * column[earlier];
        }
        to.data[row * to.stride + threadIdx.x] = column[row];
    }
}

// Computes the gates, `inverse` and `scores` of one chunk. The grid is `[runs × value heads]`.
template <class T>
DEVICE void delta_prepare(Prepared prepared, DeltaInput input, DeltaHeads heads) {
    ScanRun run = prepared.runs[blockIdx.x / heads.value];
    HeadChunk<T> chunk = {prepared, heads, (T*)input.qkv.data, run, blockIdx.x % heads.value};
    store_gates(chunk, input);
    const ChunkGates& gates = chunk.load_gates();

    auto multiplier = multiplier_for<T>();
    Square key_key = {};
    Square query_key = {};
    for (uint32_t first = 0; first < heads.key_size; first += TILE) {
        Staged keys = multiplier.right(chunk.keys().from(0, first));
        Staged queries = multiplier.left(chunk.queries().from(0, first));
        multiplier.add(key_key, keys, keys.t(), heads.key_size - first);
        multiplier.add(query_key, queries, keys.t(), heads.key_size - first);
    }
    chunk.scores().write(scaled(query_key, [&](uint32_t row, uint32_t column) {
        return gates.query_factor[row] * gates.key_factor[column] * gates.lower(row, column, true);
    }));
    Square lower = scaled(key_key, [&](uint32_t row, uint32_t column) {
        return gates.key_factor[row] * gates.key_factor[column] * gates.lower(row, column, false);
    });
    store_inverse(chunk.inverse(), lower, multiplier.sides);
}

// Runs the recurrence over one level of the tree. Each branch is given as the range of its runs. The columns of a state
// are independent, so the grid is `[branches × value heads, tiles of columns]`. It writes `out`, or if that is null it
// writes E to `errors`.
template <class T>
DEVICE void delta_chunks(T* out, float* errors, float* states, Prepared prepared, T* qkv, DeltaHeads heads,
                         const uint32_t* branches) {
    const uint32_t* branch = branches + blockIdx.x / heads.value * 2;
    uint32_t columns = blockIdx.y * TILE;
    HeadChunk<T> chunk = {prepared, heads, qkv, prepared.runs[branch[0]], blockIdx.x % heads.value};
    auto multiplier = multiplier_for<T>();
    Square state[KEY_TILES];
    UNROLL for (uint32_t tile = 0; tile < KEY_TILES; tile++) {
        state[tile] = chunk.state(states, chunk.run.from).from(tile * TILE, columns).read();
    }

    for (uint32_t run = branch[0]; run < branch[1]; run++) {
        chunk.run = prepared.runs[run];
        const ChunkGates& gates = chunk.load_gates();
        Square predicted = {};
        Square output = {};
        UNROLL for (uint32_t tile = 0; tile < KEY_TILES; tile++) {
            if (tile * TILE >= heads.key_size) break;
            uint32_t terms = heads.key_size - tile * TILE;
            Staged before = multiplier.right(state[tile]);
            multiplier.add(predicted, multiplier.left(chunk.keys().from(0, tile * TILE)), before, terms);
            if (out) multiplier.add(output, multiplier.left(chunk.queries().from(0, tile * TILE)), before, terms);
        }

        Square missing =
            scaled_rows(predicted, [&](uint32_t row) { return -gates.decay[row] * gates.key_factor[row]; });
        missing += chunk.values().from(0, columns).read();
        Staged staged_missing = multiplier.right(missing);
        Square error = {};
        multiplier.add(error, multiplier.left(chunk.inverse()), staged_missing, chunk.tokens());

        if (out) {
            output = scaled_rows(output, [&](uint32_t row) { return gates.decay[row] * gates.query_factor[row]; });
            Staged staged_error = multiplier.right(error);
            multiplier.add(output, multiplier.left(chunk.scores()), staged_error, chunk.tokens());
            chunk.rows_of(out, heads.value_size).from(0, columns).write(output);
        } else {
            chunk.rows_of(errors, heads.value_size).from(0, columns).write(error);
        }

        // The last run of a branch need not save a state.
        if (chunk.run.to == NOTHING) continue;
        auto weight = [&](uint32_t row) { return gates.into_next_state[row] * gates.key_factor[row]; };
        Staged update = multiplier.right(scaled_rows(error, weight));
        UNROLL for (uint32_t tile = 0; tile < KEY_TILES; tile++) {
            if (tile * TILE >= heads.key_size) break;
            state[tile] = scaled_rows(state[tile], [&](uint32_t) { return gates.decay[TILE - 1]; });
            multiplier.add(state[tile], multiplier.left(chunk.keys().from(0, tile * TILE)).t(), update, chunk.tokens());
            chunk.state(states, chunk.run.to).from(tile * TILE, columns).write(state[tile]);
        }
    }
}

#define CHUNKS_FOR(NAME, T)                                                                                         \
    KERNEL __launch_bounds__(TILE_THREADS) delta_prepare_##NAME(Prepared prepared, DeltaInput input,                \
                                                                DeltaHeads heads) {                                 \
        delta_prepare<T>(prepared, input, heads);                                                                   \
    }                                                                                                               \
    KERNEL __launch_bounds__(TILE_THREADS) delta_chunks_##NAME(T* out, float* errors, float* states,                \
                                                               Prepared prepared, T* qkv, DeltaHeads heads,         \
                                                               const uint32_t* branches) {                          \
        delta_chunks<T>(out, errors, states, prepared, qkv, heads, branches);                                       \
    }

CHUNKS_FOR(bf16, uint16_t)
CHUNKS_FOR(f32, float)
