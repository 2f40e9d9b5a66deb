//! The strategy for very few rows, as in decoding a few sequences or in one expert's share of a decode step.
//!
//! Nothing is packed. The weights are read once from memory, and transposed in registers so that each lane holds one
//! output. All lanes therefore work even if there is only one row.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::output::{Destination, GemmOutput, OutputRegion, store};
use super::weights::{Weights, for_each_term, fragment_terms};
use crate::cpu::dispatch::{dispatch, here, vector_shape};
use crate::cpu::memory::Scratch;
use crate::cpu::tasks::{run_tasks, split_range, threads_for};
use crate::cpu::tile::{Matrix, TileMath};

/// The most rows whose sums fit in registers beside the weights.
pub const MAX_ROWS: usize = 8;

/// Multiplies a row-major `a` by a column-major `b`, on as many threads as are worth using.
pub fn multiply<W: Weights>(c: Destination, a: Matrix, b: W) {
    let (lanes, _) = vector_shape();
    let group = 2 * lanes;
    let lookahead = (group * b.column_stride().unwrap_or(0)) as isize;
    // Reading a weight from memory costs about as much as multiplying a whole vector by it.
    let threads = threads_for(a.rows.max(lanes) * b.terms() * b.columns());
    let tasks = threads.min(b.columns().div_ceil(group));
    run_tasks(tasks, |task| {
        let columns = split_range(task, tasks, b.columns(), group);
        let region = OutputRegion { rows: 0..a.rows, columns: columns.clone() };
        let mut scratch = Scratch::take();
        let accumulators = scratch.floats(c.accumulator_len(a.rows * columns.len()));
        // SAFETY: the region is within `c`, and belongs to this task.
        unsafe {
            let target = c.open(&region, accumulators, false);
            // The last group prefetches nothing, because what follows it would only waste memory bandwidth.
            let last_group = columns.start + (columns.len() - 1) / group * group;
            let depth = b.depth();
            Gemv { c: target, a, b, columns: columns.start..last_group, depth, lookahead }.run();
            let target = target.at(0, last_group - columns.start);
            Gemv { c: target, a, b, columns: last_group..columns.end, depth, lookahead: 0 }.run();
            c.close(&region, accumulators);
        }
    });
}

/// One thread's product of `a`, which has at most [`MAX_ROWS`] rows, and some columns of `b`.
pub struct Gemv<'a, W> {
    /// The output, starting at the first of `columns`.
    pub c: GemmOutput,
    pub a: Matrix<'a>,
    pub b: W,
    pub columns: Range<usize>,
    /// The number of terms that are summed in registers before they are added to `c`.
    pub depth: usize,
    /// How many bytes ahead of each load from `b` to prefetch.
    pub lookahead: isize,
}

impl<W: Weights> Gemv<'_, W> {
    /// # Safety
    /// `c` must have a row for each row of `a`, with an element for each of `columns`. No other task may access them,
    /// and they must be initialised if `c.add` is set.
    #[inline(never)]
    pub unsafe fn run(self) {
        assert!(self.a.column_stride == 1 && self.a.columns == self.b.terms());
        match self.a.rows {
            1 => dispatch(here!(), WithRows::<W, 1>(self)),
            2 => dispatch(here!(), WithRows::<W, 2>(self)),
            3 => dispatch(here!(), WithRows::<W, 3>(self)),
            4 => dispatch(here!(), WithRows::<W, 4>(self)),
            5 | 6 => dispatch(here!(), WithRows::<W, 6>(self)),
            7 | 8 => dispatch(here!(), WithRows::<W, 8>(self)),
            rows => unreachable!("{rows} rows are not a GEMV"),
        }
    }
}

/// A [`Gemv`] with at most `R` rows.
struct WithRows<'a, W, const R: usize>(Gemv<'a, W>);

impl<W: Weights, const R: usize> WithSimd for WithRows<'_, W, R> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // Each sum is one chain of dependent additions. Two vectors of columns hide its latency, and share each load
        // from `a`. AVX2 has only 16 registers, which is too few for that with many rows.
        if const { S::F32_LANES == 8 && R > 4 } {
            Shaped::<W, R, 1>(self.0).run(simd);
        } else {
            Shaped::<W, R, 2>(self.0).run(simd);
        }
    }
}

/// A [`Gemv`] on register tiles of `R` rows and `V` vectors. Rows past the last one of `a` repeat it.
struct Shaped<'a, W, const R: usize, const V: usize>(Gemv<'a, W>);

impl<W: Weights, const R: usize, const V: usize> Shaped<'_, W, R, V> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Gemv { c, a, ref columns, depth, .. } = self.0;
        let width = V * S::F32_LANES;
        let step = fragment_terms::<S, W>();
        let mut rows = [a.data; R];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = &a.data[index.min(a.rows - 1) * a.row_stride..][..a.columns];
        }
        for first_column in columns.clone().step_by(width) {
            let tile_columns = first_column..columns.end.min(first_column + width);
            for block_start in (0..a.columns).step_by(depth) {
                let block_end = a.columns.min(block_start + depth);
                let mut sums = [[simd.splat_f32s(0.0); V]; R];
                let mut term = block_start;
                // Whole fragments have a loop of their own, in which the compiler knows their size.
                while term + step <= block_end {
                    self.accumulate(simd, &mut sums, rows, &tile_columns, term, step);
                    term += step;
                }
                if term < block_end {
                    self.accumulate(simd, &mut sums, rows, &tile_columns, term, block_end - term);
                }
                let c = GemmOutput { add: c.add || block_start > 0, ..c };
                let corner = c.start.at(first_column - columns.start);
                // SAFETY: the caller of `Gemv::run` guarantees these elements.
                unsafe { store(simd, c, corner, W::Math::finish(simd, sums), a.rows, tile_columns.len()) };
            }
        }
    }

    /// Adds the products of `terms` terms, starting at `first_term`, to `sums`.
    #[inline(always)]
    fn accumulate<S: Simd>(
        &self,
        simd: S,
        sums: &mut [[S::f32s; V]; R],
        mut rows: [&[f32]; R],
        columns: &Range<usize>,
        first_term: usize,
        terms: usize,
    ) {
        let Gemv { b, lookahead, .. } = self.0;
        for row in &mut rows {
            *row = &row[first_term..][..terms];
        }
        let mut fragments = [b.load_fragment(simd, columns, first_term, lookahead); V];
        for (vector, fragment) in fragments.iter_mut().enumerate().skip(1) {
            // A vector past the last column repeats it.
            let first_column = (columns.start + vector * S::F32_LANES).min(columns.end - 1);
            *fragment = b.load_fragment(simd, &(first_column..columns.end), first_term, lookahead);
        }
        for_each_term::<S, W, V>(
            simd,
            &fragments,
            terms,
            #[inline(always)]
            |vector, term, weights| {
                for (row, sums) in rows.iter().zip(sums.iter_mut()) {
                    sums[vector] = W::Math::multiply_add(simd, simd.splat_f32s(row[term]), weights, sums[vector]);
                }
            },
        );
    }
}
