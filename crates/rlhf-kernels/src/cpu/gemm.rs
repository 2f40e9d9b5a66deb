//! The float32 GEMM: `c = a × b` or `c += scale × a × b`, where `a` is `[rows, terms]` and `b` is `[terms, columns]`.
//!
//! With many rows, each task packs a block of `b` into float32 panels that fit its L2 cache, and multiplies all of `a`
//! by them, one *sliver* of [`TILE_ROWS`] rows at a time. With few rows, as in decoding, packing `b` would cost more
//! than the product. So the operands swap roles: `aᵀ` is packed, and the weights are streamed once from memory.
//!
//! Both strategies add the same terms in the same order, so a row's result does not depend on the other rows.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use half::bf16;
use pulp::Simd;

use super::dispatch::{Tiled, dispatch_tiled, here, vector_shape};
use super::element::{Element, convert, with_elements};
use super::gemm_output::{Destination, GemmOutput, OutputRegion};
use super::memory::{Scratch, for_rows, read_strided};
use super::simd::prefetch;
use super::tasks::{run_tasks, split_range, threads_for};
use super::tile::{Lanes, Matrix, Prefetch, TILE_ROWS, as_floats_mut, as_panel, as_panel_mut, tile};
use crate::require;

/// The most terms of the inner dimension that are summed in registers before they are added to `c`.
const MAX_DEPTH: usize = 768;
/// The number of vectors of `b` that a task packs at a time. That is about half of the L2 cache, which is larger on
/// CPUs with wider vectors.
const PACKED_VECTORS: usize = 8 << 10;
/// If `a` has at most this many rows, the weights are streamed rather than packed.
const MAX_STREAMING_ROWS: usize = 64;
/// The number of floats of a transposed `a` that are packed at a time.
const MAX_PACKED_LEFT_FLOATS: usize = 1 << 21;

/// Describes `data`, the storage of a two-dimensional tensor, as a matrix. One of its strides must be 1.
pub fn view<'a, T>(tensor: &Tensor, data: &'a [T]) -> Result<Matrix<'a, T>> {
    let (rows, columns) = tensor.dims2()?;
    let strides = tensor.stride();
    require!(rows > 0 && columns > 0 && strides.contains(&1));
    Ok(Matrix { data, rows, columns, row_stride: strides[0], column_stride: strides[1] })
}

/// Multiplies `a` by `b` into `c`. `a` is float32 or bfloat16, and if it is bfloat16 then `b` must be too.
pub fn multiply(c: Destination, a: &Tensor, b: &Tensor) -> Result<()> {
    require!(a.dim(1)? == b.dim(0)?);
    if a.dtype() == DType::BF16 {
        let a_data = read_strided(a)?;
        let b_data = read_strided::<bf16>(b)?;
        select_strategy(c, view(a, &a_data)?, view(b, &b_data)?, LeftOperand::Bf16);
    } else {
        let a_data = read_strided(a)?;
        with_elements!(b, |b_data| select_strategy(c, view(a, &a_data)?, view(b, b_data)?, LeftOperand::F32));
    }
    Ok(())
}

fn select_strategy<'a, A: Element, T: Element>(
    c: Destination,
    a: Matrix<'a, A>,
    b: Matrix<T>,
    left_operand: fn(Matrix<'a, A>) -> LeftOperand<'a>,
) {
    match (a.column_stride, b.row_stride) {
        (1, 1) if a.rows <= MAX_STREAMING_ROWS => streaming_gemm(c, a, b),
        (1, _) => blocked_gemm(c, left_operand(a), b),
        _ => pack_transposed_left(c, a, b),
    }
}

/// The number of terms in each block of the inner dimension. The blocks are nearly equal, so that none is tiny.
fn block_depth(terms: usize) -> usize {
    terms.div_ceil(terms.div_ceil(MAX_DEPTH))
}

/// Packs `source` into consecutive panels of `width` columns, and pads the last panel with zeros.
///
/// The source comes from main memory, so it is read in storage order, with prefetching.
#[inline(always)]
fn pack_panels<T: Element>(source: Matrix<T>, panels: &mut [f32], width: usize) {
    let panel_len = source.rows * width;
    let cache_line = 64 / size_of::<T>();
    panels[source.columns / width * panel_len..].fill(0.0);
    if source.column_stride == 1 {
        for row in 0..source.rows {
            let values = &source.data[row * source.row_stride..][..source.columns];
            for offset in (0..source.columns + cache_line).step_by(cache_line) {
                prefetch(values.as_ptr().wrapping_add(8 * source.row_stride + offset));
            }
            let whole = values.chunks_exact(width);
            convert(
                whole.remainder(),
                panels.get_mut(source.columns / width * panel_len + row * width..).unwrap_or_default(),
            );
            for (index, values) in whole.enumerate() {
                convert(values, &mut panels[index * panel_len + row * width..][..width]);
            }
        }
        return;
    }
    // A column-major source is transposed four columns at a time.
    let column = |index: usize| &source.data[index * source.column_stride..][..source.rows];
    let grouped_columns = if width.is_multiple_of(4) { source.columns / 4 * 4 } else { 0 };
    for first in (0..grouped_columns).step_by(4) {
        let columns = column(first).iter().zip(column(first + 1)).zip(column(first + 2)).zip(column(first + 3));
        let next = column(first).as_ptr().wrapping_add(8 * source.column_stride);
        let lane = first % width;
        let rows = panels[first / width * panel_len..][..panel_len].chunks_exact_mut(width).zip(columns);
        for (row, (lanes, (((a, b), c), d))) in rows.enumerate() {
            prefetch(next.wrapping_add(row % 4 * source.column_stride + row));
            lanes[lane..lane + 4].copy_from_slice(&[a.widen(), b.widen(), c.widen(), d.widen()]);
        }
    }
    for index in grouped_columns..source.columns {
        for (lanes, value) in panels[index / width * panel_len..].chunks_exact_mut(width).zip(column(index)) {
            lanes[index % width] = value.widen();
        }
    }
}

/// The left operand, which the micro-kernel reads one sliver at a time.
#[derive(Clone, Copy)]
enum LeftOperand<'a> {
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
fn pack_transposed_left<A: Element, T: Element>(c: Destination, a: Matrix<A>, b: Matrix<T>) {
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
        blocked_gemm(c, LeftOperand::Packed { data, rows: a.rows, columns: a.columns }, b);
    }
}

/// The strategy for many rows: splits `c` among tasks, each of which packs its own columns of `b`.
fn blocked_gemm<T: Element>(c: Destination, a: LeftOperand, b: Matrix<T>) {
    let rows = a.rows();
    let (lanes, vectors) = vector_shape();
    let width = lanes * vectors;
    let threads = threads_for(rows * b.rows * b.columns);
    let panels = b.columns.div_ceil(width);
    let max_panels_per_task = (PACKED_VECTORS / block_depth(b.rows) / vectors).max(1);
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

    let main_columns = b.columns.min((panels - leftover_panels) * width);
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
                columns: first_column..b.columns.min(first_column + width),
            }
        };
        dispatch_tiled(here!(), vectors, BlockedTask { c, a, b, region });
    });
}

/// One task of [`blocked_gemm`], which computes one region of `c`.
struct BlockedTask<'a, T> {
    c: Destination,
    a: LeftOperand<'a>,
    b: Matrix<'a, T>,
    region: OutputRegion,
}

impl<T: Element> Tiled for BlockedTask<'_, T> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { c, a, b, region: OutputRegion { rows, columns } } = self;
        let width = V * S::F32_LANES;
        let depth = block_depth(b.rows);
        let mut scratch = Scratch::take();
        let mut sliver_scratch = Scratch::take();
        let mut accumulator_scratch = Scratch::take();
        // Each row needs accumulators of its own only if the inner dimension has several blocks.
        let accumulator_stride = if b.rows > depth { c.accumulator_len(columns.len()) } else { 0 };
        let accumulators =
            accumulator_scratch.floats(c.accumulator_len(TILE_ROWS * columns.len()) + accumulator_stride * rows.len());
        for first_term in (0..b.rows).step_by(depth) {
            let block = b.rows(first_term, depth).columns(columns.start, columns.len());
            let terms = block.rows;
            let panels = scratch.floats(columns.len().next_multiple_of(width) * terms);
            pack_panels(block, panels, width);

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
                        LeftOperand::Packed { .. } => tile(
                            simd,
                            Matrix::row_major(sliver.data, terms, TILE_ROWS, TILE_ROWS).transposed(),
                            panel,
                            prefetch_next,
                        ),
                        _ => tile(simd, Matrix { column_stride: 1, ..sliver }, panel, prefetch_next),
                    };
                    // SAFETY: the tile is within this task's region.
                    unsafe { store(simd, target, corner, sums, height, width.min(columns.len() - index * width)) };
                }
                if first_term + terms == b.rows {
                    // SAFETY: the region is within `c`, and belongs to this task.
                    unsafe { c.close(&region, accumulators) };
                }
            }
        }
    }
}

/// Stores the first `height` rows and `count` columns of a tile at `corner`.
///
/// # Safety
/// Those elements must be writable, and also initialised if `c.add` is set.
#[inline(always)]
unsafe fn store<S: Simd, const V: usize>(
    simd: S,
    c: GemmOutput,
    corner: *mut f32,
    sums: [Lanes<S, V>; TILE_ROWS],
    height: usize,
    count: usize,
) {
    // SAFETY: the caller guarantees the elements.
    unsafe {
        if height == TILE_ROWS && count == V * S::F32_LANES {
            let scale = simd.splat_f32s(c.scale);
            for (row, sums) in sums.iter().enumerate() {
                for (vector, &sum) in sums.iter().enumerate() {
                    let address = corner.add(row * c.width).cast::<S::f32s>().add(vector);
                    let scaled = simd.mul_f32s(sum, scale);
                    address.write_unaligned(if c.add {
                        simd.add_f32s(address.read_unaligned(), scaled)
                    } else {
                        scaled
                    });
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
/// `address` must be writable, and also initialised if `c.add` is set.
#[inline(always)]
unsafe fn store_one(c: GemmOutput, address: *mut f32, sum: f32) {
    // SAFETY: the caller guarantees the element.
    unsafe { address.write(if c.add { address.read() + sum * c.scale } else { sum * c.scale }) }
}

/// The strategy for few rows: packs `aᵀ`, and streams the weights `b` past it.
fn streaming_gemm<A: Element, T: Element>(c: Destination, a: Matrix<A>, b: Matrix<T>) {
    let (lanes, max_vectors) = vector_shape();
    let vectors = a.rows.div_ceil(lanes).next_power_of_two().min(max_vectors);
    let width = lanes * vectors;
    let mut scratch = Scratch::take();
    let panels = scratch.floats(a.rows.next_multiple_of(width) * a.columns);
    for_rows(
        here!(),
        panels,
        width * a.columns,
        #[inline(always)]
        |index, panel| {
            pack_panels(a.rows(index * width, width).transposed(), panel, width);
        },
    );
    let tasks = threads_for(width * b.rows * b.columns).min(b.columns.div_ceil(TILE_ROWS));
    run_tasks(tasks, |task| {
        let outputs = split_range(task, tasks, b.columns, TILE_ROWS);
        dispatch_tiled(here!(), vectors, StreamingTask { c, panels, rows: a.rows, weights: b.transposed(), outputs });
    });
}

/// One task of [`streaming_gemm`], which computes the columns `outputs` of `c`.
struct StreamingTask<'a, T> {
    c: Destination,
    /// The packed panels of `aᵀ`, which has `rows` columns.
    panels: &'a [f32],
    rows: usize,
    /// `[outputs, terms]`
    weights: Matrix<'a, T>,
    outputs: Range<usize>,
}

impl<T: Element> Tiled for StreamingTask<'_, T> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { c: destination, panels, rows, weights, outputs } = self;
        let width = V * S::F32_LANES;
        let terms = weights.columns;
        let depth = block_depth(terms);
        let panels = as_panel::<S, V>(panels);
        // Prefetching the next sliver is spread over all the work on this one.
        let step = (TILE_ROWS * size_of::<T>()).div_ceil(rows.div_ceil(width));
        let mut scratch = Scratch::take();
        let mut accumulator_scratch = Scratch::take();
        let region = OutputRegion { rows: 0..rows, columns: outputs.clone() };
        let accumulators = accumulator_scratch.floats(destination.accumulator_len(rows * outputs.len()));
        // SAFETY: the region is within `c`, and belongs to this task.
        let c = unsafe { destination.open(&region, accumulators, false) };
        let mut sums = [[simd.splat_f32s(0.0); V]; TILE_ROWS];
        for output in outputs.clone().step_by(TILE_ROWS) {
            let stored = weights.rows(output, TILE_ROWS.min(outputs.end - output));
            let next = stored.data.as_ptr().wrapping_add(TILE_ROWS * stored.row_stride).cast::<u8>();
            let sliver = stored.widened(&mut scratch);
            for (index, panel) in panels.chunks_exact(terms).enumerate() {
                for (block, panel) in panel.chunks(depth).enumerate() {
                    let prefetch_next =
                        Prefetch { start: next.wrapping_add((index * terms + block * depth) * step), step };
                    let c = GemmOutput { add: c.add || block > 0, ..c };
                    let sums = as_floats_mut::<S, V>(&mut sums);
                    let weights = sliver.columns(block * depth, depth);
                    let panel = bytemuck::cast_slice(panel.as_flattened());
                    streamed_tile(V, StreamedTile { weights, panel, prefetch_next, sums });
                    for lane in 0..width.min(rows - index * width) {
                        let start = c.start.at((index * width + lane) * c.width + output - outputs.start);
                        for column in 0..sliver.rows {
                            // SAFETY: the element is within this task's region.
                            unsafe { store_one(c, start.add(column), sums[column * width + lane]) };
                        }
                    }
                }
            }
        }
        // SAFETY: the region is within `c`, and belongs to this task.
        unsafe { destination.close(&region, accumulators) };
    }
}

/// The arguments of one call of the micro-kernel by a [`StreamingTask`].
struct StreamedTile<'a> {
    weights: Matrix<'a>,
    panel: &'a [f32],
    prefetch_next: Prefetch,
    /// `[TILE_ROWS, width]`
    sums: &'a mut [f32],
}

/// This function must not be inlined. Inside the loops of [`StreamingTask`], the compiler spills the tile to memory on
/// AVX2, which halves the speed.
#[inline(never)]
fn streamed_tile(vectors: usize, work: StreamedTile) {
    dispatch_tiled(here!(), vectors, work);
}

impl Tiled for StreamedTile<'_> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let panel = as_panel::<S, V>(self.panel);
        let sums = &mut as_panel_mut::<S, V>(self.sums)[..TILE_ROWS];
        sums.copy_from_slice(&tile(simd, self.weights, panel, self.prefetch_next));
    }
}
