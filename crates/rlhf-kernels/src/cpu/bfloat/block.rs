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

use super::unit::Unit;
use crate::cpu::memory::Scratch;
use crate::cpu::simd::prefetch;

pub const SIDE: usize = 32;
pub const HALF: usize = SIDE / 2;

/// A cache line, and a vector.
pub type Line = [u32; HALF];
pub type Block = [Line; SIDE];

impl Scratch {
    /// For an operand of so many rows and terms.
    pub(super) fn blocks(&mut self, rows: usize, terms: usize) -> &mut [Block] {
        bytemuck::cast_slice_mut(self.floats(rows.div_ceil(SIDE) * terms.div_ceil(SIDE) * SIDE * HALF))
    }
}

#[inline(always)]
fn padded(values: &[bf16]) -> [bf16; SIDE] {
    let mut all = [bf16::ZERO; SIDE];
    all[..values.len()].copy_from_slice(values);
    all
}

/// Fills blocks by rows, from the terms of each row.
#[inline(always)]
pub fn by_rows<'a>(blocks: &mut [Block], rows: usize, mut row: impl FnMut(usize) -> &'a [bf16]) {
    for index in 0..rows {
        let terms = row(index);
        let (depth, (whole, rest)) = (terms.len().div_ceil(SIDE), terms.as_chunks::<SIDE>());
        let strip = &mut blocks[index / SIDE * depth..][..depth];
        for (block, terms) in strip.iter_mut().zip(whole) {
            block[index % SIDE] = bytemuck::cast(*terms);
        }
        if !rest.is_empty() {
            strip[whole.len()][index % SIDE] = bytemuck::cast(padded(rest));
        }
    }
}

/// Fills blocks by terms, from each term's values in all the rows.
#[inline(always)]
pub fn by_terms<'a>(blocks: &mut [Block], terms: usize, mut term: impl FnMut(usize) -> &'a [bf16]) {
    let (depth, mut strips) = (terms.div_ceil(SIDE), 0);
    for pair in 0..terms.div_ceil(2) {
        let (even, odd) = (term(2 * pair), if 2 * pair + 1 < terms { Some(term(2 * pair + 1)) } else { None });
        let (at, line) = (pair / HALF, pair % HALF);
        strips = even.len().div_ceil(SIDE);
        let mut done = 0;
        if let Some(odd) = odd {
            for (even, odd) in even.as_chunks().0.iter().zip(odd.as_chunks().0) {
                interleave(&mut blocks[done * depth + at], line, even, odd);
                done += 1;
            }
        }
        for strip in done..strips {
            let rows = strip * SIDE..even.len().min((strip + 1) * SIDE);
            let odd = padded(odd.map_or(&[], |odd| &odd[rows.clone()]));
            interleave(&mut blocks[strip * depth + at], line, &padded(&even[rows]), &odd);
        }
    }
    for pair in terms.div_ceil(2)..depth * HALF {
        for strip in 0..strips {
            let block = &mut blocks[strip * depth + depth - 1];
            (block[pair % HALF], block[HALF + pair % HALF]) = ([0; HALF], [0; HALF]);
        }
    }
}

#[inline(always)]
fn interleave(block: &mut Block, line: usize, even: &[bf16; SIDE], odd: &[bf16; SIDE]) {
    let (even, odd, mut words) = (*even, *odd, [0; SIDE]);
    for row in 0..SIDE {
        words[row] = u32::from(even[row].to_bits()) | u32::from(odd[row].to_bits()) << 16;
    }
    [block[line], block[HALF + line]] = bytemuck::cast::<[u32; SIDE], [Line; 2]>(words);
}

/// Turns the blocks of an operand of so many `rows` from by rows to by terms, or back.
#[inline(always)]
pub fn flip(unit: Unit, blocks: &mut [Block], rows: usize) {
    for block in blocks {
        unit.transpose(block, 1);
        if rows > HALF {
            unit.transpose(&mut block[HALF..], 1);
        }
    }
}

/// Memory that is needed next. A little is fetched at each step of a product, since a burst would stall it.
#[derive(Default)]
pub struct Upcoming(pub [Region; 2]);

impl Upcoming {
    #[inline(always)]
    pub fn fetch(&mut self, steps: usize) {
        for region in &mut self.0 {
            region.fetch(steps);
        }
    }
}

/// Equally spaced runs of bytes, by address, since they need not exist.
#[derive(Default)]
pub struct Region {
    next: usize,
    run_end: usize,
    run_bytes: usize,
    stride: usize,
    lines_left: usize,
    lines_a_step: usize,
}

impl Region {
    /// So many runs of so many elements, to be fetched over so many steps.
    pub fn new<T>(start: *const T, [runs, length, stride]: [usize; 3], steps: usize) -> Self {
        let (line, next) = (size_of::<Line>(), start.addr());
        let run_bytes = (next % line + length * size_of::<T>()).next_multiple_of(line);
        let (lines_left, stride) = (runs * run_bytes / line, stride * size_of::<T>());
        Self {
            next,
            run_end: next + run_bytes,
            run_bytes,
            stride,
            lines_left,
            lines_a_step: lines_left.div_ceil(steps),
        }
    }

    #[inline(always)]
    fn fetch(&mut self, steps: usize) {
        let lines = self.lines_left.min(steps * self.lines_a_step);
        let (mut next, mut run_end) = (self.next, self.run_end);
        for _ in 0..lines {
            prefetch(std::ptr::without_provenance::<u8>(next));
            next += size_of::<Line>();
            if next == run_end {
                run_end += self.stride;
                next = run_end - self.run_bytes;
            }
        }
        (self.next, self.run_end, self.lines_left) = (next, run_end, self.lines_left - lines);
    }
}
