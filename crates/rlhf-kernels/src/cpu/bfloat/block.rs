//! The layout that the units multiply: blocks of 32 terms for each of 32 rows, with two consecutive terms in a word.
//!
//! An operand is `[rows, terms]`, where the rows of the right one are the result's columns. It becomes *strips* of 32
//! rows, one after another, each with a block for every 32 terms. Terms past the last are zeros. Rows past the last
//! hold anything, and so do their results.
//!
//! | A block | Its line `i` | Serves as |
//! |---|---|---|
//! | by rows | the 16 pairs of row `i` | the left operand |
//! | by terms | pair `i % 16` of the first 16 rows, or from line 16 on, of the others | the right operand |

use half::bf16;

use super::upcoming::Upcoming;
use crate::cpu::memory::Scratch;

pub const SIDE: usize = 32;
pub const HALF: usize = SIDE / 2;

/// A cache line, and a vector.
pub type Line = [u32; HALF];
pub type Block = [Line; SIDE];

/// Room for [`SIDE`] rows of as many sums.
pub struct Sums<'a> {
    pub data: &'a mut [f32],
    pub stride: usize,
    /// The rows and the columns that matter. The others may be given any value.
    pub wanted: [usize; 2],
    /// Whether to go on from what is there, as if the earlier terms were part of this product.
    pub resume: bool,
}

impl Sums<'_> {
    pub fn have_room(&self) -> bool {
        self.data.len() >= (SIDE - 1) * self.stride + SIDE
    }

    /// Of the rows and of the columns: whether any past the first half matters.
    #[cfg(target_arch = "x86_64")]
    pub fn are_wide(&self) -> [bool; 2] {
        self.wanted.map(|count| count > SIDE / 2)
    }
}

impl Scratch {
    /// For an operand of so many rows and terms.
    pub(super) fn blocks(&mut self, rows: usize, terms: usize) -> &mut [Block] {
        bytemuck::cast_slice_mut(self.floats(rows.div_ceil(SIDE) * terms.div_ceil(SIDE) * SIDE * HALF))
    }
}

/// Chunk `index` of `values`, with zeros past their end.
#[cold]
#[inline(never)]
fn padded(values: &[bf16], index: usize) -> [bf16; SIDE] {
    let mut all = [bf16::ZERO; SIDE];
    let rest = values.chunks(SIDE).nth(index).unwrap_or_default();
    all[..rest.len()].copy_from_slice(rest);
    all
}

/// Up to [`SIDE`] of so many runs, from `first` on. The others are empty.
#[inline(always)]
fn runs<'a>(first: usize, count: usize, run: &impl Fn(usize) -> &'a [bf16]) -> [&'a [bf16]; SIDE] {
    let mut runs = [&[][..]; SIDE];
    for (place, index) in runs.iter_mut().zip(first..count) {
        *place = run(index);
    }
    runs
}

/// Fills blocks by rows, from the terms of each row, with a step of `upcoming` for each block.
///
/// It finishes one block before the next, since equal lines of different blocks compete for a place in the cache.
#[inline(always)]
pub fn by_rows<'a>(blocks: &mut [Block], rows: usize, upcoming: &mut Upcoming, row: impl Fn(usize) -> &'a [bf16]) {
    let depth = row(0).len().div_ceil(SIDE);
    for (strip, first) in blocks.chunks_exact_mut(depth).zip((0..rows).step_by(SIDE)) {
        let runs = runs(first, rows, &row);
        for (index, block) in strip.iter_mut().enumerate() {
            for (line, terms) in block.iter_mut().zip(&runs[..SIDE.min(rows - first)]) {
                match terms.as_chunks::<SIDE>().0.get(index) {
                    Some(whole) => *line = bytemuck::cast(*whole),
                    None => *line = bytemuck::cast(padded(terms, index)),
                }
            }
            upcoming.step();
        }
    }
}

/// The same by terms, from each term's values in all the rows.
#[inline(always)]
pub fn by_terms<'a>(blocks: &mut [Block], terms: usize, upcoming: &mut Upcoming, term: impl Fn(usize) -> &'a [bf16]) {
    let depth = terms.div_ceil(SIDE);
    let strips = term(0).len().div_ceil(SIDE);
    for index in 0..depth {
        let runs = runs(index * SIDE, terms, &term);
        for strip in 0..strips {
            let block = &mut blocks[strip * depth + index];
            for (line, [even, odd]) in runs.as_chunks().0.iter().enumerate() {
                match (even.as_chunks().0.get(strip), odd.as_chunks().0.get(strip)) {
                    (Some(even), Some(odd)) => interleave(block, line, even, odd),
                    _ if even.is_empty() => (block[line], block[HALF + line]) = ([0; HALF], [0; HALF]),
                    _ => interleave(block, line, &padded(even, strip), &padded(odd, strip)),
                }
            }
            upcoming.step();
        }
    }
}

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

/// Out of line, so that a whole row's values can stay in registers.
///
/// # Safety
/// `count` elements from `place` may be written.
#[cold]
#[inline(never)]
pub unsafe fn write_part<T>(place: *mut T, values: [T; SIDE], count: usize) {
    // SAFETY: the caller's promise.
    unsafe { place.copy_from_nonoverlapping(values[..count].as_ptr(), count) };
}
