//! The GEMM's epilogue: stores a tile of float32 accumulators in the output matrix.

use candle_core::DType;

use super::backend::Bf16Backend;
use super::block::{HALF, Line, SIDE, write_part};
use crate::cpu::dispatch::{here, vectorized};
use crate::cpu::element::Precision;
use crate::cpu::gemm::output::GemmOutput;

/// Transposes a tile in place. Only the first `columns` rows of the result are valid.
pub fn transpose(backend: Bf16Backend, sums: &mut [f32; SIDE * SIDE], columns: usize) {
    let lines: &mut [Line] = bytemuck::cast_slice_mut(sums);
    for half in 0..columns.div_ceil(HALF) {
        backend.transpose(&mut lines[half..], 2);
        backend.transpose(&mut lines[SIDE + half..], 2);
    }
    for row in 0..HALF {
        lines.swap(2 * row + 1, SIDE + 2 * row);
    }
}

/// Stores the first `height` rows and `width` columns of a tile, starting at element `corner` of `c`.
///
/// # Safety
/// Those elements must be writable, and also initialised if `c.add` is set.
pub unsafe fn store<T: Precision>(
    backend: Bf16Backend,
    c: GemmOutput<T>,
    corner: usize,
    sums: &[f32; SIDE * SIDE],
    height: usize,
    width: usize,
) {
    vectorized(
        here!(),
        #[inline(always)]
        move || {
            for (row, sums) in sums.as_chunks().0[..height].iter().enumerate() {
                let address = c.start.at(corner + row * c.width);
                let whole = address.cast::<[T; SIDE]>();
                // SAFETY: the caller guarantees the elements.
                unsafe {
                    match (width, c.add) {
                        (SIDE, false) => write(backend, whole, sums),
                        (SIDE, true) => write(backend, whole, &add_scaled(&whole.read(), c.scale, sums)),
                        _ => store_part(backend, c, address, sums, width),
                    }
                }
            }
        },
    );
}

/// Stores a row that is shorter than a tile.
///
/// # Safety
/// `count` elements at `address` must be writable, and also initialised if `c.add` is set.
#[cold]
#[inline(never)]
unsafe fn store_part<T: Precision>(
    backend: Bf16Backend,
    c: GemmOutput<T>,
    address: *mut T,
    sums: &[f32; SIDE],
    count: usize,
) {
    let mut values = [T::round(0.0); SIDE];
    // SAFETY: the caller guarantees the elements.
    unsafe {
        address.copy_to_nonoverlapping(values.as_mut_ptr(), if c.add { count } else { 0 });
        let sums = if c.add { add_scaled(&values, c.scale, sums) } else { *sums };
        write(backend, &raw mut values, &sums);
        write_part(address, values, count);
    }
}

#[inline(always)]
fn add_scaled<T: Precision>(old: &[T; SIDE], scale: f32, sums: &[f32; SIDE]) -> [f32; SIDE] {
    let mut values = [0.0; SIDE];
    for ((value, old), sum) in values.iter_mut().zip(old).zip(sums) {
        *value = old.widen() + sum * scale;
    }
    values
}

/// # Safety
/// `address` must be writable.
#[inline(always)]
unsafe fn write<T: Precision>(backend: Bf16Backend, address: *mut [T; SIDE], values: &[f32; SIDE]) {
    // SAFETY: the caller guarantees the elements, and each arm writes exactly the bytes of `[T; SIDE]`.
    unsafe {
        match T::DTYPE {
            DType::F32 => address.cast::<[f32; SIDE]>().write(*values),
            _ => address.cast::<Line>().write_unaligned(backend.round(values)),
        }
    }
}
