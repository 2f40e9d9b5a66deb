//! Matrix products, `c = a × b` or `c += scale × a × b`.
//!
//! With many rows, each task copies a block of `b` into panels that fit its L2 cache, widening as it goes, and runs
//! all of `a` past it. With few rows, as in decoding, that copy would cost more than the product, so the roles swap:
//! `aᵀ` becomes the panel and the weights stream past once, straight from memory. Both ways add the same terms in the
//! same order, so a row's result does not depend on the rows beside it.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use half::bf16;
use pulp::Simd;

use super::dispatch::{Tiled, dispatch_tiled, here, vector_shape};
use super::element::{Element, convert, with_elements};
use super::memory::{Scratch, for_rows, read_strided};
use super::simd::prefetch;
use super::target::{Destination, Target};
use super::tasks::{for_tasks, part, threads_for};
use super::tile::{Ahead, Lanes, Matrix, ROWS, as_floats_mut, as_panel, as_panel_mut, tile};
use crate::require;

/// The most terms that are summed in registers before they are added to `c`.
const DEPTH: usize = 768;
/// Vectors of `b` that a task holds as panels: about half of its L2 cache, which is larger where vectors are.
const BLOCK: usize = 8 << 10;
/// Up to this many rows of `a`, the weights are streamed.
const FEW_ROWS: usize = 64;
/// Floats of a transposed `a` that are regrouped at a time.
const REGROUPED: usize = 1 << 21;

pub fn view<'a, T>(tensor: &Tensor, data: &'a [T]) -> Result<Matrix<'a, T>> {
    let (rows, columns) = tensor.dims2()?;
    let strides = tensor.stride();
    require!(rows > 0 && columns > 0 && strides.contains(&1));
    Ok(Matrix { data, rows, columns, row_stride: strides[0], column_stride: strides[1] })
}

/// `a` is float32 or bfloat16. If it is bfloat16, so is `b`.
pub fn multiply(c: Destination, a: &Tensor, b: &Tensor) -> Result<()> {
    require!(a.dim(1)? == b.dim(0)?);
    if a.dtype() == DType::BF16 {
        let a_data = read_strided(a)?;
        let b_data = read_strided::<bf16>(b)?;
        choose(c, view(a, &a_data)?, view(b, &b_data)?, Slivers::Narrow);
    } else {
        let a_data = read_strided(a)?;
        with_elements!(b, |b_data| choose(c, view(a, &a_data)?, view(b, b_data)?, Slivers::InPlace));
    }
    Ok(())
}

fn choose<'a, A: Element, T: Element>(
    c: Destination,
    a: Matrix<'a, A>,
    b: Matrix<T>,
    slivers: fn(Matrix<'a, A>) -> Slivers<'a>,
) {
    match (a.column_stride, b.row_stride) {
        (1, 1) if a.rows <= FEW_ROWS => stream_weights(c, a, b),
        (1, _) => pack_blocks(c, slivers(a), b),
        _ => regroup(c, a, b),
    }
}

/// Splits the inner dimension evenly, so that no part is left with little to do.
fn depth_of(terms: usize) -> usize {
    terms.div_ceil(terms.div_ceil(DEPTH))
}

/// Copies `source` into panels that are `width` wide, one after another, with zeros past its last column.
///
/// The source comes from main memory, so it is read in the order that it is stored, and fetched ahead.
#[inline(always)]
fn pack<T: Element>(source: Matrix<T>, panels: &mut [f32], width: usize) {
    let panel = source.rows * width;
    let line = 64 / size_of::<T>();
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
        let next = column(first).as_ptr().wrapping_add(8 * source.column_stride);
        let lane = first % width;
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
    /// Each is widened just before its use.
    Narrow(Matrix<'a, bf16>),
    /// `[rows / ROWS, columns, ROWS]`
    Regrouped {
        data: &'a [f32],
        rows: usize,
        columns: usize,
    },
}

impl<'a> Slivers<'a> {
    /// Those terms of the one at `row`; how to fetch the next one's first row; and the bytes between its rows.
    #[inline(always)]
    fn sliver(self, row: usize, terms: Range<usize>, room: &'a mut Scratch) -> (Matrix<'a>, Ahead, usize) {
        #[inline(always)]
        fn with_next<'a, T: Element>(a: Matrix<'a, T>, room: &'a mut Scratch) -> (Matrix<'a>, Ahead, usize) {
            let next = Ahead { start: a.data.as_ptr().wrapping_add(ROWS * a.row_stride).cast(), step: size_of::<T>() };
            (a.widened(room), next, a.row_stride * size_of::<T>())
        }
        match self {
            Self::InPlace(a) => with_next(a.rows(row, ROWS).columns(terms.start, terms.len()), room),
            Self::Narrow(a) => with_next(a.rows(row, ROWS).columns(terms.start, terms.len()), room),
            Self::Regrouped { data, columns, .. } => {
                let data = &data[row * columns + terms.start * ROWS..];
                let next = Ahead { start: data.as_ptr().wrapping_add(ROWS * columns).cast(), step: 4 };
                (Matrix::row_major(data, terms.len(), ROWS, ROWS).transposed(), next, 4 * terms.len())
            }
        }
    }
}

/// A transposed `a` has its terms a whole row apart, which caches handle badly; so each sliver is made contiguous.
fn regroup<A: Element, T: Element>(c: Destination, a: Matrix<A>, b: Matrix<T>) {
    // Eight slivers are three cache lines of the source.
    const TOGETHER: usize = 8;
    let mut scratch = Scratch::take();
    let sliver = a.columns * ROWS;
    let parts = (a.rows * a.columns).div_ceil(REGROUPED).min(a.rows.div_ceil(64 * ROWS));
    for rows in (0..parts).map(|index| part(index, parts, a.rows, ROWS)) {
        let c = c.rows_from(rows.start);
        let a = a.rows(rows.start, rows.len());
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
                        slivers[group * sliver + term * ROWS..][..ROWS].copy_from_slice(&values.map(A::widen));
                    }
                    if !rest.is_empty() {
                        convert(rest, &mut slivers[whole.len() * sliver + term * ROWS..]);
                    }
                }
            },
        );
        pack_blocks(c, Slivers::Regrouped { data, rows: a.rows, columns: a.columns }, b);
    }
}

fn pack_blocks<T: Element>(c: Destination, a: Slivers, b: Matrix<T>) {
    let (Slivers::InPlace(Matrix { rows, .. })
    | Slivers::Narrow(Matrix { rows, .. })
    | Slivers::Regrouped { rows, .. }) = a;
    let (lanes, vectors) = vector_shape();
    let width = lanes * vectors;
    let threads = threads_for(rows * b.rows * b.columns);
    let panels = b.columns.div_ceil(width);
    let most = (BLOCK / depth_of(b.rows) / vectors).max(1);
    let parts = threads.min(rows.div_ceil(8 * ROWS));
    let needed = panels.div_ceil(most);
    // Splitting rows repeats the packing, so it is only for when there are too few columns to go round.
    let (across, down, spare) = match (needed.next_multiple_of(threads), panels % threads) {
        (even, _) if even > panels || even > 2 * needed => (needed, parts, 0),
        (_, spare) if spare > 0 && parts / spare > 1 => {
            ((panels - spare).div_ceil(most).next_multiple_of(threads), 1, spare)
        }
        (even, _) => (even, 1, 0),
    };
    // Panels that are left over after equal shares come last, each in several parts.
    let shared = b.columns.min((panels - spare) * width);
    let spare_parts = parts / spare.max(1);
    for_tasks(across * down + spare * spare_parts, |task| {
        let (rows, columns) = match task.checked_sub(across * down) {
            None => (part(task / across, down, rows, ROWS), part(task % across, across, shared, width)),
            Some(task) => {
                let first = shared + task % spare * width;
                (part(task / spare, spare_parts, rows, ROWS), first..b.columns.min(first + width))
            }
        };
        dispatch_tiled(here!(), vectors, Patch { c, a, b, rows, columns });
    });
}

/// One task of [`pack_blocks`]: these rows and columns of `c`.
struct Patch<'a, T> {
    c: Destination,
    a: Slivers<'a>,
    b: Matrix<'a, T>,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl<T: Element> Tiled for Patch<'_, T> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { c, a, b, rows, columns } = self;
        let width = V * S::F32_LANES;
        let depth = depth_of(b.rows);
        let [mut scratch, mut widened, mut room] = [(); 3].map(|()| Scratch::take());
        // Sums wait in the room only if there are more terms to come.
        let waiting = if b.rows > depth { c.room(columns.len()) } else { 0 };
        let room = room.floats(c.room(ROWS * columns.len()) + waiting * rows.len());
        for first_term in (0..b.rows).step_by(depth) {
            let block = b.rows(first_term, depth).columns(columns.start, columns.len());
            let terms = block.rows;
            let panels = scratch.floats(columns.len().next_multiple_of(width) * terms);
            pack(block, panels, width);

            for row in rows.clone().step_by(ROWS) {
                let height = ROWS.min(rows.end - row);
                let results = [row..row + height, columns.clone()];
                let room = &mut room[(row - rows.start) * waiting..];
                // SAFETY: these rows and columns of `c` exist, and are this task's alone.
                let target = unsafe { c.open(&results, room, first_term > 0) };
                let (sliver, next, stride) = a.sliver(row, first_term..first_term + terms, &mut widened);
                for (index, panel) in as_panel::<S, V>(panels).chunks_exact(terms).enumerate() {
                    let corner = target.start.at(index * width);
                    for below in 0..ROWS {
                        prefetch(corner.wrapping_add(below * target.width + width - 1));
                    }
                    // Each of the first panels fetches one row's worth of the next sliver.
                    let ahead = Ahead { start: next.start.wrapping_add(index.min(ROWS - 1) * stride), ..next };
                    // With the strides as constants.
                    let sums = match a {
                        Slivers::Regrouped { .. } => {
                            tile(simd, Matrix::row_major(sliver.data, terms, ROWS, ROWS).transposed(), panel, ahead)
                        }
                        _ => tile(simd, Matrix { column_stride: 1, ..sliver }, panel, ahead),
                    };
                    // SAFETY: as for `open`.
                    unsafe { store(simd, target, corner, sums, height, width.min(columns.len() - index * width)) };
                }
                if first_term + terms == b.rows {
                    // SAFETY: as for `open`.
                    unsafe { c.close(&results, room) };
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

fn stream_weights<A: Element, T: Element>(c: Destination, a: Matrix<A>, b: Matrix<T>) {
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
    c: Destination,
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
        let Self { c: destination, panels, rows, weights, outputs } = self;
        let width = V * S::F32_LANES;
        let terms = weights.columns;
        let depth = depth_of(terms);
        let panels = as_panel::<S, V>(panels);
        // The next sliver's fetch is spread over all the work on this one.
        let step = (ROWS * size_of::<T>()).div_ceil(rows.div_ceil(width));
        let mut scratch = Scratch::take();
        let mut room = Scratch::take();
        let results = [0..rows, outputs.clone()];
        let room = room.floats(destination.room(rows * outputs.len()));
        // SAFETY: these rows of `c` exist, and these columns are this task's alone.
        let c = unsafe { destination.open(&results, room, false) };
        let mut sums = [[simd.splat_f32s(0.0); V]; ROWS];
        for output in outputs.clone().step_by(ROWS) {
            let stored = weights.rows(output, ROWS.min(outputs.end - output));
            let next = stored.data.as_ptr().wrapping_add(ROWS * stored.row_stride).cast::<u8>();
            let sliver = stored.widened(&mut scratch);
            for (index, panel) in panels.chunks_exact(terms).enumerate() {
                for (part, panel) in panel.chunks(depth).enumerate() {
                    let ahead = Ahead { start: next.wrapping_add((index * terms + part * depth) * step), step };
                    let c = Target { add: c.add || part > 0, ..c };
                    let sums = as_floats_mut::<S, V>(&mut sums);
                    let weights = sliver.columns(part * depth, depth);
                    let panel = bytemuck::cast_slice(panel.as_flattened());
                    streamed_tile(V, StreamedTile { weights, panel, ahead, sums });
                    for lane in 0..width.min(rows - index * width) {
                        let start = c.start.at((index * width + lane) * c.width + output - outputs.start);
                        for column in 0..sliver.rows {
                            // SAFETY: this row of `c` exists, and these columns are this task's alone.
                            unsafe { store_one(c, start.add(column), sums[column * width + lane]) };
                        }
                    }
                }
            }
        }
        // SAFETY: as for `open`.
        unsafe { destination.close(&results, room) };
    }
}

struct StreamedTile<'a> {
    weights: Matrix<'a>,
    panel: &'a [f32],
    ahead: Ahead,
    /// `[ROWS, width]`
    sums: &'a mut [f32],
}

/// Inlined among the loops of [`Stream`], it has its sums in memory on AVX2, and half the speed.
#[inline(never)]
fn streamed_tile(vectors: usize, work: StreamedTile) {
    dispatch_tiled(here!(), vectors, work);
}

impl Tiled for StreamedTile<'_> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let panel = as_panel::<S, V>(self.panel);
        let sums = &mut as_panel_mut::<S, V>(self.sums)[..ROWS];
        sums.copy_from_slice(&tile(simd, self.weights, panel, self.ahead));
    }
}
