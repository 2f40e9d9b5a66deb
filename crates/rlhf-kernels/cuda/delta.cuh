// The gated delta rule's inputs, and its decoding step. Terms are as in src/recurrent.rs. delta_chunks.cuh has the
// form for whole sequences.
//
// A *line* is 16 lanes that hold a vector of up to 128 elements in registers. Lines past the end of their work repeat
// the last, and store nothing.
#pragma once

#include "convolution.cuh"

constexpr uint32_t LINE = 16;

DEVICE uint32_t own_line() { return (blockIdx.y * blockDim.x + threadIdx.x) / LINE; }
DEVICE uint32_t own_first() { return threadIdx.x % LINE * CHUNK; }

// This lane's share of `size` elements.
DEVICE Chunk load_line(Buffer x, size_t offset, uint32_t size) {
    return own_first() < size ? load(x, offset + own_first(), size - own_first()) : Chunk{};
}

DEVICE float line_sum(float value) {
    UNROLL for (uint32_t step = LINE / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

DEVICE float line_dot(const Chunk& a, const Chunk& b) { return line_sum(own_dot(a, b)); }
DEVICE float to_unit(const Chunk& x) { return rsqrtf(line_dot(x, x) + 1e-6f); }

// `line = decay × line + factor × term`
DEVICE void update(Chunk& line, float decay, float factor, const Chunk& term) {
    EACH(i) line.at[i] = decay * line.at[i] + factor * term.at[i];
}

struct DeltaHeads {
    uint32_t key, value, key_size, value_size;

    DEVICE float scale() const { return rsqrtf(key_size); }
    DEVICE size_t width() const { return 2 * key * key_size + value * value_size; }
    // In `qkv`, for a value head.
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
        const float* own = states + state_at(state, head) + own_first() * value_size + column;
        EACH(i) if (own_first() + i < key_size) line.at[i] = own[i * value_size];
        return line;
    }

    DEVICE void store_column(float* states, uint32_t state, uint32_t head, const Chunk& line) const {
        if (state == NOTHING || own_line() >= value_size) return;
        float* own = states + state_at(state, head) + own_first() * value_size + own_line();
        EACH(i) if (own_first() + i < key_size) own[i * value_size] = line.at[i];
    }
};

// What a value head takes of one token. The query and key are unit vectors once they are multiplied by their factors.
struct Token {
    Chunk query, key;
    float query_factor, key_factor, decay, log_decay, slope, strength;
};

struct DeltaInput {
    Buffer qkv, interval, strength;
    const float *log_rate, *interval_bias;

    DEVICE Token at(DeltaHeads heads, uint32_t row, uint32_t head) const {
        Chunk query = load_line(qkv, heads.query_at(row, head), heads.key_size);
        Chunk key = load_line(qkv, heads.key_at(row, head), heads.key_size);
        size_t gate = size_t(row) * heads.value + head;
        float length = get(interval, gate) + interval_bias[head], rate = expf(log_rate[head]);
        float log_decay = -rate * (fmaxf(length, 0) + log1pf(expf(-fabsf(length))));
        return {query, key, to_unit(query), to_unit(key), expf(log_decay), log_decay, -rate * sigmoid(length),
                sigmoid(get(strength, gate))};
    }
};

// One token for each row of the batch. The columns of a head's state do not meet, so each is a line. The grid is
// [rows × value heads, tiles of lines].
KERNEL delta_rule_step(Buffer out, DeltaInput input, DeltaHeads heads, Batch batch) {
    uint32_t row = blockIdx.x / heads.value, head = blockIdx.x % heads.value, state = batch.starts[row];
    if (state == PADDING) return;
    float* states = (float*)batch.cache[1];
    bool is_real = own_line() < heads.value_size;
    Chunk line = heads.load_column(states, is_real ? state : NOTHING, head, own_line());

    Token token = input.at(heads, row, head);
    float value = get(input.qkv, heads.value_at(row, head) + min(own_line(), heads.value_size - 1));
    float error = value - token.decay * token.key_factor * line_dot(line, token.key);
    update(line, token.decay, token.strength * error * token.key_factor, token.key);
    float output = heads.scale() * token.query_factor * line_dot(line, token.query);

    if (is_real && own_first() == 0) put(out, heads.output_at(row, head) + own_line(), output);
    heads.store_column(states, state, head, line);
}
