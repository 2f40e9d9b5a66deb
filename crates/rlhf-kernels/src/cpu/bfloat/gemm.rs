//! The bfloat16 GEMM: `c = a × b` or `c += scale × a × b`, where `c` is bfloat16 or float32.
//!
//! Each task packs as much of the right operand as its L2 cache holds, and multiplies the left operand by it one strip
//! at a time. With few rows, as in decoding, it computes `cᵀ = bᵀ × aᵀ` instead, so that the weights are the operand
//! that is streamed.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::{Result, Tensor};
use half::bf16;

use super::backend::Bf16Backend;
use super::block::{Accumulators, Block, SIDE, pack_by_rows, pack_by_terms};
use super::epilogue::{store, transpose};
use super::prefetch::{PrefetchRegion, Prefetcher};
use crate::cpu::dispatch::{here, vectorized};
use crate::cpu::element::Precision;
use crate::cpu::gemm::output::GemmOutput;
use crate::cpu::gemm::view;
use crate::cpu::memory::{Scratch, read_strided};
use crate::cpu::tasks::{run_tasks, split_range, threads_for};
use crate::cpu::tile::Matrix;
use crate::require;

/// The most terms that are packed at a time. The accumulators carry over between blocks of terms, so this value does
/// not affect the result.
const MAX_DEPTH: usize = 1536;
/// If `a` has at most this many rows, the weights are streamed.
const MAX_STREAMING_ROWS: usize = 64;
/// The most bytes of accumulators that a task carries from one block of terms to the next.
const MAX_ACCUMULATOR_BYTES: usize = 4 << 20;

/// A thread steals from another task only if at least this many rows remain, because it has to pack the same columns
/// again.
const MIN_ROWS_TO_STEAL: usize = 10 * SIDE;

/// `[rows, terms]`
type Operand<'a> = Matrix<'a, bf16>;

/// Multiplies `a` (`[rows, terms]`) by `b` (`[terms, columns]`) into `c`.
pub fn multiply<T: Precision>(backend: Bf16Backend, c: GemmOutput<T>, a: &Tensor, b: &Tensor) -> Result<()> {
    require!(a.dim(1)? == b.dim(0)?);
    let a_data = read_strided(a)?;
    let b_data = read_strided(b)?;
    let a = view(a, &a_data)?;
    let b = view(b, &b_data)?.transposed();
    let is_swapped = a.rows <= MAX_STREAMING_ROWS && b.column_stride == 1;
    let (left, right) = if is_swapped { (b, a) } else { (a, b) };

    let depth = a.columns.div_ceil(a.columns.div_ceil(MAX_DEPTH)).next_multiple_of(SIDE);
    let Grid { row_parts, column_parts } = choose_grid(backend, left.rows, right.rows, a.columns, depth);
    // Cores differ in speed if they are shared or of different kinds. So tasks with the same columns take strips from a
    // shared cursor, unless they must carry accumulators between blocks of terms. One extra task for each other thread
    // then steals from the columns that have the most rows left.
    let cursor_count = if a.columns > depth { 0 } else { column_parts };
    let cursors: Vec<AtomicUsize> = (0..cursor_count).map(|_| AtomicUsize::new(0)).collect();
    let rows_remaining = |column_part: usize| left.rows.saturating_sub(cursors[column_part].load(Relaxed));
    let helpers = if cursors.len() > 1 { rayon::current_num_threads() - 1 } else { 0 };
    run_tasks(row_parts * column_parts + helpers, |task| {
        let own_part = task % column_parts;
        let column_part = if cursors.is_empty() || (task < row_parts * column_parts && rows_remaining(own_part) > 0) {
            own_part
        } else {
            match (0..column_parts).max_by_key(|&other| rows_remaining(other)) {
                Some(busiest) if rows_remaining(busiest) >= MIN_ROWS_TO_STEAL => busiest,
                _ => return,
            }
        };
        let rows = if cursors.is_empty() {
            split_range(task / column_parts, row_parts, left.rows, SIDE)
        } else {
            0..left.rows
        };
        let columns = split_range(column_part, column_parts, right.rows, SIDE);
        let cursor = cursors.get(column_part);
        let gemm_task = GemmTask { backend, c, is_swapped, left, right, depth, rows, columns, cursor };
        vectorized(
            here!(),
            #[inline(always)]
            || gemm_task.run(),
        );
    });
    Ok(())
}

/// How a GEMM is split into tasks.
#[derive(Clone, Copy)]
struct Grid {
    row_parts: usize,
    column_parts: usize,
}

/// Chooses the cheapest grid whose tasks fit the cache and divide evenly among the threads. Each additional part of
/// one operand means packing the other operand once more.
fn choose_grid(backend: Bf16Backend, rows: usize, columns: usize, terms: usize, depth: usize) -> Grid {
    let row_strips = rows.div_ceil(SIDE);
    let column_strips = columns.div_ceil(SIDE);
    let threads = threads_for(rows * columns * terms);
    let cached_strips = backend.cached_bytes() / size_of::<Block>() / (depth / SIDE);
    let min_column_parts = column_strips.div_ceil(cached_strips);
    let grid_for = |column_parts: usize| {
        let accumulator_bytes =
            if terms > depth { rows * columns.div_ceil(column_parts) * size_of::<f32>() } else { 1 };
        let min_row_parts = accumulator_bytes.div_ceil(MAX_ACCUMULATOR_BYTES);
        let balanced = (min_row_parts..).find(|row_parts| (row_parts * column_parts).is_multiple_of(threads));
        Grid { row_parts: balanced.unwrap_or(1).min(row_strips), column_parts }
    };
    // The cost is for each block of terms, in units of the time that packing one block takes.
    let cost = |grid: &Grid| {
        let height = row_strips.div_ceil(grid.row_parts);
        let width = column_strips.div_ceil(grid.column_parts);
        let tasks_per_thread = (grid.row_parts * grid.column_parts).div_ceil(threads);
        tasks_per_thread * (height + width + height * width / 4)
    };
    let candidates = min_column_parts..(min_column_parts + threads).min(column_strips + 1);
    candidates.map(grid_for).min_by_key(cost).unwrap_or(Grid { row_parts: 1, column_parts: column_strips })
}

/// A tile of `left × rightᵀ` whose accumulators are complete, and have not been stored yet.
#[derive(Clone, Copy)]
struct FinishedTile {
    /// Which of the task's sets of accumulators holds it.
    slot: usize,
    row: usize,
    column: usize,
    height: usize,
    width: usize,
}

/// One task, which multiplies the `rows` of `left` by the rows `columns` of `right`.
struct GemmTask<'a, T> {
    backend: Bf16Backend,
    c: GemmOutput<T>,
    /// Whether `c` is the transpose of that product.
    is_swapped: bool,
    left: Operand<'a>,
    right: Operand<'a>,
    depth: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    /// The first row that no task has taken yet, if the rows are shared with other tasks.
    cursor: Option<&'a AtomicUsize>,
}

impl<T: Precision> GemmTask<'_, T> {
    #[inline(always)]
    fn run(&self) {
        let Self { backend, depth, ref rows, ref columns, .. } = *self;
        let multiplier = backend.start();
        let terms = self.left.columns;
        let panels = columns.len().div_ceil(SIDE);
        let mut right_scratch = Scratch::take();
        let mut left_scratch = Scratch::take();
        let mut sums_scratch = Scratch::take();
        // If no accumulators are carried between blocks of terms, two sets are used alternately.
        let slots = if terms > depth { rows.len().div_ceil(SIDE) * panels } else { 2 };
        let all_sums = sums_scratch.floats(slots * SIDE * SIDE).as_chunks_mut::<{ SIDE * SIDE }>().0;

        for first_term in (0..terms).step_by(depth) {
            let right = self.right.rows(columns.start, columns.len()).columns(first_term, depth);
            let right_blocks = right_scratch.blocks(right.rows, right.columns);
            let is_last = first_term + depth >= terms;
            pack_right(backend, right, right_blocks);
            let strip = left_scratch.blocks(SIDE, right.columns);
            let mut slot = 0;
            let mut finished: Option<FinishedTile> = None;

            let own_cursor = AtomicUsize::new(rows.start);
            let take_strip = || self.cursor.unwrap_or(&own_cursor).fetch_add(SIDE, Relaxed);
            let mut next = take_strip();
            while next < rows.end {
                let row = std::mem::replace(&mut next, take_strip());
                let left = self.left.rows(row, SIDE).columns(first_term, depth);
                let is_in_place = multiplier.reads_in_place(left);
                let steps = (panels + usize::from(!is_in_place)) * strip.len();
                let mut prefetcher = self.prefetcher(next, first_term, is_last, steps);
                if !is_in_place {
                    pack_left(backend, left, strip, &mut prefetcher);
                }
                for (blocks, column) in right_blocks.chunks_exact(strip.len()).zip(columns.clone().step_by(SIDE)) {
                    let width = SIDE.min(columns.end - column);
                    let sums = Accumulators {
                        data: &mut all_sums[slot],
                        stride: SIDE,
                        rows: left.rows,
                        columns: width,
                        resume: first_term > 0,
                    };
                    if is_in_place {
                        multiplier.multiply_in_place(left, blocks, sums, &mut prefetcher);
                    } else {
                        multiplier.multiply(strip, blocks, sums, &mut prefetcher);
                    }
                    // The previous tile is stored while the matrix unit is still working on this one.
                    if let Some(tile) = finished {
                        self.store(&mut all_sums[tile.slot], tile);
                    }
                    finished = is_last.then_some(FinishedTile { slot, row, column, height: left.rows, width });
                    slot = if slot + 1 == slots { 0 } else { slot + 1 };
                }
            }
            if let Some(tile) = finished {
                self.store(&mut all_sums[tile.slot], tile);
            }
        }
    }

    /// Returns a prefetcher for what the strip at `row` will read, and for what it will write if it `stores` results.
    #[inline(always)]
    fn prefetcher(&self, row: usize, first_term: usize, stores: bool, steps: usize) -> Prefetcher {
        if row >= self.rows.end {
            return Prefetcher::default();
        }
        let Self { c, columns, .. } = self;
        let left = self.left.rows(row, SIDE).columns(first_term, self.depth);
        let height = left.rows;
        let source = left.data.as_ptr();
        let read = match left.column_stride {
            1 => PrefetchRegion::new(source, height, left.columns, left.row_stride, steps),
            stride => PrefetchRegion::new(source, left.columns, height, stride, steps),
        };
        let write = if !stores {
            PrefetchRegion::default()
        } else if self.is_swapped {
            PrefetchRegion::new(c.start.at(columns.start * c.width + row), columns.len(), height, c.width, steps)
        } else {
            PrefetchRegion::new(c.start.at(row * c.width + columns.start), height, columns.len(), c.width, steps)
        };
        Prefetcher { read, write }
    }

    fn store(&self, sums: &mut [f32; SIDE * SIDE], tile: FinishedTile) {
        let FinishedTile { mut row, mut column, mut height, mut width, .. } = tile;
        if self.is_swapped {
            transpose(self.backend, sums, width);
            std::mem::swap(&mut row, &mut column);
            std::mem::swap(&mut height, &mut width);
        }
        // SAFETY: the tile is within `c`, and belongs to this task.
        unsafe { store(self.backend, self.c, row * self.c.width + column, sums, height, width) };
    }
}

/// Packs one strip of the left operand by rows.
#[inline(always)]
fn pack_left(backend: Bf16Backend, left: Operand, strip: &mut [Block], prefetcher: &mut Prefetcher) {
    if left.column_stride == 1 {
        return pack_by_rows(strip, left.rows, prefetcher, |row| matrix_row(left, row));
    }
    for (block, first) in strip.chunks_mut(1).zip((0..left.columns).step_by(SIDE)) {
        let source = left.transposed().rows(first, SIDE);
        pack_by_terms(block, source.rows, prefetcher, |term| matrix_row(source, term));
        backend.transpose_blocks(block, left.rows);
    }
}

/// Packs the right operand by terms. It comes from main memory, so it is read in storage order, and prefetched one
/// strip ahead.
#[inline(always)]
fn pack_right(backend: Bf16Backend, right: Operand, blocks: &mut [Block]) {
    let stored = if right.column_stride == 1 { right } else { right.transposed() };
    let steps = blocks.len() - stored.columns.div_ceil(SIDE);
    let second_strip = stored.data.as_ptr().wrapping_add(SIDE * stored.row_stride);
    let later_rows = stored.rows.saturating_sub(SIDE);
    let region = PrefetchRegion::new(second_strip, later_rows, stored.columns, stored.row_stride, steps.max(1));
    let prefetcher = &mut Prefetcher::read_only(region);
    if right.column_stride != 1 {
        return pack_by_terms(blocks, stored.rows, prefetcher, |term| matrix_row(stored, term));
    }
    for (strip, first) in blocks.chunks_exact_mut(right.columns.div_ceil(SIDE)).zip((0..right.rows).step_by(SIDE)) {
        let source = right.rows(first, SIDE);
        pack_by_rows(strip, source.rows, prefetcher, |row| matrix_row(source, row));
        backend.transpose_blocks(strip, source.rows);
    }
}

/// Returns one row of a row-major matrix.
#[inline(always)]
fn matrix_row<'a>(source: Matrix<'a, bf16>, row: usize) -> &'a [bf16] {
    &source.data[row * source.row_stride..][..source.columns]
}
