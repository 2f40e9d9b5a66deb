//! The output matrix `c` of a GEMM.

use std::ops::Range;

use half::bf16;
use pulp::Simd;

use crate::cpu::element::{Precision, convert};
use crate::cpu::memory::SharedPtr;
use crate::cpu::simd::prefetch;
use crate::cpu::tile::{Lanes, as_floats_mut};

/// A row-major output matrix, `[a.rows, b.columns]`.
#[derive(Clone, Copy)]
pub struct GemmOutput<T = f32> {
    pub start: SharedPtr<T>,
    /// The row stride, in elements.
    pub width: usize,
    /// The factor on the product. It must be 1 unless `add` is set.
    pub scale: f32,
    /// Whether to compute `c += scale × a × b` rather than `c = a × b`.
    pub add: bool,
}

impl<T> GemmOutput<T> {
    /// Returns the submatrix that starts at this row and column.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        Self { start: SharedPtr(self.start.at(row * self.width + column)), ..self }
    }
}

/// The output of the float32 GEMM, in either precision. A float32 output is accumulated in place. A bfloat16 output is
/// accumulated in a task's own float32 buffer, and rounded once.
#[derive(Clone, Copy)]
pub enum Destination {
    F32(GemmOutput),
    Bf16(GemmOutput<bf16>),
}

impl Destination {
    /// Returns the submatrix that starts at this row.
    pub fn rows_from(self, row: usize) -> Self {
        match self {
            Self::F32(c) => Self::F32(c.at(row, 0)),
            Self::Bf16(c) => Self::Bf16(c.at(row, 0)),
        }
    }

    /// The number of float32 accumulators that a task needs for this many results.
    pub fn accumulator_len(self, results: usize) -> usize {
        if let Self::Bf16(_) = self { results } else { 0 }
    }

    /// Returns the float32 matrix in which to accumulate `region`, starting at the region's corner.
    /// `has_partial_sums` says that an earlier part of the inner dimension has already been accumulated there.
    ///
    /// # Safety
    /// The region must lie within the output, and no other task may access it.
    #[inline(always)]
    pub unsafe fn open(self, region: &OutputRegion, accumulators: &mut [f32], has_partial_sums: bool) -> GemmOutput {
        let OutputRegion { rows, columns } = region;
        let c = match self {
            Self::F32(c) => return GemmOutput { add: c.add || has_partial_sums, ..c.at(rows.start, columns.start) },
            Self::Bf16(c) => c,
        };
        let width = columns.len();
        let accumulators = &mut accumulators[..rows.len() * columns.len()];
        for (row, sums) in rows.clone().zip(accumulators.chunks_exact_mut(width)) {
            let start = c.at(row, columns.start).start;
            if c.add && !has_partial_sums {
                // SAFETY: the caller guarantees the region, and an output that is added to is initialised.
                convert(unsafe { std::slice::from_raw_parts(start.0, width) }, sums);
            } else {
                for column in (0..width).step_by(32) {
                    prefetch(start.at(column));
                }
            }
        }
        GemmOutput {
            start: SharedPtr(accumulators.as_mut_ptr()),
            width,
            scale: c.scale,
            add: c.add || has_partial_sums,
        }
    }

    /// Rounds the accumulators into a bfloat16 output. Call this once the whole inner dimension has been accumulated.
    ///
    /// # Safety
    /// The requirements are those of [`open`](Self::open).
    #[inline(always)]
    pub unsafe fn close(self, region: &OutputRegion, accumulators: &[f32]) {
        let OutputRegion { rows, columns } = region;
        let Self::Bf16(c) = self else { return };
        for (row, sums) in rows.clone().zip(accumulators.chunks_exact(columns.len())) {
            let start = c.at(row, columns.start).start;
            for (column, &sum) in sums.iter().enumerate() {
                // SAFETY: the caller guarantees the region.
                unsafe { start.at(column).write(bf16::round(sum)) };
            }
        }
    }
}

/// A rectangle of the output.
pub struct OutputRegion {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// Stores the first `height` rows and `count` columns of a tile at `corner`.
///
/// # Safety
/// Those elements must be writable, and also initialised if `c.add` is set.
#[inline(always)]
pub unsafe fn store<S: Simd, const V: usize, const R: usize>(
    simd: S,
    c: GemmOutput,
    corner: *mut f32,
    sums: [Lanes<S, V>; R],
    height: usize,
    count: usize,
) {
    // SAFETY: the caller guarantees the elements.
    unsafe {
        if count == V * S::F32_LANES {
            let scale = simd.splat_f32s(c.scale);
            for (row, sums) in sums.iter().enumerate() {
                if row == height {
                    break;
                }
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
pub unsafe fn store_one(c: GemmOutput, address: *mut f32, sum: f32) {
    // SAFETY: the caller guarantees the element.
    unsafe { address.write(if c.add { address.read() + sum * c.scale } else { sum * c.scale }) }
}
