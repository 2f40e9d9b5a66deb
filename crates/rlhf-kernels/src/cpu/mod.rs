//! The CPU kernels: vectorised for the instruction set found at run time, and spread over rayon's threads.
//!
//! No sum's order depends on the number of threads, so neither do the results.

mod activation;
mod attention;
mod attention_backward;
mod bfloat;
mod convolution;
mod delta;
mod delta_backward;
mod dispatch;
mod divergence;
mod element;
mod elementwise;
mod experts;
mod gemm;
pub mod int8;
mod logits;
mod memory;
mod norm;
mod optimizer;
mod products;
mod simd;
mod sinks;
mod target;
mod tasks;
mod tile;

use candle_core::{DType, Device, Result, Shape, Tensor};

pub use dispatch::instruction_set;
#[cfg(test)]
pub(crate) use dispatch::{Emulated, emulate};

use bfloat::Unit;
use products::Products;

use crate::decode::composed;
use crate::{
    Activation, AdamStep, Attended, DecodeBatch, DeltaInput, Divergence, Draw, Gradient, Heads, Indices, Kernels,
    NormWeights, Op, Pages, Qkv, Rope, Rotation, Routes, Routing, SampledToken, Scan, Segments, Stack, TokenGradient,
    TokenStats,
};

/// In float32.
pub struct Cpu;

/// In bfloat16: activations and the weights that passes read take half the memory, and every sum is float32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuBf16(Products);

impl CpuBf16 {
    /// With this processor's instructions for bfloat16 if they are faster than those for float32, or else with those.
    pub fn fastest() -> Self {
        Self(Unit::all().into_iter().find(|unit| unit.beats_float32()).map_or(Products::Widened, Products::Paired))
    }

    /// Every way that this processor has, for tests and benchmarks. One is a slow model of the instructions in
    /// software.
    pub fn all() -> Vec<Self> {
        Unit::all().into_iter().map(Products::Paired).chain([Products::Widened]).map(Self).collect()
    }

    pub fn beats_float32(self) -> bool {
        matches!(self.0, Products::Paired(unit) if unit.beats_float32())
    }

    /// That its products run on.
    pub fn instruction_set(self) -> &'static str {
        if let Products::Paired(unit) = self.0 { unit.name() } else { instruction_set() }
    }
}

/// The two differ only in their products. Every other kernel follows the types of its tensors.
trait OnCpu: Send + Sync {
    fn products(&self) -> Products;
}

impl OnCpu for Cpu {
    fn products(&self) -> Products {
        Products::Float32
    }
}

impl OnCpu for CpuBf16 {
    fn products(&self) -> Products {
        self.0
    }
}

impl<K: OnCpu> Kernels for K {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn precision(&self) -> DType {
        self.products().precision()
    }

    fn decoding_is_exact(&self) -> bool {
        true
    }

    fn uses_reference(&self, operation: &str) -> bool {
        ["embed", "cache_qkv", "concatenate", "dispatch", "recording", "top_tokens"].contains(&operation)
    }

    fn decode(&self, op: &Op, batch: &DecodeBatch) -> Result<()> {
        match op {
            Op::Matmul { c, a, b } => self.products().matmul_into(c, None, a, b),
            _ => composed::run(self, op, batch),
        }
    }

    fn matmul(&self, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
        self.products().matmul(a, b, dtype)
    }

    fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Tensor) -> Result<()> {
        self.products().matmul_into(c, Some(scale), a, b)
    }

    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        elementwise::copy(to, &from.contiguous()?)
    }

    fn convert(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        elementwise::convert(&x.contiguous()?, dtype)
    }

    fn zeros(&self, shape: &Shape, dtype: DType) -> Result<Tensor> {
        elementwise::zeros(shape, dtype)
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        elementwise::add(x, y)
    }

    fn add_rows(&self, sum: &Tensor, x: &Tensor) -> Result<()> {
        elementwise::scatter_add(&sum.unsqueeze(0)?, &vec![0; x.dim(0)?], x)
    }

    fn gather(&self, table: &Tensor, rows: &Indices) -> Result<Tensor> {
        elementwise::gather(table, rows, self.precision())
    }

    fn scatter_add(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        elementwise::scatter_add(table, rows, x)
    }

    fn scatter(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        elementwise::scatter(table, rows, x)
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
        norm::backward(d, d_residual, x, norm, gradients)
    }

    fn rotation(&self, rope: &Rope, positions: &Indices) -> Result<Rotation> {
        elementwise::rotation(rope, positions)
    }

    fn rotate(&self, x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
        elementwise::rotate(x, rotation, inverse)
    }

    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        activation::forward(activation, x, up)
    }

    fn activate_backward(&self, activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
        activation::backward(activation, d, x, up)
    }

    fn attend(&self, input: &Qkv, heads: Heads, segments: &Segments) -> Result<Attended> {
        self.products().attend(input, heads, segments)
    }

    fn attend_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &Attended,
        heads: Heads,
        segments: &Segments,
    ) -> Result<Qkv> {
        self.products().attend_backward(d, input, output, heads, segments)
    }

    fn attend_paged(&self, input: &Qkv, heads: Heads, pages: &Pages) -> Result<Attended> {
        self.products().attend_paged(input, heads, pages)
    }

    fn sink(&self, attended: Attended, sinks: &Tensor) -> Result<Attended> {
        sinks::forward(attended, sinks)
    }

    fn sink_backward(&self, d: &Tensor, attended: &Attended, sinks: &Tensor, d_sinks: &Tensor) -> Result<()> {
        self.add_rows(d_sinks, &sinks::backward(d, attended, sinks)?)
    }

    fn route(&self, logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<Routes> {
        experts::route(logits, routing, given)
    }

    fn route_backward(&self, d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Result<Tensor> {
        experts::route_backward(d, logits, routing, experts)
    }

    fn matmul_groups(&self, c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Result<Tensor> {
        self.products().matmul_groups(c, a, b, starts)
    }

    fn matmul_groups_backward(&self, d_b: &Stack, a: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()> {
        self.products().matmul_groups_backward(d_b, a, d, starts)
    }

    fn combine(&self, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
        experts::combine(x, places, weights)
    }

    fn combine_backward(&self, d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
        experts::combine_backward(d, x, places, weights)
    }

    fn convolve(&self, x: &Tensor, weight: &Tensor, states: &Tensor, scan: &Scan) -> Result<Tensor> {
        convolution::forward(x, weight, states, scan)
    }

    fn convolve_backward(
        &self,
        d: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        scan: &Scan,
        d_weight: Gradient,
    ) -> Result<Tensor> {
        convolution::backward(d, x, weight, scan, d_weight)
    }

    fn delta_rule(&self, input: &DeltaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
        delta::forward(input, states, scan)
    }

    fn delta_rule_backward(
        &self,
        d: &Tensor,
        input: &DeltaInput,
        scan: &Scan,
        gradients: [Gradient; 2],
    ) -> Result<[Tensor; 3]> {
        delta_backward::backward(d, input, scan, gradients)
    }

    fn token_stats(&self, logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>> {
        logits::stats(logits, targets, temperature)
    }

    fn token_stats_backward(&self, logits: Tensor, rows: &[TokenGradient], temperature: f32) -> Result<Tensor> {
        logits::backward(logits, rows, temperature, self.precision())
    }

    fn divergence(
        &self,
        logits: Tensor,
        teacher: &Tensor,
        weights: &[f32],
        kind: Divergence,
        temperature: f32,
    ) -> Result<(Vec<f32>, Tensor)> {
        let values = divergence::divergence(&logits, teacher, weights, kind, temperature)?;
        Ok((values, if self.precision() == DType::F32 { logits } else { self.convert(&logits, self.precision())? }))
    }

    fn sample(&self, logits: &Tensor, draws: &[Draw]) -> Result<Vec<SampledToken>> {
        logits::sample(logits, draws)
    }

    fn sum_squares(&self, tensors: &[&Tensor]) -> Result<Vec<f64>> {
        tensors.iter().copied().map(optimizer::sum_squares).collect()
    }

    fn adamw(&self, weight: &Tensor, gradient: &Tensor, moments: &[Tensor; 2], step: &AdamStep) -> Result<()> {
        optimizer::adamw(weight, gradient, moments, step)
    }
}
