//! Operations that make one pass over their data.

use candle_core::{DType, Result, Shape, Tensor};

use super::dispatch::{here, vectorized};
use super::element::{self, Element, Precision, with_elements, with_precision};
use super::memory::{GRAIN, Scratch, for_rows, from_rows, read, write};
use crate::{Rope, Rotation, require};

#[inline(always)]
pub fn add_to<T: Precision>(sums: &mut [T], terms: &[impl Element]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum = T::round(sum.widen() + term.widen());
    }
}

pub fn zeros(shape: &Shape, dtype: DType) -> Result<Tensor> {
    with_precision!(dtype, |T| from_rows::<T>(here!(), shape, GRAIN, |_, _| ()))
}

pub fn copy(to: &Tensor, from: &Tensor) -> Result<()> {
    with_precision!(to.dtype(), |T| copy_in::<T>(to, from))
}

fn copy_in<T: Precision>(to: &Tensor, from: &Tensor) -> Result<()> {
    require!(to.elem_count() == from.elem_count() && from.is_contiguous());
    with_elements!(from, |from| write::<T>(to, |to| {
        for_rows(
            here!(),
            to,
            GRAIN,
            #[inline(always)]
            |chunk, to| element::convert(&from[chunk * GRAIN..], to),
        );
        Ok(())
    }))
}

/// A new tensor. The transpose of a contiguous matrix stays one.
pub fn convert(x: &Tensor, dtype: DType) -> Result<Tensor> {
    if !x.is_contiguous() {
        return if x.t().is_ok_and(|x| x.is_contiguous()) {
            convert(&x.t()?, dtype)?.t()
        } else {
            convert(&x.contiguous()?, dtype)
        };
    }
    with_elements!(x, |from| with_precision!(dtype, |T| from_rows::<T>(
        here!(),
        x.shape(),
        GRAIN,
        #[inline(always)]
        |chunk, to| element::convert(&from[chunk * GRAIN..], to)
    )))
}

/// `x` itself if it has that type.
pub fn in_type(x: &Tensor, dtype: DType) -> Result<Tensor> {
    if x.dtype() == dtype { Ok(x.clone()) } else { convert(x, dtype) }
}

pub fn add(x: &Tensor, y: &Tensor) -> Result<()> {
    with_precision!(x.dtype(), |T| add_in::<T>(x, y))
}

fn add_in<T: Precision>(x: &Tensor, y: &Tensor) -> Result<()> {
    let width = x.dim(1)?;
    require!(y.is_contiguous() && (y.dims() == x.dims() || y.dims() == [width]));
    let stride = if y.rank() == 1 { 0 } else { width };
    with_elements!(y, |y| write::<T>(x, |x| {
        for_rows(
            here!(),
            x,
            width,
            #[inline(always)]
            |row, x| add_to(x, &y[row * stride..]),
        );
        Ok(())
    }))
}

pub fn gather(table: &Tensor, rows: &[u32], dtype: DType) -> Result<Tensor> {
    with_precision!(dtype, |T| gather_in::<T>(table, rows))
}

fn gather_in<T: Precision>(table: &Tensor, rows: &[u32]) -> Result<Tensor> {
    let (height, width) = table.dims2()?;
    require!(table.is_contiguous() && rows.iter().all(|&row| (row as usize) < height));
    with_elements!(table, |table| from_rows::<T>(
        here!(),
        (rows.len(), width),
        width,
        #[inline(always)]
        |index, out| element::convert(&table[rows[index] as usize * width..], out)
    ))
}

/// Checks that row `i` of `x` can go to row `rows[i]` of `table`, and gives their width.
fn scattered_width(table: &Tensor, rows: &[u32], x: &Tensor) -> Result<usize> {
    let (height, width) = table.dims2()?;
    require!(x.is_contiguous() && x.dims() == [rows.len(), width] && rows.iter().all(|&row| (row as usize) < height));
    Ok(width)
}

pub fn scatter(table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()> {
    with_precision!(table.dtype(), |T| scatter_in::<T>(table, rows, x))
}

fn scatter_in<T: Precision>(table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()> {
    let width = scattered_width(table, rows, x)?;
    let x = read::<T>(x)?;
    write::<T>(table, |table| {
        for (&row, x) in rows.iter().zip(x.chunks_exact(width)) {
            table[row as usize * width..][..width].copy_from_slice(x);
        }
        Ok(())
    })
}

/// All that goes to one row is added in order, and rounded once.
pub fn scatter_add(table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()> {
    with_precision!(table.dtype(), |T| scatter_add_in::<T>(table, rows, x))
}

fn scatter_add_in<T: Precision>(table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()> {
    let width = scattered_width(table, rows, x)?;
    let mut scratch = Scratch::take();
    let sums = scratch.floats(width);
    let mut order = Vec::from_iter(0..rows.len());
    order.sort_by_key(|&index| rows[index]);
    with_elements!(x, |x| write::<T>(table, |table| {
        vectorized(
            here!(),
            #[inline(always)]
            || {
                for members in order.chunk_by(|&a, &b| rows[a] == rows[b]) {
                    let row = &mut table[rows[members[0]] as usize * width..][..width];
                    element::convert(row, sums);
                    for &member in members {
                        add_to(sums, &x[member * width..]);
                    }
                    element::convert(sums, row);
                }
            },
        );
        Ok(())
    }))
}

pub fn rotation(&Rope { ref frequencies, factor, head_size }: &Rope, positions: &[u32]) -> Result<Rotation> {
    let half = read::<f32>(frequencies)?;
    let device = frequencies.device();
    let angles = positions.iter().flat_map(|&position| half.iter().map(move |frequency| position as f32 * frequency));
    let (sin, cos): (Vec<f32>, Vec<f32>) =
        angles.map(f32::sin_cos).map(|(sin, cos)| (sin * factor, cos * factor)).unzip();
    let shape = (positions.len(), half.len());
    Ok(Rotation { cos: Tensor::from_vec(cos, shape, device)?, sin: Tensor::from_vec(sin, shape, device)?, head_size })
}

pub fn rotate(x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
    with_precision!(x.dtype(), |T| rotate_in::<T>(x, rotation, inverse))
}

fn rotate_in<T: Precision>(x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
    let (tokens, width) = x.dims2()?;
    let half = rotation.cos.dim(1)?;
    require!(
        rotation.cos.dim(0)? == tokens && width.is_multiple_of(rotation.head_size) && 2 * half <= rotation.head_size
    );
    let cos = read::<f32>(&rotation.cos)?;
    let sin = read::<f32>(&rotation.sin)?;
    let direction = if inverse { -1.0 } else { 1.0 };
    let cos = &cos[..];
    let sin = &sin[..];
    write::<T>(x, |x| {
        for_rows(
            here!(),
            x,
            width,
            #[inline(always)]
            |token, row| {
                for head in row.chunks_exact_mut(rotation.head_size) {
                    let (first, second) = head.split_at_mut(half);
                    let angles = cos[token * half..].iter().zip(&sin[token * half..]);
                    for ((first, second), (cos, sin)) in first.iter_mut().zip(second).zip(angles) {
                        let a = first.widen();
                        let b = second.widen();
                        let sin = sin * direction;
                        (*first, *second) = (T::round(a * cos - b * sin), T::round(b * cos + a * sin));
                    }
                }
            },
        );
        Ok(())
    })
}
