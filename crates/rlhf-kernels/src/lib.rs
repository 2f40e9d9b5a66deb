//! Fused operations over candle tensors, forward and backward. Internal to rlhf: nothing here is a stable interface.
//!
//! [`Kernels`] is all that a model asks of a device. [`Reference`] composes each operation from plain candle ones,
//! runs anywhere and defines what is right. [`Cpu`], [`CpuBf16`] and the CUDA kernels are fast, and [`check`] compares
//! them with it.
//!
//! Tensors are contiguous unless an operation says otherwise. Activations, their gradients and matrices of weights are
//! in the kernels' [precision](Kernels::precision); all else is float32, as every sum is while it is added up. None is
//! a candle variable, so no graph is recorded. An operation that says it changes a tensor does so in place, and every
//! clone sees it.

#[allow(unsafe_code)]
pub mod allocator;
pub mod check;
#[allow(unsafe_code)]
mod cpu;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod cuda;
mod decode;
mod device;
#[allow(unsafe_code)]
pub mod driver;
mod experts;
pub mod gpu;
mod layout;
mod offload;
mod recurrent;
mod reference;
#[cfg(test)]
mod tests;
mod types;
pub mod workspace;

use candle_core::{DType, Device, Result, Shape, Tensor};

pub use cpu::int8::{dequantize, quantize};
pub use cpu::{Cpu, CpuBf16, instruction_set};
pub use decode::composed::gather_within;
pub use decode::{
    Cache, CacheQkv, DecodeBatch, DecodeRow, Op, PAGE, PendingTokens, Recording, Step, Token, concatenate, slot,
};
pub use experts::{Groups, MOST_EXPERTS, NOT_LOCAL, Routes, Routing, Scoring, Stack, UNROUTED};
pub use layout::scan::{Before, Scan};
pub use layout::{Indices, Pages, Segment, Segments};
pub use offload::{Fetching, to_host};
pub use recurrent::{DeltaHeads, DeltaInput};
pub use reference::Reference;
pub use reference::experts::balance;
pub use types::{
    Activation, AdamStep, Attended, Divergence, Draw, Gradient, Heads, NormKind, NormWeights, Qkv, Rope, Rotation,
    SampledToken, Sampling, TokenGradient, TokenStats, TopRequest, TopTokens,
};

/// Fails, naming the condition, if tensors do not have the shapes that a kernel's pointer arithmetic relies on.
macro_rules! require {
    ($condition:expr) => {
        if !$condition {
            candle_core::bail!("a kernel in {} needs {}", module_path!(), stringify!($condition));
        }
    };
}
use require;

pub trait Kernels: Send + Sync {
    fn device(&self) -> &Device;

    /// float32 or bfloat16.
    fn precision(&self) -> DType;

    /// Whether the sampler describes a token as a pass over a pack would, so that no pass need describe it again. On
    /// the CPU the bits are equal. Elsewhere only float32 is near enough.
    fn decoding_is_exact(&self) -> bool {
        self.precision() == DType::F32
    }

    /// Whether the reference does this [operation](check::operations), whatever the shapes.
    fn uses_reference(&self, _operation: &str) -> bool {
        false
    }

    fn gpu(&self) -> Option<&dyn device::Gpu> {
        None
    }

    /// One operation of a decoding step.
    fn decode(&self, op: &Op, batch: &DecodeBatch) -> Result<()> {
        decode::composed::run(self, op, batch)
    }

    /// Whether a graph can hold that operation, in a model with such heads.
    fn can_record(&self, _: &Op, _: Heads) -> bool {
        false
    }

    /// `a [m, k] × b [k, n]`, in float32 or the precision. Either may be a transposed view, and each is first rounded
    /// to the precision. On the CPU, `b` may be float16, bfloat16 or from [`quantize`] in any case.
    fn matmul(&self, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor>;

    /// `c += scale × a × b`, with operands as for [`matmul`](Self::matmul).
    fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Tensor) -> Result<()>;

    /// Gives `to` the values of `from`. Each is float32 or in the precision.
    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()>;

    /// A new tensor with the values of `x`.
    fn convert(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let converted = Tensor::zeros(x.shape(), dtype, self.device())?;
        self.copy(&converted, x).map(|()| converted)
    }

    /// In float32 or the precision. The CPU clears them on all its threads.
    fn zeros(&self, shape: &Shape, dtype: DType) -> Result<Tensor> {
        Tensor::zeros(shape, dtype, self.device())
    }

    /// `x [rows, width] += y`, where `y` has the same shape or is `[width]`.
    fn add(&self, x: &Tensor, y: &Tensor) -> Result<()>;

    /// `sum [width] +=` every row of `x [rows, width]`.
    fn add_rows(&self, sum: &Tensor, x: &Tensor) -> Result<()>;

    /// The given rows of `table [_, width]`, in the precision.
    fn gather(&self, table: &Tensor, rows: &Indices) -> Result<Tensor>;

    /// `table[rows[i]] += x[i]`; rows may repeat.
    fn scatter_add(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()>;

    /// `table[rows[i]] = x[i]`; rows are distinct.
    fn scatter(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()>;

    /// Adds `residual` to `x`, and normalises each run of `norm.weight`'s length in that: a row, or a head of a row.
    fn norm(&self, x: &Tensor, residual: Option<&Tensor>, norm: &NormWeights) -> Result<Tensor>;

    /// Turns `d`, the gradient of the output, into that of `x` plus `d_residual`, which reaches `x` by another path.
    /// Adds to the gradients of the weight and the bias.
    fn norm_backward(
        &self,
        d: &Tensor,
        d_residual: Option<&Tensor>,
        x: &Tensor,
        norm: &NormWeights,
        gradients: [Gradient; 2],
    ) -> Result<()>;

    /// The angles `position × frequency`, rounded to float32 as in transformers.
    fn rotation(&self, rope: &Rope, positions: &Indices) -> Result<Rotation>;

    /// Applies the rotary embedding to `x [tokens, heads × size]`, or its inverse, which is also its backward pass.
    fn rotate(&self, x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()>;

    /// `activation(x)`, times `up` if the layer is gated.
    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor>;

    /// Turns `d`, the gradient of the output, into that of `x`, and `up` into its own gradient.
    fn activate_backward(&self, activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()>;

    /// Causal attention over packed segments.
    fn attend(&self, input: &Qkv, heads: Heads, segments: &Segments) -> Result<Attended>;

    /// The gradients of the queries, keys and values, from `d`, that of the output.
    fn attend_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &Attended,
        heads: Heads,
        segments: &Segments,
    ) -> Result<Qkv>;

    /// Attention of one query for each sequence over its pages; the keys and values are the cache, `[slots, _]`.
    fn attend_paged(&self, input: &Qkv, heads: Heads, pages: &Pages) -> Result<Attended>;

    /// Adds to each head's softmax a score that has no value, from float32 `sinks [query heads]`. Given the result,
    /// [`attend_backward`](Self::attend_backward) is right as it is.
    fn sink(&self, attended: Attended, sinks: &Tensor) -> Result<Attended>;

    /// Adds to the sinks' gradient, from that result and `d`, the gradient of its output.
    fn sink_backward(&self, d: &Tensor, attended: &Attended, sinks: &Tensor, d_sinks: &Tensor) -> Result<()>;

    /// From float32 `logits [tokens, experts]`. A token keeps its `given` experts, unless they are [`UNROUTED`].
    fn route(&self, logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<Routes>;

    /// The gradient of the logits, from that of the weights. Both are float32.
    fn route_backward(&self, d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Result<Tensor>;

    /// Multiplies the rows of `a` from each of the `starts` to the next by their own matrix, and adds that to `c` if
    /// there is one.
    fn matmul_groups(&self, c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Result<Tensor>;

    /// Adds to each of those groups of `x` its own row of `biases [groups × width]`.
    fn add_groups(&self, x: &Tensor, biases: &Tensor, starts: &[usize]) -> Result<()> {
        experts::with_biases(x, biases, starts)?.iter().try_for_each(|[x, bias]| self.add(x, bias))
    }

    /// Adds every row of each group of `d` to its own row of `sums [groups × width]`.
    fn add_groups_backward(&self, sums: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()> {
        experts::with_biases(d, sums, starts)?.iter().try_for_each(|[d, sum]| self.add_rows(sum, d))
    }

    /// Adds `aᵀ × d` of each group to its matrix in float32 `d_b`, which is not transposed.
    fn matmul_groups_backward(&self, d_b: &Stack, a: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()>;

    /// For each token, the sum of its pairs' rows of `x [pairs, width]` by float32 `weights [tokens, chosen]`.
    fn combine(&self, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor>;

    /// From `d`, the gradient of the output: turns `x` into its own gradient, and gives that of the weights.
    fn combine_backward(&self, d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor>;

    /// A causal convolution of each channel of `x [tokens, channels]`, by float32 `weight [channels, 1, taps]`. A row
    /// of the scan's float32 table of `states` is the last `[taps - 1, channels]` inputs, the oldest first.
    fn convolve(&self, x: &Tensor, weight: &Tensor, states: &Tensor, scan: &Scan) -> Result<Tensor>;

    /// The gradient of `x`, from `d`, that of the output. Adds to that of the weight.
    fn convolve_backward(
        &self,
        d: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        scan: &Scan,
        d_weight: Gradient,
    ) -> Result<Tensor>;

    /// Gives `[tokens, value heads × value size]`, and fills in the scan's float32 table of `states`.
    fn delta_rule(&self, input: &DeltaInput, states: &Tensor, scan: &Scan) -> Result<Tensor>;

    /// The gradients of `qkv`, `interval` and `strength`, from `d`, that of the output. Adds to those of `log_rate`
    /// and `interval_bias`. The states are computed again, since they would take more room than all else.
    fn delta_rule_backward(
        &self,
        d: &Tensor,
        input: &DeltaInput,
        scan: &Scan,
        gradients: [Gradient; 2],
    ) -> Result<[Tensor; 3]>;

    /// Describes `softmax(logits / temperature)` and its target, for each row of float32 `logits [rows, vocabulary]`.
    fn token_stats(&self, logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>>;

    /// The gradient of `logits`, in the precision. It may take their memory.
    fn token_stats_backward(&self, logits: Tensor, rows: &[TokenGradient], temperature: f32) -> Result<Tensor>;

    /// For each row of float32 `logits` and `teacher`, both `[rows, vocabulary]`: the divergence between their tempered
    /// softmaxes. Also gives the gradient of the weighted sum by `logits`, in the precision, which may take their
    /// memory.
    fn divergence(
        &self,
        logits: Tensor,
        teacher: &Tensor,
        weights: &[f32],
        kind: Divergence,
        temperature: f32,
    ) -> Result<(Vec<f32>, Tensor)> {
        let (values, gradient) = reference::divergence([&logits, teacher], weights, kind, temperature)?;
        Ok((values, gradient.to_dtype(self.precision())?))
    }

    /// Draws tokens from rows of `logits [rows, vocabulary]`, by the inverse of the distribution in token order.
    fn sample(&self, logits: &Tensor, draws: &[Draw]) -> Result<Vec<SampledToken>>;

    /// The likeliest tokens of some rows of float32 `logits [rows, vocabulary]`.
    fn top_tokens(&self, logits: &Tensor, requests: &[TopRequest]) -> Result<Vec<TopTokens>> {
        requests.iter().map(|request| reference::top_tokens(logits, request)).collect()
    }

    /// For each tensor.
    fn sum_squares(&self, tensors: &[&Tensor]) -> Result<Vec<f64>>;

    /// One AdamW step, which changes `weight` and both moments.
    fn adamw(&self, weight: &Tensor, gradient: &Tensor, moments: &[Tensor; 2], step: &AdamStep) -> Result<()>;
}
