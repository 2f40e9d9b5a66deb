//! The CUDA kernels: cuBLAS, flash-attn, and our own in `cuda/`. All run on one stream, which candle uses too.
//!
//! A launch takes raw addresses and returns without waiting. That is sound because memory is allocated and freed in the
//! same stream's order, so a tensor that is dropped after a launch outlives the kernel.

mod attention_backward;
mod attention_forward;
mod attention_sparse;
mod batch;
mod blas;
mod convolution;
mod decode;
mod delta;
mod device;
mod elementwise;
mod experts;
#[cfg(feature = "flash-attn")]
mod flash;
mod graph;
mod grouped;
mod indexer;
mod launch;
mod logits;
mod mamba;
mod norm;
mod quantized;
mod rows;
mod scan;
mod sinks;
mod streams;
mod transfer;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use candle_core::cuda::cudarc::driver::{CudaFunction, CudaModule, CudaStream};
use candle_core::{CudaDevice, DType, Device, Result, Shape, Tensor};

pub use device::count;
use transfer::Transfers;

use crate::decode::composed;
use crate::device::{Gpu, GpuInfo};
use crate::sparse::split;
use crate::streams::{dot_sizes, gated_mean_shape};
use crate::workspace::has_fast_attention;
use crate::{
    Activation, AdamStep, AttentionOutput, BlockSelection, DecodeBatch, DeltaGradients, DeltaInput,
    DeltaParameterGradients, Filter, Gradient, Heads, IndexerInput, Indices, Kernels, MambaGradients, MambaInput,
    MambaParameterGradients, NormGradients, NormWeights, Op, PageTables, Qkv, Reference, Rope, Rotation, Routes,
    Routing, SampleRequest, SampledToken, Scan, Segments, Stack, TokenGradient, TokenStats, TopRequest, TopTokens,
    Weight,
};

pub struct Cuda {
    reference: Reference,
    candle: CudaDevice,
    stream: Arc<CudaStream>,
    module: Arc<CudaModule>,
    functions: Mutex<HashMap<&'static str, CudaFunction>>,
    transfers: Transfers,
    description: GpuInfo,
    is_marked: AtomicBool,
    _blas_workspace: Tensor,
}

impl Cuda {
    /// Allocates an uninitialised tensor, for a result that a kernel will overwrite completely.
    fn empty(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        // SAFETY: it is device memory, and any bit pattern is a valid number.
        unsafe { Tensor::empty(shape, dtype, self.device()) }
    }

    /// Whether our tensor-core attention kernels support this precision and these heads.
    fn suits_tensor_cores(&self, heads: Heads) -> bool {
        self.precision() == DType::BF16 && has_fast_attention(heads)
    }
}

impl Kernels for Cuda {
    fn device(&self) -> &Device {
        &self.reference.device
    }

    fn precision(&self) -> DType {
        self.reference.precision
    }

    fn uses_reference(&self, operation: &str) -> bool {
        self.precision() != DType::BF16 && matches!(operation, "attend" | "attend_backward" | "attend_sparse_backward")
    }

    fn gpu(&self) -> Option<&dyn Gpu> {
        Some(self)
    }

    fn decode(&self, op: &Op, batch: &DecodeBatch) -> Result<()> {
        if self.can_capture(op, batch) { decode::run(self, op, batch) } else { composed::run(self, op, batch) }
    }

    fn can_capture(&self, op: &Op, batch: &DecodeBatch) -> bool {
        match op {
            Op::AttendPaged { cache, .. } | Op::AttendSparse { cache, .. } => {
                batch.heads_of(*cache).is_ok_and(|heads| heads.size <= decode::LARGEST_HEAD)
            }
            _ => true,
        }
    }

    fn matmul(&self, a: &Tensor, b: &Weight, dtype: DType) -> Result<Tensor> {
        let c = self.empty((a.dim(0)?, b.columns()?), dtype)?;
        blas::gemm(self, 1.0, a, &quantized::to_dense(self, b)?, 0.0, &c)?;
        Ok(c)
    }

    fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Weight) -> Result<()> {
        blas::gemm(self, scale, a, &quantized::to_dense(self, b)?, 1.0, c)
    }

    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        crate::require!(to.is_contiguous());
        rows::copy_rows(self, &to.reshape((1, ()))?, None, &from.reshape((1, ()))?, None)
    }

    fn convert(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let converted = self.empty(x.shape(), dtype)?;
        self.copy(&converted, x)?;
        Ok(converted)
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        rows::add(self, x, y)
    }

    fn add_rows(&self, sum: &Tensor, x: &Tensor) -> Result<()> {
        rows::sum_rows(self, sum, x)
    }

    fn gather(&self, table: &Tensor, rows: &Indices) -> Result<Tensor> {
        let out = self.empty((rows.len(), table.dim(1)?), self.precision())?;
        rows::copy_rows(self, &out, None, table, Some(rows))?;
        Ok(out)
    }

    fn scatter_add(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        rows::scatter_add(self, table, rows, x)
    }

    fn scatter(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()> {
        rows::copy_rows(self, table, Some(rows), x, None)
    }

    fn norm(&self, x: &Tensor, residual: Option<&Tensor>, norm: &NormWeights) -> Result<Tensor> {
        let out = self.empty(x.shape(), x.dtype())?;
        norm::forward(self, &out, x, residual, norm)?;
        Ok(out)
    }

    fn norm_backward(
        &self,
        d: &Tensor,
        d_residual: Option<&Tensor>,
        x: &Tensor,
        norm: &NormWeights,
        gradients: NormGradients,
    ) -> Result<()> {
        norm::backward(self, d, d_residual, x, norm, [gradients.weight, gradients.bias])
    }

    fn rotation(&self, rope: &Rope, positions: &Indices) -> Result<Rotation> {
        let angles = || self.empty((positions.len(), rope.frequencies.dims1()?), DType::F32);
        let rotation = Rotation { cos: angles()?, sin: angles()?, head_size: rope.head_size };
        // SAFETY: the angles have a row for each position.
        unsafe { elementwise::rotation(self, &rotation, rope, self.indices(positions)?) }?;
        Ok(rotation)
    }

    fn rotate(&self, x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()> {
        elementwise::rotate(self, x, rotation, inverse)
    }

    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        let out = self.empty(x.shape(), x.dtype())?;
        elementwise::activate(self, activation, &out, x, up)?;
        Ok(out)
    }

    fn activate_backward(&self, activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
        elementwise::activate_backward(self, activation, d, x, up)
    }

    fn attend(&self, input: &Qkv, heads: Heads, segments: &Segments) -> Result<AttentionOutput> {
        if self.suits_tensor_cores(heads) {
            return attention_forward::attend(self, input, heads, segments);
        }
        self.reference.attend(input, heads, segments)
    }

    fn attend_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &AttentionOutput,
        heads: Heads,
        segments: &Segments,
    ) -> Result<Qkv> {
        if self.suits_tensor_cores(heads) {
            return attention_backward::backward(self, d, input, output, heads, segments);
        }
        self.reference.attend_backward(d, input, output, heads, segments)
    }

    fn attend_paged(&self, input: &Qkv, heads: Heads, pages: &PageTables) -> Result<AttentionOutput> {
        self.reference.attend_paged(input, heads, pages)
    }

    fn select_blocks(&self, input: &IndexerInput, segments: &Segments) -> Result<BlockSelection> {
        indexer::select(self, input, segments)
    }

    fn select_blocks_paged(&self, input: &IndexerInput, pages: &PageTables) -> Result<BlockSelection> {
        self.reference.select_blocks_paged(input, pages)
    }

    fn attend_sparse(
        &self,
        input: &Qkv,
        heads: Heads,
        selection: &BlockSelection,
        segments: &Segments,
    ) -> Result<AttentionOutput> {
        if !self.suits_tensor_cores(heads) {
            return self.reference.attend_sparse(input, heads, selection, segments);
        }
        split::attend(self, input, heads, selection, segments, |layout| {
            attention_sparse::forward(self, input, heads, selection, layout)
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
        if !self.suits_tensor_cores(heads) {
            return self.reference.attend_sparse_backward(d, input, output, heads, selection, segments);
        }
        split::attend_backward(self, d, input, output, heads, selection, segments, |layout| {
            attention_sparse::backward(self, d, input, output, heads, selection, layout)
        })
    }

    fn attend_sparse_paged(
        &self,
        input: &Qkv,
        heads: Heads,
        selection: &BlockSelection,
        pages: &PageTables,
    ) -> Result<AttentionOutput> {
        self.reference.attend_sparse_paged(input, heads, selection, pages)
    }

    fn sink(&self, attended: AttentionOutput, sinks: &Tensor) -> Result<AttentionOutput> {
        sinks::forward(self, attended, sinks)
    }

    fn sink_backward(&self, d: &Tensor, attended: &AttentionOutput, sinks: &Tensor, d_sinks: &Tensor) -> Result<()> {
        self.add_rows(d_sinks, &sinks::backward(self, d, attended, sinks)?)
    }

    fn route(&self, logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<Routes> {
        experts::route(self, logits, routing, given)
    }

    fn route_backward(&self, d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Result<Tensor> {
        experts::route_backward(self, d, logits, routing, experts)
    }

    fn matmul_groups(&self, c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Result<Tensor> {
        grouped::matmul(self, c, a, b, starts)
    }

    fn add_groups(&self, x: &Tensor, biases: &Tensor, starts: &[usize]) -> Result<()> {
        grouped::add(self, x, biases, starts)
    }

    fn add_groups_backward(&self, sums: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()> {
        grouped::add_backward(self, sums, d, starts)
    }

    fn matmul_groups_backward(&self, d_b: &Stack, a: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()> {
        grouped::matmul_backward(self, d_b, a, d, starts)
    }

    fn combine(&self, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
        experts::combine(self, x, places, weights)
    }

    fn combine_backward(&self, d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
        experts::combine_backward(self, d, x, places, weights)
    }

    fn convolve(&self, x: &Tensor, filter: &Filter, states: &Tensor, scan: &Scan) -> Result<Tensor> {
        convolution::forward(self, x, filter, states, scan)
    }

    fn convolve_backward(
        &self,
        d: &Tensor,
        x: &Tensor,
        filter: &Filter,
        scan: &Scan,
        d_weight: Gradient,
    ) -> Result<Tensor> {
        convolution::backward(self, d, x, filter, scan, d_weight)
    }

    fn delta_rule(&self, input: &DeltaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
        delta::forward(self, input, states, scan)
    }

    fn delta_rule_backward(
        &self,
        d: &Tensor,
        input: &DeltaInput,
        scan: &Scan,
        gradients: DeltaParameterGradients,
    ) -> Result<DeltaGradients> {
        let [qkv, interval, strength] =
            delta::backward(self, d, input, scan, [gradients.log_rate, gradients.interval_bias])?;
        Ok(DeltaGradients { qkv, interval, strength })
    }

    fn selective_scan(&self, input: &MambaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
        mamba::forward(self, input, states, scan)
    }

    fn selective_scan_backward(
        &self,
        d: &Tensor,
        input: &MambaInput,
        scan: &Scan,
        gradients: MambaParameterGradients,
    ) -> Result<MambaGradients> {
        mamba::backward(self, d, input, scan, gradients)
    }

    fn gated_mean(&self, gate: &Tensor, x: &Tensor, streams: usize) -> Result<Tensor> {
        let out = self.empty(gated_mean_shape(gate, x, streams)?, x.dtype())?;
        streams::gated_mean(self, &out, gate, x, streams)?;
        Ok(out)
    }

    fn broadcast_streams(&self, x: &Tensor, weights: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let out = self.empty((x.dim(0)?, weights.dim(1)? * x.dim(1)?), x.dtype())?;
        streams::broadcast(self, &out, x, weights, residual)?;
        Ok(out)
    }

    fn dot_streams(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        let [rows, streams, _] = dot_sizes(x, y)?;
        let out = self.empty((rows, streams), DType::F32)?;
        streams::dot(self, &out, x, y)?;
        Ok(out)
    }

    fn token_stats(&self, logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>> {
        logits::stats(self, logits, targets, temperature)
    }

    fn token_stats_backward(&self, logits: Tensor, rows: &[TokenGradient], temperature: f32) -> Result<Tensor> {
        logits::backward(self, logits, rows, temperature)
    }

    fn sample(&self, logits: &Tensor, draws: &[SampleRequest]) -> Result<Vec<SampledToken>> {
        logits::sample(self, logits, draws)
    }

    fn top_tokens(&self, logits: &Tensor, requests: &[TopRequest]) -> Result<Vec<TopTokens>> {
        logits::top_tokens(self, logits, requests)
    }

    fn sum_squares(&self, tensors: &[&Tensor]) -> Result<Vec<f64>> {
        elementwise::sum_squares(self, tensors)
    }

    fn adamw(&self, weight: &Tensor, gradient: &Tensor, moments: &[Tensor; 2], step: &AdamStep) -> Result<()> {
        elementwise::adamw(self, weight, gradient, moments, step)
    }
}
