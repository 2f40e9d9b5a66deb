//! What a GPU offers besides its kernels, and finding one. All of this exists in a build without CUDA, which finds
//! none.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use candle_core::{DType, Tensor};

use crate::{DecodeBatch, Heads, Kernels, Op};

pub struct Description {
    pub ordinal: usize,
    pub name: String,
    /// The same in every process, whichever GPUs it can see.
    pub id: [u8; 16],
    pub capability: (i32, i32),
    pub bytes: u64,
    /// Of its memory, in bytes a second, if the driver says.
    pub bandwidth: Option<f64>,
}

/// In bytes.
pub struct Memory {
    /// Including what this process has freed and kept.
    pub free: u64,
    /// The most that tensors have taken at once, and the most that was reserved for them.
    pub peak_used: u64,
    pub peak_reserved: u64,
}

pub trait Gpu {
    fn description(&self) -> &Description;

    fn memory(&self) -> Result<Memory>;

    /// Waits for all that has been launched, and gives any error that it met.
    fn synchronize(&self) -> Result<()>;

    /// Ends the profiler's range for the last phase, and starts one for this.
    fn mark(&self, phase: Option<&str>);

    /// A tensor on the host that the GPU copies at full speed. Its memory stays locked as long as the GPU is open.
    fn pinned(&self, like: &Tensor) -> Result<Tensor>;

    /// Starts to copy tensors from the host, beside the work that is launched next.
    fn upload(&self, tensors: &[&Tensor]) -> Result<Box<dyn Upload>>;

    /// Copies to the host, beside any upload, and returns when that is done.
    fn download(&self, to: &Tensor, from: &Tensor) -> Result<()>;

    /// These two wait for nothing. [`DecodeBatch`] calls them.
    fn upload_batch(&self, batch: &DecodeBatch) -> candle_core::Result<()>;
    fn download_batch(&self, batch: &DecodeBatch) -> candle_core::Result<Box<dyn Download>>;

    /// Runs operations that [`Kernels::can_record`], and gives a graph of them.
    fn record(&self, ops: &[Op], batch: &DecodeBatch) -> Result<Box<dyn Graph>>;

    /// Why attention with such heads takes the reference path, if any of it does.
    fn slow_attention(&self, heads: Heads) -> Option<String>;
}

pub trait Upload: Send {
    /// The tensors on the GPU. It is the work launched from now on that waits for them, and not the host.
    fn finish(self: Box<Self>) -> Result<Vec<Tensor>>;
}

pub trait Download {
    /// The values, and how long the GPU worked from the batch's upload until it sent them.
    fn wait(self: Box<Self>) -> candle_core::Result<(Vec<f32>, Duration)>;
}

pub trait Graph: Send {
    /// With the batch that it was recorded with, whose rows alone have changed.
    fn launch(&self, batch: &DecodeBatch) -> Result<()>;
}

pub const HAS_CUDA: bool = cfg!(feature = "cuda");
pub const HAS_FLASH_ATTN: bool = cfg!(feature = "flash-attn");

#[cfg(not(feature = "cuda"))]
const NO_CUDA: &str =
    "this rlhf was built without CUDA; `scripts/install --cuda`, or `scripts/cuda build`, makes one that has it";

/// How many GPUs there are, at least one; or why there is none.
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

/// `image` is a build of `cuda/all.cu`, to use in place of the embedded one.
pub fn open(ordinal: usize, precision: DType, image: Option<&Path>) -> Result<Arc<dyn Kernels>> {
    #[cfg(feature = "cuda")]
    return Ok(Arc::new(crate::cuda::Cuda::open(ordinal, precision, image)?));
    #[cfg(not(feature = "cuda"))]
    {
        let _ = (ordinal, precision, image);
        anyhow::bail!(NO_CUDA)
    }
}

/// The driver's and cuBLAS's errors reach us as text.
pub fn is_out_of_memory(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}");
    text.contains("CUDA_ERROR_OUT_OF_MEMORY") || text.contains("CUBLAS_STATUS_ALLOC_FAILED")
}
