//! Matrix products through cuBLAS, added up in float32 and in place. TF32 is never used.

use std::ffi::c_int;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::result;
use candle_core::cuda::cudarc::cublas::sys::{self, cublasOperation_t as Operation, cudaDataType};
use candle_core::{CudaDevice, DType, Device, Result, Tensor};

use super::Cuda;
use super::launch::address;
use crate::{Kernels, Stack, require};

/// What NVIDIA advises for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;

/// Gives the workspace, which must outlive the products. With one of its own, cuBLAS allocates nothing in a recording.
pub fn configure(device: &CudaDevice) -> Result<Tensor> {
    let workspace = Tensor::zeros(WORKSPACE_BYTES / 4, DType::F32, &Device::Cuda(device.clone()))?;
    let handle = *device.cublas_handle().handle();
    // SAFETY: the handle is live, and the workspace has so many bytes.
    unsafe {
        sys::cublasSetMathMode(handle, sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
            .result()
            .w()?;
        sys::cublasSetWorkspace_v2(handle, address(&workspace)? as _, WORKSPACE_BYTES).result().w()?;
    }
    Ok(workspace)
}

/// A matrix as it is stored, in the precision, and whether that is its transpose.
fn operand(cuda: &Cuda, x: &Tensor) -> Result<(Tensor, Operation)> {
    let (stored, operation) =
        if x.is_contiguous() { (x.clone(), Operation::CUBLAS_OP_N) } else { (x.t()?, Operation::CUBLAS_OP_T) };
    Ok((if stored.dtype() == cuda.precision() { stored } else { cuda.convert(&stored, cuda.precision())? }, operation))
}

fn data_type(x: &Tensor) -> cudaDataType {
    if x.dtype() == DType::BF16 { cudaDataType::CUDA_R_16BF } else { cudaDataType::CUDA_R_32F }
}

/// `c = alpha × a × b + beta × c`
pub fn gemm(cuda: &Cuda, [alpha, beta]: [f32; 2], a: &Tensor, b: &Tensor, c: &Tensor) -> Result<()> {
    let ((m, k), n) = (a.dims2()?, b.dim(1)?);
    require!(b.dims() == [k, n] && c.dims() == [m, n] && [DType::F32, cuda.precision()].contains(&c.dtype()));
    let ((a, a_operation), (b, b_operation), int) = (operand(cuda, a)?, operand(cuda, b)?, c_int::try_from);
    cuda.stream.context().bind_to_thread().w()?;
    // cuBLAS goes by columns, so it sees each matrix transposed, and is asked for cᵀ = bᵀ aᵀ.
    // SAFETY: all three are contiguous and of these sizes.
    unsafe {
        result::gemm_ex(
            *cuda.candle.cublas_handle().handle(),
            b_operation,
            a_operation,
            int(n)?,
            int(m)?,
            int(k)?,
            (&raw const alpha).cast(),
            address(&b)? as _,
            data_type(&b),
            int(b.dim(1)?)?,
            address(&a)? as _,
            data_type(&a),
            int(a.dim(1)?)?,
            (&raw const beta).cast(),
            address(c)? as _,
            data_type(c),
            int(n)?,
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
    }
    .w()
}

/// A product for each group.
pub fn gemm_groups(cuda: &Cuda, c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Result<Tensor> {
    let beta = f32::from(c.is_some());
    let c = c.map_or_else(|| cuda.empty((a.dim(0)?, b.dims()[1]), cuda.precision()), Ok)?;
    b.parts(a, &c, starts)?.iter().try_for_each(|(group, [a, c])| gemm(cuda, [1.0, beta], a, &b.get(*group)?, c))?;
    Ok(c)
}
