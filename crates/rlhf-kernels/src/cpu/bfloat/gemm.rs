//! Matrix products of bfloat16, `c = a × b` or `c += scale × a × b`, where `c` may be float32.
//!
//! Each task lays out as much of the right operand as its L2 cache holds, and runs the left one past it a strip at a
//! time. With few rows, as in decoding, it computes `cᵀ = bᵀ × aᵀ`, so that the weights are what streams past.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use half::bf16;

use super::block::{Block, HALF, Line, Region, SIDE, Upcoming, by_rows, by_terms, flip};
use super::unit::{Sums, Unit};
use crate::cpu::dispatch::{here, vectorized};
use crate::cpu::element::Precision;
use crate::cpu::elementwise::in_type;
use crate::cpu::gemm::{Target, for_tasks, part, threads_for, view};
use crate::cpu::memory::{Scratch, read_strided};
use crate::cpu::simd::prefetch;
use crate::cpu::tile::Matrix;
use crate::require;

/// The most terms that are laid out at a time. The sums carry over, so this changes no bit.
const DEPTH: usize = 1536;
/// Up to this many rows of `a`, the weights are streamed.
const FEW_ROWS: usize = 64;
/// The most bytes of sums that a task carries from some terms to the next.
const CARRIED: usize = 4 << 20;

/// `[rows, terms]`
type Operand<'a> = Matrix<'a, bf16>;

/// `c` has the rows of `a` and the columns of `b`.
pub fn multiply<T: Precision>(unit: Unit, c: Target<T>, a: &Tensor, b: &Tensor) -> Result<()> {
    require!(a.dim(1)? == b.dim(0)?);
    let (a, b) = (in_type(a, DType::BF16)?, in_type(b, DType::BF16)?);
    let (a_data, b_data) = (read_strided(&a)?, read_strided(&b)?);
    let (a, b) = (view(&a, &a_data)?, view(&b, &b_data)?.transposed());
    let is_swapped = a.rows <= FEW_ROWS && b.column_stride == 1;
    let (left, right) = if is_swapped { (b, a) } else { (a, b) };

    let depth = a.columns.div_ceil(a.columns.div_ceil(DEPTH)).next_multiple_of(SIDE);
    let [down, across] = divide(unit, [left.rows, right.rows, a.columns], depth);
    for_tasks(down * across, |task| {
        let (rows, columns) =
            (part(task / across, down, left.rows, SIDE), part(task % across, across, right.rows, SIDE));
        let patch = Patch { unit, c, is_swapped, left, right, depth, rows, columns };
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
    let ([tall, wide], threads) =
        ([rows, columns].map(|count| count.div_ceil(SIDE)), threads_for(rows * columns * terms));
    let fewest = wide.div_ceil(unit.cached_bytes() / size_of::<Block>() / (depth / SIDE));
    let with_rows = |across: usize| {
        let carried = if terms > depth { rows * columns.div_ceil(across) * size_of::<f32>() } else { 1 };
        let even = (carried.div_ceil(CARRIED)..).find(|down| (down * across).is_multiple_of(threads));
        [even.unwrap_or(1).min(tall), across]
    };
    // In the time that laying out one block takes, for each block of terms.
    let time = |&[down, across]: &[usize; 2]| {
        let (tall, wide) = (tall.div_ceil(down), wide.div_ceil(across));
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
}

impl<T: Precision> Patch<'_, T> {
    #[inline(always)]
    fn run(&self) {
        let Self { unit, depth, ref rows, ref columns, .. } = *self;
        let (multiplier, terms, panels) = (unit.start(), self.left.columns, columns.len().div_ceil(SIDE));
        let [mut right_room, mut left_room, mut sums_room] = [(); 3].map(|()| Scratch::take());
        let carried = if terms > depth { rows.len().div_ceil(SIDE) * panels } else { 1 };
        let all_sums = sums_room.floats(carried * SIDE * SIDE).as_chunks_mut::<{ SIDE * SIDE }>().0;

        for first_term in (0..terms).step_by(depth) {
            let right = self.right.rows(columns.start, columns.len()).columns(first_term, depth);
            let (right_blocks, is_last) = (right_room.blocks(right.rows, right.columns), first_term + depth >= terms);
            lay_out_right(unit, right, right_blocks);
            let strip = left_room.blocks(SIDE, right.columns);

            for (strip_index, row) in rows.clone().step_by(SIDE).enumerate() {
                let left = self.left.rows(row, SIDE).columns(first_term, depth);
                let mut upcoming = self.after(left, row, is_last, (panels + 1) * strip.len());
                lay_out_left(unit, left, strip, &mut upcoming);
                for (panel, blocks) in right_blocks.chunks_exact(strip.len()).enumerate() {
                    let sums = &mut all_sums[if terms > depth { strip_index * panels + panel } else { 0 }];
                    let wanted = [left.rows, SIDE.min(columns.len() - panel * SIDE)];
                    let room = Sums { data: sums, stride: SIDE, wanted, resume: first_term > 0 };
                    multiplier.multiply(strip, blocks, room, &mut upcoming);
                    if is_last {
                        self.store(sums, [row, columns.start + panel * SIDE], wanted);
                    }
                }
            }
        }
    }

    /// What the strip after `left`, which starts at `row`, will read and write.
    #[inline(always)]
    fn after(&self, left: Operand, row: usize, stores: bool, steps: usize) -> Upcoming {
        let (Self { c, columns, .. }, height) = (self, SIDE.min(self.rows.end.saturating_sub(row + SIDE)));
        if height == 0 {
            return Upcoming::default();
        }
        let source = match left.column_stride {
            1 => [height, left.columns, left.row_stride],
            stride => [left.columns, height, stride],
        };
        let (corner, results) = match self.is_swapped {
            false => ((row + SIDE) * c.width + columns.start, [height, columns.len(), c.width]),
            true => (columns.start * c.width + row + SIDE, [columns.len(), height, c.width]),
        };
        Upcoming([
            Region::new(left.data.as_ptr().wrapping_add(SIDE * left.row_stride), source, steps),
            if stores { Region::new(c.start.at(corner), results, steps) } else { Region::default() },
        ])
    }

    #[inline(always)]
    fn store(&self, sums: &mut [f32; SIDE * SIDE], [row, column]: [usize; 2], [height, width]: [usize; 2]) {
        let c = self.c;
        if !self.is_swapped {
            for (index, sums) in sums.as_chunks().0[..height].iter().enumerate() {
                // SAFETY: this row of `c` and these columns exist, and are this task's alone.
                unsafe { store_row(self.unit, c, c.start.at((row + index) * c.width + column), sums, width) };
            }
            return;
        }
        let lines: &mut [Line] = bytemuck::cast_slice_mut(sums);
        for half in 0..width.div_ceil(HALF) {
            self.unit.transpose(&mut lines[half..], 2);
            self.unit.transpose(&mut lines[SIDE + half..], 2);
        }
        for index in 0..width {
            let line = index % HALF * 2 + index / HALF;
            let sums = bytemuck::cast([lines[line], lines[SIDE + line]]);
            // SAFETY: as above.
            unsafe { store_row(self.unit, c, c.start.at((column + index) * c.width + row), &sums, height) };
        }
    }
}

/// # Safety
/// `count` elements from `place` may be written, and read too if `c.add`.
#[inline(always)]
unsafe fn store_row<T: Precision>(unit: Unit, c: Target<T>, place: *mut T, sums: &[f32; SIDE], count: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if count == SIDE {
            let whole = place.cast::<[T; SIDE]>();
            whole.write(finish(unit, c.scale, sums, if c.add { Some(whole.read()) } else { None }));
        } else {
            let mut old = [T::round(0.0); SIDE];
            place.copy_to_nonoverlapping(old.as_mut_ptr(), if c.add { count } else { 0 });
            place.copy_from_nonoverlapping(finish(unit, c.scale, sums, c.add.then_some(old)).as_ptr(), count);
        }
    }
}

#[inline(always)]
fn finish<T: Precision>(unit: Unit, scale: f32, sums: &[f32; SIDE], old: Option<[T; SIDE]>) -> [T; SIDE] {
    let mut values = *sums;
    if let Some(old) = old {
        for (value, old) in values.iter_mut().zip(&old) {
            *value = old.widen() + *value * scale;
        }
    }
    unit.round_to(&values)
}

#[inline(always)]
fn lay_out_left(unit: Unit, left: Operand, strip: &mut [Block], upcoming: &mut Upcoming) {
    let (Matrix { data, rows, columns: terms, row_stride, column_stride }, steps) = (left, strip.len());
    if column_stride == 1 {
        by_rows(
            strip,
            rows,
            #[inline(always)]
            |row| {
                upcoming.fetch((row + 1) * steps / SIDE - row * steps / SIDE);
                &data[row * row_stride..][..terms]
            },
        );
        return;
    }
    for (block, first) in strip.chunks_mut(1).zip((0..terms).step_by(SIDE)) {
        by_terms(block, SIDE.min(terms - first), |term| &data[(first + term) * column_stride..][..rows]);
        flip(unit, block, rows);
        upcoming.fetch(1);
    }
}

/// It comes from main memory, so it is read in the order that it is stored, and fetched ahead.
#[inline(always)]
fn lay_out_right(unit: Unit, right: Operand, blocks: &mut [Block]) {
    let Matrix { rows, columns: terms, .. } = right;
    if right.column_stride != 1 {
        return by_terms(
            blocks,
            terms,
            #[inline(always)]
            |term| fetching_ahead(right.transposed(), term),
        );
    }
    for (strip, first) in blocks.chunks_exact_mut(terms.div_ceil(SIDE)).zip((0..rows).step_by(SIDE)) {
        by_rows(
            strip,
            SIDE.min(rows - first),
            #[inline(always)]
            |row| fetching_ahead(right, first + row),
        );
        flip(unit, strip, rows - first);
    }
}

#[inline(always)]
fn fetching_ahead<'a>(source: Matrix<'a, bf16>, row: usize) -> &'a [bf16] {
    let values = &source.data[row * source.row_stride..][..source.columns];
    for at in (0..source.columns + SIDE).step_by(SIDE) {
        prefetch(values.as_ptr().wrapping_add(8 * source.row_stride + at));
    }
    values
}
