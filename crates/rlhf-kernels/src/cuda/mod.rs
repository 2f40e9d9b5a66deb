//! The CUDA kernels: cuBLAS, flash-attn, and our own in `cuda/`, all on the one stream that candle uses too.
//!
//! A launch takes raw addresses and returns at once. That is sound because memory is allocated and freed in the same
//! stream's order: a tensor that is dropped after a launch outlives the kernel.

mod attention_backward;
mod blas;
mod device;
mod elementwise;
#[cfg(feature = "flash-attn")]
mod flash;
mod graph;
mod launch;
mod logits;
mod norm;
mod rows;

use candle_core::{DType, Device, Result, Tensor};

pub use attention_backward::Tiles;
pub use device::{Cuda, count};
#[cfg(feature = "flash-attn")]
pub use flash::Unshared;

use crate::gpu::{Gpu, HAS_FLASH_ATTN, Recording};
use crate::{
    Activation, AdamStep, Attended, Draw, Gradient, Heads, Indices, Kernels, Norm, Pages, Qkv, Rotation, Sampled,
    Sampling, Segments, TokenGradient, TokenStats,
};

impl Cuda {
    /// What our backward pass is written for, and all that `scripts/trimmed-nvcc` keeps of flash-attn.
    fn suits_tensor_cores(&self, heads: Heads) -> bool {
        self.precision() == DType::BF16 && matches!(heads.size, 64 | 128)
    }
}

impl Kernels for Cuda {
    fn device(&self) -> &Device {
        &self.reference.device
    }

    fn precision(&self) -> DType {
        self.reference.precision
    }

    fn unaccelerated(&self) -> &'static [&'static str] {
        match self.precision() {
            DType::BF16 if HAS_FLASH_ATTN => &[],
            DType::BF16 => &["attend", "attend_paged", "recording"],
            _ => &["attend", "attend_backward", "attend_paged", "recording"],
        }
    }

    fn gpu(&self) -> Option<&dyn Gpu> {
        Some(self)
    }

    fn recording(&self, heads: Heads) -> Option<Box<dyn Recording>> {
        (HAS_FLASH_ATTN && self.suits_tensor_cores(heads)).then(|| Box::new(graph::Graph::new(&self.candle)) as _)
    }

    fn matmul(&self, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
        let c = self.empty((a.dim(0)?, b.dim(1)?), dtype)?;
        blas::gemm(self, [1.0, 0.0], a, b, &c).map(|()| c)
    }

    fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Tensor) -> Result<()> {
        blas::gemm(self, [scale, 1.0], a, b, c)
    }

    fn convert(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let flat = self.empty((1, x.elem_count()), dtype)?;
        rows::copy(self, (&flat, None), (&x.reshape(flat.shape())?, None))?;
        flat.reshape(x.shape())
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        rows::add(self, x, y)
    }

    fn add_rows(&self, sum: &Tensor, x: &Tensor) -> Result<()> {
        rows::add_up(self, sum, x)
    }

    fn gather(&self, table: &Tensor, rows: &Indices) -> Result<Tensor> {
        let out = self.empty((rows.len(), table.dim(1)?), self.precision())?;
        rows::copy(self, (&out, None), (table, Some(rows))).map(|()| out)
    }

    fn scatter_add(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        rows::scatter_add(self, table, rows, x)
    }

    fn scatter(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        rows::copy(self, (table, Some(rows)), (x, None))
    }

    fn norm(&self, x: &Tensor, residual: Option<&Tensor>, norm: &Norm) -> Result<Tensor> {
        norm::forward(self, x, residual, norm)
    }

    fn norm_backward(
        &self,
        d: &Tensor,
        d_residual: Option<&Tensor>,
        x: &Tensor,
        norm: &Norm,
        gradients: [Gradient; 2],
    ) -> Result<()> {
        norm::backward(self, d, d_residual, x, norm, gradients)
    }

    fn rotation(&self, frequencies: &Tensor, positions: &Indices) -> Result<Rotation> {
        elementwise::rotation(self, frequencies, positions)
    }

    fn rotate(&self, x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
        elementwise::rotate(self, x, rotation, inverse)
    }

    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        let out = self.empty(x.shape(), x.dtype())?;
        elementwise::activation(self, "activate", activation, &out, x, up).map(|()| out)
    }

    fn activate_backward(&self, activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
        elementwise::activation(self, "activate_backward", activation, d, x, up)
    }

    fn attend(&self, input: &Qkv, heads: Heads, segments: &Segments) -> Result<Attended> {
        #[cfg(feature = "flash-attn")]
        if self.suits_tensor_cores(heads) {
            return flash::packed(self, input, heads, segments);
        }
        self.reference.attend(input, heads, segments)
    }

    fn attend_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &Attended,
        heads: Heads,
        segments: &Segments,
    ) -> Result<Qkv> {
        if self.suits_tensor_cores(heads) {
            return attention_backward::backward(self, d, input, output, heads, segments);
        }
        self.reference.attend_backward(d, input, output, heads, segments)
    }

    fn attend_paged(&self, input: &Qkv, heads: Heads, pages: &Pages) -> Result<Tensor> {
        #[cfg(feature = "flash-attn")]
        if self.suits_tensor_cores(heads) {
            return flash::paged(self, input, heads, pages);
        }
        self.reference.attend_paged(input, heads, pages)
    }

    fn token_stats(&self, logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>> {
        logits::stats(self, logits, targets, temperature)
    }

    fn token_stats_backward(&self, logits: Tensor, rows: &[TokenGradient], temperature: f32) -> Result<Tensor> {
        logits::backward(self, logits, rows, temperature)
    }

    fn sample(&self, logits: &Tensor, draws: &[Draw], sampling: Sampling) -> Result<Vec<Sampled>> {
        logits::sample(self, logits, draws, sampling)
    }

    fn sum_squares(&self, tensors: &[&Tensor]) -> Result<Vec<f64>> {
        elementwise::sum_squares(self, tensors)
    }

    fn adamw(&self, weight: &Tensor, gradient: &Tensor, moments: &[Tensor; 2], step: &AdamStep) -> Result<()> {
        elementwise::adamw(self, weight, gradient, moments, step)
    }
}
