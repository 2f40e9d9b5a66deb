//! Fused operations over candle tensors, forward and backward. Internal to rlhf: nothing here is a stable interface.
//!
//! [`Kernels`] is all that a model asks of a device. [`Reference`] composes each operation from plain candle ones,
//! runs anywhere and defines what is right; [`Cpu`] is fast and is tested against it.
//!
//! Tensors are contiguous float32 unless an operation says otherwise. None is a candle variable, so no graph is
//! recorded. An operation that says it changes a tensor does so in place, and every clone sees it.

#[allow(unsafe_code)]
pub mod allocator;
#[allow(unsafe_code)]
mod cpu;
mod reference;
#[cfg(test)]
mod tests;
mod types;

use candle_core::{Device, Result, Tensor};

pub use cpu::{Cpu, instruction_set};
pub use reference::Reference;
pub use types::{
    Activation, AdamStep, Attended, Draw, Gradient, Heads, Norm, NormKind, Pages, Qkv, Rotation, Sampled, Sampling,
    Segment, TokenGradient, TokenStats,
};

pub trait Kernels: Send + Sync {
    fn device(&self) -> &Device;

    /// `a [m, k] × b [k, n]`. Either may be a transposed view, and `b` may be float16 or bfloat16.
    fn matmul(&self, a: &Tensor, b: &Tensor) -> Result<Tensor>;

    /// `c += scale × a × b`, with operands as for [`matmul`](Self::matmul).
    fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Tensor) -> Result<()>;

    /// `x [rows, width] += y`, where `y` has the same shape or is `[width]`.
    fn add(&self, x: &Tensor, y: &Tensor) -> Result<()>;

    /// `sum [width] +=` every row of `x [rows, width]`.
    fn add_rows(&self, sum: &Tensor, x: &Tensor) -> Result<()>;

    /// The given rows of `table [_, width]`, which may be float16 or bfloat16, as float32.
    fn gather(&self, table: &Tensor, rows: &[u32]) -> Result<Tensor>;

    /// `table[rows[i]] += x[i]`; rows may repeat.
    fn scatter_add(&self, table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()>;

    /// `table[rows[i]] = x[i]`; rows are distinct.
    fn scatter(&self, table: &Tensor, rows: &[u32], x: &Tensor) -> Result<()>;

    /// Normalises each run of `norm.weight`'s length in `x`: a row, or a head of a row.
    fn norm(&self, x: &Tensor, norm: &Norm) -> Result<Tensor>;

    /// Turns `d`, the gradient of the output, into that of `x`, and adds to the gradients that are given.
    fn norm_backward(&self, d: &Tensor, x: &Tensor, norm: &Norm, d_weight: Gradient, d_bias: Gradient) -> Result<()>;

    /// Applies the rotary embedding to `x [tokens, heads × size]`, or its inverse, which is also its backward pass.
    fn rotate(&self, x: &Tensor, rotation: &Rotation, inverse: bool) -> Result<()>;

    /// `activation(x)`, times `up` if the layer is gated.
    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor>;

    /// Turns `d`, the gradient of the output, into that of `x`, and `up` into its own gradient.
    fn activate_backward(&self, activation: Activation, d: &Tensor, x: &Tensor, up: Option<&Tensor>) -> Result<()>;

    /// Causal attention over packed segments, which cover the rows in order.
    fn attend(&self, input: &Qkv, heads: Heads, segments: &[Segment]) -> Result<Attended>;

    /// The gradients of the queries, keys and values, from `d`, that of the output.
    fn attend_backward(
        &self,
        d: &Tensor,
        input: &Qkv,
        output: &Attended,
        heads: Heads,
        segments: &[Segment],
    ) -> Result<Qkv>;

    /// Attention of one query for each sequence over its pages; the keys and values are the cache, `[slots, _]`.
    fn attend_paged(&self, input: &Qkv, heads: Heads, pages: &Pages) -> Result<Tensor>;

    /// Describes `softmax(logits / temperature)` and its target, for each row of `logits [rows, vocabulary]`.
    fn token_stats(&self, logits: &Tensor, targets: &[u32], temperature: f32) -> Result<Vec<TokenStats>>;

    /// Turns `logits` into their gradient.
    fn token_stats_backward(&self, logits: &Tensor, rows: &[TokenGradient], temperature: f32) -> Result<()>;

    /// Draws tokens from rows of `logits [rows, vocabulary]`, by the inverse of the distribution in token order.
    fn sample(&self, logits: &Tensor, draws: &[Draw], sampling: Sampling) -> Result<Vec<Sampled>>;

    fn sum_squares(&self, x: &Tensor) -> Result<f64>;

    /// One AdamW step, which changes `weight` and both moments.
    fn adamw(&self, weight: &Tensor, gradient: &Tensor, moments: &[Tensor; 2], step: &AdamStep) -> Result<()>;
}
