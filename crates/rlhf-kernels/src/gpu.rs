//! What a GPU offers besides its kernels, and finding one. All of this exists in a build without CUDA, which finds
//! none.

use std::sync::Arc;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use crate::{Heads, Kernels};

pub struct Description {
    pub ordinal: usize,
    pub name: String,
    /// The same in every process, whichever GPUs it can see.
    pub id: [u8; 16],
    pub capability: (i32, i32),
    pub bytes: u64,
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

    /// From the host to the GPU, or back. It returns when the host's tensor may be used again.
    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()>;

    /// Why attention with such heads takes the reference path, if any of it does.
    fn slow_attention(&self, heads: Heads) -> Option<String>;
}

/// Work that is launched once and then replayed as a whole, as a CUDA graph.
pub trait Recording {
    /// Gives the result of `work`, valid until the next call. `work` is called only the first two times, so every time
    /// it must be the same operations on the same tensors, whose values alone differ.
    fn run(&mut self, work: &mut dyn FnMut() -> Result<Tensor>) -> Result<Tensor>;
}

pub const HAS_CUDA: bool = cfg!(feature = "cuda");
pub const HAS_FLASH_ATTN: bool = cfg!(feature = "flash-attn");

#[cfg(not(feature = "cuda"))]
const NO_CUDA: &str = "this rlhf was built without CUDA; `scripts/cuda build` makes one that has it";

/// How many GPUs there are, at least one; or why there is none.
pub fn count() -> Result<usize> {
    #[cfg(feature = "cuda")]
    return crate::cuda::count();
    #[cfg(not(feature = "cuda"))]
    anyhow::bail!(NO_CUDA)
}

pub fn open(ordinal: usize, precision: DType) -> Result<Arc<dyn Kernels>> {
    #[cfg(feature = "cuda")]
    return Ok(Arc::new(crate::cuda::Cuda::open(ordinal, precision)?));
    #[cfg(not(feature = "cuda"))]
    anyhow::bail!("cannot use cuda:{ordinal} for {precision:?}: {NO_CUDA}")
}

/// The driver's and cuBLAS's errors reach us as text.
pub fn is_out_of_memory(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}");
    text.contains("CUDA_ERROR_OUT_OF_MEMORY") || text.contains("CUBLAS_STATUS_ALLOC_FAILED")
}

/// Moving tensors between the host and the kernels' device, whichever that is.
impl dyn Kernels + '_ {
    /// `x` if it is on the device, or else a copy that is.
    pub fn fetch(&self, x: &Tensor) -> Result<Tensor> {
        if x.device().same_device(self.device()) {
            return Ok(x.clone());
        }
        let copy = Tensor::zeros(x.shape(), x.dtype(), self.device())?;
        self.assign(&copy, x).map(|()| copy)
    }

    /// A copy of `x` that is offloaded: in pinned host memory, if there is a GPU.
    pub fn park(&self, x: &Tensor) -> Result<Tensor> {
        let Some(gpu) = self.gpu() else { return Ok(x.clone()) };
        let parked = gpu.pinned(x)?;
        self.assign(&parked, x).map(|()| parked)
    }

    /// Gives `to` the values of `from`, wherever each is.
    pub fn assign(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        match self.gpu() {
            _ if to.id() == from.id() => Ok(()),
            Some(gpu) if matches!(to.device(), Device::Cpu) != matches!(from.device(), Device::Cpu) => {
                gpu.copy(to, from)
            }
            _ => Ok(to.slice_set(from, 0, 0)?),
        }
    }
}
