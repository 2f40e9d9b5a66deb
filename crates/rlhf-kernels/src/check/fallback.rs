//! Fast kernels that fall back to the reference for the operations that failed their check.

use std::collections::BTreeSet;
use std::sync::{Arc, PoisonError, RwLock};

use candle_core::{DType, Device, Result, Tensor};

use crate::decode::composed;
use crate::device::Gpu;
use crate::{
    Activation, AdamStep, AttentionOutput, BlockSelection, Cpu, DecodeBatch, DeltaGradients, DeltaInput,
    DeltaParameterGradients, Filter, Gradient, Heads, IndexerInput, Indices, Kernels, MambaGradients, MambaInput,
    MambaParameterGradients, NormGradients, NormWeights, Op, PageTables, Qkv, Reference, Rope, Rotation, Routes,
    Routing, SampleRequest, SampledToken, Scan, Segments, Stack, TokenGradient, TokenStats, TopRequest, TopTokens,
    Weight, to_host,
};

/// Sends each operation to the fast kernels, unless it has been replaced by the reference.
pub struct FallbackKernels {
    fast: Arc<dyn Kernels>,
    pub(crate) fallback: Box<dyn Kernels>,
    replaced: RwLock<BTreeSet<String>>,
}

impl FallbackKernels {
    /// `replaced` names the [operations](super::operations) that run on the reference from the start.
    pub fn new(fast: Arc<dyn Kernels>, replaced: impl IntoIterator<Item = String>) -> Self {
        Self {
            fallback: Box::new(Reference::matching(&*fast)),
            fast,
            replaced: RwLock::new(replaced.into_iter().collect()),
        }
    }

    /// Makes one more operation run on the reference. Call it before any CUDA graph is captured.
    pub fn replace(&self, operation: String) {
        self.replaced.write().unwrap_or_else(PoisonError::into_inner).insert(operation);
    }

    pub fn replaced(&self) -> BTreeSet<String> {
        self.replaced.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn is_replaced(&self, operation: &str) -> bool {
        self.replaced.read().unwrap_or_else(PoisonError::into_inner).contains(operation)
    }

    fn choose(&self, operation: &str) -> &dyn Kernels {
        if self.is_replaced(operation) { &*self.fallback } else { &*self.fast }
    }
}

/// Implements each listed method by calling it on the kernels that are chosen for it.
macro_rules! delegate {
    ($($operation:ident($($name:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $operation(&self, $($name: $type),*) -> Result<$result> {
            self.choose(stringify!($operation)).$operation($($name),*)
        })*
    };
}

impl Kernels for FallbackKernels {
    fn device(&self) -> &Device {
        self.fast.device()
    }

    fn precision(&self) -> DType {
        self.fast.precision()
    }

    fn uses_reference(&self, operation: &str) -> bool {
        self.is_replaced(operation) || self.fast.uses_reference(operation)
    }

    fn convert(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        self.choose("copy").convert(x, dtype)
    }

    fn gpu(&self) -> Option<&dyn Gpu> {
        self.fast.gpu()
    }

    fn decode(&self, op: &Op, batch: &DecodeBatch) -> Result<()> {
        if self.is_replaced(op.name()) { composed::run(self, op, batch) } else { self.fast.decode(op, batch) }
    }

    /// The reference copies from the host as it runs, so it cannot be captured. It runs between the graphs of the other
    /// operations.
    fn can_capture(&self, op: &Op, batch: &DecodeBatch) -> bool {
        !self.is_replaced("recording") && !self.is_replaced(op.name()) && self.fast.can_capture(op, batch)
    }

    /// The fallback is the CPU kernel, since the reference would sort the vocabulary for every token.
    fn sample(&self, logits: &Tensor, draws: &[SampleRequest]) -> Result<Vec<SampledToken>> {
        if self.is_replaced("sample") {
            return Cpu.sample(&to_host(logits)?, draws);
        }
        self.fast.sample(logits, draws)
    }

    fn matmul(&self, a: &Tensor, b: &Weight, dtype: DType) -> Result<Tensor> {
        self.choose(b.operation_name("matmul")).matmul(a, b, dtype)
    }

    fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Weight) -> Result<()> {
        self.choose(b.operation_name("matmul_add")).matmul_add(c, scale, a, b)
    }

    fn matmul_groups(&self, c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Result<Tensor> {
        self.choose(b.matrix.operation_name("matmul_groups")).matmul_groups(c, a, b, starts)
    }

    fn select_blocks_paged(&self, input: &IndexerInput, pages: &PageTables) -> Result<BlockSelection> {
        self.choose("select_blocks").select_blocks_paged(input, pages)
    }

    fn attend_sparse_paged(
        &self,
        input: &Qkv,
        heads: Heads,
        selection: &BlockSelection,
        pages: &PageTables,
    ) -> Result<AttentionOutput> {
        self.choose("attend_sparse").attend_sparse_paged(input, heads, selection, pages)
    }

    delegate! {
        copy(to: &Tensor, from: &Tensor) -> ();
        add(x: &Tensor, y: &Tensor) -> ();
        add_rows(sum: &Tensor, x: &Tensor) -> ();
        gather(table: &Tensor, rows: &Indices) -> Tensor;
        scatter_add(table: &Tensor, rows: &Indices, x: &Tensor) -> ();
        scatter(table: &Tensor, rows: &Indices, x: &Tensor) -> ();
        norm(x: &Tensor, residual: Option<&Tensor>, norm: &NormWeights) -> Tensor;
        norm_backward(d: &Tensor, d_residual: Option<&Tensor>, x: &Tensor, norm: &NormWeights, gradients: NormGradients) -> ();
        rotation(rope: &Rope, positions: &Indices) -> Rotation;
        rotate(x: &Tensor, rotation: &Rotation, inverse: bool) -> ();
        activate(activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Tensor;
        activate_backward(activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> ();
        attend(input: &Qkv, heads: Heads, segments: &Segments) -> AttentionOutput;
        attend_backward(d: &Tensor, input: &Qkv, output: &AttentionOutput, heads: Heads, segments: &Segments) -> Qkv;
        attend_paged(input: &Qkv, heads: Heads, pages: &PageTables) -> AttentionOutput;
        select_blocks(input: &IndexerInput, segments: &Segments) -> BlockSelection;
        attend_sparse(input: &Qkv, heads: Heads, selection: &BlockSelection, segments: &Segments) -> AttentionOutput;
        attend_sparse_backward(d: &Tensor, input: &Qkv, output: &AttentionOutput, heads: Heads, selection: &BlockSelection, segments: &Segments) -> Qkv;
        sink(attended: AttentionOutput, sinks: &Tensor) -> AttentionOutput;
        sink_backward(d: &Tensor, attended: &AttentionOutput, sinks: &Tensor, d_sinks: &Tensor) -> ();
        route(logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Routes;
        route_backward(d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Tensor;
        matmul_groups_backward(d_b: &Stack, a: &Tensor, d: &Tensor, starts: &[usize]) -> ();
        add_groups(x: &Tensor, biases: &Tensor, starts: &[usize]) -> ();
        add_groups_backward(sums: &Tensor, d: &Tensor, starts: &[usize]) -> ();
        combine(x: &Tensor, places: &Indices, weights: &Tensor) -> Tensor;
        combine_backward(d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Tensor;
        convolve(x: &Tensor, filter: &Filter, states: &Tensor, scan: &Scan) -> Tensor;
        convolve_backward(d: &Tensor, x: &Tensor, filter: &Filter, scan: &Scan, d_weight: Gradient) -> Tensor;
        delta_rule(input: &DeltaInput, states: &Tensor, scan: &Scan) -> Tensor;
        delta_rule_backward(d: &Tensor, input: &DeltaInput, scan: &Scan, gradients: DeltaParameterGradients) -> DeltaGradients;
        selective_scan(input: &MambaInput, states: &Tensor, scan: &Scan) -> Tensor;
        selective_scan_backward(d: &Tensor, input: &MambaInput, scan: &Scan, gradients: MambaParameterGradients) -> MambaGradients;
        gated_mean(gate: &Tensor, x: &Tensor, streams: usize) -> Tensor;
        broadcast_streams(x: &Tensor, weights: &Tensor, residual: Option<&Tensor>) -> Tensor;
        dot_streams(x: &Tensor, y: &Tensor) -> Tensor;
        token_stats(logits: &Tensor, targets: &[u32], temperature: f32) -> Vec<TokenStats>;
        token_stats_backward(logits: Tensor, rows: &[TokenGradient], temperature: f32) -> Tensor;
        top_tokens(logits: &Tensor, requests: &[TopRequest]) -> Vec<TopTokens>;
        sum_squares(tensors: &[&Tensor]) -> Vec<f64>;
        adamw(weight: &Tensor, gradient: &Tensor, moments: &[Tensor; 2], step: &AdamStep) -> ();
    }
}
