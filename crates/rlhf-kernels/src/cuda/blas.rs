//! GEMMs through cuBLAS. They accumulate in float32 and write their result in place. TF32 is never used.

use std::ffi::c_int;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::result;
use candle_core::cuda::cudarc::cublas::sys::{self, cublasOperation_t as Operation, cudaDataType};
use candle_core::{CudaDevice, DType, Device, Result, Tensor};

use super::Cuda;
use super::launch::{address, is_aligned};
use crate::{Kernels, require};

/// The workspace size that NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;

/// Configures cuBLAS and returns its workspace, which must outlive every GEMM. With a workspace of its own, cuBLAS
/// allocates nothing during CUDA graph capture.
pub fn configure(device: &CudaDevice) -> Result<Tensor> {
    let workspace = Tensor::zeros(WORKSPACE_BYTES / 4, DType::F32, &Device::Cuda(device.clone()))?;
    let handle = *device.cublas_handle().handle();
    // SAFETY: the handle is live, and the workspace has `WORKSPACE_BYTES` bytes.
    unsafe {
        sys::cublasSetMathMode(handle, sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
            .result()
            .w()?;
        sys::cublasSetWorkspace_v2(handle, address(&workspace)? as _, WORKSPACE_BYTES).result().w()?;
    }
    Ok(workspace)
}

/// Returns the contiguous matrix behind `x`, in the kernels' precision, and whether cuBLAS must transpose it.
fn operand(cuda: &Cuda, x: &Tensor) -> Result<(Tensor, Operation)> {
    let (mut stored, operation) =
        if x.is_contiguous() { (x.clone(), Operation::CUBLAS_OP_N) } else { (x.t()?, Operation::CUBLAS_OP_T) };
    if stored.dtype() != cuda.precision() {
        stored = cuda.convert(&stored, cuda.precision())?;
    }
    Ok((stored, operation))
}

fn data_type(x: &Tensor) -> cudaDataType {
    if x.dtype() == DType::BF16 { cudaDataType::CUDA_R_16BF } else { cudaDataType::CUDA_R_32F }
}

/// `c = alpha × a × b + beta × c`
pub fn gemm(cuda: &Cuda, alpha: f32, a: &Tensor, b: &Tensor, beta: f32, c: &Tensor) -> Result<()> {
    let (m, k) = a.dims2()?;
    let n = b.dim(1)?;
    require!(b.dims() == [k, n] && c.dims() == [m, n] && [DType::F32, cuda.precision()].contains(&c.dtype()));
    let (a, a_operation) = operand(cuda, a)?;
    let (b, b_operation) = operand(cuda, b)?;
    let int = c_int::try_from;
    cuda.stream.context().bind_to_thread().w()?;
    // cuBLAS is column-major, so it sees each matrix transposed, and is asked for cᵀ = bᵀ aᵀ.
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

/// The operands and the result of one GEMM within a grouped GEMM.
pub struct Product {
    pub a: Tensor,
    pub b: Tensor,
    pub c: Tensor,
}

/// Computes `c = a × b + beta × c` for each product, in one call. Every tensor must be in the kernels' precision, since
/// cuBLAS's grouped GEMM takes no mixed types. Each must also be aligned to 16 bytes, which cuBLAS cannot check.
pub fn gemm_grouped(cuda: &Cuda, beta: f32, products: &[Product]) -> Result<()> {
    let count = products.len();
    // As in `gemm`, cuBLAS is asked for cᵀ = bᵀ aᵀ. Each list has the entries for b, then a, then c.
    let mut addresses = vec![0_u64; 3 * count];
    let mut leading_dims = vec![0; 3 * count];
    let mut operations = vec![Operation::CUBLAS_OP_N; 3 * count];
    let mut rows = Vec::with_capacity(count);
    let mut columns = Vec::with_capacity(count);
    let mut terms = Vec::with_capacity(count);
    for (index, Product { a, b, c }) in products.iter().enumerate() {
        let (m, k) = a.dims2()?;
        let n = b.dim(1)?;
        require!(b.dims() == [k, n] && c.dims() == [m, n] && c.is_contiguous());
        for (list, x) in [b, a, c].into_iter().enumerate() {
            require!(is_aligned(x, cuda.precision()));
            let (stored, operation) = operand(cuda, x)?;
            addresses[list * count + index] = address(&stored)?;
            leading_dims[list * count + index] = c_int::try_from(stored.dim(1)?)?;
            operations[list * count + index] = operation;
        }
        rows.push(c_int::try_from(n)?);
        columns.push(c_int::try_from(m)?);
        terms.push(c_int::try_from(k)?);
    }
    // cuBLAS reads the addresses on the device, and all else on the host before it returns.
    let table = Tensor::new(bytemuck::cast_slice::<u64, u32>(&addresses), cuda.device())?;
    let table_start = address(&table)?;
    let [b_list, a_list, c_list] = [0, 1, 2].map(|list| table_start + (list * count * size_of::<u64>()) as u64);
    let alphas = vec![1.0_f32; count];
    let betas = vec![beta; count];
    let group_sizes = vec![1; count];
    let element_type = data_type(&products[0].c);
    cuda.stream.context().bind_to_thread().w()?;
    // SAFETY: every list has an entry for each product, whose tensors are contiguous and of these sizes.
    unsafe {
        sys::cublasGemmGroupedBatchedEx(
            *cuda.candle.cublas_handle().handle(),
            operations.as_ptr(),
            operations[count..].as_ptr(),
            rows.as_ptr(),
            columns.as_ptr(),
            terms.as_ptr(),
            alphas.as_ptr().cast(),
            b_list as _,
            element_type,
            leading_dims.as_ptr(),
            a_list as _,
            element_type,
            leading_dims[count..].as_ptr(),
            betas.as_ptr().cast(),
            c_list as _,
            element_type,
            leading_dims[2 * count..].as_ptr(),
            c_int::try_from(count)?,
            group_sizes.as_ptr(),
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
        )
    }
    .result()
    .w()
}
