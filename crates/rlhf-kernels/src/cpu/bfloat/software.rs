//! Multiplies blocks in plain Rust. This backend is slow, and exists so that any CPU can test the code that is built on
//! the blocks.

use half::bf16;

use super::block::{Accumulators, Block, HALF, Line, SIDE};
use super::prefetch::Prefetcher;
use crate::cpu::element::{Element, convert};

pub fn multiply(left: &[Block], right: &[Block], sums: Accumulators, prefetcher: &mut Prefetcher) {
    let terms = |word: u32| bytemuck::cast::<u32, [bf16; 2]>(word).map(Element::widen);
    for _ in left {
        prefetcher.step();
    }
    for row in 0..sums.rows {
        for (column, sum) in sums.data[row * sums.stride..][..sums.columns].iter_mut().enumerate() {
            if !sums.resume {
                *sum = 0.0;
            }
            for (left, right) in left.iter().zip(right) {
                for (&pair, line) in left[row].iter().zip(&right[column / HALF * HALF..]) {
                    let a = terms(pair);
                    let b = terms(line[column % HALF]);
                    // This is the order in which `vdpbf16ps` adds. Each product is exact in float32.
                    *sum = *sum + a[1] * b[1] + a[0] * b[0];
                }
            }
        }
    }
}

/// This must be inlined. Otherwise callers would keep the values in memory for its sake, even when another backend
/// rounds them.
#[inline(always)]
pub fn round(values: &[f32; SIDE]) -> Line {
    let mut rounded = [bf16::ZERO; SIDE];
    convert(values, &mut rounded);
    bytemuck::cast(rounded)
}

#[inline(never)]
pub fn transpose(lines: &mut [Line], step: usize) {
    let square: [Line; HALF] = std::array::from_fn(|row| lines[row * step]);
    for row in 0..HALF {
        lines[row * step] = square.map(|line| line[row]);
    }
}
