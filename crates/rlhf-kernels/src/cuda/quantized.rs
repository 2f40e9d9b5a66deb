//! GEMMs with int8 and int4 weights.

use candle_core::{DType, Result, Tensor};

use super::grouped::{Grouping, matmul_streaming};
use super::launch::{Grid, address, launch, pointer};
use super::{Cuda, blas};
use crate::{Kernels, Quantization, QuantizedMatrix, Stack, Weight, require};

/// The rows that a warp of the streaming GEMM multiplies at a time. It must match `GROUP_TILES` in `grouped.cuh`.
const STREAMED_ROWS: usize = 32;

/// Encodes a stack as the struct `Quantized` of `quantized.cuh`.
pub fn stack_argument(stack: &Stack, matrix: &QuantizedMatrix) -> Result<[u64; 8]> {
    require!(!matrix.is_transposed && stack.rows.end <= stack.rows_per_group());
    let first_row = |x: &Tensor| x.narrow(0, stack.rows.start, 1);
    let [terms, columns] = stack.dims();
    Ok([
        pointer(&first_row(&matrix.values)?, DType::U8)?.0,
        address(&first_row(&matrix.scales)?)?,
        u64::from(matrix.format == Quantization::Int4),
        matrix.row_length as u64,
        // A single matrix serves every group of rows.
        if stack.groups > 1 { stack.rows_per_group() as u64 } else { 0 },
        terms as u64,
        columns as u64,
        stack.is_transposed.into(),
    ])
}

/// Returns a matrix as a stack of one.
fn as_stack(matrix: &QuantizedMatrix) -> (Stack, QuantizedMatrix) {
    let stored = QuantizedMatrix { is_transposed: false, ..matrix.clone() };
    let stack = Stack { is_transposed: matrix.is_transposed, ..Stack::new(Weight::Quantized(stored.clone()), 1) };
    (stack, stored)
}

/// Returns a dense weight as it is, and a quantized one as a new tensor in the kernels' precision.
pub fn to_dense(cuda: &Cuda, weight: &Weight) -> Result<Tensor> {
    let Weight::Quantized(matrix) = weight else { return weight.dense().cloned() };
    let [rows, row_length] = weight.stored_dims();
    let out = cuda.empty((rows, row_length), cuda.precision())?;
    let (stack, stored) = as_stack(matrix);
    // SAFETY: `out` has the shape of the stored matrix.
    unsafe {
        launch!(cuda, "dequantize", Grid::chunks(rows, row_length), &out, stack_argument(&stack, &stored)?, rows)
    }?;
    if matrix.is_transposed { out.t() } else { Ok(out) }
}

/// Computes `c = a × b` in a decode step. It allocates nothing, so a CUDA graph can capture it.
pub fn matmul_in_decode(cuda: &Cuda, c: &Tensor, a: &Tensor, b: &Weight) -> Result<()> {
    let Weight::Quantized(matrix) = b else { return blas::gemm(cuda, 1.0, a, b.dense()?, 0.0, c) };
    let rows = a.dim(0)?;
    let groups = if rows.is_multiple_of(STREAMED_ROWS) { rows / STREAMED_ROWS } else { 1 };
    let grouping = Grouping { groups, starts: None, bias: None, accumulates: false };
    // SAFETY: there are no starts.
    unsafe { matmul_streaming(cuda, c, a, &as_stack(matrix).0, grouping) }
}
