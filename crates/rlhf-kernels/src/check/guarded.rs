//! Fast kernels, with the reference standing in for some.

use std::collections::BTreeSet;
use std::sync::{Arc, PoisonError, RwLock};

use candle_core::{DType, Device, Result, Tensor};

use crate::decode::composed;
use crate::device::Gpu;
use crate::{
    Activation, AdamStep, Attended, Cpu, DecodeBatch, DeltaInput, Draw, Gradient, Heads, Indices, Kernels, NormWeights,
    Op, Pages, Qkv, Reference, Rope, Rotation, Routes, Routing, SampledToken, Scan, Segments, Stack, TokenGradient,
    TokenStats, TopRequest, TopTokens, to_host,
};

pub struct Guarded {
    fast: Arc<dyn Kernels>,
    pub(crate) stand_in: Box<dyn Kernels>,
    replaced: RwLock<BTreeSet<String>>,
}

impl Guarded {
    /// `replaced` are [operations](super::operations).
    pub fn new(fast: Arc<dyn Kernels>, replaced: impl IntoIterator<Item = String>) -> Self {
        Self {
            stand_in: Box::new(Reference::beside(&*fast)),
            fast,
            replaced: RwLock::new(replaced.into_iter().collect()),
        }
    }

    /// Has the reference do one more operation. No graph may have been recorded yet.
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
        if self.is_replaced(operation) { &*self.stand_in } else { &*self.fast }
    }
}

macro_rules! route {
    ($($operation:ident($($name:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $operation(&self, $($name: $type),*) -> Result<$result> {
            self.choose(stringify!($operation)).$operation($($name),*)
        })*
    };
}

impl Kernels for Guarded {
    fn device(&self) -> &Device {
        self.fast.device()
    }

    fn precision(&self) -> DType {
        self.fast.precision()
    }

    fn decoding_is_exact(&self) -> bool {
        self.fast.decoding_is_exact()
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

    /// The reference copies from the host as it goes, so it runs between the graphs of the other operations.
    fn can_record(&self, op: &Op, heads: Heads) -> bool {
        !self.is_replaced("recording") && !self.is_replaced(op.name()) && self.fast.can_record(op, heads)
    }

    /// The CPU's kernel stands in, since the reference would sort the vocabulary for every token.
    fn sample(&self, logits: &Tensor, draws: &[Draw]) -> Result<Vec<SampledToken>> {
        if self.is_replaced("sample") {
            return Cpu.sample(&to_host(logits)?, draws);
        }
        self.fast.sample(logits, draws)
    }

    route! {
        matmul(a: &Tensor, b: &Tensor, dtype: DType) -> Tensor;
        matmul_add(c: &Tensor, scale: f32, a: &Tensor, b: &Tensor) -> ();
        copy(to: &Tensor, from: &Tensor) -> ();
        add(x: &Tensor, y: &Tensor) -> ();
        add_rows(sum: &Tensor, x: &Tensor) -> ();
        gather(table: &Tensor, rows: &Indices) -> Tensor;
        scatter_add(table: &Tensor, rows: &Indices, x: &Tensor) -> ();
        scatter(table: &Tensor, rows: &Indices, x: &Tensor) -> ();
        norm(x: &Tensor, residual: Option<&Tensor>, norm: &NormWeights) -> Tensor;
        norm_backward(d: &Tensor, d_residual: Option<&Tensor>, x: &Tensor, norm: &NormWeights, gradients: [Gradient; 2]) -> ();
        rotation(rope: &Rope, positions: &Indices) -> Rotation;
        rotate(x: &Tensor, rotation: &Rotation, inverse: bool) -> ();
        activate(activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Tensor;
        activate_backward(activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> ();
        attend(input: &Qkv, heads: Heads, segments: &Segments) -> Attended;
        attend_backward(d: &Tensor, input: &Qkv, output: &Attended, heads: Heads, segments: &Segments) -> Qkv;
        attend_paged(input: &Qkv, heads: Heads, pages: &Pages) -> Attended;
        sink(attended: Attended, sinks: &Tensor) -> Attended;
        sink_backward(d: &Tensor, attended: &Attended, sinks: &Tensor, d_sinks: &Tensor) -> ();
        route(logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Routes;
        route_backward(d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Tensor;
        matmul_groups(c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Tensor;
        matmul_groups_backward(d_b: &Stack, a: &Tensor, d: &Tensor, starts: &[usize]) -> ();
        add_groups(x: &Tensor, biases: &Tensor, starts: &[usize]) -> ();
        add_groups_backward(sums: &Tensor, d: &Tensor, starts: &[usize]) -> ();
        combine(x: &Tensor, places: &Indices, weights: &Tensor) -> Tensor;
        combine_backward(d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Tensor;
        convolve(x: &Tensor, weight: &Tensor, states: &Tensor, scan: &Scan) -> Tensor;
        convolve_backward(d: &Tensor, x: &Tensor, weight: &Tensor, scan: &Scan, d_weight: Gradient) -> Tensor;
        delta_rule(input: &DeltaInput, states: &Tensor, scan: &Scan) -> Tensor;
        delta_rule_backward(d: &Tensor, input: &DeltaInput, scan: &Scan, gradients: [Gradient; 2]) -> [Tensor; 3];
        token_stats(logits: &Tensor, targets: &[u32], temperature: f32) -> Vec<TokenStats>;
        token_stats_backward(logits: Tensor, rows: &[TokenGradient], temperature: f32) -> Tensor;
        top_tokens(logits: &Tensor, requests: &[TopRequest]) -> Vec<TopTokens>;
        sum_squares(tensors: &[&Tensor]) -> Vec<f64>;
        adamw(weight: &Tensor, gradient: &Tensor, moments: &[Tensor; 2], step: &AdamStep) -> ();
    }
}
