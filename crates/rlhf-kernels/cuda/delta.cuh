// The inputs of the gated delta rule, and its decode step. The notation is that of src/recurrent.rs. The chunked form
// for whole sequences is in delta_chunks.cuh.
//
// A *line* is 16 lanes that together hold a vector of up to 128 elements in registers. Lines past the end of the work
// repeat the last line's computation, and store nothing.
#pragma once

#include "scan.cuh"

constexpr uint32_t LINE = 16;

// The index of this thread's line, and the first element that this thread holds within it.
DEVICE uint32_t line_index() { return (blockIdx.y * blockDim.x + threadIdx.x) / LINE; }
DEVICE uint32_t line_offset() { return threadIdx.x % LINE * CHUNK; }

// Loads this lane's part of a vector of `size` elements.
DEVICE Chunk load_line(Buffer x, size_t offset, uint32_t size) {
    return line_offset() < size ? load(x, offset + line_offset(), size - line_offset()) : Chunk{};
}

DEVICE float line_sum(float value) {
    UNROLL for (uint32_t step = LINE / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

DEVICE float line_dot(const Chunk& a, const Chunk& b) { return line_sum(local_dot(a, b)); }
DEVICE float inverse_norm(const Chunk& x) { return rsqrtf(line_dot(x, x) + 1e-6f); }

// Computes `line = decay × line + factor × term`.
DEVICE void update(Chunk& line, float decay, float factor, const Chunk& term) {
    EACH(i) line.at[i] = decay * line.at[i] + factor * term.at[i];
}

struct DeltaHeads {
    uint32_t key;
    uint32_t value;
    uint32_t key_size;
    uint32_t value_size;

    DEVICE float scale() const { return rsqrtf(key_size); }
    DEVICE size_t width() const { return 2 * key * key_size + value * value_size; }
    // These three return offsets into `qkv`, for the value head `head`.
    DEVICE size_t query_at(uint32_t row, uint32_t head) const {
        return row * width() + head / (value / key) * key_size;
    }
    DEVICE size_t key_at(uint32_t row, uint32_t head) const { return query_at(row, head) + key * key_size; }
    DEVICE size_t value_at(uint32_t row, uint32_t head) const {
        return row * width() + 2 * key * key_size + head * value_size;
    }
    DEVICE size_t output_at(uint32_t row, uint32_t head) const { return (size_t(row) * value + head) * value_size; }
    DEVICE size_t state_at(uint32_t state, uint32_t head) const { return output_at(state, head) * key_size; }

    DEVICE Chunk load_column(const float* states, uint32_t state, uint32_t head, uint32_t column) const {
        Chunk line = {};
        if (state == NOTHING) return line;
        const float* own = states + state_at(state, head) + line_offset() * value_size + column;
        EACH(i) if (line_offset() + i < key_size) line.at[i] = own[i * value_size];
        return line;
    }

    DEVICE void store_column(float* states, uint32_t state, uint32_t head, const Chunk& line) const {
        if (state == NOTHING || line_index() >= value_size) return;
        float* own = states + state_at(state, head) + line_offset() * value_size + line_index();
        EACH(i) if (line_offset() + i < key_size) own[i * value_size] = line.at[i];
    }
};

// One token's input to one value head. The query and the key are L2-normalised once they are multiplied by their
// factors.
struct Token {
    Chunk query;
    Chunk key;
    float query_factor;
    float key_factor;
    float decay;
    float log_decay;
    float slope;
    float strength;
};

struct DeltaInput {
    Buffer qkv;
    Buffer interval;
    Buffer strength;
    const float* log_rate;
    const float* interval_bias;

    DEVICE Token at(DeltaHeads heads, uint32_t row, uint32_t head) const {
        Chunk query = load_line(qkv, heads.query_at(row, head), heads.key_size);
        Chunk key = load_line(qkv, heads.key_at(row, head), heads.key_size);
        size_t gate = size_t(row) * heads.value + head;
        float length = load_scalar(interval, gate) + interval_bias[head];
        float rate = expf(log_rate[head]);
        float log_decay = -rate * softplus(length);
        return {query, key, inverse_norm(query), inverse_norm(key), expf(log_decay), log_decay, -rate * sigmoid(length),
                sigmoid(load_scalar(strength, gate))};
    }
};

// Advances each row of a decode batch by one token. The columns of a head's state are independent, so each gets one
// line. The grid is `[rows × value heads, tiles of lines]`.
KERNEL delta_rule_step(Buffer out, DeltaInput input, DeltaHeads heads, Batch batch) {
    uint32_t row = blockIdx.x / heads.value;
    uint32_t head = blockIdx.x % heads.value;
    uint32_t state = batch.starts[row];
    if (state == PADDING) return;
    float* states = (float*)batch.cache[1];
    bool is_real = line_index() < heads.value_size;
    Chunk line = heads.load_column(states, is_real ? state : NOTHING, head, line_index());

    Token token = input.at(heads, row, head);
    float value = load_scalar(input.qkv, heads.value_at(row, head) + min(line_index(), heads.value_size - 1));
    float error = value - token.decay * token.key_factor * line_dot(line, token.key);
    update(line, token.decay, token.strength * error * token.key_factor, token.key);
    float output = heads.scale() * token.query_factor * line_dot(line, token.query);

    if (is_real && line_offset() == 0) store_scalar(out, heads.output_at(row, head) + line_index(), output);
    heads.store_column(states, state, head, line);
}
