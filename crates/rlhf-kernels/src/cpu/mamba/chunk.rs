//! The gradients of one chunk of the selective scan, for one group of heads.
//!
//! Within a chunk the scan is a masked attention. With `S` the state before the chunk, and `decays[t, s]` the product
//! of the decays of the tokens after `s` up to `t`:
//!
//! ```text
//! output[t] = from_start[t] × S C[t] + Σ (C[t] · B[s]) × decays[t, s] × Δ[s] x[s] + skip × x[t]
//! state after = decay × S + Σ to_end[s] × Δ[s] x[s] B[s]ᵀ
//! ```
//!
//! The heads share the scores `C Bᵀ`, so the scores' gradient is summed over them before it is backpropagated.

use std::ops::Range;

use super::backward::{Backward, HeadChunk, PerToken, compound};
use super::matrices::{add_product, gather, transpose};
use crate::cpu::delta::sigmoid;
use crate::cpu::dispatch::{here, vectorized};
use crate::cpu::element::{Precision, convert};
use crate::cpu::elementwise::add_to;
use crate::cpu::memory::Scratch;
use crate::cpu::simd::{sum, sum_pairs};
use crate::cpu::tile::Matrix;
use crate::layout::scan::MAX_CHUNK_ROWS;

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_pairs(a, b, |a, b| a * b)
}

/// The elementwise product.
#[inline(always)]
fn times(mut row: PerToken, factors: &PerToken) -> PerToken {
    for (value, factor) in row.iter_mut().zip(factors) {
        *value *= factor;
    }
    row
}

#[inline(always)]
fn zeros(scratch: &mut Scratch, count: usize) -> &mut [f32] {
    let floats = scratch.floats(count);
    floats.fill(0.0);
    floats
}

/// Returns a matrix of zeros with a column for each token.
#[inline(always)]
fn zero_rows(scratch: &mut Scratch, rows: usize) -> &mut [PerToken] {
    zeros(scratch, rows * MAX_CHUNK_ROWS).as_chunks_mut().0
}

#[inline(always)]
fn as_matrix(rows: &[PerToken]) -> Matrix<'_> {
    Matrix::row_major(rows.as_flattened(), rows.len(), MAX_CHUNK_ROWS, MAX_CHUNK_ROWS)
}

/// Transposes a matrix that has a row for each token.
#[inline(always)]
fn by_token<'a>(matrix: Matrix, scratch: &'a mut Scratch) -> &'a [PerToken] {
    let transposed = zero_rows(scratch, matrix.columns);
    transpose(matrix, transposed.as_flattened_mut(), MAX_CHUNK_ROWS);
    transposed
}

/// Returns the formula's `decays`, which are 0 above the diagonal.
#[inline(always)]
fn decays_between<'a>(chunk: &HeadChunk, scratch: &'a mut Scratch) -> &'a [PerToken] {
    let decays = zero_rows(scratch, chunk.gates.len());
    let mut running = [0.0; MAX_CHUNK_ROWS];
    for (token, gates) in chunk.gates.iter().enumerate() {
        for (source, decay) in running.iter_mut().enumerate() {
            *decay = if source == token { 1.0 } else { compound(*decay, gates.decay) };
        }
        decays[token] = running;
    }
    decays
}

/// Backpropagates through a term `factors[t] × left[t] · (state × vectors[t])`, where the vectors are `B` or `C`. It
/// adds to their gradient, and returns each token's term.
#[inline(always)]
fn through_state(
    state: Option<&[f32]>,
    factors: &PerToken,
    left: Matrix,
    vectors: Matrix,
    d_vectors: &mut [f32],
) -> PerToken {
    let mut terms = [0.0; MAX_CHUNK_ROWS];
    let Some(state) = state else { return terms };
    let width = vectors.columns;
    let mut scratch = Scratch::take();
    let products = zeros(&mut scratch, d_vectors.len());
    add_product(products, left, Matrix::row_major(state, left.columns, width, width));
    for (token, (product, d_vector)) in products.chunks_exact(width).zip(d_vectors.chunks_exact_mut(width)).enumerate()
    {
        let factor = factors[token];
        terms[token] = factor * dot(product, &vectors.data[token * width..][..width]);
        for (d, product) in d_vector.iter_mut().zip(product) {
            *d = factor.mul_add(*product, *d);
        }
    }
    terms
}

pub struct GroupBackward<'a, T> {
    backward: &'a Backward<'a, T>,
    rows: &'a Range<usize>,
    /// These two and their gradients are `[tokens, state size]`.
    b: Matrix<'a>,
    c: Matrix<'a>,
    d_b: &'a mut [f32],
    d_c: &'a mut [f32],
    b_transposed: &'a [PerToken],
    /// `C Bᵀ`
    scores: &'a [PerToken],
    d_scores: &'a mut [PerToken],
}

impl<T: Precision> GroupBackward<'_, T> {
    /// Writes the gradients of these rows for a group and its `heads`.
    pub fn run<'a>(
        backward: &Backward<T>,
        rows: &Range<usize>,
        group: usize,
        heads: impl Iterator<Item = (usize, &'a HeadChunk)>,
    ) {
        let sizes = backward.operands.heads;
        let tokens = rows.len();
        let [mut b, mut c, mut d_b, mut d_c, mut b_transposed, mut scores, mut d_scores] = Scratch::take_several();
        vectorized(
            here!(),
            #[inline(always)]
            || {
                let [packed_b, packed_c] = backward.b_and_c(rows, group);
                let b = gather(packed_b, None, &mut b);
                let c = gather(packed_c, None, &mut c);
                let b_transposed = by_token(b, &mut b_transposed);
                let scores = zero_rows(&mut scores, tokens);
                add_product(scores.as_flattened_mut(), c, as_matrix(b_transposed));
                let d_b = zeros(&mut d_b, tokens * sizes.state_size);
                let d_c = zeros(&mut d_c, tokens * sizes.state_size);
                let d_scores = zero_rows(&mut d_scores, tokens);
                let mut work = GroupBackward { backward, rows, b, c, d_b, d_c, b_transposed, scores, d_scores };
                for (head, chunk) in heads {
                    work.run_head(head, chunk);
                }

                let d_scores = as_matrix(work.d_scores).columns(0, tokens);
                add_product(work.d_b, d_scores.transposed(), c);
                add_product(work.d_c, d_scores, b);
                let [b_start, c_start] = sizes.group_columns(group);
                work.store(b_start, work.d_b);
                work.store(c_start, work.d_c);
            },
        );
    }

    /// Writes a contiguous matrix with a row for each token to the gradient of `xbc`, from column `start` on.
    #[inline(always)]
    fn store(&self, start: usize, d: &[f32]) {
        let columns = d.len() / self.rows.len();
        let mut rounded = vec![T::round(0.0); d.len()];
        convert(d, &mut rounded);
        for (row, rounded) in self.rows.clone().zip(rounded.chunks_exact(columns)) {
            let to = self.backward.d_xbc.at(row * self.backward.operands.heads.width() + start);
            // SAFETY: the callers pass the columns of this group or of one of its heads, and only this task writes
            // those in these rows.
            unsafe { to.copy_from_nonoverlapping(rounded.as_ptr(), columns) };
        }
    }

    /// Writes the gradients of a head's `x` and gates, and adds its terms to those of `B`, `C` and the scores.
    #[inline(always)]
    fn run_head(&mut self, head: usize, chunk: &HeadChunk) {
        let operands = &self.backward.operands;
        let size = operands.heads.size;
        let tokens = self.rows.len();
        let [mut x, mut d_output, mut x_transposed, mut agreements, mut decays, mut d_updates] =
            Scratch::take_several();
        let x = gather(self.backward.x(self.rows, head), None, &mut x);
        let d_output = gather(self.backward.d_output(self.rows, head), None, &mut d_output);
        let x_transposed = by_token(x, &mut x_transposed);
        // Element `[t, s]` is `d_output[t] · x[s]`.
        let agreements = zero_rows(&mut agreements, tokens);
        add_product(agreements.as_flattened_mut(), d_output, as_matrix(x_transposed));
        let decays = decays_between(chunk, &mut decays);
        let d_log_decays = self.through_decays(chunk, x, d_output, agreements, decays);

        let d_updates = zero_rows(&mut d_updates, size);
        self.through_updates(chunk, d_output, decays, d_updates);
        let mut d_step_sizes = [0.0; MAX_CHUNK_ROWS];
        for (d_update, x) in d_updates.iter().zip(x_transposed) {
            for token in 0..MAX_CHUNK_ROWS {
                d_step_sizes[token] = d_update[token].mul_add(x[token], d_step_sizes[token]);
            }
        }
        self.store_d_x(head, chunk, d_output, d_updates);

        for (token, gates) in chunk.gates.iter().enumerate() {
            let through_decay = -operands.rates[head] * d_log_decays[token];
            let slope = if gates.is_clamped { 0.0 } else { sigmoid(gates.interval) };
            let d_interval = slope * (d_step_sizes[token] + through_decay);
            let values = [d_interval, through_decay * gates.step_size, agreements[token][token]];
            for (d_gates, value) in self.backward.d_gates.into_iter().zip(values) {
                // SAFETY: only this task writes this head's column of these rows.
                unsafe { d_gates.at((self.rows.start + token) * operands.heads.heads + head).write(value) };
            }
        }
    }

    /// Fills in the gradient of the updates `Δ x`, as `[size, tokens]`. It must start as zeros.
    #[inline(always)]
    fn through_updates(&self, chunk: &HeadChunk, d_output: Matrix, decays: &[PerToken], d_updates: &mut [PerToken]) {
        if let Some(d_state) = &chunk.d_state {
            let d_state = Matrix::row_major(d_state, d_output.columns, self.b.columns, self.b.columns);
            add_product(d_updates.as_flattened_mut(), d_state, as_matrix(self.b_transposed));
            for row in &mut *d_updates {
                *row = times(*row, &chunk.to_end);
            }
        }
        let mut scratch = Scratch::take();
        let weights = scratch.floats(decays.len() * MAX_CHUNK_ROWS).as_chunks_mut().0;
        for (token, weights) in weights.iter_mut().enumerate() {
            *weights = times(decays[token], &self.scores[token]);
        }
        add_product(d_updates.as_flattened_mut(), d_output.transposed(), as_matrix(weights));
    }

    #[inline(always)]
    fn store_d_x(&self, head: usize, chunk: &HeadChunk, d_output: Matrix, d_updates: &[PerToken]) {
        let size = d_output.columns;
        let skip = self.backward.operands.skips[head];
        let mut scratch = Scratch::take();
        let d_x = scratch.floats(d_output.rows * size);
        transpose(as_matrix(d_updates).columns(0, d_output.rows), d_x, size);
        for ((d_x, d_output), gates) in
            d_x.chunks_exact_mut(size).zip(d_output.data.chunks_exact(size)).zip(&chunk.gates)
        {
            let step_size = gates.step_size;
            d_x.iter_mut().zip(d_output).for_each(|(d_x, d_output)| *d_x = step_size * *d_x + skip * d_output);
        }
        self.store(head * size, d_x);
    }

    /// Adds a head's terms to the gradients of `B`, `C` and the scores, and returns the gradients of its log decays.
    ///
    /// A *path* leads from the state before the chunk or an update, to an output or the state after the chunk. The
    /// gradient of a token's log decay is the sum of the paths that cross it. Summing only those avoids cancellation.
    #[inline(always)]
    fn through_decays(
        &mut self,
        chunk: &HeadChunk,
        x: Matrix,
        d_output: Matrix,
        agreements: &[PerToken],
        decays: &[PerToken],
    ) -> PerToken {
        let state = chunk.state.as_deref();
        let d_state = chunk.d_state.as_deref();
        let state_to_output = through_state(state, &chunk.from_start, d_output, self.c, self.d_c);
        let mut from_updates = through_state(d_state, &chunk.update_weights(), x, self.b, self.d_b);
        let mut from_state = 0.0;
        if let (Some(state), Some(d_state)) = (state, d_state) {
            from_state = chunk.decay() * dot(state, d_state);
        }
        let step_sizes: PerToken = std::array::from_fn(|token| chunk.gates.get(token).map_or(0.0, |at| at.step_size));
        let mut d_log_decays = [0.0; MAX_CHUNK_ROWS];
        for token in (0..self.rows.len()).rev() {
            let d_scores = times(times(agreements[token], &decays[token]), &step_sizes);
            add_to(&mut self.d_scores[token], &d_scores);
            add_to(&mut from_updates, &times(d_scores, &self.scores[token]));
            // The paths from this token's own update cross neither it nor any earlier token.
            from_updates[token] = 0.0;
            from_state += state_to_output[token];
            d_log_decays[token] = from_state + sum(&from_updates, |path| path);
        }
        d_log_decays
    }
}
