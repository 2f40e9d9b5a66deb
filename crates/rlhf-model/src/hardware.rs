//! The properties of a device that a model's memory use and rounding depend on. They are plain data, so that
//! `rlhf plan` can describe a device that is not present.

use candle_core::DType;
use rlhf_kernels::Kernels;

#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// The type of the activations and of the working copies of the weights.
    pub precision: DType,
    /// The GPU's total memory, or `None` for a CPU.
    pub gpu_bytes: Option<u64>,
    /// Whether attention's forward or backward kernel has fallen back to the reference implementation.
    pub uses_reference_attention: bool,
}

impl Hardware {
    /// The names of the attention operations that run over a packed batch.
    pub const ATTENTION: [&str; 2] = ["attend", "attend_backward"];
    pub const CPU: Self = Self { precision: DType::F32, gpu_bytes: None, uses_reference_attention: false };

    pub fn of(kernels: &dyn Kernels) -> Self {
        Self {
            precision: kernels.precision(),
            gpu_bytes: kernels.gpu().map(|gpu| gpu.description().bytes),
            uses_reference_attention: Self::ATTENTION.iter().any(|operation| kernels.uses_reference(operation)),
        }
    }

    pub fn is_gpu(self) -> bool {
        self.gpu_bytes.is_some()
    }

    /// Whether the sampler's log-probabilities can stand in for the trainer's. A GPU in bfloat16 rounds a decode step
    /// differently from a forward pass over a packed batch.
    pub fn decoding_is_exact(self) -> bool {
        !self.is_gpu() || self.precision == DType::F32
    }

    /// Whether frozen matrices stay in the type that they were stored in. The CPU's float32 GEMM upcasts them as it
    /// reads them.
    pub(crate) fn reads_as_stored(self) -> bool {
        !self.is_gpu() && self.precision == DType::F32
    }

    /// The batch size that a decode step of `rows` sequences is padded to. Below about a hundred rows, a GPU's step is
    /// bound by reading the weights, so the padding is free.
    pub fn padded_decode_rows(self, rows: usize) -> usize {
        if self.is_gpu() { rows.next_power_of_two().max(8).min(rows.next_multiple_of(128)) } else { rows }
    }

    /// The number of logits that are computed at a time. Each chunk reads the head's weights and adds to their
    /// gradient, and a GPU needs many rows to amortize that.
    pub fn logit_chunk(self) -> usize {
        self.gpu_bytes.map_or(1 << 24, |bytes| bytes as usize / 256)
    }
}
