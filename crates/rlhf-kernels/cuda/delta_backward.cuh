// The delta rule's backward pass, by the method of src/cpu/delta_backward.rs. Only the first kernel follows the tree;
// once it has left the gradient of each run's first state, the runs are independent.
#pragma once

#include "delta.cuh"

// All are float32.
struct DeltaWork {
    // [tokens, value heads × value size]
    float *errors, *d_values;
    // The scan's table; and [runs, state], the gradient of the state before each.
    float *states, *d_states;
    // [tokens, value heads, 2, key size]: of the unit query and key.
    float* d_units;
    // [runs, value heads, key size]: each row of the last state, times its gradient.
    float* overlaps;
    const Run* runs;
    const uint32_t* children;
};

// A line for each column, over one level.
KERNEL delta_values_backward(Buffer d, DeltaWork work, DeltaInput input, DeltaHeads heads, const uint32_t* branches) {
    uint32_t head = blockIdx.x % heads.value, column = own_line();
    bool is_real = column < heads.value_size;
    for (uint32_t at = branches[blockIdx.x / heads.value * 2 + 1]; at-- > branches[blockIdx.x / heads.value * 2];) {
        Run run = work.runs[at];
        Chunk line = {};
        for (uint32_t child = run.first_child; child < run.end_child && is_real; child++) {
            line += heads.load_column(work.d_states, work.children[child], head, column);
        }
        for (uint32_t row = run.end; row-- > run.first;) {
            Token token = input.at(heads, row, head);
            size_t own = heads.output_at(row, head) + column;
            update(line, 1, is_real ? get(d, own) * heads.scale() * token.query_factor : 0, token.query);
            float d_value = token.strength * token.key_factor * line_dot(line, token.key);
            update(line, token.decay, -token.decay * d_value * token.key_factor, token.key);
            if (is_real && own_first() == 0) work.d_values[own] = d_value;
        }
        heads.store_column(work.d_states, at, head, line);
    }
}

// A line for each row of the state. The grid is [runs × value heads, tiles of lines].
KERNEL delta_keys_backward(Buffer d, DeltaWork work, DeltaInput input, DeltaHeads heads) {
    uint32_t head = blockIdx.x % heads.value, own = min(own_line(), heads.key_size - 1), size = heads.value_size;
    bool stores = own == own_line() && own_first() == 0;
    Run run = work.runs[blockIdx.x / heads.value];
    auto row_of = [&](float* states, uint32_t state) {
        return state == NOTHING ? Chunk{} : load_line({states, false}, heads.state_at(state, head) + own * size, size);
    };
    auto of_token = [&](Buffer x, uint32_t row) { return load_line(x, heads.output_at(row, head), size); };
    auto d_unit = [&](uint32_t row) {
        return work.d_units + (size_t(row) * heads.value + head) * 2 * heads.key_size + own;
    };

    Chunk line = {};
    for (uint32_t at = run.first_child; at < run.end_child; at++) line += row_of(work.d_states, work.children[at]);
    float overlap = line_dot(line, row_of(work.states, run.to));
    if (stores) work.overlaps[size_t(blockIdx.x) * heads.key_size + own] = overlap;
    for (uint32_t row = run.end; row-- > run.first;) {
        Token token = input.at(heads, row, head);
        float query = get(input.qkv, heads.query_at(row, head) + own) * token.query_factor;
        float key = get(input.qkv, heads.key_at(row, head) + own) * token.key_factor;
        update(line, 1, query * heads.scale(), of_token(d, row));
        float d_key = token.strength * line_dot(line, of_token({work.errors, false}, row));
        update(line, token.decay, -token.decay * key, of_token({work.d_values, false}, row));
        if (stores) d_unit(row)[heads.key_size] = d_key;
    }

    line = row_of(work.states, run.from);
    for (uint32_t row = run.first; row < run.end; row++) {
        Token token = input.at(heads, row, head);
        float key = get(input.qkv, heads.key_at(row, head) + own) * token.key_factor;
        float d_key = -token.decay * line_dot(line, of_token({work.d_values, false}, row));
        update(line, token.decay, token.strength * key, of_token({work.errors, false}, row));
        float d_query = heads.scale() * line_dot(line, of_token(d, row));
        if (stores) d_unit(row)[0] = d_query, d_unit(row)[heads.key_size] += d_key;
    }
}

// A line for each value head; the grid is [runs, tiles of lines]. `d_gates` is [3, tokens, value heads]: of the
// interval and the strength, and the term of the rate's.
KERNEL delta_gates_backward(float* d_gates, Buffer d_qkv, DeltaWork work, DeltaInput input, DeltaHeads heads,
                            uint32_t tokens) {
    uint32_t head = min(own_line(), heads.value - 1), size = heads.value_size;
    Run run = work.runs[blockIdx.x];
    size_t own = (size_t(blockIdx.x) * heads.value + head) * heads.key_size;
    Chunk overlaps = load_line({work.overlaps, false}, own, heads.key_size);
    float d_log_decay = line_dot(overlaps, {{1, 1, 1, 1, 1, 1, 1, 1}});
    for (uint32_t row = run.end; row-- > run.first;) {
        Token token = input.at(heads, row, head);
        size_t gate = size_t(row) * heads.value + head, gates = size_t(tokens) * heads.value;
        Chunk d_value = load_line({work.d_values, false}, heads.output_at(row, head), size);
        Chunk d_query = load_line({work.d_units, false}, gate * 2 * heads.key_size, heads.key_size);
        Chunk value = load_line(input.qkv, heads.value_at(row, head), size);
        d_log_decay += line_sum(token.query_factor * own_dot(token.query, d_query) - own_dot(value, d_value));
        float d_strength = line_dot(d_value, load_line({work.errors, false}, heads.output_at(row, head), size));
        if (head != own_line() || own_first() >= size) continue;
        store(d_qkv, heads.value_at(row, head) + own_first(), size - own_first(), d_value);
        if (own_first() > 0) continue;
        d_gates[gate] = d_log_decay * token.slope;
        d_gates[gates + gate] = d_strength * (1 - token.strength);
        d_gates[2 * gates + gate] = d_log_decay * token.log_decay;
    }
}

// A line for each query head and each key head; the grid is [tokens, tiles of lines].
KERNEL delta_units_backward(Buffer d_qkv, DeltaWork work, DeltaInput input, DeltaHeads heads) {
    uint32_t own = min(own_line(), 2 * heads.key - 1), group = heads.value / heads.key, size = heads.key_size;
    size_t offset = blockIdx.x * heads.width() + own * size;
    Chunk x = load_line(input.qkv, offset, size), d = {};
    for (uint32_t head = own % heads.key * group; head < (own % heads.key + 1) * group; head++) {
        size_t unit = (size_t(blockIdx.x) * heads.value + head) * 2 + own / heads.key;
        d += load_line({work.d_units, false}, unit * size, size);
    }
    float factor = to_unit(x), along = line_dot(d, x) * factor * factor;
    update(d, factor, -along * factor, x);
    if (own == own_line() && own_first() < size) store(d_qkv, offset + own_first(), size - own_first(), d);
}
