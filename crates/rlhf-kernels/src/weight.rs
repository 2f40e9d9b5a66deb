//! The right-hand operand of a GEMM, which is either a dense tensor or a quantized matrix.

use candle_core::{DType, Result, Tensor, bail};

use crate::require;

/// A matrix in one of the formats that [`Kernels::matmul`](crate::Kernels::matmul) reads. Clones and views share their
/// storage.
#[derive(Clone, Debug)]
pub enum Weight {
    /// A floating-point matrix, which may be a transposed view.
    Dense(Tensor),
    /// A frozen matrix from [`quantize`](crate::quantize). Only the CPU kernels multiply by it.
    Int8(Int8Matrix),
}

/// A matrix with symmetric int8 quantization per row: element `[i, j]` is `values[i, j] × scales[i]`.
#[derive(Clone, Debug)]
pub struct Int8Matrix {
    /// The signed bytes, `[rows, columns]`, stored as `U8` because candle has no `I8`. Each row is padded with zeros
    /// for the GEMM, so the tensor is not contiguous.
    pub(crate) values: Tensor,
    /// The float32 scales, `[rows]`.
    pub(crate) scales: Tensor,
    /// Whether this is a view of the transpose. The two tensors keep their stored orientation.
    pub(crate) is_transposed: bool,
}

/// How a [`Weight`] is stored. The memory estimate uses it without loading any weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WeightFormat {
    Dense(DType),
    Int8,
}

impl WeightFormat {
    /// Returns the size of a weight with this many elements. int8's scales and padding are small, and are not counted.
    pub fn bytes(self, elements: usize) -> u64 {
        match self {
            Self::Dense(dtype) => (elements * dtype.size_in_bytes()) as u64,
            Self::Int8 => elements as u64,
        }
    }
}

impl From<Tensor> for Weight {
    fn from(tensor: Tensor) -> Self {
        Self::Dense(tensor)
    }
}

impl Weight {
    /// Returns the counts of rows and columns.
    pub fn dims2(&self) -> Result<(usize, usize)> {
        match self {
            Self::Dense(tensor) => tensor.dims2(),
            Self::Int8(matrix) => matrix.dims2(),
        }
    }

    pub fn columns(&self) -> Result<usize> {
        Ok(self.dims2()?.1)
    }

    /// Returns a view of the transpose.
    pub fn t(&self) -> Result<Self> {
        Ok(match self {
            Self::Dense(tensor) => Self::Dense(tensor.t()?),
            Self::Int8(matrix) => Self::Int8(Int8Matrix { is_transposed: !matrix.is_transposed, ..matrix.clone() }),
        })
    }

    /// Returns a view of `count` rows, starting at `first`. A quantized matrix must not be transposed.
    pub fn narrow_rows(&self, first: usize, count: usize) -> Result<Self> {
        match self {
            Self::Dense(tensor) => Ok(Self::Dense(tensor.narrow(0, first, count)?)),
            Self::Int8(matrix) => {
                require!(!matrix.is_transposed);
                let values = matrix.values.narrow(0, first, count)?;
                let scales = matrix.scales.narrow(0, first, count)?;
                Ok(Self::Int8(Int8Matrix { values, scales, is_transposed: false }))
            }
        }
    }

    /// Returns the tensor of a dense weight, for a kernel that reads no other format.
    pub fn dense(&self) -> Result<&Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor),
            Self::Int8(_) => bail!("this operation needs a dense matrix, but was given an int8 one"),
        }
    }

    /// Returns the weight as a floating-point tensor. A quantized one is dequantized to float32.
    pub fn to_dense(&self) -> Result<Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor.clone()),
            Self::Int8(matrix) => matrix.dequantize(),
        }
    }

    /// Returns the tensor that stores the elements. For a quantized weight these are the raw values, without the
    /// scales.
    pub fn storage(&self) -> &Tensor {
        match self {
            Self::Dense(tensor) => tensor,
            Self::Int8(matrix) => &matrix.values,
        }
    }
}

impl Int8Matrix {
    pub(crate) fn dims2(&self) -> Result<(usize, usize)> {
        let (rows, columns) = self.values.dims2()?;
        Ok(if self.is_transposed { (columns, rows) } else { (rows, columns) })
    }
}
