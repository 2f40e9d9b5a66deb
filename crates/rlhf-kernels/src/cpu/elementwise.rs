//! Memory-bound kernels: copies, casts, additions, row gathers and scatters, and rotary embeddings.

use candle_core::{DType, Result, Shape, Tensor};

use super::dispatch::{here, vectorized};
use super::element::{self, Element, Precision, with_elements, with_precision};
use super::memory::{GRAIN, Scratch, for_rows, from_rows, read, write};
use crate::{Rope, Rotation, require};

/// Adds `terms` to `sums` elementwise, and stops at the end of the shorter slice.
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
    with_precision!(to.dtype(), |T| copy_typed::<T>(to, from))
}

fn copy_typed<T: Precision>(to: &Tensor, from: &Tensor) -> Result<()> {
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

/// Copies `x` into a new tensor of type `dtype`. If `x` is the transpose of a contiguous matrix, so is the result.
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

/// Returns `x` itself if it already has the type `dtype`, and a converted copy otherwise.
pub fn cast(x: &Tensor, dtype: DType) -> Result<Tensor> {
    if x.dtype() == dtype { Ok(x.clone()) } else { convert(x, dtype) }
}

/// Adds `y` to `x` (`[rows, width]`) in place. `y` has the same shape, or is one row that is added to every row.
pub fn add(x: &Tensor, y: &Tensor) -> Result<()> {
    with_precision!(x.dtype(), |T| add_typed::<T>(x, y))
}

fn add_typed<T: Precision>(x: &Tensor, y: &Tensor) -> Result<()> {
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

/// Returns the given rows of `table`, converted to `dtype`.
pub fn gather(table: &Tensor, rows: &[u32], dtype: DType) -> Result<Tensor> {
    with_precision!(dtype, |T| gather_typed::<T>(table, rows))
}

fn gather_typed<T: Precision>(table: &Tensor, rows: &[u32]) -> Result<Tensor> {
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

/// Checks that row `i` of `x` can be written to row `rows[i]` of `table`, and returns the width of a row.
fn scattered_width(table: &Tensor, rows: &[u32], x: &Tensor) -> Result<usize> {
    let (height, width) = table.dims2()?;
    require!(x.is_contiguous() && x.dims() == [rows.len(), width] && rows.iter().all(|&row| (row as usize) < height));
    Ok(width)
}

/// Copies row `i` of `x` to row `rows[i]` of `table`.
pub fn scatter(table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()> {
    with_precision!(table.dtype(), |T| scatter_typed::<T>(table, rows, x))
}

fn scatter_typed<T: Precision>(table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()> {
    let width = scattered_width(table, rows, x)?;
    let x = read::<T>(x)?;
    write::<T>(table, |table| {
        for (&row, x) in rows.iter().zip(x.chunks_exact(width)) {
            table[row as usize * width..][..width].copy_from_slice(x);
        }
        Ok(())
    })
}

/// Adds row `i` of `x` to row `rows[i]` of `table`. Rows with the same destination are added in order, in float32, and
/// the sum is rounded once.
pub fn scatter_add(table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()> {
    with_precision!(table.dtype(), |T| scatter_add_typed::<T>(table, rows, x))
}

fn scatter_add_typed<T: Precision>(table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()> {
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
                for sources in order.chunk_by(|&a, &b| rows[a] == rows[b]) {
                    let row = &mut table[rows[sources[0]] as usize * width..][..width];
                    element::convert(row, sums);
                    for &source in sources {
                        add_to(sums, &x[source * width..]);
                    }
                    element::convert(sums, row);
                }
            },
        );
        Ok(())
    }))
}

/// Computes the cosines and sines of a rotary embedding at these positions.
pub fn rotation(rope: &Rope, positions: &[u32]) -> Result<Rotation> {
    let frequencies = read::<f32>(&rope.frequencies)?;
    let mut cos = Vec::with_capacity(positions.len() * frequencies.len());
    let mut sin = Vec::with_capacity(positions.len() * frequencies.len());
    for position in positions {
        let position = position.saturating_sub(rope.delay as u32);
        let factor = rope.factor * rope.temperature.at(position);
        for frequency in frequencies.iter() {
            let (sine, cosine) = (position as f32 * frequency).sin_cos();
            sin.push(sine * factor);
            cos.push(cosine * factor);
        }
    }
    let shape = (positions.len(), frequencies.len());
    let device = rope.frequencies.device();
    Ok(Rotation {
        cos: Tensor::from_vec(cos, shape, device)?,
        sin: Tensor::from_vec(sin, shape, device)?,
        head_size: rope.head_size,
    })
}

/// Applies a rotary embedding in place to each head of `x` (`[tokens, heads × head size]`). The inverse rotation is the
/// backward pass.
pub fn rotate(x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
    with_precision!(x.dtype(), |T| rotate_typed::<T>(x, rotation, inverse))
}

fn rotate_typed<T: Precision>(x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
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
                        *first = T::round(a * cos - b * sin);
                        *second = T::round(b * cos + a * sin);
                    }
                }
            },
        );
        Ok(())
    })
}
