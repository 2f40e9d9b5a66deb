// Memory-bound kernels: rotary embeddings, activations and the optimizer. A kernel with a `count` parameter treats its
// tensors as one row of that many elements.
#pragma once

#include "reduce.cuh"

// Computes the cosines and sines of a rotary embedding, each `[tokens, half]`. `Rope` in src/types.rs describes the
// parameters.
KERNEL rotation(Buffer cos, Buffer sin, Buffer frequencies, float factor, uint32_t delay, float beta, uint32_t period,
                const uint32_t* positions, uint32_t tokens, uint32_t half) {
    ChunkIndex p = thread_chunk(half);
    if (p.row >= tokens) return;
    Chunk c;
    Chunk s;
    Chunk frequency = load(frequencies, p.column, p.count);
    uint32_t position = max(positions[p.row], delay) - delay;
    factor *= 1 + beta * log1pf(float(position / period));
    EACH(i) sincosf(float(position) * frequency.at[i], &s.at[i], &c.at[i]);
    EACH(i) {
        s.at[i] *= factor;
        c.at[i] *= factor;
    }
    store(cos, p.offset, p.count, c);
    store(sin, p.offset, p.count, s);
}

// Applies a rotary embedding in place. A row is one head of one token. `direction` is 1, or -1 for the inverse.
KERNEL rotate(Buffer x, Buffer cos, Buffer sin, float direction, uint32_t heads, uint32_t rows, uint32_t size,
              uint32_t half) {
    ChunkIndex p = thread_chunk(half);
    if (p.row >= rows) return;
    size_t angle = size_t(p.row / heads) * half + p.column;
    size_t offset = size_t(p.row) * size + p.column;
    Chunk c = load(cos, angle, p.count);
    Chunk s = load(sin, angle, p.count);
    Chunk first = load(x, offset, p.count);
    Chunk second = load(x, offset + half, p.count);
    EACH(i) {
        float a = first.at[i];
        float b = second.at[i];
        float sine = s.at[i] * direction;
        first.at[i] = a * c.at[i] - b * sine;
        second.at[i] = b * c.at[i] + a * sine;
    }
    store(x, offset, p.count, first);
    store(x, offset + half, p.count, second);
}

// One factor of an activation, and its derivative.
struct Factor {
    float value;
    float slope;
};

// src/activation.rs gives the formula of each form.
enum class Form : uint64_t { Sigmoid, Rectified, Tanh, Parabola, Root };

// Every activation is `form(x) × (up + shift)`, with `|up|` clamped to `limit`.
struct Curve {
    Form form;
    float a;
    float b;
    float c;
    float d;
    float limit;
    float shift;

    DEVICE Factor gate_factor(float x) const {
        if (form == Form::Sigmoid) return sigmoid_factor(x);
        if (form == Form::Rectified) return x <= 0 ? Factor{0, 0} : Factor{x * (a + b * x), a + 2 * b * x};
        if (form == Form::Parabola) return a * x * x >= 1 ? Factor{0, 0} : Factor{1 - a * x * x, -2 * a * x};
        if (form == Form::Tanh) {
            float t = tanhf(a * x);
            return {c * t, a * c * (1 - t * t)};
        }
        bool is_floored = fabsf(x) < a;
        float root = sqrtf(is_floored ? a : fabsf(x));
        return {x == 0 ? 0 : copysignf(root, x), is_floored ? 0 : 0.5f / root};
    }

    DEVICE Factor sigmoid_factor(float given) const {
        float x = given > limit ? limit : given;
        float line = c * x + d;
        float s = sigmoid(x * (a + b * x * x));
        return {line * s, given > limit ? 0 : s * (c + line * (1 - s) * (a + 3 * b * x * x))};
    }

    DEVICE Factor up_factor(float up) const {
        return fabsf(up) > limit ? Factor{copysignf(limit, up) + shift, 0} : Factor{up + shift, 1};
    }
};

// `stride` is the row stride of both `input` and `up`.
KERNEL activate(Buffer out, Buffer input, Buffer up, Curve curve, uint32_t stride, uint32_t rows, uint32_t width) {
    ChunkIndex p = thread_chunk(width);
    if (p.row >= rows) return;
    size_t offset = size_t(p.row) * stride + p.column;
    Chunk x = load(input, offset, p.count);
    EACH(i) x.at[i] = curve.gate_factor(x.at[i]).value;
    if (up.data) {
        Chunk ups = load(up, offset, p.count);
        EACH(i) x.at[i] *= curve.up_factor(ups.at[i]).value;
    }
    store(out, p.offset, p.count, x);
}

// Replaces `d` with the gradient of `input`, and `up` with its own gradient.
KERNEL activate_backward(Buffer d, Buffer input, Buffer up, Curve curve, uint32_t count) {
    ChunkIndex p = thread_chunk(count);
    if (p.row > 0) return;
    Chunk d_x = load(d, p.offset, p.count);
    Chunk d_up;
    Chunk xs = load(input, p.offset, p.count);
    EACH(i) {
        Factor factor = curve.gate_factor(xs.at[i]);
        d_up.at[i] = d_x.at[i] * factor.value;
        d_x.at[i] *= factor.slope;
    }
    if (up.data) {
        Chunk ups = load(up, p.offset, p.count);
        EACH(i) {
            Factor factor = curve.up_factor(ups.at[i]);
            d_x.at[i] *= factor.value;
            d_up.at[i] *= factor.slope;
        }
        store(up, p.offset, p.count, d_up);
    }
    store(d, p.offset, p.count, d_x);
}

// Each block writes the sum of squares of its share of `input`.
KERNEL sum_squares(double* sums, Buffer input, uint32_t count) {
    double sum = 0;
    for (uint32_t at = blockIdx.x * blockDim.x + threadIdx.x; at < chunks_in(count); at += gridDim.x * blockDim.x) {
        Chunk x = load(input, at * CHUNK, count - at * CHUNK);
        EACH(i) sum += double(x.at[i]) * x.at[i];
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

KERNEL adamw(Buffer weights, Buffer gradients, Buffer first_moments, Buffer second_moments, float gradient_scale,
             float one_minus_beta1, float one_minus_beta2, float v_scale, float epsilon, float decay, float rate,
             uint32_t count) {
    ChunkIndex p = thread_chunk(count);
    if (p.row > 0) return;
    Chunk weight = load(weights, p.offset, p.count);
    Chunk gradient = load(gradients, p.offset, p.count);
    Chunk m = load(first_moments, p.offset, p.count);
    Chunk v = load(second_moments, p.offset, p.count);
    EACH(i) {
        float g = gradient.at[i] * gradient_scale;
        m.at[i] += one_minus_beta1 * (g - m.at[i]);
        v.at[i] += one_minus_beta2 * (g * g - v.at[i]);
        weight.at[i] = weight.at[i] * decay - rate * m.at[i] / (sqrtf(v.at[i]) * v_scale + epsilon);
    }
    store(weights, p.offset, p.count, weight);
    store(first_moments, p.offset, p.count, m);
    store(second_moments, p.offset, p.count, v);
}
