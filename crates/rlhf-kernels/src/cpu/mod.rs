//! The CPU kernels: vectorised for the instruction set found at run time, and spread over rayon's threads.
//!
//! No sum's order depends on the number of threads, so neither do the results.

mod attention;
mod attention_backward;
mod dispatch;
mod elementwise;
mod gemm;
mod logits;
mod memory;
mod norm;
mod simd;
mod tile;

use candle_core::{DType, Device, Result, Tensor};

pub use dispatch::instruction_set;
#[cfg(test)]
pub(crate) use dispatch::{Emulated, emulate};

use crate::decode::composed;
use crate::{
    Activation, AdamStep, Attended, DecodeBatch, Draw, Gradient, Heads, Indices, Kernels, NormWeights, Op, Pages, Qkv,
    Reference, Rotation, Sampled, Sampling, Segments, TokenGradient, TokenStats, require,
};

pub struct Cpu;

impl Kernels for Cpu {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn precision(&self) -> DType {
        DType::F32
    }

    fn unaccelerated(&self) -> &'static [&'static str] {
        &["copy", "embed", "cache_qkv", "recording"]
    }

    fn decode(&self, op: &Op, batch: &DecodeBatch) -> Result<()> {
        match op {
            Op::Matmul { c, a, b } => gemm::matmul_into(c, None, a, b),
            _ => composed::run(self, op, batch),
        }
    }

    fn matmul(&self, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
        require!(dtype == DType::F32);
        gemm::matmul(a, b)
    }

    fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Tensor) -> Result<()> {
        gemm::matmul_into(c, Some(scale), a, b)
    }

    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        Reference::beside(self).copy(to, from)
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        elementwise::add(x, y)
    }

    fn add_rows(&self, sum: &Tensor, x: &Tensor) -> Result<()> {
        elementwise::scatter(&sum.unsqueeze(0)?, &vec![0; x.dim(0)?], x, elementwise::add_to)
    }

    fn gather(&self, table: &Tensor, rows: &Indices) -> Result<Tensor> {
        elementwise::gather(table, rows)
    }

    fn scatter_add(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        elementwise::scatter(table, rows, x, elementwise::add_to)
    }

    fn scatter(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        elementwise::scatter(table, rows, x, <[f32]>::copy_from_slice)
    }

    fn norm(&self, x: &Tensor, residual: Option<&Tensor>, norm: &NormWeights) -> Result<Tensor> {
        residual.map_or(Ok(()), |residual| self.add(x, residual))?;
        norm::forward(x, norm)
    }

    fn norm_backward(
        &self,
        d: &Tensor,
        d_residual: Option<&Tensor>,
        x: &Tensor,
        norm: &NormWeights,
        gradients: [Gradient; 2],
    ) -> Result<()> {
        norm::backward(d, x, norm, gradients)?;
        d_residual.map_or(Ok(()), |d_residual| self.add(d, d_residual))
    }

    fn rotation(&self, frequencies: &Tensor, positions: &Indices) -> Result<Rotation> {
        elementwise::rotation(frequencies, positions)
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

    fn attend(&self, input: &Qkv, heads: Heads, segments: &Segments) -> Result<Attended> {
        attention::packed(input, heads, segments)
    }

    fn attend_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &Attended,
        heads: Heads,
        segments: &Segments,
    ) -> Result<Qkv> {
        attention_backward::backward(d, input, output, heads, segments)
    }

    fn attend_paged(&self, input: &Qkv, heads: Heads, pages: &Pages) -> Result<Tensor> {
        attention::paged(input, heads, pages)
    }

    fn token_stats(&self, logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>> {
        logits::stats(logits, targets, temperature)
    }

    fn token_stats_backward(&self, logits: Tensor, rows: &[TokenGradient], temperature: f32) -> Result<Tensor> {
        logits::backward(&logits, rows, temperature).map(|()| logits)
    }

    fn sample(&self, logits: &Tensor, draws: &[Draw], sampling: Sampling) -> Result<Vec<Sampled>> {
        logits::sample(logits, draws, sampling)
    }

    fn sum_squares(&self, tensors: &[&Tensor]) -> Result<Vec<f64>> {
        tensors.iter().copied().map(elementwise::sum_squares).collect()
    }

    fn adamw(&self, weight: &Tensor, gradient: &Tensor, moments: &[Tensor; 2], step: &AdamStep) -> Result<()> {
        elementwise::adamw(weight, gradient, moments, step)
    }
}
