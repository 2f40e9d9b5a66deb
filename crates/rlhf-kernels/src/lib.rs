//! Fused operations over candle tensors, forward and backward. The crate is internal to rlhf, and not a stable
//! interface.
//!
//! [`Kernels`] is everything that a model needs from a device. [`Reference`] composes each operation from plain candle
//! operations, runs anywhere, and defines the correct result. [`Cpu`], [`CpuBf16`] and the CUDA kernels are the fast
//! implementations, and [`check`] compares them with the reference.
//!
//! # Conventions
//!
//! - Tensors are contiguous unless an operation says otherwise.
//! - Activations, their gradients and weight matrices are in the kernels' [precision](Kernels::precision). Everything
//!   else is float32, and every sum is accumulated in float32.
//! - In a backward operation, `d` is the gradient of the forward operation's output, and `d_x` is the gradient of `x`.
//! - No tensor is a candle variable, so autograd records nothing.
//! - An operation that changes a tensor does so in place, so every clone of the tensor sees the change.

mod activation;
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
mod mamba;
mod ngrams;
mod offload;
mod recurrent;
mod reference;
mod sparse;
mod streams;
#[cfg(test)]
mod tests;
mod types;
mod weight;
pub mod workspace;

use candle_core::{DType, Device, Result, Shape, Tensor};

pub use activation::Activation;
pub use cpu::{Cpu, CpuBf16, instruction_set};
pub use decode::composed::embedding_lookup;
pub use decode::{
    CacheKind, CacheQkv, CapturedStep, DecodeBatch, DecodeOutput, DecodeRow, InputToken, Op, PAGE_SIZE, PendingTokens,
    concatenate, slot,
};
pub use experts::{ExpertGroups, MAX_EXPERTS, NOT_LOCAL, Routes, Routing, Scoring, Stack, UNROUTED};
pub use layout::scan::{Predecessor, Scan};
pub use layout::{Indices, PageTables, Segment, Segments};
pub use mamba::{MambaGradients, MambaHeads, MambaInput, MambaParameterGradients};
pub use ngrams::{MAX_NGRAM, NgramHash};
pub use offload::{PendingFetch, to_host};
pub use recurrent::{DeltaGradients, DeltaHeads, DeltaInput, DeltaParameterGradients, Filter};
pub use reference::Reference;
pub use reference::experts::balance_loss;
pub use sparse::{BlockSelection, BlockSparsity, IndexerInput};
pub use types::{
    AdamStep, AttentionOutput, Divergence, Gradient, Heads, NormGradients, NormKind, NormWeights, PositionTemperature,
    Qkv, Rope, Rotation, SampleRequest, SampledToken, Sampling, TokenGradient, TokenMask, TokenStats, TopRequest,
    TopTokens,
};
pub use weight::{Quantization, QuantizedMatrix, Weight, WeightFormat};

/// Returns an error that names the condition, unless it holds. It guards the shapes that a kernel's pointer arithmetic
/// relies on.
macro_rules! require {
    ($condition:expr) => {
        if !$condition {
            candle_core::bail!("a kernel in {} needs {}", module_path!(), stringify!($condition));
        }
    };
}
use require;

/// The operations that a model runs on one device, in one precision.
pub trait Kernels: Send + Sync {
    fn device(&self) -> &Device;

    /// The dtype of activations: float32 or bfloat16.
    fn precision(&self) -> DType;

    /// Whether this [operation](check::operations) always runs on the reference implementation.
    fn uses_reference(&self, _operation: &str) -> bool {
        false
    }

    fn gpu(&self) -> Option<&dyn device::Gpu> {
        None
    }

    /// Runs one operation of a decode step.
    fn decode(&self, op: &Op, batch: &DecodeBatch) -> Result<()> {
        decode::composed::run(self, op, batch)
    }

    /// Whether the operation can be captured in a CUDA graph with this batch.
    fn can_capture(&self, _: &Op, _: &DecodeBatch) -> bool {
        false
    }

    /// Returns `a [m, k] × b [k, n]` in `dtype`, which is float32 or the kernels' precision.
    ///
    /// Either operand may be a transposed view, and a dense one is first rounded to the kernels' precision. The CPU
    /// kernels also take a `b` in float16 or bfloat16, whatever their precision.
    fn matmul(&self, a: &Tensor, b: &Weight, dtype: DType) -> Result<Tensor>;

    /// Computes `c += scale × a × b`, with operands as for [`matmul`](Self::matmul).
    fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Weight) -> Result<()>;

    /// Copies `from` into `to`. Each is in float32 or the kernels' precision.
    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()>;

    /// Returns a copy of `x` in `dtype`, which never shares storage with `x`.
    fn convert(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let converted = Tensor::zeros(x.shape(), dtype, self.device())?;
        self.copy(&converted, x)?;
        Ok(converted)
    }

    /// Returns zeros in float32 or the kernels' precision. The CPU kernels clear the memory on all threads.
    fn zeros(&self, shape: &Shape, dtype: DType) -> Result<Tensor> {
        Tensor::zeros(shape, dtype, self.device())
    }

    /// Computes `x [rows, width] += y`, where `y` has the same shape or is `[width]`.
    fn add(&self, x: &Tensor, y: &Tensor) -> Result<()>;

    /// Adds every row of `x [rows, width]` to `sum [width]`.
    fn add_rows(&self, sum: &Tensor, x: &Tensor) -> Result<()>;

    /// Returns the given rows of `table [_, width]`, in the kernels' precision.
    fn gather(&self, table: &Tensor, rows: &Indices) -> Result<Tensor>;

    /// Computes `table[rows[i]] += x[i]`. A row may occur more than once.
    fn scatter_add(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()>;

    /// Computes `table[rows[i]] = x[i]`. The rows must be distinct.
    fn scatter(&self, table: &Tensor, rows: &Indices, x: &Tensor) -> Result<()>;

    /// Adds `residual` to `x` in place, and returns the RMSNorm or LayerNorm of the sum. The length of `norm.weight`
    /// and its groups decide whether it normalises each row or each head of a row.
    fn norm(&self, x: &Tensor, residual: Option<&Tensor>, norm: &NormWeights) -> Result<Tensor>;

    /// Overwrites `d` with the gradient of `x` plus `d_residual`, which is the gradient that reaches `x` through the
    /// residual connection. Adds to the gradients of the weight and the bias.
    fn norm_backward(
        &self,
        d: &Tensor,
        d_residual: Option<&Tensor>,
        x: &Tensor,
        norm: &NormWeights,
        gradients: NormGradients,
    ) -> Result<()>;

    /// Returns the cosines and sines of `position × frequency`. The angles are rounded to float32, as in transformers.
    fn rotation(&self, rope: &Rope, positions: &Indices) -> Result<Rotation>;

    /// Applies RoPE to `x [tokens, heads × size]` in place. The inverse rotation is its backward pass.
    fn rotate(&self, x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()>;

    /// Returns `activation(x)`, multiplied by `up` if the layer is gated.
    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor>;

    /// Overwrites `d` with the gradient of `x`, and `up` with its own gradient.
    fn activate_backward(&self, activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()>;

    /// Computes causal attention over the segments of a packed batch.
    fn attend(&self, input: &Qkv, heads: Heads, segments: &Segments) -> Result<AttentionOutput>;

    /// Returns the gradients of the queries, keys and values.
    fn attend_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &AttentionOutput,
        heads: Heads,
        segments: &Segments,
    ) -> Result<Qkv>;

    /// Computes paged attention, with one query for each sequence. The keys and values of `input` are the KV cache,
    /// `[slots, KV heads × size]`.
    fn attend_paged(&self, input: &Qkv, heads: Heads, pages: &PageTables) -> Result<AttentionOutput>;

    /// Selects each token's blocks of keys for block-sparse attention. Ties go to the lower index, and a product that
    /// is NaN counts as 0. The indexer has no gradient.
    fn select_blocks(&self, input: &IndexerInput, segments: &Segments) -> Result<BlockSelection>;

    /// Selects blocks for one query of each sequence. The keys of `input` are the indexer's cache, `[slots, size]`.
    fn select_blocks_paged(&self, input: &IndexerInput, pages: &PageTables) -> Result<BlockSelection>;

    /// Computes causal attention over each token's selected blocks and its unfinished block. The heads have no sliding
    /// window and no soft cap.
    fn attend_sparse(
        &self,
        input: &Qkv,
        heads: Heads,
        selection: &BlockSelection,
        segments: &Segments,
    ) -> Result<AttentionOutput>;

    /// Returns the gradients of the queries, keys and values.
    fn attend_sparse_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &AttentionOutput,
        heads: Heads,
        selection: &BlockSelection,
        segments: &Segments,
    ) -> Result<Qkv>;

    /// Like [`attend_paged`](Self::attend_paged), over each sequence's selected blocks and its unfinished block.
    fn attend_sparse_paged(
        &self,
        input: &Qkv,
        heads: Heads,
        selection: &BlockSelection,
        pages: &PageTables,
    ) -> Result<AttentionOutput>;

    /// Adds attention sinks: each head's softmax gets one more logit, from float32 `sinks [query heads]`, which has no
    /// value vector. [`attend_backward`](Self::attend_backward) needs no change if it is given this result.
    fn sink(&self, attended: AttentionOutput, sinks: &Tensor) -> Result<AttentionOutput>;

    /// Adds to the gradient of the sinks. `attended` is the result of [`sink`](Self::sink).
    fn sink_backward(&self, d: &Tensor, attended: &AttentionOutput, sinks: &Tensor, d_sinks: &Tensor) -> Result<()>;

    /// Selects each token's experts from float32 `logits [tokens, experts]`. For route replay, a token keeps its
    /// `given` experts, unless they are [`UNROUTED`].
    fn route(&self, logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<Routes>;

    /// Returns the gradient of the router's logits, from `d`, the gradient of the routing weights. Both are float32.
    fn route_backward(&self, d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Result<Tensor>;

    /// Computes a grouped GEMM: the rows of `a` in `starts[i]..starts[i + 1]` are multiplied by matrix `i` of `b`. If
    /// `c` is given, the product is added to it and `c` is returned.
    fn matmul_groups(&self, c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Result<Tensor>;

    /// Adds to each group of rows of `x` its own row of `biases [groups × width]`.
    fn add_groups(&self, x: &Tensor, biases: &Tensor, starts: &[usize]) -> Result<()> {
        for (rows, bias) in experts::with_biases(x, biases, starts)? {
            self.add(&rows, &bias)?;
        }
        Ok(())
    }

    /// Adds the rows of each group of `d` to that group's row of `d_biases [groups × width]`.
    fn add_groups_backward(&self, d_biases: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()> {
        for (rows, d_bias) in experts::with_biases(d, d_biases, starts)? {
            self.add_rows(&d_bias, &rows)?;
        }
        Ok(())
    }

    /// Adds each group's `aᵀ × d` to its matrix in `d_b`, which must be dense, float32 and not transposed.
    fn matmul_groups_backward(&self, d_b: &Stack, a: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()>;

    /// Returns each token's weighted sum of its experts' outputs `x [pairs, width]`. `places` has each pair's row of
    /// `x`, and `weights` is float32 `[tokens, top_k]`.
    fn combine(&self, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor>;

    /// Overwrites `x` with its own gradient, and returns the gradient of the weights.
    fn combine_backward(&self, d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor>;

    /// Computes a causal depthwise convolution of `x [tokens, channels]`. Each row of the scan's float32 `states`
    /// holds the last `[(taps - 1) × dilation, channels]` inputs, the oldest first.
    fn convolve(&self, x: &Tensor, filter: &Filter, states: &Tensor, scan: &Scan) -> Result<Tensor>;

    /// Returns the gradient of `x`, and adds to the gradient of the weight.
    fn convolve_backward(
        &self,
        d: &Tensor,
        x: &Tensor,
        filter: &Filter,
        scan: &Scan,
        d_weight: Gradient,
    ) -> Result<Tensor>;

    /// Computes the gated delta rule, `[tokens, value heads × value size]`, and fills in the scan's float32 `states`.
    fn delta_rule(&self, input: &DeltaInput, states: &Tensor, scan: &Scan) -> Result<Tensor>;

    /// Returns the gradients of the per-token inputs, and adds to those of the parameters. It recomputes the states,
    /// since saving them would take more memory than all other activations.
    fn delta_rule_backward(
        &self,
        d: &Tensor,
        input: &DeltaInput,
        scan: &Scan,
        gradients: DeltaParameterGradients,
    ) -> Result<DeltaGradients>;

    /// Computes Mamba-2's selective scan, `[tokens, heads × size]`, and fills in the scan's float32 `states`.
    fn selective_scan(&self, input: &MambaInput, states: &Tensor, scan: &Scan) -> Result<Tensor>;

    /// Returns the gradients of the per-token inputs, and adds to those of the parameters. It recomputes the states.
    fn selective_scan_backward(
        &self,
        d: &Tensor,
        input: &MambaInput,
        scan: &Scan,
        gradients: MambaParameterGradients,
    ) -> Result<MambaGradients>;

    /// Returns the mean of `sigmoid(gate) × x` over the residual streams. It maps `[rows, streams × width]` to `[rows,
    /// width]`.
    fn gated_mean(&self, gate: &Tensor, x: &Tensor, streams: usize) -> Result<Tensor>;

    /// Returns `[rows, streams × width]`, in which each stream is its weight times `x [rows, width]`, plus its part of
    /// `residual`. `weights` is float32 `[rows, streams]`, or one row for all.
    fn broadcast_streams(&self, x: &Tensor, weights: &Tensor, residual: Option<&Tensor>) -> Result<Tensor>;

    /// Returns float32 `[rows, streams]`: the dot product of each stream of `x [rows, streams × width]` with `y [rows,
    /// width]`.
    fn dot_streams(&self, x: &Tensor, y: &Tensor) -> Result<Tensor>;

    /// Lowers the logits of the tokens that a row's mask does not allow, until their probability is exactly 0. `logits`
    /// is float32 `[rows, vocabulary]`, and is changed in place.
    fn mask_logits(&self, logits: &Tensor, masks: &[Option<&TokenMask>]) -> Result<()> {
        let bias = Tensor::zeros(logits.shape(), DType::F32, &Device::Cpu)?;
        Cpu.mask_logits(&bias, masks)?;
        self.add(logits, &bias.to_device(self.device())?)
    }

    /// Returns the target's log-probability and the entropy under `softmax(logits / temperature)`, for each row of
    /// float32 `logits [rows, vocabulary]`.
    fn token_stats(&self, logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>>;

    /// Returns the gradient of `logits` in the kernels' precision. It may reuse the memory of `logits`.
    fn token_stats_backward(&self, logits: Tensor, rows: &[TokenGradient], temperature: f32) -> Result<Tensor>;

    /// Returns, for each row, the divergence between `softmax(logits / temperature)` and the same of `teacher`. Both
    /// are float32 `[rows, vocabulary]`.
    ///
    /// The second result is the gradient of the divergences' weighted sum with respect to `logits`. It is in the
    /// kernels' precision, and may reuse the memory of `logits`.
    fn divergence(
        &self,
        logits: Tensor,
        teacher: &Tensor,
        weights: &[f32],
        kind: Divergence,
        temperature: f32,
    ) -> Result<(Vec<f32>, Tensor)> {
        let (values, gradient) = reference::divergence(&logits, teacher, weights, kind, temperature)?;
        Ok((values, gradient.to_dtype(self.precision())?))
    }

    /// Samples tokens from rows of `logits [rows, vocabulary]`, by inverting the CDF in the order of token ids.
    fn sample(&self, logits: &Tensor, draws: &[SampleRequest]) -> Result<Vec<SampledToken>>;

    /// Returns the most likely tokens of the requested rows of float32 `logits [rows, vocabulary]`.
    fn top_tokens(&self, logits: &Tensor, requests: &[TopRequest]) -> Result<Vec<TopTokens>> {
        requests.iter().map(|request| reference::top_tokens(logits, request)).collect()
    }

    /// Returns the sum of squares of each tensor.
    fn sum_squares(&self, tensors: &[&Tensor]) -> Result<Vec<f64>>;

    /// Takes one AdamW step, which updates `weight` and the first and second `moments` in place.
    fn adamw(&self, weight: &Tensor, gradient: &Tensor, moments: &[Tensor; 2], step: &AdamStep) -> Result<()>;
}
