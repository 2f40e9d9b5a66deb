//! The strategy for a decode step of many sequences. Packing the weights would cost too much of the product's time, so
//! the operands swap roles: `aᵀ` is packed, and the weights are streamed past it once from memory.

use std::ops::Range;

use pulp::Simd;

use super::output::{Destination, GemmOutput, OutputRegion, store_one};
use super::weights::{Weights, pack_panels};
use crate::cpu::dispatch::{Tiled, dispatch_tiled, here, vector_shape};
use crate::cpu::element::Element;
use crate::cpu::memory::Scratch;
use crate::cpu::tasks::{run_tasks, split_range, threads_for};
use crate::cpu::tile::{FloatMath, Matrix, Prefetch, TILE_ROWS, as_floats_mut, as_panel, as_panel_mut, tile};

/// With more rows than this, packing the weights is faster.
pub const MAX_ROWS: usize = 64;

/// Multiplies a row-major `a` by a column-major `b`.
pub fn multiply<A: Element, T: Element>(c: Destination, a: Matrix<A>, b: Matrix<T>) {
    let (lanes, max_vectors) = vector_shape();
    let vectors = a.rows.div_ceil(lanes).next_power_of_two().min(max_vectors);
    let width = lanes * vectors;
    let mut scratch = Scratch::take();
    let panels = scratch.floats(a.rows.next_multiple_of(width) * a.columns);
    dispatch_tiled(here!(), vectors, PackRows { a, panels });
    let tasks = threads_for(width * b.rows * b.columns).min(b.columns.div_ceil(TILE_ROWS));
    run_tasks(tasks, |task| {
        let outputs = split_range(task, tasks, b.columns, TILE_ROWS);
        dispatch_tiled(here!(), vectors, StreamingTask { c, panels, rows: a.rows, weights: b.transposed(), outputs });
    });
}

/// Packs `aᵀ` into panels.
struct PackRows<'a, A> {
    a: Matrix<'a, A>,
    panels: &'a mut [f32],
}

impl<A: Element> Tiled for PackRows<'_, A> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { a, panels } = self;
        pack_panels::<S, V, _>(simd, a.transposed(), 0..a.columns, 0..a.rows, panels);
    }
}

/// One task of [`multiply`], which computes the columns `outputs` of `c`.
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
        let depth = weights.transposed().depth();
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
        sums.copy_from_slice(&tile::<S, V, FloatMath>(simd, self.weights, panel, self.prefetch_next));
    }
}
