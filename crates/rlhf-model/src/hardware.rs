//! What a model's memory depends on, of the device that it runs on. `rlhf plan` describes devices that are not there.

use candle_core::DType;
use rlhf_kernels::Kernels;

#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    pub precision: DType,
    /// All the memory of the GPU, if it is one.
    pub gpu_bytes: Option<u64>,
    /// Whether the reference has taken the place of a GPU's attention, forward or backward.
    pub replaces_attention: bool,
}

impl Hardware {
    /// The operations of attention in a pass.
    pub const ATTENTION: [&str; 2] = ["attend", "attend_backward"];
    pub const CPU: Self = Self { precision: DType::F32, gpu_bytes: None, replaces_attention: false };

    pub fn of(kernels: &dyn Kernels) -> Self {
        Self {
            precision: kernels.precision(),
            gpu_bytes: kernels.gpu().map(|gpu| gpu.description().bytes),
            replaces_attention: Self::ATTENTION.iter().any(|operation| kernels.uses_reference(operation)),
        }
    }

    pub fn is_gpu(self) -> bool {
        self.gpu_bytes.is_some()
    }

    /// Whether a frozen matrix stays in the type it was stored in. The CPU's products widen one as they read it.
    pub(crate) fn reads_as_stored(self) -> bool {
        !self.is_gpu() && self.precision == DType::F32
    }

    /// Those of a decoding step for so many sequences. Below a hundred or so, a GPU's step takes as long as reading the
    /// weights, so padding is free.
    pub fn decoding_rows(self, rows: usize) -> usize {
        if self.is_gpu() { rows.next_power_of_two().max(8).min(rows.next_multiple_of(128)) } else { rows }
    }

    /// Logits in a chunk. Each chunk reads the head's weights and adds to their gradient, which a GPU needs many rows
    /// to pay for.
    pub fn logit_chunk(self) -> usize {
        self.gpu_bytes.map_or(1 << 24, |bytes| bytes as usize / 256)
    }
}
