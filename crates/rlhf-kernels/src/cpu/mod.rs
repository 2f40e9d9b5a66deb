//! The CPU kernels: vectorised for the instruction set found at run time, and spread over rayon's threads.
//!
//! No sum's order depends on the number of threads, so neither do the results.

mod attention;
mod attention_backward;
mod elementwise;
mod gemm;
mod logits;
mod memory;
mod norm;
mod simd;
mod tile;

use candle_core::{Device, Result, Tensor};

pub use simd::instruction_set;
#[cfg(test)]
pub(crate) use simd::{Emulated, emulate};

use crate::{
    Activation, AdamStep, Attended, Draw, Gradient, Heads, Kernels, Norm, Pages, Qkv, Rotation, Sampled, Sampling,
    Segment, TokenGradient, TokenStats,
};

pub struct Cpu;

/// Fails, naming the condition, if tensors do not have the shapes that a kernel's pointer arithmetic relies on.
macro_rules! require {
    ($condition:expr) => {
        if !$condition {
            candle_core::bail!("a kernel in {} needs {}", module_path!(), stringify!($condition));
        }
    };
}
use require;

impl Kernels for Cpu {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn matmul(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        gemm::matmul(a, b)
    }

    fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Tensor) -> Result<()> {
        gemm::matmul_add(c, scale, a, b)
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        elementwise::add(x, y)
    }

    fn add_rows(&self, sum: &Tensor, x: &Tensor) -> Result<()> {
        elementwise::scatter(&sum.unsqueeze(0)?, &vec![0; x.dim(0)?], x, elementwise::add_to)
    }

    fn gather(&self, table: &Tensor, rows: &[u32]) -> Result<Tensor> {
        elementwise::gather(table, rows)
    }

    fn scatter_add(&self, table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()> {
        elementwise::scatter(table, rows, x, elementwise::add_to)
    }

    fn scatter(&self, table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()> {
        elementwise::scatter(table, rows, x, <[f32]>::copy_from_slice)
    }

    fn norm(&self, x: &Tensor, norm: &Norm) -> Result<Tensor> {
        norm::forward(x, norm)
    }

    fn norm_backward(&self, d: &Tensor, x: &Tensor, norm: &Norm, d_weight: Gradient, d_bias: Gradient) -> Result<()> {
        norm::backward(d, x, norm, [d_weight, d_bias])
    }

    fn rotate(&self, x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
        elementwise::rotate(x, rotation, inverse)
    }

    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        elementwise::activate(activation, x, up)
    }

    fn activate_backward(&self, activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
        elementwise::activate_backward(activation, d, x, up)
    }

    fn attend(&self, input: &Qkv, heads: Heads, segments: &[Segment]) -> Result<Attended> {
        attention::packed(input, heads, segments)
    }

    fn attend_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &Attended,
        heads: Heads,
        segments: &[Segment],
    ) -> Result<Qkv> {
        attention_backward::backward(d, input, output, heads, segments)
    }

    fn attend_paged(&self, input: &Qkv, heads: Heads, pages: &Pages) -> Result<Tensor> {
        attention::paged(input, heads, pages)
    }

    fn token_stats(&self, logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>> {
        logits::stats(logits, targets, temperature)
    }

    fn token_stats_backward(&self, logits: &Tensor, rows: &[TokenGradient], temperature: f32) -> Result<()> {
        logits::backward(logits, rows, temperature)
    }

    fn sample(&self, logits: &Tensor, draws: &[Draw], sampling: Sampling) -> Result<Vec<Sampled>> {
        logits::sample(logits, draws, sampling)
    }

    fn sum_squares(&self, x: &Tensor) -> Result<f64> {
        elementwise::sum_squares(x)
    }

    fn adamw(&self, weight: &Tensor, gradient: &Tensor, moments: &[Tensor; 2], step: &AdamStep) -> Result<()> {
        elementwise::adamw(weight, gradient, moments, step)
    }
}
