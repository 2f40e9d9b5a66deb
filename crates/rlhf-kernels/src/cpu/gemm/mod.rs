//! The float32 GEMM: `c = a × b` or `c += scale × a × b`, where `a` is `[rows, terms]` and `b` is `[terms, columns]`.
//!
//! It has three strategies: [`gemv`] for very few rows, [`streaming`] for a decode step of many sequences, and
//! [`blocked`] for the rest. All add the same terms in the same order, so a row's result does not depend on the other
//! rows. The quantized formats use the same strategies, through [`Weights`].

mod blocked;
pub mod gemv;
pub mod output;
mod streaming;
pub mod weights;

use candle_core::{DType, Result, Tensor};
use half::bf16;

use blocked::LeftOperand;
use output::Destination;
use weights::Weights;

use super::element::{Element, with_elements};
use super::memory::{Scratch, read_strided};
use super::tile::Matrix;
use crate::require;

/// Describes `data`, the storage of a two-dimensional tensor, as a matrix. One of its strides must be 1.
pub fn view<'a, T>(tensor: &Tensor, data: &'a [T]) -> Result<Matrix<'a, T>> {
    let (rows, columns) = tensor.dims2()?;
    let strides = tensor.stride();
    require!(rows > 0 && columns > 0 && strides.contains(&1));
    Ok(Matrix { data, rows, columns, row_stride: strides[0], column_stride: strides[1] })
}

/// Multiplies `a` by `b` into `c`. `a` is float32 or bfloat16, and if it is bfloat16 then `b` must be too.
pub fn multiply(c: Destination, a: &Tensor, b: &Tensor) -> Result<()> {
    require!(a.dim(1)? == b.dim(0)?);
    if a.dtype() == DType::BF16 {
        let a_data = read_strided(a)?;
        let b_data = read_strided::<bf16>(b)?;
        multiply_dense(c, view(a, &a_data)?, view(b, &b_data)?, LeftOperand::Bf16);
    } else {
        let a_data = read_strided(a)?;
        with_elements!(b, |b_data| multiply_dense(c, view(a, &a_data)?, view(b, b_data)?, LeftOperand::F32));
    }
    Ok(())
}

fn multiply_dense<'a, A: Element, T: Element>(
    c: Destination,
    a: Matrix<'a, A>,
    b: Matrix<T>,
    left_operand: fn(Matrix<'a, A>) -> LeftOperand<'a>,
) {
    match (a.column_stride, b.row_stride) {
        (1, 1) if a.rows <= gemv::MAX_ROWS => gemv::multiply(c, a.widened(&mut Scratch::take()), b),
        (1, 1) if a.rows <= streaming::MAX_ROWS => streaming::multiply(c, a, b),
        (1, _) => blocked::multiply(c, left_operand(a), b),
        _ => blocked::multiply_transposed(c, a, b),
    }
}

/// Multiplies a row-major `a` by a matrix in a quantized format.
pub fn multiply_quantized<W: Weights>(c: Destination, a: Matrix, b: W) {
    if a.rows <= gemv::MAX_ROWS && b.column_stride().is_some() {
        gemv::multiply(c, a, b);
    } else {
        blocked::multiply(c, LeftOperand::F32(a), b);
    }
}
