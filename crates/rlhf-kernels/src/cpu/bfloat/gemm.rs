//! Matrix products of bfloat16, `c = a × b` or `c += scale × a × b`, where `c` may be float32.
//!
//! Each task lays out as much of the right operand as its L2 cache holds, and runs the left one past it a strip at a
//! time. With few rows, as in decoding, it computes `cᵀ = bᵀ × aᵀ`, so that the weights are what streams past.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::{Result, Tensor};
use half::bf16;

use super::block::{Block, SIDE, Sums, by_rows, by_terms};
use super::results::{store, transpose};
use super::unit::Unit;
use super::upcoming::{Region, Upcoming};
use crate::cpu::dispatch::{here, vectorized};
use crate::cpu::element::Precision;
use crate::cpu::gemm::view;
use crate::cpu::memory::{Scratch, read_strided};
use crate::cpu::target::Target;
use crate::cpu::tasks::{for_tasks, part, threads_for};
use crate::cpu::tile::Matrix;
use crate::require;

/// The most terms that are laid out at a time. The sums carry over, so this changes no bit.
const DEPTH: usize = 1536;
/// Up to this many rows of `a`, the weights are streamed.
const FEW_ROWS: usize = 64;
/// The most bytes of sums that a task carries from some terms to the next.
const CARRIED: usize = 4 << 20;

/// The fewest rows left in another task's columns that repay laying those out again.
const WORTH_HELPING: usize = 10 * SIDE;

/// `[rows, terms]`
type Operand<'a> = Matrix<'a, bf16>;

/// `c` has the rows of `a` and the columns of `b`.
pub fn multiply<T: Precision>(unit: Unit, c: Target<T>, a: &Tensor, b: &Tensor) -> Result<()> {
    require!(a.dim(1)? == b.dim(0)?);
    let a_data = read_strided(a)?;
    let b_data = read_strided(b)?;
    let a = view(a, &a_data)?;
    let b = view(b, &b_data)?.transposed();
    let is_swapped = a.rows <= FEW_ROWS && b.column_stride == 1;
    let (left, right) = if is_swapped { (b, a) } else { (a, b) };

    let depth = a.columns.div_ceil(a.columns.div_ceil(DEPTH)).next_multiple_of(SIDE);
    let [down, across] = divide(unit, [left.rows, right.rows, a.columns], depth);
    // Cores that are shared, or of different kinds, differ in speed. So tasks with the same columns take strips as they
    // go, unless they carry sums; and a last task for each thread helps where the most is left.
    let cursors: Vec<AtomicUsize> = (0..if a.columns > depth { 0 } else { across }).map(|_| 0.into()).collect();
    let left_of = |at: usize| left.rows.saturating_sub(cursors[at].load(Relaxed));
    let helpers = if cursors.len() > 1 { rayon::current_num_threads() - 1 } else { 0 };
    for_tasks(down * across + helpers, |task| {
        let (at, rows) = match task {
            _ if cursors.is_empty() => (task % across, part(task / across, down, left.rows, SIDE)),
            _ if task < down * across && left_of(task % across) > 0 => (task % across, 0..left.rows),
            _ => match (0..across).max_by_key(|&at| left_of(at)) {
                Some(at) if left_of(at) >= WORTH_HELPING => (at, 0..left.rows),
                _ => return,
            },
        };
        let columns = part(at, across, right.rows, SIDE);
        let cursor = cursors.get(at);
        let patch = Patch { unit, c, is_swapped, left, right, depth, rows, columns, cursor };
        vectorized(
            here!(),
            #[inline(always)]
            || patch.run(),
        );
    });
    Ok(())
}

/// The parts of the rows and of the columns. Each part of one lays the other operand out again, so this finds the
/// least such work that fits the cache and gives the threads equal shares.
fn divide(unit: Unit, [rows, columns, terms]: [usize; 3], depth: usize) -> [usize; 2] {
    let [tall, wide] = [rows, columns].map(|count| count.div_ceil(SIDE));
    let threads = threads_for(rows * columns * terms);
    let fewest = wide.div_ceil(unit.cached_bytes() / size_of::<Block>() / (depth / SIDE));
    let with_rows = |across: usize| {
        let carried = if terms > depth { rows * columns.div_ceil(across) * size_of::<f32>() } else { 1 };
        let even = (carried.div_ceil(CARRIED)..).find(|down| (down * across).is_multiple_of(threads));
        [even.unwrap_or(1).min(tall), across]
    };
    // In the time that laying out one block takes, for each block of terms.
    let time = |&[down, across]: &[usize; 2]| {
        let tall = tall.div_ceil(down);
        let wide = wide.div_ceil(across);
        (down * across).div_ceil(threads) * (tall + wide + tall * wide / 4)
    };
    (fewest..(fewest + threads).min(wide + 1)).map(with_rows).min_by_key(time).unwrap_or([1, wide])
}

/// One task: these rows of `left` times these of `right`.
struct Patch<'a, T> {
    unit: Unit,
    c: Target<T>,
    /// Whether `c` is the transpose of that.
    is_swapped: bool,
    left: Operand<'a>,
    right: Operand<'a>,
    depth: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    /// The first row that no task has taken, if others take some.
    cursor: Option<&'a AtomicUsize>,
}

impl<T: Precision> Patch<'_, T> {
    #[inline(always)]
    fn run(&self) {
        let Self { unit, depth, ref rows, ref columns, .. } = *self;
        let multiplier = unit.start();
        let terms = self.left.columns;
        let panels = columns.len().div_ceil(SIDE);
        let [mut right_room, mut left_room, mut sums_room] = [(); 3].map(|()| Scratch::take());
        // Without sums to carry, two places take turns.
        let places = if terms > depth { rows.len().div_ceil(SIDE) * panels } else { 2 };
        let all_sums = sums_room.floats(places * SIDE * SIDE).as_chunks_mut::<{ SIDE * SIDE }>().0;

        for first_term in (0..terms).step_by(depth) {
            let right = self.right.rows(columns.start, columns.len()).columns(first_term, depth);
            let right_blocks = right_room.blocks(right.rows, right.columns);
            let is_last = first_term + depth >= terms;
            lay_out_right(unit, right, right_blocks);
            let strip = left_room.blocks(SIDE, right.columns);
            let mut place = 0;
            let mut finished = None;

            let own = AtomicUsize::new(rows.start);
            let take = || self.cursor.unwrap_or(&own).fetch_add(SIDE, Relaxed);
            let mut next = take();
            while next < rows.end {
                let row = std::mem::replace(&mut next, take());
                let left = self.left.rows(row, SIDE).columns(first_term, depth);
                let is_in_place = multiplier.reads_in_place(left);
                let steps = (panels + usize::from(!is_in_place)) * strip.len();
                let mut upcoming = self.upcoming(next, first_term, is_last, steps);
                if !is_in_place {
                    lay_out_left(unit, left, strip, &mut upcoming);
                }
                for (blocks, column) in right_blocks.chunks_exact(strip.len()).zip(columns.clone().step_by(SIDE)) {
                    let wanted = [left.rows, SIDE.min(columns.end - column)];
                    let sums = Sums { data: &mut all_sums[place], stride: SIDE, wanted, resume: first_term > 0 };
                    if is_in_place {
                        multiplier.multiply_in_place(left, blocks, sums, &mut upcoming);
                    } else {
                        multiplier.multiply(strip, blocks, sums, &mut upcoming);
                    }
                    // The sums before these are stored while the unit is still at work.
                    if let Some((place, corner, wanted)) = finished {
                        self.store(&mut all_sums[place], corner, wanted);
                    }
                    finished = is_last.then_some((place, [row, column], wanted));
                    place = if place + 1 == places { 0 } else { place + 1 };
                }
            }
            if let Some((place, corner, wanted)) = finished {
                self.store(&mut all_sums[place], corner, wanted);
            }
        }
    }

    /// What the strip at `row` will read and write.
    #[inline(always)]
    fn upcoming(&self, row: usize, first_term: usize, stores: bool, steps: usize) -> Upcoming {
        if row >= self.rows.end {
            return Upcoming::default();
        }
        let Self { c, columns, .. } = self;
        let left = self.left.rows(row, SIDE).columns(first_term, self.depth);
        let height = left.rows;
        let source = match left.column_stride {
            1 => [height, left.columns, left.row_stride],
            stride => [left.columns, height, stride],
        };
        let (corner, results) = match self.is_swapped {
            false => (row * c.width + columns.start, [height, columns.len(), c.width]),
            true => (columns.start * c.width + row, [columns.len(), height, c.width]),
        };
        Upcoming([
            Region::new(left.data.as_ptr(), source, steps),
            if stores { Region::new(c.start.at(corner), results, steps) } else { Region::default() },
        ])
    }

    fn store(&self, sums: &mut [f32; SIDE * SIDE], [row, column]: [usize; 2], [height, width]: [usize; 2]) {
        let unit = self.unit;
        let c = self.c;
        let (corner, sides) = match self.is_swapped {
            false => (row * c.width + column, [height, width]),
            true => {
                transpose(unit, sums, width);
                (column * c.width + row, [width, height])
            }
        };
        // SAFETY: these rows and columns of `c` exist, and are this task's alone.
        unsafe { store(unit, c, corner, sums, sides) };
    }
}

#[inline(always)]
fn lay_out_left(unit: Unit, left: Operand, strip: &mut [Block], upcoming: &mut Upcoming) {
    if left.column_stride == 1 {
        return by_rows(strip, left.rows, upcoming, |row| run(left, row));
    }
    for (block, first) in strip.chunks_mut(1).zip((0..left.columns).step_by(SIDE)) {
        let source = left.transposed().rows(first, SIDE);
        by_terms(block, source.rows, upcoming, |term| run(source, term));
        unit.flip(block, left.rows);
    }
}

/// It comes from main memory, so it is read in the order that it is stored, and fetched a strip's worth ahead.
#[inline(always)]
fn lay_out_right(unit: Unit, right: Operand, blocks: &mut [Block]) {
    let stored = if right.column_stride == 1 { right } else { right.transposed() };
    let steps = blocks.len() - stored.columns.div_ceil(SIDE);
    let rest = [stored.rows.saturating_sub(SIDE), stored.columns, stored.row_stride];
    let upcoming = &mut Upcoming::only(Region::new(
        stored.data.as_ptr().wrapping_add(SIDE * stored.row_stride),
        rest,
        steps.max(1),
    ));
    if right.column_stride != 1 {
        return by_terms(blocks, stored.rows, upcoming, |term| run(stored, term));
    }
    for (strip, first) in blocks.chunks_exact_mut(right.columns.div_ceil(SIDE)).zip((0..right.rows).step_by(SIDE)) {
        let source = right.rows(first, SIDE);
        by_rows(strip, source.rows, upcoming, |row| run(source, row));
        unit.flip(strip, source.rows);
    }
}

/// A row of a row-major matrix.
#[inline(always)]
fn run<'a>(source: Matrix<'a, bf16>, row: usize) -> &'a [bf16] {
    &source.data[row * source.row_stride..][..source.columns]
}
