//! The blocks' arithmetic in plain Rust. It is slow, and lets any machine test all that is built on it.

use half::bf16;

use super::block::{Block, HALF, Line, SIDE, Sums};
use super::upcoming::Upcoming;
use crate::cpu::element::{Element, convert};

pub fn multiply(left: &[Block], right: &[Block], sums: Sums, upcoming: &mut Upcoming) {
    let terms = |word: u32| bytemuck::cast::<u32, [bf16; 2]>(word).map(Element::widen);
    left.iter().for_each(|_| upcoming.step());
    for row in 0..sums.wanted[0] {
        for (column, sum) in sums.data[row * sums.stride..][..sums.wanted[1]].iter_mut().enumerate() {
            if !sums.resume {
                *sum = 0.0;
            }
            for (left, right) in left.iter().zip(right) {
                for (&pair, line) in left[row].iter().zip(&right[column / HALF * HALF..]) {
                    let a = terms(pair);
                    let b = terms(line[column % HALF]);
                    // The order of `vdpbf16ps`. Each product is exact.
                    *sum = *sum + a[1] * b[1] + a[0] * b[0];
                }
            }
        }
    }
}

/// Inline, or the values would be kept in memory for its sake where another unit rounds them.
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
