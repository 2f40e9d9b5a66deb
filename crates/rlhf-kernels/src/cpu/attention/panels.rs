//! Moves heads between `[tokens, heads × size]` buffers and the layouts that the micro-kernel reads.

use std::ops::Range;

use pulp::Simd;

use crate::cpu::element::Element;
use crate::cpu::gemm::weights::pack_panels;
use crate::cpu::memory::{Scratch, SharedPtr};
use crate::cpu::simd::prefetch;
use crate::cpu::tile::{Lanes, Matrix, as_panel_mut};

/// The floats in a cache line.
const LINE: usize = 16;

/// Copies `scale` times these heads into a matrix, `[heads, size]`. In their own buffer they are a whole token apart,
/// which caches handle badly.
#[inline(always)]
pub fn gather_heads<'a, T: Element>(
    data: &[T],
    size: usize,
    head_indices: &[usize],
    scale: f32,
    scratch: &'a mut Scratch,
) -> Matrix<'a> {
    // An odd number of cache lines spreads the rows over all the cache's sets.
    let stride = (size.div_ceil(LINE) | 1) * LINE;
    let floats = scratch.floats(head_indices.len() * stride);
    for (row, head_index) in floats.chunks_exact_mut(stride).zip(head_indices) {
        for (copy, value) in row.iter_mut().zip(&data[head_index * size..][..size]) {
            *copy = value.widen() * scale;
        }
    }
    Matrix::row_major(floats, head_indices.len(), size, stride)
}

/// Packs a matrix into consecutive panels, each with all of its rows and `V` vectors of its columns.
#[inline(always)]
pub fn pack<'a, S: Simd, const V: usize>(simd: S, matrix: Matrix, scratch: &'a mut Scratch) -> &'a [Lanes<S, V>] {
    let floats = scratch.floats(matrix.rows * matrix.columns.next_multiple_of(V * S::F32_LANES));
    pack_panels::<S, V, _>(simd, matrix, 0..matrix.rows, 0..matrix.columns, floats);
    as_panel_mut::<S, V>(floats)
}

/// Returns `count` rows of a panel, filled with zeros.
#[inline(always)]
pub fn zeroed_panel<S: Simd, const V: usize>(count: usize, scratch: &mut Scratch) -> &mut [Lanes<S, V>] {
    let floats = scratch.floats(count * V * S::F32_LANES);
    floats.fill(0.0);
    as_panel_mut::<S, V>(floats)
}

/// A `[tokens, heads × size]` buffer that several tasks write.
#[derive(Clone, Copy)]
pub struct HeadOutput {
    pub data: SharedPtr,
    pub size: usize,
}

impl HeadOutput {
    /// Stores `scale` times each lane of `tile`, which is `[size, lanes]`, as one head.
    ///
    /// # Safety
    /// The heads must lie within the buffer, and no other task may access them.
    #[inline(always)]
    pub unsafe fn store_lanes<S: Simd, const V: usize>(
        self,
        simd: S,
        tile: &[Lanes<S, V>],
        head_indices: &[usize],
        scale: f32,
    ) {
        let floats = bytemuck::cast_slice(tile.as_flattened());
        let heads = Matrix::row_major(floats, self.size, head_indices.len(), V * S::F32_LANES).transposed();
        let mut scratch = Scratch::take();
        self.for_each_element::<S, V>(
            pack::<S, V>(simd, heads, &mut scratch),
            head_indices,
            #[inline(always)]
            // SAFETY: the caller guarantees the heads.
            |element, value| unsafe { element.write(value * scale) },
        );
    }

    /// Adds each row of a packed `[heads, size]` matrix to one head.
    ///
    /// # Safety
    /// The heads must lie within the buffer and be initialised, and no other task may access them meanwhile.
    #[inline(always)]
    pub unsafe fn add_rows<S: Simd, const V: usize>(self, panels: &[Lanes<S, V>], head_indices: &[usize]) {
        self.for_each_element::<S, V>(
            panels,
            head_indices,
            #[inline(always)]
            // SAFETY: the caller guarantees the heads.
            |element, value| unsafe { *element += value },
        );
    }

    /// Prefetches some columns of these heads.
    #[inline(always)]
    pub fn prefetch(self, head_indices: &[usize], columns: Range<usize>) {
        for head_index in head_indices {
            for column in columns.clone().step_by(LINE) {
                prefetch(self.data.at(head_index * self.size + column));
            }
        }
    }

    /// Calls `visit(address, value)` for each element of a packed `[heads, size]` matrix.
    #[inline(always)]
    fn for_each_element<S: Simd, const V: usize>(
        self,
        panels: &[Lanes<S, V>],
        head_indices: &[usize],
        visit: impl Fn(*mut f32, f32),
    ) {
        let width = V * S::F32_LANES;
        for (row, head_index) in head_indices.iter().enumerate() {
            for (panel, column) in (0..self.size).step_by(width).enumerate() {
                let start = self.data.at(head_index * self.size + column);
                let vectors = panels[panel * head_indices.len() + row];
                let values: &[f32] = bytemuck::cast_slice(&vectors);
                // A whole panel has a loop of its own, which the compiler unrolls into vector instructions.
                if self.size - column >= width {
                    for (index, &value) in values.iter().enumerate() {
                        visit(start.wrapping_add(index), value);
                    }
                } else {
                    for (index, &value) in values[..self.size - column].iter().enumerate() {
                        visit(start.wrapping_add(index), value);
                    }
                }
            }
        }
    }
}
