//! Matrix products, `c = a × b` or `c += scale × a × b`.
//!
//! With many rows, each task copies a block of `b` into panels that fit its L2 cache, widening as it goes, and runs
//! all of `a` past it. With few rows, as in decoding, that copy would cost more than the product, so the roles swap:
//! `aᵀ` becomes the panel and the weights stream past once, straight from memory. Both ways add the same terms in the
//! same order, so a row's result does not depend on the rows beside it.

use std::ops::Range;

use candle_core::{Result, Tensor};
use pulp::Simd;
use rayon::prelude::*;

use super::dispatch::{Tiled, dispatch_tiled, here, vector_shape};
use super::element::{Element, convert, with_elements};
use super::memory::{Scratch, Shared, for_rows, read_strided};
use super::simd::prefetch;
use super::tile::{Ahead, Lanes, Matrix, ROWS, as_floats_mut, as_panel, tile};
use crate::require;

/// The most terms that are summed in registers before they are added to `c`.
const DEPTH: usize = 768;
/// Vectors of `b` that a task holds as panels: about half of its L2 cache, which is larger where vectors are.
const BLOCK: usize = 8 << 10;
/// Up to this many rows of `a`, the weights are streamed.
const FEW_ROWS: usize = 64;
/// Floats of a transposed `a` that are regrouped at a time.
const REGROUPED: usize = 1 << 21;
/// Multiplications below which a product stays on one thread.
const SMALL: usize = 1 << 16;

/// Where a product goes: row-major, with `a`'s rows and `b`'s columns.
#[derive(Clone, Copy)]
pub struct Target<T = f32> {
    pub start: Shared<T>,
    pub width: usize,
    /// 1 unless it is added.
    pub scale: f32,
    pub add: bool,
}

pub fn view<'a, T>(tensor: &Tensor, data: &'a [T]) -> Result<Matrix<'a, T>> {
    let ((rows, columns), strides) = (tensor.dims2()?, tensor.stride());
    require!(rows > 0 && columns > 0 && strides.contains(&1));
    Ok(Matrix { data, rows, columns, row_stride: strides[0], column_stride: strides[1] })
}

pub fn multiply(c: Target, a: &Tensor, b: &Tensor) -> Result<()> {
    require!(a.dim(1)? == b.dim(0)?);
    let a_data = read_strided::<f32>(a)?;
    let a = view(a, &a_data)?;
    with_elements!(b, |b_data| {
        let b = view(b, b_data)?;
        match (a.column_stride, b.row_stride) {
            (1, 1) if a.rows <= FEW_ROWS => stream_weights(c, a, b),
            (1, _) => pack_blocks(c, Slivers::InPlace(a), b),
            _ => regroup(c, a, b),
        }
    });
    Ok(())
}

/// Splits the inner dimension evenly, so that no part is left with little to do.
fn depth_of(terms: usize) -> usize {
    terms.div_ceil(terms.div_ceil(DEPTH))
}

/// Part `index` of `count` nearly equal parts of `0..total`, cut at multiples of `unit`.
pub fn part(index: usize, count: usize, total: usize, unit: usize) -> Range<usize> {
    let cut = |index: usize| (total.div_ceil(unit) * index / count * unit).min(total);
    cut(index)..cut(index + 1)
}

pub fn for_tasks(count: usize, task: impl Fn(usize) + Send + Sync) {
    if count == 1 { task(0) } else { (0..count).into_par_iter().with_max_len(1).for_each(task) }
}

pub fn threads_for(multiplications: usize) -> usize {
    rayon::current_num_threads().min(multiplications.div_ceil(SMALL))
}

/// Copies `source` into panels that are `width` wide, one after another, with zeros past its last column.
///
/// The source comes from main memory, so it is read in the order that it is stored, and fetched ahead.
#[inline(always)]
fn pack<T: Element>(source: Matrix<T>, panels: &mut [f32], width: usize) {
    let (panel, line) = (source.rows * width, 64 / size_of::<T>());
    panels[source.columns / width * panel..].fill(0.0);
    if source.column_stride == 1 {
        for row in 0..source.rows {
            let values = &source.data[row * source.row_stride..][..source.columns];
            for at in (0..source.columns + line).step_by(line) {
                prefetch(values.as_ptr().wrapping_add(8 * source.row_stride + at));
            }
            let whole = values.chunks_exact(width);
            convert(
                whole.remainder(),
                panels.get_mut(source.columns / width * panel + row * width..).unwrap_or_default(),
            );
            for (index, values) in whole.enumerate() {
                convert(values, &mut panels[index * panel + row * width..][..width]);
            }
        }
        return;
    }
    let column = |index: usize| &source.data[index * source.column_stride..][..source.rows];
    let in_fours = if width.is_multiple_of(4) { source.columns / 4 * 4 } else { 0 };
    for first in (0..in_fours).step_by(4) {
        let columns = column(first).iter().zip(column(first + 1)).zip(column(first + 2)).zip(column(first + 3));
        let (next, lane) = (column(first).as_ptr().wrapping_add(8 * source.column_stride), first % width);
        let rows = panels[first / width * panel..][..panel].chunks_exact_mut(width).zip(columns);
        for (row, (lanes, (((a, b), c), d))) in rows.enumerate() {
            prefetch(next.wrapping_add(row % 4 * source.column_stride + row));
            lanes[lane..lane + 4].copy_from_slice(&[a.widen(), b.widen(), c.widen(), d.widen()]);
        }
    }
    for index in in_fours..source.columns {
        for (lanes, value) in panels[index / width * panel..].chunks_exact_mut(width).zip(column(index)) {
            lanes[index % width] = value.widen();
        }
    }
}

/// The left operand, as the tile takes it: [`ROWS`] rows at a time.
#[derive(Clone, Copy)]
enum Slivers<'a> {
    InPlace(Matrix<'a>),
    /// `[rows / ROWS, columns, ROWS]`
    Regrouped {
        data: &'a [f32],
        rows: usize,
        columns: usize,
    },
}

/// A transposed `a` has its terms a whole row apart, which caches handle badly; so each sliver is made contiguous.
fn regroup<T: Element>(c: Target, a: Matrix, b: Matrix<T>) {
    // Eight slivers are three cache lines of the source.
    const TOGETHER: usize = 8;
    let (mut scratch, sliver) = (Scratch::take(), a.columns * ROWS);
    let parts = (a.rows * a.columns).div_ceil(REGROUPED).min(a.rows.div_ceil(64 * ROWS));
    for rows in (0..parts).map(|index| part(index, parts, a.rows, ROWS)) {
        let (c, a) = (Target { start: Shared(c.start.at(rows.start * c.width)), ..c }, a.rows(rows.start, rows.len()));
        let data = scratch.floats(a.rows.div_ceil(ROWS) * sliver);
        for_rows(
            here!(),
            data,
            TOGETHER * sliver,
            #[inline(always)]
            |index, slivers| {
                let a = a.rows(index * TOGETHER * ROWS, TOGETHER * ROWS);
                for term in 0..a.columns {
                    let source = &a.data[term * a.column_stride..][..a.rows];
                    for line in (0..a.rows).step_by(16) {
                        prefetch(source.as_ptr().wrapping_add(8 * a.column_stride + line));
                    }
                    let (whole, rest) = source.as_chunks::<ROWS>();
                    for (group, values) in whole.iter().enumerate() {
                        slivers[group * sliver + term * ROWS..][..ROWS].copy_from_slice(values);
                    }
                    if !rest.is_empty() {
                        slivers[whole.len() * sliver + term * ROWS..][..rest.len()].copy_from_slice(rest);
                    }
                }
            },
        );
        pack_blocks(c, Slivers::Regrouped { data, rows: a.rows, columns: a.columns }, b);
    }
}

fn pack_blocks<T: Element>(c: Target, a: Slivers, b: Matrix<T>) {
    let (Slivers::InPlace(Matrix { rows, .. }) | Slivers::Regrouped { rows, .. }) = a;
    let (lanes, vectors) = vector_shape();
    let (width, threads) = (lanes * vectors, threads_for(rows * b.rows * b.columns));
    let panels = b.columns.div_ceil(width);
    let needed = panels.div_ceil((BLOCK / depth_of(b.rows) / vectors).max(1));
    // Splitting rows repeats the packing, so it is only for when there are too few columns to go round.
    let (across, down) = match needed.next_multiple_of(threads) {
        even if even <= panels && even <= 2 * needed => (even, 1),
        _ => (needed, threads.min(rows.div_ceil(8 * ROWS))),
    };
    for_tasks(across * down, |task| {
        let (rows, columns) = (part(task / across, down, rows, ROWS), part(task % across, across, b.columns, width));
        dispatch_tiled(here!(), vectors, Patch { c, a, b, rows, columns });
    });
}

/// One task of [`pack_blocks`]: these rows and columns of `c`.
struct Patch<'a, T> {
    c: Target,
    a: Slivers<'a>,
    b: Matrix<'a, T>,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl<T: Element> Tiled for Patch<'_, T> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { c, a, b, rows, columns } = self;
        let (width, depth) = (V * S::F32_LANES, depth_of(b.rows));
        let mut scratch = Scratch::take();
        for first_term in (0..b.rows).step_by(depth) {
            let block = b.rows(first_term, depth).columns(columns.start, columns.len());
            let terms = block.rows;
            let panels = scratch.floats(columns.len().next_multiple_of(width) * terms);
            pack(block, panels, width);

            let c = Target { add: c.add || first_term > 0, ..c };
            for row in rows.clone().step_by(ROWS) {
                let height = ROWS.min(rows.end - row);
                for (index, panel) in as_panel::<S, V>(panels).chunks_exact(terms).enumerate() {
                    let column = columns.start + index * width;
                    let corner = c.start.at(row * c.width + column);
                    for below in 0..ROWS {
                        prefetch(corner.wrapping_add(below * c.width + width - 1));
                    }
                    // Each of the first panels fetches one row's worth of the next sliver.
                    let sums = match a {
                        Slivers::InPlace(a) => {
                            let a = a.rows(row, ROWS).columns(first_term, terms);
                            let next = a.data.as_ptr().wrapping_add((ROWS + index.min(ROWS - 1)) * a.row_stride);
                            tile(simd, Matrix { column_stride: 1, ..a }, panel, Ahead { start: next.cast(), step: 4 })
                        }
                        Slivers::Regrouped { data, columns, .. } => {
                            let data = &data[row * columns + first_term * ROWS..];
                            let next = data.as_ptr().wrapping_add(ROWS * columns + index.min(ROWS - 1) * terms);
                            let a = Matrix::row_major(data, terms, ROWS, ROWS).transposed();
                            tile(simd, a, panel, Ahead { start: next.cast(), step: 4 })
                        }
                    };
                    // SAFETY: these rows and columns of `c` exist, and are this task's alone.
                    unsafe { store(simd, c, corner, sums, height, width.min(columns.end - column)) };
                }
            }
        }
    }
}

/// # Safety
/// `height` rows of `count` floats from `corner` may be written, and read too if `c.add`.
#[inline(always)]
unsafe fn store<S: Simd, const V: usize>(
    simd: S,
    c: Target,
    corner: *mut f32,
    sums: [Lanes<S, V>; ROWS],
    height: usize,
    count: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if height == ROWS && count == V * S::F32_LANES {
            let scale = simd.splat_f32s(c.scale);
            for (row, sums) in sums.iter().enumerate() {
                for (vector, &sum) in sums.iter().enumerate() {
                    let place = corner.add(row * c.width).cast::<S::f32s>().add(vector);
                    let scaled = simd.mul_f32s(sum, scale);
                    place.write_unaligned(if c.add { simd.add_f32s(place.read_unaligned(), scaled) } else { scaled });
                }
            }
        } else {
            let mut spilled = sums;
            for (row, sums) in as_floats_mut::<S, V>(&mut spilled[..height]).chunks_exact(V * S::F32_LANES).enumerate()
            {
                for (column, &sum) in sums[..count].iter().enumerate() {
                    store_one(c, corner.add(row * c.width + column), sum);
                }
            }
        }
    }
}

/// # Safety
/// `place` may be written, and read too if `c.add`.
#[inline(always)]
unsafe fn store_one(c: Target, place: *mut f32, sum: f32) {
    // SAFETY: the caller's promise.
    unsafe { place.write(if c.add { place.read() + sum * c.scale } else { sum * c.scale }) }
}

fn stream_weights<T: Element>(c: Target, a: Matrix, b: Matrix<T>) {
    let (lanes, most_vectors) = vector_shape();
    let vectors = a.rows.div_ceil(lanes).next_power_of_two().min(most_vectors);
    let width = lanes * vectors;
    let mut scratch = Scratch::take();
    let panels = scratch.floats(a.rows.next_multiple_of(width) * a.columns);
    for_rows(
        here!(),
        panels,
        width * a.columns,
        #[inline(always)]
        |index, panel| {
            pack(a.rows(index * width, width).transposed(), panel, width);
        },
    );
    let tasks = threads_for(width * b.rows * b.columns).min(b.columns.div_ceil(ROWS));
    for_tasks(tasks, |task| {
        let outputs = part(task, tasks, b.columns, ROWS);
        dispatch_tiled(here!(), vectors, Stream { c, panels, rows: a.rows, weights: b.transposed(), outputs });
    });
}

/// One task of [`stream_weights`]: these columns of `c`.
struct Stream<'a, T> {
    c: Target,
    /// `aᵀ`, which has `rows` columns.
    panels: &'a [f32],
    rows: usize,
    /// `[outputs, terms]`
    weights: Matrix<'a, T>,
    outputs: Range<usize>,
}

impl<T: Element> Tiled for Stream<'_, T> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { c, panels, rows, weights, outputs } = self;
        let (width, terms) = (V * S::F32_LANES, weights.columns);
        let (depth, panels) = (depth_of(terms), as_panel::<S, V>(panels));
        // The next sliver's fetch is spread over all the work on this one.
        let step = (ROWS * size_of::<T>()).div_ceil(rows.div_ceil(width));
        let mut scratch = Scratch::take();
        for output in outputs.clone().step_by(ROWS) {
            let stored = weights.rows(output, ROWS.min(outputs.end - output));
            let next = stored.data.as_ptr().wrapping_add(ROWS * stored.row_stride).cast::<u8>();
            let sliver = match T::as_floats(stored.data) {
                Some(data) => Matrix::row_major(data, stored.rows, terms, stored.row_stride),
                None => {
                    let widened = scratch.floats(stored.rows * terms);
                    for (row, widened) in widened.chunks_exact_mut(terms).enumerate() {
                        convert(stored.rows(row, 1).data, widened);
                    }
                    Matrix::row_major(widened, stored.rows, terms, terms)
                }
            };
            for (index, panel) in panels.chunks_exact(terms).enumerate() {
                for (part, panel) in panel.chunks(depth).enumerate() {
                    let ahead = Ahead { start: next.wrapping_add((index * terms + part * depth) * step), step };
                    let mut sums = tile(simd, sliver.columns(part * depth, depth), panel, ahead);
                    let (c, sums) = (Target { add: c.add || part > 0, ..c }, as_floats_mut::<S, V>(&mut sums));
                    for lane in 0..width.min(rows - index * width) {
                        let start = c.start.at((index * width + lane) * c.width + output);
                        for column in 0..sliver.rows {
                            // SAFETY: this row of `c` exists, and these columns are this task's alone.
                            unsafe { store_one(c, start.add(column), sums[column * width + lane]) };
                        }
                    }
                }
            }
        }
    }
}
