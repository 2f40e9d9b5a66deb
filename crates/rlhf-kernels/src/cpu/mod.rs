//! The CPU kernels. They are vectorised for the instruction set that is detected at run time, and run on rayon's
//! threads.
//!
//! The order of every sum is independent of the number of threads, and so are the results.

mod activation;
mod attention;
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
pub mod int4;
pub mod int8;
mod logits;
mod mamba;
mod memory;
mod norm;
mod optimizer;
mod products;
mod simd;
mod sinks;
mod streams;
mod tasks;
mod tile;
mod transpose;

use candle_core::{DType, Device, Result, Shape, Tensor};

pub use dispatch::instruction_set;
#[cfg(test)]
pub(crate) use dispatch::{Emulated, emulate};

use attention::selected::SelectedKeys;
use bfloat::Bf16Backend;
use products::GemmBackend;

use crate::decode::composed;
use crate::sparse::split;
use crate::{
    Activation, AdamStep, AttentionOutput, BlockSelection, DecodeBatch, DeltaGradients, DeltaInput,
    DeltaParameterGradients, Divergence, Filter, Gradient, Heads, IndexerInput, Indices, Kernels, MambaGradients,
    MambaInput, MambaParameterGradients, NormGradients, NormWeights, Op, PageTables, Qkv, Rope, Rotation, Routes,
    Routing, SampleRequest, SampledToken, Scan, Segments, Stack, TokenGradient, TokenMask, TokenStats, Weight,
};

/// The CPU kernels in float32.
pub struct Cpu;

/// The CPU kernels in bfloat16. Activations and working copies of the weights take half the memory, and every sum is
/// accumulated in float32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuBf16(GemmBackend);

impl CpuBf16 {
    /// Uses this processor's bfloat16 instructions if they are faster than its float32 ones, and the float32 ones
    /// otherwise.
    pub fn fastest() -> Self {
        match Bf16Backend::all().into_iter().find(|backend| backend.beats_float32()) {
            Some(backend) => Self(GemmBackend::Paired(backend)),
            None => Self(GemmBackend::Widened),
        }
    }

    /// Returns every bfloat16 backend that this processor can run, for tests and benchmarks. One of them is a slow
    /// model of the instructions in software.
    pub fn all() -> Vec<Self> {
        Bf16Backend::all().into_iter().map(GemmBackend::Paired).chain([GemmBackend::Widened]).map(Self).collect()
    }

    pub fn beats_float32(self) -> bool {
        matches!(self.0, GemmBackend::Paired(backend) if backend.beats_float32())
    }

    /// Returns the name of the instruction set that the GEMMs run on.
    pub fn instruction_set(self) -> &'static str {
        if let GemmBackend::Paired(backend) = self.0 { backend.name() } else { instruction_set() }
    }
}

/// [`Cpu`] and [`CpuBf16`] differ only in their GEMM backend. Every other kernel follows the dtypes of its tensors.
trait OnCpu: Send + Sync {
    fn backend(&self) -> GemmBackend;
}

impl OnCpu for Cpu {
    fn backend(&self) -> GemmBackend {
        GemmBackend::Float32
    }
}

impl OnCpu for CpuBf16 {
    fn backend(&self) -> GemmBackend {
        self.0
    }
}

impl<K: OnCpu> Kernels for K {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn precision(&self) -> DType {
        self.backend().precision()
    }

    fn uses_reference(&self, operation: &str) -> bool {
        ["embed", "embed_ngrams", "cache_qkv", "concatenate", "dispatch", "recording", "top_tokens"]
            .contains(&operation)
    }

    fn decode(&self, op: &Op, batch: &DecodeBatch) -> Result<()> {
        match op {
            Op::Matmul { c, a, b } => self.backend().matmul_into(c, None, a, b),
            _ => composed::run(self, op, batch),
        }
    }

    fn matmul(&self, a: &Tensor, b: &Weight, dtype: DType) -> Result<Tensor> {
        self.backend().matmul(a, b, dtype)
    }

    fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Weight) -> Result<()> {
        self.backend().matmul_into(c, Some(scale), a, b)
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
        if let Some(residual) = residual {
            self.add(x, residual)?;
        }
        norm::forward(x, norm)
    }

    fn norm_backward(
        &self,
        d: &Tensor,
        d_residual: Option<&Tensor>,
        x: &Tensor,
        norm: &NormWeights,
        gradients: NormGradients,
    ) -> Result<()> {
        norm::backward(d, d_residual, x, norm, [gradients.weight, gradients.bias])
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

    fn attend(&self, input: &Qkv, heads: Heads, segments: &Segments) -> Result<AttentionOutput> {
        self.backend().attend(input, heads, segments)
    }

    fn attend_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &AttentionOutput,
        heads: Heads,
        segments: &Segments,
    ) -> Result<Qkv> {
        self.backend().attend_backward(d, input, output, heads, segments)
    }

    fn attend_paged(&self, input: &Qkv, heads: Heads, pages: &PageTables) -> Result<AttentionOutput> {
        self.backend().attend_paged(input, heads, pages)
    }

    fn select_blocks(&self, input: &IndexerInput, segments: &Segments) -> Result<BlockSelection> {
        input.heads(segments.tokens())?;
        attention::indexer::select(input, &segments.sparse_layout(input.sparsity).page_tables())
    }

    fn select_blocks_paged(&self, input: &IndexerInput, pages: &PageTables) -> Result<BlockSelection> {
        attention::indexer::select(input, pages)
    }

    fn attend_sparse(
        &self,
        input: &Qkv,
        heads: Heads,
        selection: &BlockSelection,
        segments: &Segments,
    ) -> Result<AttentionOutput> {
        split::attend(self, input, heads, selection, segments, |layout| {
            let pages = layout.page_tables();
            self.backend().attend_selected(input, heads, SelectedKeys::new(input, heads, selection, &pages)?)
        })
    }

    fn attend_sparse_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &AttentionOutput,
        heads: Heads,
        selection: &BlockSelection,
        segments: &Segments,
    ) -> Result<Qkv> {
        split::attend_backward(self, d, input, output, heads, selection, segments, |layout| {
            let pages = layout.page_tables();
            let keys = SelectedKeys::new(input, heads, selection, &pages)?;
            self.backend().attend_selected_backward(d, input, output, heads, keys, segments)
        })
    }

    fn attend_sparse_paged(
        &self,
        input: &Qkv,
        heads: Heads,
        selection: &BlockSelection,
        pages: &PageTables,
    ) -> Result<AttentionOutput> {
        split::attend_paged(self, input, heads, selection, pages, || {
            self.backend().attend_selected(input, heads, SelectedKeys::new(input, heads, selection, pages)?)
        })
    }

    fn sink(&self, attended: AttentionOutput, sinks: &Tensor) -> Result<AttentionOutput> {
        sinks::forward(attended, sinks)
    }

    fn sink_backward(&self, d: &Tensor, attended: &AttentionOutput, sinks: &Tensor, d_sinks: &Tensor) -> Result<()> {
        self.add_rows(d_sinks, &sinks::backward(d, attended, sinks)?)
    }

    fn route(&self, logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<Routes> {
        experts::route(logits, routing, given)
    }

    fn route_backward(&self, d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Result<Tensor> {
        experts::route_backward(d, logits, routing, experts)
    }

    fn matmul_groups(&self, c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Result<Tensor> {
        self.backend().matmul_groups(c, a, b, starts)
    }

    fn matmul_groups_backward(&self, d_b: &Stack, a: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()> {
        self.backend().matmul_groups_backward(d_b, a, d, starts)
    }

    fn combine(&self, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
        experts::combine(x, places, weights)
    }

    fn combine_backward(&self, d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
        experts::combine_backward(d, x, places, weights)
    }

    fn convolve(&self, x: &Tensor, filter: &Filter, states: &Tensor, scan: &Scan) -> Result<Tensor> {
        convolution::forward(x, filter, states, scan)
    }

    fn convolve_backward(
        &self,
        d: &Tensor,
        x: &Tensor,
        filter: &Filter,
        scan: &Scan,
        d_weight: Gradient,
    ) -> Result<Tensor> {
        convolution::backward(d, x, filter, scan, d_weight)
    }

    fn delta_rule(&self, input: &DeltaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
        delta::forward(input, states, scan)
    }

    fn delta_rule_backward(
        &self,
        d: &Tensor,
        input: &DeltaInput,
        scan: &Scan,
        gradients: DeltaParameterGradients,
    ) -> Result<DeltaGradients> {
        let [qkv, interval, strength] =
            delta_backward::backward(d, input, scan, [gradients.log_rate, gradients.interval_bias])?;
        Ok(DeltaGradients { qkv, interval, strength })
    }

    fn selective_scan(&self, input: &MambaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
        mamba::forward(input, states, scan)
    }

    fn selective_scan_backward(
        &self,
        d: &Tensor,
        input: &MambaInput,
        scan: &Scan,
        gradients: MambaParameterGradients,
    ) -> Result<MambaGradients> {
        mamba::backward(d, input, scan, gradients)
    }

    fn gated_mean(&self, gate: &Tensor, x: &Tensor, streams: usize) -> Result<Tensor> {
        streams::gated_mean(gate, x, streams)
    }

    fn broadcast_streams(&self, x: &Tensor, weights: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        streams::broadcast(x, weights, residual)
    }

    fn dot_streams(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        streams::dot(x, y)
    }

    fn mask_logits(&self, logits: &Tensor, masks: &[Option<&TokenMask>]) -> Result<()> {
        logits::mask(logits, masks)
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
        // The kernel has overwritten the logits with their gradient.
        let d_logits = if self.precision() == DType::F32 { logits } else { self.convert(&logits, self.precision())? };
        Ok((values, d_logits))
    }

    fn sample(&self, logits: &Tensor, draws: &[SampleRequest]) -> Result<Vec<SampledToken>> {
        logits::sample(logits, draws)
    }

    fn sum_squares(&self, tensors: &[&Tensor]) -> Result<Vec<f64>> {
        tensors.iter().copied().map(optimizer::sum_squares).collect()
    }

    fn adamw(&self, weight: &Tensor, gradient: &Tensor, moments: &[Tensor; 2], step: &AdamStep) -> Result<()> {
        optimizer::adamw(weight, gradient, moments, step)
    }
}
