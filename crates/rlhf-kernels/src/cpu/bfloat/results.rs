//! From a square of sums to its place in a product's result.

use candle_core::DType;

use super::block::{HALF, Line, SIDE, write_part};
use super::unit::Unit;
use crate::cpu::dispatch::{here, vectorized};
use crate::cpu::element::Precision;
use crate::cpu::target::Target;

/// Only the first `columns` become rows.
pub fn transpose(unit: Unit, sums: &mut [f32; SIDE * SIDE], columns: usize) {
    let lines: &mut [Line] = bytemuck::cast_slice_mut(sums);
    for half in 0..columns.div_ceil(HALF) {
        unit.transpose(&mut lines[half..], 2);
        unit.transpose(&mut lines[SIDE + half..], 2);
    }
    for row in 0..HALF {
        lines.swap(2 * row + 1, SIDE + 2 * row);
    }
}

/// # Safety
/// `height` rows of `width` elements from the index `corner` of `c` may be written, and read too if `c.add`.
pub unsafe fn store<T: Precision>(
    unit: Unit,
    c: Target<T>,
    corner: usize,
    sums: &[f32; SIDE * SIDE],
    [height, width]: [usize; 2],
) {
    vectorized(
        here!(),
        #[inline(always)]
        move || {
            for (row, sums) in sums.as_chunks().0[..height].iter().enumerate() {
                let place = c.start.at(corner + row * c.width);
                let whole = place.cast::<[T; SIDE]>();
                // SAFETY: the caller's promise.
                unsafe {
                    match (width, c.add) {
                        (SIDE, false) => write(unit, whole, sums),
                        (SIDE, true) => write(unit, whole, &added(&whole.read(), c.scale, sums)),
                        _ => store_part(unit, c, place, sums, width),
                    }
                }
            }
        },
    );
}

/// # Safety
/// `count` elements from `place` may be written, and read too if `c.add`.
#[cold]
#[inline(never)]
unsafe fn store_part<T: Precision>(unit: Unit, c: Target<T>, place: *mut T, sums: &[f32; SIDE], count: usize) {
    let mut values = [T::round(0.0); SIDE];
    // SAFETY: the caller's promise.
    unsafe {
        place.copy_to_nonoverlapping(values.as_mut_ptr(), if c.add { count } else { 0 });
        let sums = if c.add { added(&values, c.scale, sums) } else { *sums };
        write(unit, &raw mut values, &sums);
        write_part(place, values, count);
    }
}

#[inline(always)]
fn added<T: Precision>(old: &[T; SIDE], scale: f32, sums: &[f32; SIDE]) -> [f32; SIDE] {
    let mut values = [0.0; SIDE];
    for ((value, old), sum) in values.iter_mut().zip(old).zip(sums) {
        *value = old.widen() + sum * scale;
    }
    values
}

/// # Safety
/// `place` may be written.
#[inline(always)]
unsafe fn write<T: Precision>(unit: Unit, place: *mut [T; SIDE], values: &[f32; SIDE]) {
    // SAFETY: the caller's promise; each arm writes its own type's bytes.
    unsafe {
        match T::DTYPE {
            DType::F32 => place.cast::<[f32; SIDE]>().write(*values),
            _ => place.cast::<Line>().write_unaligned(unit.round(values)),
        }
    }
}
