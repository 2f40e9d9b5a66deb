// The inputs of the selective scan, and its decode step.
#pragma once

#include "scan.cuh"

struct MambaHeads {
    uint32_t heads;
    uint32_t size;
    uint32_t groups;
    uint32_t state_size;

    DEVICE uint32_t heads_per_group() const { return heads / groups; }
    DEVICE size_t width() const { return heads * size + 2 * groups * state_size; }
    // These three return offsets into `xbc`.
    DEVICE size_t x_at(uint32_t row, uint32_t head) const { return row * width() + head * size; }
    DEVICE size_t b_at(uint32_t row, uint32_t head) const {
        return row * width() + heads * size + head / heads_per_group() * state_size;
    }
    DEVICE size_t c_at(uint32_t row, uint32_t head) const { return b_at(row, head) + groups * state_size; }
    DEVICE size_t gate_at(uint32_t row, uint32_t head) const { return size_t(row) * heads + head; }
    DEVICE size_t output_at(uint32_t row, uint32_t head) const { return gate_at(row, head) * size; }
    DEVICE size_t state_at(uint32_t state, uint32_t head) const { return output_at(state, head) * state_size; }
};

// The gates of one token and one head.
struct MambaGates {
    // Δ, and its derivative with respect to the interval.
    float step_size;
    float slope;
    float rate;

    DEVICE float log_decay() const { return -rate * step_size; }
};

struct MambaInput {
    Buffer xbc;
    Buffer interval;
    const float* log_rate;
    const float* interval_bias;
    const float* skip;
    float min_step_size;
    float max_step_size;

    DEVICE MambaGates gates(MambaHeads heads, uint32_t row, uint32_t head) const {
        float biased = load_scalar(interval, heads.gate_at(row, head)) + interval_bias[head];
        float step_size = softplus(biased);
        float rate = expf(log_rate[head]);
        // Unlike `fminf` and `fmaxf`, comparisons let a NaN through.
        if (step_size < min_step_size) return {min_step_size, 0, rate};
        if (step_size > max_step_size) return {max_step_size, 0, rate};
        return {step_size, sigmoid(biased), rate};
    }
};

// These must match the constants in src/cuda/mamba.rs.
constexpr uint32_t MAMBA_STEP_THREADS = 256;
constexpr uint32_t MAMBA_STEP_COLUMNS = 128;

// Advances each row of a decode batch by one token. The grid is `[rows × heads, tiles of columns]`. Consecutive threads
// take consecutive chunks of the state, since the step is bound by memory bandwidth.
KERNEL __launch_bounds__(MAMBA_STEP_THREADS) selective_scan_step(Buffer out, MambaInput input, MambaHeads heads,
                                                                 Batch batch) {
    __shared__ float partial_outputs[MAMBA_STEP_THREADS * CHUNK];
    uint32_t row = blockIdx.x / heads.heads;
    uint32_t head = blockIdx.x % heads.heads;
    if (batch.starts[row] == PADDING) return;
    uint32_t first = blockIdx.y * MAMBA_STEP_COLUMNS;
    uint32_t columns = min(heads.size - first, MAMBA_STEP_COLUMNS);
    // The block covers this many rows of the state at a time.
    uint32_t rows_per_sweep = MAMBA_STEP_THREADS / chunks_in(columns);

    ChunkIndex p = chunk_index(threadIdx.x, columns);
    if (p.row < rows_per_sweep) {
        Buffer states = {batch.cache[1], false};
        size_t own = heads.state_at(batch.starts[row], head) + first + p.column;
        MambaGates gates = input.gates(heads, row, head);
        float decay = expf(gates.log_decay());
        Chunk x = load(input.xbc, heads.x_at(row, head) + first + p.column, p.count);
        Chunk sums = {};
        for (uint32_t index = p.row; index < heads.state_size; index += rows_per_sweep) {
            Chunk state = load(states, own + index * heads.size, p.count);
            float b = gates.step_size * load_scalar(input.xbc, heads.b_at(row, head) + index);
            float c = load_scalar(input.xbc, heads.c_at(row, head) + index);
            EACH(i) state.at[i] = decay * state.at[i] + b * x.at[i];
            EACH(i) sums.at[i] += c * state.at[i];
            store(states, own + index * heads.size, p.count, state);
        }
        EACH(i) if (i < p.count) partial_outputs[p.offset + i] = sums.at[i];
    }
    __syncthreads();
    if (threadIdx.x >= columns) return;
    float sum = input.skip[head] * load_scalar(input.xbc, heads.x_at(row, head) + first + threadIdx.x);
    for (uint32_t part = 0; part < rows_per_sweep; part++) sum += partial_outputs[part * columns + threadIdx.x];
    store_scalar(out, heads.output_at(row, head) + first + threadIdx.x, sum);
}
