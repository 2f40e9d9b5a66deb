//! What a GPU provides besides its kernels: memory statistics, transfers and CUDA graphs.

use anyhow::Result;
use candle_core::Tensor;

use crate::decode::{DecodeBatch, Download, Graph, Op};
use crate::types::Heads;

pub struct GpuInfo {
    pub ordinal: usize,
    pub name: String,
    /// The GPU's UUID, which is the same in every process, whichever GPUs that process can see.
    pub id: [u8; 16],
    /// The compute capability, major and minor.
    pub capability: (i32, i32),
    /// The total memory.
    pub bytes: u64,
    /// The memory bandwidth in bytes per second, if the driver reports it.
    pub bandwidth: Option<f64>,
}

/// A GPU's memory statistics, in bytes.
pub struct GpuMemory {
    /// The free memory, including what this process has freed but still reserves.
    pub free: u64,
    /// The peak memory that tensors have used.
    pub peak_used: u64,
    /// The peak memory that was reserved for tensors.
    pub peak_reserved: u64,
}

pub trait Gpu {
    fn description(&self) -> &GpuInfo;

    fn memory(&self) -> Result<GpuMemory>;

    /// Waits for all launched work, and returns any error that it caused.
    fn synchronize(&self) -> Result<()>;

    /// Ends the profiler's range for the previous phase, and starts one for `phase`.
    fn mark_phase(&self, phase: Option<&str>);

    /// Allocates a tensor like `like` in pinned host memory. The memory stays pinned for as long as the GPU is open.
    fn pinned(&self, like: &Tensor) -> Result<Tensor>;

    /// Starts to copy tensors from the host. The copy overlaps with the work that is launched next.
    fn upload(&self, tensors: &[&Tensor]) -> Result<Box<dyn Upload>>;

    /// Copies to the host, concurrently with any upload, and returns when the copy is done.
    fn download(&self, to: &Tensor, from: &Tensor) -> Result<()>;

    /// Copies within the GPU, in this stream's order. `from` may belong to another stream, which must have finished
    /// writing it.
    fn copy_from_other_stream(&self, to: &Tensor, from: &Tensor) -> Result<()>;

    /// Makes the GPU schedule this stream's thread blocks before those of other streams.
    fn raise_priority(&self) -> Result<()>;

    /// Starts to upload a decode step's inputs, without waiting. [`DecodeBatch::fill`] calls it.
    fn upload_batch(&self, batch: &DecodeBatch) -> candle_core::Result<()>;
    /// Starts to download a decode step's results, without waiting. [`DecodeBatch::start_reading`] calls it.
    fn download_batch(&self, batch: &DecodeBatch) -> candle_core::Result<Box<dyn Download>>;

    /// Runs operations that the kernels [can capture](crate::Kernels::can_capture), and returns their CUDA graph.
    fn capture(&self, ops: &[Op], batch: &DecodeBatch) -> Result<Box<dyn Graph>>;

    /// Returns the reason why attention with these heads falls back to the reference, if any part of it does.
    fn slow_attention(&self, heads: Heads) -> Option<String>;
}

/// A copy to the GPU that has started.
pub trait Upload: Send {
    /// Returns the tensors on the GPU. The host does not wait; work that is launched from now on waits for the copy.
    fn finish(self: Box<Self>) -> Result<Vec<Tensor>>;
}

pub const HAS_FLASH_ATTN: bool = cfg!(feature = "flash-attn");
