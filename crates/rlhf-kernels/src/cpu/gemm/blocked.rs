//! The strategy for many rows. Each task packs a block of `b` into panels that fit its L2 cache, and multiplies all of
//! `a` by them, one *sliver* of [`TILE_ROWS`] rows at a time.

use std::ops::Range;

use half::bf16;
use pulp::Simd;

use super::output::{Destination, OutputRegion, store};
use super::weights::{Weights, pack_panels};
use crate::cpu::dispatch::{Tiled, dispatch_tiled, here, vector_shape};
use crate::cpu::element::{Element, convert};
use crate::cpu::memory::{Scratch, for_rows};
use crate::cpu::simd::prefetch;
use crate::cpu::tasks::{run_tasks, split_range, threads_for};
use crate::cpu::tile::{Matrix, Prefetch, TILE_ROWS, as_panel, tile};

/// The number of vectors of `b` that a task packs at a time. That is about half of the L2 cache, which is larger on
/// CPUs with wider vectors.
const PACKED_VECTORS: usize = 8 << 10;
/// The number of floats of a transposed `a` that are packed at a time.
const MAX_PACKED_LEFT_FLOATS: usize = 1 << 21;

/// The left operand, which the micro-kernel reads one sliver at a time.
#[derive(Clone, Copy)]
pub enum LeftOperand<'a> {
    /// A row-major float32 matrix, which is read in place.
    F32(Matrix<'a>),
    /// A row-major bfloat16 matrix. Each sliver is converted to float32 just before it is used.
    Bf16(Matrix<'a, bf16>),
    /// A transposed matrix that has been packed as `[rows / TILE_ROWS, columns, TILE_ROWS]`.
    Packed { data: &'a [f32], rows: usize, columns: usize },
}

/// [`TILE_ROWS`] rows of the left operand, and how to prefetch the rows after them.
struct Sliver<'a> {
    matrix: Matrix<'a>,
    /// Prefetches the first row of the next sliver.
    next: Prefetch,
    /// The distance in bytes between the rows of the next sliver.
    next_stride: usize,
}

impl<'a> Sliver<'a> {
    #[inline(always)]
    fn from_row_major<T: Element>(a: Matrix<'a, T>, scratch: &'a mut Scratch) -> Self {
        let next =
            Prefetch { start: a.data.as_ptr().wrapping_add(TILE_ROWS * a.row_stride).cast(), step: size_of::<T>() };
        Self { matrix: a.widened(scratch), next, next_stride: a.row_stride * size_of::<T>() }
    }
}

impl<'a> LeftOperand<'a> {
    fn rows(self) -> usize {
        match self {
            Self::F32(a) => a.rows,
            Self::Bf16(a) => a.rows,
            Self::Packed { rows, .. } => rows,
        }
    }

    /// Returns these `terms` of the sliver that starts at `row`.
    #[inline(always)]
    fn sliver(self, row: usize, terms: Range<usize>, scratch: &'a mut Scratch) -> Sliver<'a> {
        match self {
            Self::F32(a) => Sliver::from_row_major(a.rows(row, TILE_ROWS).columns(terms.start, terms.len()), scratch),
            Self::Bf16(a) => Sliver::from_row_major(a.rows(row, TILE_ROWS).columns(terms.start, terms.len()), scratch),
            Self::Packed { data, columns, .. } => {
                let data = &data[row * columns + terms.start * TILE_ROWS..];
                let next = Prefetch { start: data.as_ptr().wrapping_add(TILE_ROWS * columns).cast(), step: 4 };
                let matrix = Matrix::row_major(data, terms.len(), TILE_ROWS, TILE_ROWS).transposed();
                Sliver { matrix, next, next_stride: 4 * terms.len() }
            }
        }
    }
}

/// Multiplies with a transposed `a`. Its consecutive terms are a whole stored row apart, which caches handle badly, so
/// each sliver is first packed into contiguous memory.
pub fn multiply_transposed<A: Element, T: Element>(c: Destination, a: Matrix<A>, b: Matrix<T>) {
    // Eight slivers take three whole cache lines from each stored row.
    const SLIVERS_PER_TASK: usize = 8;
    let mut scratch = Scratch::take();
    let sliver_len = a.columns * TILE_ROWS;
    let parts = (a.rows * a.columns).div_ceil(MAX_PACKED_LEFT_FLOATS).min(a.rows.div_ceil(64 * TILE_ROWS));
    for rows in (0..parts).map(|index| split_range(index, parts, a.rows, TILE_ROWS)) {
        let c = c.rows_from(rows.start);
        let a = a.rows(rows.start, rows.len());
        let data = scratch.floats(a.rows.div_ceil(TILE_ROWS) * sliver_len);
        for_rows(
            here!(),
            data,
            SLIVERS_PER_TASK * sliver_len,
            #[inline(always)]
            |index, slivers| {
                let a = a.rows(index * SLIVERS_PER_TASK * TILE_ROWS, SLIVERS_PER_TASK * TILE_ROWS);
                for term in 0..a.columns {
                    let source = &a.data[term * a.column_stride..][..a.rows];
                    for line in (0..a.rows).step_by(16) {
                        prefetch(source.as_ptr().wrapping_add(8 * a.column_stride + line));
                    }
                    let (whole, rest) = source.as_chunks::<TILE_ROWS>();
                    for (group, values) in whole.iter().enumerate() {
                        slivers[group * sliver_len + term * TILE_ROWS..][..TILE_ROWS]
                            .copy_from_slice(&values.map(A::widen));
                    }
                    if !rest.is_empty() {
                        convert(rest, &mut slivers[whole.len() * sliver_len + term * TILE_ROWS..]);
                    }
                }
            },
        );
        multiply(c, LeftOperand::Packed { data, rows: a.rows, columns: a.columns }, b);
    }
}

/// Splits `c` among tasks, each of which packs its own columns of `b`.
pub fn multiply<W: Weights>(c: Destination, a: LeftOperand, b: W) {
    let rows = a.rows();
    let (lanes, max_vectors) = vector_shape();
    // A LoRA adapter has fewer columns than the widest tile.
    let vectors = b.columns().div_ceil(lanes).next_power_of_two().min(max_vectors);
    let width = lanes * vectors;
    let threads = threads_for(rows * b.terms() * b.columns());
    let panels = b.columns().div_ceil(width);
    let max_panels_per_task = (PACKED_VECTORS / b.depth() / vectors).max(1);
    let max_row_parts = threads.min(rows.div_ceil(8 * TILE_ROWS));
    let min_column_parts = panels.div_ceil(max_panels_per_task);
    let balanced_column_parts = min_column_parts.next_multiple_of(threads);

    // Splitting the rows repeats the packing, so it is done only if there are too few columns for all the threads.
    let has_few_columns = balanced_column_parts > panels || balanced_column_parts > 2 * min_column_parts;
    let row_parts = if has_few_columns { max_row_parts } else { 1 };
    // Panels that are left over after each thread has had an equal share run last, each split by rows.
    let remainder = panels % threads;
    let splits_remainder = !has_few_columns && remainder > 0 && max_row_parts / remainder > 1;
    let leftover_panels = if splits_remainder { remainder } else { 0 };
    let leftover_row_parts = max_row_parts / leftover_panels.max(1);
    let column_parts = if has_few_columns {
        min_column_parts
    } else {
        (panels - leftover_panels).div_ceil(max_panels_per_task).next_multiple_of(threads)
    };

    let main_columns = b.columns().min((panels - leftover_panels) * width);
    let main_tasks = column_parts * row_parts;
    run_tasks(main_tasks + leftover_panels * leftover_row_parts, |task| {
        let region = if task < main_tasks {
            OutputRegion {
                rows: split_range(task / column_parts, row_parts, rows, TILE_ROWS),
                columns: split_range(task % column_parts, column_parts, main_columns, width),
            }
        } else {
            let task = task - main_tasks;
            let first_column = main_columns + task % leftover_panels * width;
            OutputRegion {
                rows: split_range(task / leftover_panels, leftover_row_parts, rows, TILE_ROWS),
                columns: first_column..b.columns().min(first_column + width),
            }
        };
        dispatch_tiled(here!(), vectors, BlockedTask { c, a, b, region });
    });
}

/// One task of [`multiply`], which computes one region of `c`.
struct BlockedTask<'a, W> {
    c: Destination,
    a: LeftOperand<'a>,
    b: W,
    region: OutputRegion,
}

impl<W: Weights> Tiled for BlockedTask<'_, W> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { c, a, b, region: OutputRegion { rows, columns } } = self;
        let width = V * S::F32_LANES;
        let depth = b.depth();
        let mut scratch = Scratch::take();
        let mut sliver_scratch = Scratch::take();
        let mut accumulator_scratch = Scratch::take();
        // Each row needs accumulators of its own only if the inner dimension has several blocks.
        let accumulator_stride = if b.terms() > depth { c.accumulator_len(columns.len()) } else { 0 };
        let accumulators =
            accumulator_scratch.floats(c.accumulator_len(TILE_ROWS * columns.len()) + accumulator_stride * rows.len());
        for first_term in (0..b.terms()).step_by(depth) {
            let terms = depth.min(b.terms() - first_term);
            let panels = scratch.floats(columns.len().next_multiple_of(width) * terms);
            pack_panels::<S, V, W>(simd, b, first_term..first_term + terms, columns.clone(), panels);

            for row in rows.clone().step_by(TILE_ROWS) {
                let height = TILE_ROWS.min(rows.end - row);
                let region = OutputRegion { rows: row..row + height, columns: columns.clone() };
                let accumulators = &mut accumulators[(row - rows.start) * accumulator_stride..];
                // SAFETY: the region is within `c`, and belongs to this task.
                let target = unsafe { c.open(&region, accumulators, first_term > 0) };
                let Sliver { matrix: sliver, next, next_stride: stride } =
                    a.sliver(row, first_term..first_term + terms, &mut sliver_scratch);
                for (index, panel) in as_panel::<S, V>(panels).chunks_exact(terms).enumerate() {
                    let corner = target.start.at(index * width);
                    for below in 0..TILE_ROWS {
                        prefetch(corner.wrapping_add(below * target.width + width - 1));
                    }
                    // Each of the first panels prefetches one row of the next sliver.
                    let prefetch_next =
                        Prefetch { start: next.start.wrapping_add(index.min(TILE_ROWS - 1) * stride), ..next };
                    // Each arm rebuilds the matrix, so that the compiler sees its strides as constants.
                    let sums = match a {
                        LeftOperand::Packed { .. } => tile::<S, V, W::Math>(
                            simd,
                            Matrix::row_major(sliver.data, terms, TILE_ROWS, TILE_ROWS).transposed(),
                            panel,
                            prefetch_next,
                        ),
                        _ => tile::<S, V, W::Math>(simd, Matrix { column_stride: 1, ..sliver }, panel, prefetch_next),
                    };
                    // SAFETY: the tile is within this task's region.
                    unsafe { store(simd, target, corner, sums, height, width.min(columns.len() - index * width)) };
                }
                if first_term + terms == b.terms() {
                    // SAFETY: the region is within `c`, and belongs to this task.
                    unsafe { c.close(&region, accumulators) };
                }
            }
        }
    }
}
