//! The right-hand operand of a GEMM, which is either a dense tensor or a quantized matrix.

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::cpu::{int4, int8};
use crate::require;

/// The number of consecutive elements of an int4 row that share a scale and a minimum.
pub const INT4_GROUP: usize = 32;

/// A matrix in one of the formats that [`Kernels::matmul`](crate::Kernels::matmul) reads. Clones and views share their
/// storage.
#[derive(Clone, Debug)]
pub enum Weight {
    /// A floating-point matrix, which may be a transposed view.
    Dense(Tensor),
    /// A frozen matrix from [`Quantization::quantize`].
    Quantized(QuantizedMatrix),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quantization {
    /// Symmetric, with a scale for each row. Element `[i, j]` is `values[i, j] × scales[i]`. The values are signed
    /// bytes, `[rows, columns]`, and the scales are float32, `[rows, 1]`.
    Int8,
    /// Asymmetric, in groups of [`INT4_GROUP`]. An element is `level × scale + minimum`, with a level from 0 to 15. A
    /// byte of the values holds two levels, the first in its low bits, and a row is padded to whole groups. The scales
    /// are bfloat16, `[rows, 2 × groups]`, with each group's scale and then its minimum.
    Int4,
}

#[derive(Clone, Debug)]
pub struct QuantizedMatrix {
    pub(crate) format: Quantization,
    /// These are `U8` in either format, because candle has no smaller or signed integer.
    pub(crate) values: Tensor,
    pub(crate) scales: Tensor,
    /// The number of elements in a stored row.
    pub(crate) row_length: usize,
    /// Whether this is a view of the transpose. The two tensors keep their stored orientation.
    pub(crate) is_transposed: bool,
}

impl Quantization {
    pub const ALL: [Self; 2] = [Self::Int8, Self::Int4];

    pub fn name(self) -> &'static str {
        match self {
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        }
    }

    /// Quantizes a matrix that is on the host.
    pub fn quantize(self, matrix: &Tensor) -> Result<Weight> {
        let [values, scales] = match self {
            Self::Int8 => int8::quantize(matrix)?,
            Self::Int4 => int4::quantize(matrix)?,
        };
        let row_length = matrix.dim(1)?;
        Ok(Weight::Quantized(QuantizedMatrix { format: self, values, scales, row_length, is_transposed: false }))
    }
}

/// How a [`Weight`] is stored. The memory estimate uses it without loading any weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WeightFormat {
    Dense(DType),
    Quantized(Quantization),
}

impl WeightFormat {
    /// Returns the size of a weight with this many elements. int8's scales are small, and are not counted.
    pub fn bytes(self, elements: usize) -> u64 {
        let bytes = match self {
            Self::Dense(dtype) => elements * dtype.size_in_bytes(),
            Self::Quantized(Quantization::Int8) => elements,
            Self::Quantized(Quantization::Int4) => {
                elements / 2 + elements / INT4_GROUP * 2 * DType::BF16.size_in_bytes()
            }
        };
        bytes as u64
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
            Self::Quantized(matrix) => matrix.dims2(),
        }
    }

    pub fn quantization(&self) -> Option<Quantization> {
        if let Self::Quantized(matrix) = self { Some(matrix.format) } else { None }
    }

    pub fn columns(&self) -> Result<usize> {
        Ok(self.dims2()?.1)
    }

    /// Returns the count of rows and of columns as they are stored, for a weight that is not transposed.
    pub(crate) fn stored_dims(&self) -> [usize; 2] {
        match self {
            Self::Dense(tensor) => [tensor.dims()[0], tensor.dims()[1]],
            Self::Quantized(matrix) => [matrix.values.dims()[0], matrix.row_length],
        }
    }

    /// Returns a view of the transpose.
    pub fn t(&self) -> Result<Self> {
        Ok(match self {
            Self::Dense(tensor) => Self::Dense(tensor.t()?),
            Self::Quantized(matrix) => {
                Self::Quantized(QuantizedMatrix { is_transposed: !matrix.is_transposed, ..matrix.clone() })
            }
        })
    }

    /// Returns a view of `count` rows, starting at `first`. A quantized matrix must not be transposed.
    pub fn narrow_rows(&self, first: usize, count: usize) -> Result<Self> {
        require!(!matches!(self, Self::Quantized(matrix) if matrix.is_transposed));
        self.map_tensors(|tensor| tensor.narrow(0, first, count))
    }

    /// Returns the weight on `device`.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        self.map_tensors(|tensor| tensor.to_device(device))
    }

    fn map_tensors(&self, map: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(match self {
            Self::Dense(tensor) => Self::Dense(map(tensor)?),
            Self::Quantized(matrix) => Self::Quantized(QuantizedMatrix {
                values: map(&matrix.values)?,
                scales: map(&matrix.scales)?,
                ..*matrix
            }),
        })
    }

    /// Returns the tensor of a dense weight, for a kernel that reads no other format.
    pub fn dense(&self) -> Result<&Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor),
            Self::Quantized(_) => bail!("this operation needs a dense matrix, but was given a quantized one"),
        }
    }

    /// Returns the weight as a floating-point tensor. A quantized one is dequantized to float32, on the host.
    pub fn to_dense(&self) -> Result<Tensor> {
        let Self::Quantized(_) = self else { return self.dense().cloned() };
        let Self::Quantized(matrix) = self.to_device(&Device::Cpu)? else { unreachable!("moving keeps the format") };
        let stored = match matrix.format {
            Quantization::Int8 => int8::dequantize(&matrix)?,
            Quantization::Int4 => int4::dequantize(&matrix)?,
        };
        if matrix.is_transposed { stored.t() } else { Ok(stored) }
    }

    /// Returns the tensor that stores the elements. For a quantized weight these are the raw values, without the
    /// scales.
    pub fn storage(&self) -> &Tensor {
        match self {
            Self::Dense(tensor) => tensor,
            Self::Quantized(matrix) => &matrix.values,
        }
    }

    /// Returns the name that a GEMM with this weight has in the [self-check](crate::check::operations), given its name
    /// with a dense weight.
    pub(crate) fn operation_name(&self, dense: &'static str) -> &'static str {
        if let Self::Dense(_) = self { dense } else { "matmul_quantized" }
    }
}

impl QuantizedMatrix {
    pub(crate) fn dims2(&self) -> Result<(usize, usize)> {
        let rows = self.values.dim(0)?;
        Ok(if self.is_transposed { (self.row_length, rows) } else { (rows, self.row_length) })
    }
}
