// Operations that make one pass over their data. Those without rows take their tensors as one row of `count`.
#pragma once

#include "reduce.cuh"

KERNEL rotation(Buffer cos, Buffer sin, Buffer frequencies, float factor, const uint32_t* positions, uint32_t tokens,
                uint32_t half) {
    Place p = own_place(half);
    if (p.row >= tokens) return;
    Chunk c, s, frequency = load(frequencies, p.column, p.count);
    EACH(i) sincosf(float(positions[p.row]) * frequency.at[i], &s.at[i], &c.at[i]);
    EACH(i) s.at[i] *= factor, c.at[i] *= factor;
    store(cos, p.offset, p.count, c);
    store(sin, p.offset, p.count, s);
}

// A row is one head of one token. `direction` is 1, or -1 for the inverse.
KERNEL rotate(Buffer x, Buffer cos, Buffer sin, float direction, uint32_t heads, uint32_t rows, uint32_t size,
              uint32_t half) {
    Place p = own_place(half);
    if (p.row >= rows) return;
    size_t angle = size_t(p.row / heads) * half + p.column, offset = size_t(p.row) * size + p.column;
    Chunk c = load(cos, angle, p.count), s = load(sin, angle, p.count);
    Chunk first = load(x, offset, p.count), second = load(x, offset + half, p.count);
    EACH(i) {
        float a = first.at[i], b = second.at[i], sine = s.at[i] * direction;
        first.at[i] = a * c.at[i] - b * sine;
        second.at[i] = b * c.at[i] + a * sine;
    }
    store(x, offset, p.count, first);
    store(x, offset + half, p.count, second);
}

struct Factor {
    float value, slope;
};

// Each activation is (c x + d) × sigmoid(a x + b x³) × (up + shift), where x and |up| are held to `limit`.
struct Curve {
    float a, b, c, d, limit, shift;

    DEVICE Factor of_x(float given) const {
        float x = given > limit ? limit : given, line = c * x + d, s = sigmoid(x * (a + b * x * x));
        return {line * s, given > limit ? 0 : s * (c + line * (1 - s) * (a + 3 * b * x * x))};
    }

    DEVICE Factor of_up(float up) const {
        return fabsf(up) > limit ? Factor{copysignf(limit, up) + shift, 0} : Factor{up + shift, 1};
    }
};

// `stride` is from row to row of `input` and of `up`.
KERNEL activate(Buffer out, Buffer input, Buffer up, Curve curve, uint32_t stride, uint32_t rows, uint32_t width) {
    Place p = own_place(width);
    if (p.row >= rows) return;
    size_t offset = size_t(p.row) * stride + p.column;
    Chunk x = load(input, offset, p.count);
    EACH(i) x.at[i] = curve.of_x(x.at[i]).value;
    if (up.data) {
        Chunk ups = load(up, offset, p.count);
        EACH(i) x.at[i] *= curve.of_up(ups.at[i]).value;
    }
    store(out, p.offset, p.count, x);
}

KERNEL activate_backward(Buffer d, Buffer input, Buffer up, Curve curve, uint32_t count) {
    Place p = own_place(count);
    if (p.row > 0) return;
    Chunk d_x = load(d, p.offset, p.count), d_up, xs = load(input, p.offset, p.count);
    EACH(i) {
        Factor factor = curve.of_x(xs.at[i]);
        d_up.at[i] = d_x.at[i] * factor.value;
        d_x.at[i] *= factor.slope;
    }
    if (up.data) {
        Chunk ups = load(up, p.offset, p.count);
        EACH(i) {
            Factor factor = curve.of_up(ups.at[i]);
            d_x.at[i] *= factor.value;
            d_up.at[i] *= factor.slope;
        }
        store(up, p.offset, p.count, d_up);
    }
    store(d, p.offset, p.count, d_x);
}

// Each block writes the sum over its share.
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
             float m_share, float v_share, float v_scale, float epsilon, float decay, float rate, uint32_t count) {
    Place p = own_place(count);
    if (p.row > 0) return;
    Chunk weight = load(weights, p.offset, p.count), gradient = load(gradients, p.offset, p.count);
    Chunk m = load(first_moments, p.offset, p.count), v = load(second_moments, p.offset, p.count);
    EACH(i) {
        float g = gradient.at[i] * gradient_scale;
        m.at[i] += m_share * (g - m.at[i]);
        v.at[i] += v_share * (g * g - v.at[i]);
        weight.at[i] = weight.at[i] * decay - rate * m.at[i] / (sqrtf(v.at[i]) * v_scale + epsilon);
    }
    store(weights, p.offset, p.count, weight);
    store(first_moments, p.offset, p.count, m);
    store(second_moments, p.offset, p.count, v);
}
