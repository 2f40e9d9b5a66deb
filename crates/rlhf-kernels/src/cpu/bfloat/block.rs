//! The packed layout that every backend multiplies: blocks of 32 rows by 32 terms, with each pair of consecutive terms
//! in one 32-bit word.
//!
//! An operand is `[rows, terms]`, where `terms` is the inner dimension. The right operand is stored transposed, so its
//! rows are the result's columns. An operand is packed as consecutive *strips* of 32 rows, each with one block for
//! every 32 terms. The terms are padded with zeros. Padding rows may hold anything, and so may their results.
//!
//! | Layout of a block | Line `i` holds | Used as |
//! |---|---|---|
//! | by rows | the 16 pairs of row `i` | the left operand |
//! | by terms (VNNI) | pair `i % 16` of rows 0 to 15, or of rows 16 to 31 if `i ≥ 16` | the right operand |

use half::bf16;

use super::prefetch::Prefetcher;
use crate::cpu::memory::Scratch;

/// The number of rows, and of terms, in a block.
pub const SIDE: usize = 32;
pub const HALF: usize = SIDE / 2;

/// Sixteen pairs of bfloat16, which fill one cache line and one AVX-512 vector.
pub type Line = [u32; HALF];
pub type Block = [Line; SIDE];

/// The float32 accumulators of a [`SIDE`] by [`SIDE`] tile of results.
pub struct Accumulators<'a> {
    pub data: &'a mut [f32],
    /// The distance between rows of `data`.
    pub stride: usize,
    /// The number of rows and of columns that are needed. The others may be given any value.
    pub rows: usize,
    pub columns: usize,
    /// Whether to add to the current values, as if their terms came first in this product.
    pub resume: bool,
}

impl Accumulators<'_> {
    /// Whether `data` is large enough for a whole tile.
    pub fn is_large_enough(&self) -> bool {
        self.data.len() >= (SIDE - 1) * self.stride + SIDE
    }

    /// Whether any row in the second half is needed.
    #[cfg(target_arch = "x86_64")]
    pub fn is_tall(&self) -> bool {
        self.rows > HALF
    }

    /// Whether any column in the second half is needed.
    #[cfg(target_arch = "x86_64")]
    pub fn is_wide(&self) -> bool {
        self.columns > HALF
    }
}

impl Scratch {
    /// Returns enough blocks, with arbitrary contents, for an operand of `[rows, terms]`.
    pub(super) fn blocks(&mut self, rows: usize, terms: usize) -> &mut [Block] {
        bytemuck::cast_slice_mut(self.floats(rows.div_ceil(SIDE) * terms.div_ceil(SIDE) * SIDE * HALF))
    }
}

/// Returns chunk `index` of `values`, padded with zeros.
#[cold]
#[inline(never)]
fn padded(values: &[bf16], index: usize) -> [bf16; SIDE] {
    let mut all = [bf16::ZERO; SIDE];
    let rest = values.chunks(SIDE).nth(index).unwrap_or_default();
    all[..rest.len()].copy_from_slice(rest);
    all
}

/// Returns `slice(index)` for up to [`SIDE`] indices in `first..count`. The remaining entries are empty.
#[inline(always)]
fn slices<'a>(first: usize, count: usize, slice: &impl Fn(usize) -> &'a [bf16]) -> [&'a [bf16]; SIDE] {
    let mut slices = [&[][..]; SIDE];
    for (slot, index) in slices.iter_mut().zip(first..count) {
        *slot = slice(index);
    }
    slices
}

/// Packs blocks in the layout by rows. `row(i)` returns the terms of row `i`. The prefetcher advances once for each
/// block.
///
/// Each block is finished before the next is started, because the same line of different blocks maps to the same cache
/// set.
#[inline(always)]
pub fn pack_by_rows<'a>(
    blocks: &mut [Block],
    rows: usize,
    prefetcher: &mut Prefetcher,
    row: impl Fn(usize) -> &'a [bf16],
) {
    let depth = row(0).len().div_ceil(SIDE);
    for (strip, first) in blocks.chunks_exact_mut(depth).zip((0..rows).step_by(SIDE)) {
        let slices = slices(first, rows, &row);
        for (index, block) in strip.iter_mut().enumerate() {
            for (line, terms) in block.iter_mut().zip(&slices[..SIDE.min(rows - first)]) {
                match terms.as_chunks::<SIDE>().0.get(index) {
                    Some(whole) => *line = bytemuck::cast(*whole),
                    None => *line = bytemuck::cast(padded(terms, index)),
                }
            }
            prefetcher.step();
        }
    }
}

/// Packs blocks in the layout by terms. `term(i)` returns the values of term `i` in every row.
#[inline(always)]
pub fn pack_by_terms<'a>(
    blocks: &mut [Block],
    terms: usize,
    prefetcher: &mut Prefetcher,
    term: impl Fn(usize) -> &'a [bf16],
) {
    let depth = terms.div_ceil(SIDE);
    let strips = term(0).len().div_ceil(SIDE);
    for index in 0..depth {
        let slices = slices(index * SIDE, terms, &term);
        for strip in 0..strips {
            let block = &mut blocks[strip * depth + index];
            for (line, [even, odd]) in slices.as_chunks().0.iter().enumerate() {
                match (even.as_chunks().0.get(strip), odd.as_chunks().0.get(strip)) {
                    (Some(even), Some(odd)) => interleave(block, line, even, odd),
                    _ if even.is_empty() => {
                        block[line] = [0; HALF];
                        block[HALF + line] = [0; HALF];
                    }
                    _ => interleave(block, line, &padded(even, strip), &padded(odd, strip)),
                }
            }
            prefetcher.step();
        }
    }
}

/// Stores two consecutive terms of all the rows as pair `line` of a block.
#[inline(always)]
fn interleave(block: &mut Block, line: usize, even: &[bf16; SIDE], odd: &[bf16; SIDE]) {
    let even = *even;
    let odd = *odd;
    let mut words = [0; SIDE];
    for row in 0..SIDE {
        words[row] = u32::from(even[row].to_bits()) | u32::from(odd[row].to_bits()) << 16;
    }
    [block[line], block[HALF + line]] = bytemuck::cast::<[u32; SIDE], [Line; 2]>(words);
}

/// Writes the first `count` of `values`. It is not inlined, so that on the path for whole rows the values can stay in
/// registers.
///
/// # Safety
/// `count` elements at `address` must be writable.
#[cold]
#[inline(never)]
pub unsafe fn write_part<T>(address: *mut T, values: [T; SIDE], count: usize) {
    // SAFETY: the caller guarantees the elements.
    unsafe { address.copy_from_nonoverlapping(values[..count].as_ptr(), count) };
}
