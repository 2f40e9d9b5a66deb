//! What a GPU offers besides its kernels.

use anyhow::Result;
use candle_core::Tensor;

use crate::decode::{DecodeBatch, Download, Graph, Op};
use crate::types::Heads;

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

    /// Copies within the GPU, in this stream's order. `from` may be another stream's, which has finished writing it.
    fn copy_from_other_stream(&self, to: &Tensor, from: &Tensor) -> Result<()>;

    /// Has the GPU start this stream's blocks before those of other streams.
    fn raise_priority(&self) -> Result<()>;

    /// These two wait for nothing. [`DecodeBatch`] calls them.
    fn upload_batch(&self, batch: &DecodeBatch) -> candle_core::Result<()>;
    fn download_batch(&self, batch: &DecodeBatch) -> candle_core::Result<Box<dyn Download>>;

    /// Runs operations that the kernels [can record](crate::Kernels::can_record), and gives a graph of them.
    fn record(&self, ops: &[Op], batch: &DecodeBatch) -> Result<Box<dyn Graph>>;

    /// Why attention with such heads takes the reference path, if any of it does.
    fn slow_attention(&self, heads: Heads) -> Option<String>;
}

pub trait Upload: Send {
    /// The tensors on the GPU. It is the work launched from now on that waits for them, and not the host.
    fn finish(self: Box<Self>) -> Result<Vec<Tensor>>;
}

pub const HAS_FLASH_ATTN: bool = cfg!(feature = "flash-attn");
