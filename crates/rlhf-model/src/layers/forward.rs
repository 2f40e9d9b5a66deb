//! What a forward pass is made of. Each layer is written once, in these terms, so the sampler and the trainer compute
//! the same thing: a pack does each part at once, and a decoding step turns it into an operation.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Activation, DeltaInput, Qkv, Routes, Stack};

use crate::layers::attend::Attend;
use crate::layers::embedding::Embedding;
use crate::layers::expert_parallel::HeldExperts;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::projection::Projection;
use crate::layers::router::Router;
use crate::layers::runtime::Runtime;
use crate::params::Parts;

/// Tensors are `[rows, _]`.
pub(crate) trait Forward {
    /// What attention leaves for the backward pass.
    type Attended;
    /// The order of a mixture's rows.
    type Sorting;

    fn runtime(&self) -> Runtime<'_>;

    fn embed(&mut self, embedding: &Embedding) -> Result<Tensor>;

    /// What follows belongs to this block.
    fn enter(&mut self, layer: usize);

    /// The rows that are wanted of this block.
    fn select(&self, x: &Tensor) -> Result<Tensor>;

    /// Adds `residual` to `x` first. With no norm, that is the result.
    fn norm(&mut self, norm: Option<&Norm>, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor>;

    /// `x += y`, which is one row or has the same shape.
    fn add(&mut self, x: &Tensor, y: &Tensor) -> Result<()>;

    /// The same, or has the next `norm`, which must be that of `x`, do so.
    fn add_residual(&mut self, x: &Tensor, residual: &Tensor) -> Result<()> {
        self.add(x, residual)
    }

    /// As [`Runtime::sum_shares`].
    fn sum_shares(&mut self, x: &Tensor) -> Result<()>;

    fn linear(&mut self, linear: &Linear, x: &Tensor) -> Result<Tensor>;

    /// The results may be columns of one matrix, which only `activate`, `attend` and `concatenate` take.
    fn project(&mut self, projection: &Projection, x: &Tensor) -> Result<Vec<Tensor>>;

    fn activate(&mut self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor>;

    /// Joins views of rank 3 along their last axis, into a contiguous tensor.
    fn concatenate(&mut self, parts: &[Tensor]) -> Result<Tensor>;

    /// Adds the `biases` first.
    fn attend(&mut self, attend: &Attend, qkv: Qkv, biases: [Option<Tensor>; 3]) -> Result<(Tensor, Self::Attended)>;

    fn convolve(&mut self, x: &Tensor, weight: &Tensor) -> Result<Tensor>;

    fn delta_rule(&mut self, input: &DeltaInput) -> Result<Tensor>;

    /// Also gives the router's float32 logits.
    fn route(&mut self, router: &Router, x: &Tensor) -> Result<(Tensor, Routes)>;

    /// Whether `dispatch` and `combine` serve experts that are spread too, by an all-gather and a reduce-scatter.
    fn gathers_rows_for_experts(&self) -> bool {
        false
    }

    /// A row of `x` for each pair, sorted by expert. If the experts are `spread`, every rank's pairs for this rank's.
    fn dispatch(
        &mut self,
        router: &Router,
        spread: Option<&Parts>,
        x: &Tensor,
        routes: &Routes,
    ) -> Result<(Tensor, Self::Sorting)>;

    /// Otherwise, for experts that are spread: their results for this rank's pairs, by an all-to-all each way.
    fn consult(
        &mut self,
        router: &Router,
        held: HeldExperts,
        x: &Tensor,
        routes: &Routes,
    ) -> Result<(Tensor, Self::Sorting)>;

    /// With no sorting, the groups share the rows equally.
    fn matmul_groups(
        &mut self,
        a: &Tensor,
        b: Stack,
        bias: Option<Tensor>,
        sorting: Option<&Self::Sorting>,
    ) -> Result<Tensor>;

    /// With no sorting, the pairs are in the tokens' order.
    fn combine(&mut self, x: &Tensor, weights: &Tensor, sorting: Option<&Self::Sorting>) -> Result<Tensor>;

    fn scale(&mut self, x: &Tensor, factor: f32) -> Result<Tensor> {
        if factor == 1.0 { Ok(x.clone()) } else { self.activate(Activation::Linear(factor), x, None) }
    }

    /// A view of `[rows, n, _]` as a contiguous `[rows, n × _]`.
    fn flatten(&mut self, view: Tensor) -> Result<Tensor> {
        Ok(self.concatenate(&[view])?.flatten_from(1)?)
    }
}
