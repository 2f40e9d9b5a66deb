//! Finds and opens GPUs. These functions also exist in a build without CUDA, where they explain why there is no GPU.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use candle_core::DType;

use crate::Kernels;
pub use crate::device::{Gpu, GpuInfo, GpuMemory, HAS_FLASH_ATTN};

pub const HAS_CUDA: bool = cfg!(feature = "cuda");

#[cfg(not(feature = "cuda"))]
const NO_CUDA: &str =
    "this rlhf was built without CUDA; build it with `scripts/install --cuda` or `scripts/cuda build`";

/// Returns the number of GPUs, which is at least 1, or an error that says why there is none.
pub fn count() -> Result<usize> {
    #[cfg(feature = "cuda")]
    return crate::cuda::count();
    #[cfg(not(feature = "cuda"))]
    match crate::driver::probe() {
        None => anyhow::bail!("no NVIDIA driver shows a GPU here (see `nvidia-smi`), and {NO_CUDA}"),
        Some(driver) if driver.is_recent() => anyhow::bail!(NO_CUDA),
        Some(_) => anyhow::bail!("the NVIDIA driver is too old for CUDA 13, which rlhf uses; install 580 or later"),
    }
}

/// Returns the kernels of one GPU. `image` is a build of `cuda/all.cu` to load in place of the embedded one.
pub fn open(ordinal: usize, precision: DType, image: Option<&Path>) -> Result<Arc<dyn Kernels>> {
    #[cfg(feature = "cuda")]
    return Ok(Arc::new(crate::cuda::Cuda::open(ordinal, precision, image)?));
    #[cfg(not(feature = "cuda"))]
    {
        let _ = (ordinal, precision, image);
        anyhow::bail!(NO_CUDA)
    }
}

/// Whether the GPU ran out of memory. It matches the message, because the driver's and cuBLAS's errors arrive as text.
pub fn is_out_of_memory(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}");
    text.contains("CUDA_ERROR_OUT_OF_MEMORY") || text.contains("CUBLAS_STATUS_ALLOC_FAILED")
}
