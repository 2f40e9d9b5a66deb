//! The CPU kernels: vectorised for the instruction set found at run time, and spread over rayon's threads.
//!
//! No sum's order depends on the number of threads, so neither do the results.

mod activation;
mod attention;
mod attention_backward;
mod dispatch;
mod element;
mod elementwise;
mod gemm;
mod logits;
mod memory;
mod norm;
mod optimizer;
mod simd;
mod tile;

use candle_core::{DType, Device, Result, Shape, Tensor};

pub use dispatch::instruction_set;
#[cfg(test)]
pub(crate) use dispatch::{Emulated, emulate};

use element::with_precision;

use crate::decode::composed;
use crate::{
    Activation, AdamStep, Attended, DecodeBatch, Draw, Gradient, Heads, Indices, Kernels, NormWeights, Op, Pages, Qkv,
    Rotation, Sampled, Sampling, Segments, TokenGradient, TokenStats, require,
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
        &["embed", "cache_qkv", "recording"]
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
        with_precision!(to.dtype(), |T| elementwise::copy::<T>(to, &from.contiguous()?))
    }

    fn convert(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        elementwise::convert(&x.contiguous()?, dtype)
    }

    fn zeros(&self, shape: &Shape, dtype: DType) -> Result<Tensor> {
        elementwise::zeros(shape, dtype)
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        with_precision!(x.dtype(), |T| elementwise::add::<T>(x, y))
    }

    fn add_rows(&self, sum: &Tensor, x: &Tensor) -> Result<()> {
        elementwise::scatter_add::<f32>(&sum.unsqueeze(0)?, &vec![0; x.dim(0)?], x)
    }

    fn gather(&self, table: &Tensor, rows: &Indices) -> Result<Tensor> {
        with_precision!(self.precision(), |T| elementwise::gather::<T>(table, rows))
    }

    fn scatter_add(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        with_precision!(table.dtype(), |T| elementwise::scatter_add::<T>(table, rows, x))
    }

    fn scatter(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        with_precision!(table.dtype(), |T| elementwise::scatter::<T>(table, rows, x))
    }

    fn norm(&self, x: &Tensor, residual: Option<&Tensor>, norm: &NormWeights) -> Result<Tensor> {
        residual.map_or(Ok(()), |residual| self.add(x, residual))?;
        with_precision!(x.dtype(), |T| norm::forward::<T>(x, norm))
    }

    fn norm_backward(
        &self,
        d: &Tensor,
        d_residual: Option<&Tensor>,
        x: &Tensor,
        norm: &NormWeights,
        gradients: [Gradient; 2],
    ) -> Result<()> {
        with_precision!(x.dtype(), |T| norm::backward::<T>(d, d_residual, x, norm, gradients))
    }

    fn rotation(&self, frequencies: &Tensor, positions: &Indices) -> Result<Rotation> {
        elementwise::rotation(frequencies, positions)
    }

    fn rotate(&self, x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
        with_precision!(x.dtype(), |T| elementwise::rotate::<T>(x, rotation, inverse))
    }

    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        with_precision!(x.dtype(), |T| activation::forward::<T>(activation, x, up))
    }

    fn activate_backward(&self, activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
        with_precision!(x.dtype(), |T| activation::backward::<T>(activation, d, x, up))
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
        logits::backward(logits, rows, temperature, self.precision())
    }

    fn sample(&self, logits: &Tensor, draws: &[Draw], sampling: Sampling) -> Result<Vec<Sampled>> {
        logits::sample(logits, draws, sampling)
    }

    fn sum_squares(&self, tensors: &[&Tensor]) -> Result<Vec<f64>> {
        tensors.iter().copied().map(optimizer::sum_squares).collect()
    }

    fn adamw(&self, weight: &Tensor, gradient: &Tensor, moments: &[Tensor; 2], step: &AdamStep) -> Result<()> {
        optimizer::adamw(weight, gradient, moments, step)
    }
}
