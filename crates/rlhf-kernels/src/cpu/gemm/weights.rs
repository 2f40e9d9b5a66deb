//! The right operand of a GEMM. Each storage format says how its elements become vectors, and the strategies do the
//! rest.

use std::ops::Range;

use pulp::Simd;

use crate::cpu::element::{Element, convert};
use crate::cpu::simd::prefetch;
use crate::cpu::tile::{FloatMath, Matrix, TileMath};
use crate::cpu::transpose::TransposedSquare;

/// The most terms of the inner dimension that are summed in registers before they are added to `c`.
pub const MAX_DEPTH: usize = 768;

/// A matrix `[terms, columns]`. It is column-major in the forward pass, and row-major in the backward pass.
pub trait Weights: Copy + Send + Sync {
    /// The arithmetic on its terms.
    type Math: TileMath;

    /// The part of a column-major matrix that is read at one time: a vector of words from each of as many columns as a
    /// vector has lanes.
    type Fragment<S: Simd>: Copy;

    /// The number of terms that are stored in 32 bits.
    const TERMS_PER_WORD: usize;

    fn terms(self) -> usize;

    fn columns(self) -> usize;

    /// The number of terms in each block of the inner dimension. Every strategy sums in the same blocks.
    fn depth(self) -> usize;

    /// The distance between columns in bytes if the matrix is column-major, and `None` if it is row-major.
    fn column_stride(self) -> Option<usize>;

    /// Loads a fragment of a column-major matrix, starting at `first_term`. It prefetches what lies `lookahead` bytes ahead.
    fn load_fragment<S: Simd>(
        self,
        simd: S,
        columns: &Range<usize>,
        first_term: usize,
        lookahead: isize,
    ) -> Self::Fragment<S>;

    /// Calls `visit(part, vector)` for each term in one word of a fragment, in order. The vector has a lane for each column.
    fn unpack_word<S: Simd>(simd: S, fragment: &Self::Fragment<S>, word: usize, visit: impl FnMut(usize, S::f32s));

    /// Packs a block of a row-major matrix into consecutive panels of `width` columns.
    fn pack_row_major(self, terms: Range<usize>, columns: Range<usize>, panels: &mut [f32], width: usize);
}

/// The number of terms in a whole [fragment](Weights::Fragment).
#[inline(always)]
pub fn fragment_terms<S: Simd, W: Weights>() -> usize {
    S::F32_LANES * W::TERMS_PER_WORD
}

/// Calls `visit(fragment, term, vector)` for the first `terms` terms of each fragment, in order of the terms. The fragments take
/// turns, so that the CPU can overlap the work on them.
#[inline(always)]
pub fn for_each_term<S: Simd, W: Weights, const N: usize>(
    simd: S,
    fragments: &[W::Fragment<S>; N],
    terms: usize,
    mut visit: impl FnMut(usize, usize, S::f32s),
) {
    for word in 0..terms.div_ceil(W::TERMS_PER_WORD) {
        for (index, fragment) in fragments.iter().enumerate() {
            W::unpack_word(
                simd,
                fragment,
                word,
                #[inline(always)]
                |part, vector| {
                    let term = word * W::TERMS_PER_WORD + part;
                    if term < terms {
                        visit(index, term, vector);
                    }
                },
            );
        }
    }
}

/// Returns the depth that cuts `terms` into nearly equal blocks of at most `max_depth`, so that none is tiny.
pub fn even_depth(terms: usize, max_depth: usize) -> usize {
    terms.div_ceil(terms.div_ceil(max_depth))
}

impl<T: Element> Weights for Matrix<'_, T> {
    type Math = FloatMath;
    type Fragment<S: Simd> = TransposedSquare<S>;

    const TERMS_PER_WORD: usize = 4 / size_of::<T>();

    fn terms(self) -> usize {
        self.rows
    }

    fn columns(self) -> usize {
        self.columns
    }

    fn depth(self) -> usize {
        even_depth(self.rows, MAX_DEPTH)
    }

    fn column_stride(self) -> Option<usize> {
        (self.row_stride == 1).then_some(self.column_stride * size_of::<T>())
    }

    #[inline(always)]
    fn load_fragment<S: Simd>(
        self,
        simd: S,
        columns: &Range<usize>,
        first_term: usize,
        lookahead: isize,
    ) -> Self::Fragment<S> {
        TransposedSquare::load(simd, self.transposed(), columns, first_term, lookahead)
    }

    #[inline(always)]
    fn unpack_word<S: Simd>(simd: S, fragment: &Self::Fragment<S>, word: usize, mut visit: impl FnMut(usize, S::f32s)) {
        let word = fragment.word(word);
        for part in 0..Self::TERMS_PER_WORD {
            visit(part, T::widen_lanes(simd, word, part));
        }
    }

    /// The matrix comes from main memory, so it is read in storage order, with prefetching.
    #[inline(always)]
    fn pack_row_major(self, terms: Range<usize>, columns: Range<usize>, panels: &mut [f32], width: usize) {
        let cache_line = 64 / size_of::<T>();
        for (row, term) in terms.clone().enumerate() {
            let values = &self.data[term * self.row_stride..][columns.clone()];
            for offset in (0..values.len() + cache_line).step_by(cache_line) {
                prefetch(values.as_ptr().wrapping_add(8 * self.row_stride + offset));
            }
            pack_row(values, &mut panels[row * width..], terms.len(), width);
        }
    }
}

/// Spreads one row over panels of `depth` rows and `width` columns. `panels` starts at that row of the first panel.
#[inline(always)]
pub fn pack_row<T: Element>(values: &[T], panels: &mut [f32], depth: usize, width: usize) {
    let whole = values.chunks_exact(width);
    convert(whole.remainder(), panels.get_mut(values.len() / width * depth * width..).unwrap_or_default());
    for (index, values) in whole.enumerate() {
        convert(values, &mut panels[index * depth * width..][..width]);
    }
}

/// Packs a block of `b` into consecutive panels of `V` vectors. The lanes past its last column have arbitrary values.
#[inline(always)]
pub fn pack_panels<S: Simd, const V: usize, W: Weights>(
    simd: S,
    b: W,
    terms: Range<usize>,
    columns: Range<usize>,
    panels: &mut [f32],
) {
    let lanes = S::F32_LANES;
    let width = V * lanes;
    // Stale values in the padding could be subnormal, which would slow the multiplication down.
    panels[columns.len() / width * width * terms.len()..].fill(0.0);
    let Some(column_stride) = b.column_stride() else {
        return b.pack_row_major(terms, columns, panels, width);
    };
    let panels: &mut [S::f32s] = bytemuck::cast_slice_mut(panels);
    let step = fragment_terms::<S, W>();
    for (group, first_column) in columns.clone().step_by(lanes).enumerate() {
        let panel = &mut panels[group / V * V * terms.len() + group % V..];
        for first_term in terms.clone().step_by(step) {
            let fragment =
                b.load_fragment(simd, &(first_column..columns.end), first_term, (lanes * column_stride) as isize);
            let target = &mut panel[(first_term - terms.start) * V..];
            for_each_term::<S, W, 1>(
                simd,
                &[fragment],
                step.min(terms.end - first_term),
                #[inline(always)]
                |_, term, vector| target[term * V] = vector,
            );
        }
    }
}
