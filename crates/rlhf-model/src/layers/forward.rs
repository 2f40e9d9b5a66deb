//! The operations that a forward pass is built from. Each layer is written once against this trait, so the sampler and
//! the trainer compute the same thing. A packed batch runs each operation immediately, and a decode step turns it into
//! an [`Op`](rlhf_kernels::Op).

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Activation, DeltaInput, Qkv, Routes, Stack};

use crate::layers::core_attention::CoreAttention;
use crate::layers::embedding::Embedding;
use crate::layers::expert_parallel::LocalExperts;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::projection::Projection;
use crate::layers::router::Router;
use crate::layers::runtime::Runtime;
use crate::params::AxisPartition;

/// Activations are `[rows, _]`.
pub(crate) trait Forward {
    /// What attention saves for the backward pass.
    type AttentionSaved;
    /// How an MoE layer's rows were sorted by expert.
    type Dispatch;

    fn runtime(&self) -> Runtime<'_>;

    fn embed(&mut self, embedding: &Embedding) -> Result<Tensor>;

    /// Announces that the operations that follow belong to this block.
    fn enter_block(&mut self, layer: usize);

    /// Returns the block's output rows of `x`. These are all the rows, except in the last block of a packed batch.
    fn select_output_rows(&self, x: &Tensor) -> Result<Tensor>;

    /// Adds `residual` to `x` in place, and returns the normalised sum. Without a `norm`, it returns the sum.
    fn norm(&mut self, norm: Option<&Norm>, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor>;

    /// Computes `x += y`, where `y` is one row or has the shape of `x`.
    fn add(&mut self, x: &Tensor, y: &Tensor) -> Result<()>;

    /// Computes `x += residual`. An implementation may fuse the addition into the next `norm`, which must therefore be
    /// that of `x`.
    fn add_residual(&mut self, x: &Tensor, residual: &Tensor) -> Result<()> {
        self.add(x, residual)
    }

    /// All-reduces `x` in place over the tensor-parallel group.
    fn all_reduce(&mut self, x: &Tensor) -> Result<()>;

    fn linear(&mut self, linear: &Linear, x: &Tensor) -> Result<Tensor>;

    /// The results may be column ranges of one matrix. Only `activate`, `attend` and `concatenate` accept such views.
    fn project(&mut self, projection: &Projection, x: &Tensor) -> Result<Vec<Tensor>>;

    fn activate(&mut self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor>;

    /// Concatenates views of rank 3 along their last axis, into a contiguous tensor.
    fn concatenate(&mut self, parts: &[Tensor]) -> Result<Tensor>;

    /// Adds the `biases` of the queries, keys and values, and then runs `attend`.
    fn attend(
        &mut self,
        attend: &CoreAttention,
        qkv: Qkv,
        biases: [Option<Tensor>; 3],
    ) -> Result<(Tensor, Self::AttentionSaved)>;

    fn convolve(&mut self, x: &Tensor, weight: &Tensor) -> Result<Tensor>;

    fn delta_rule(&mut self, input: &DeltaInput) -> Result<Tensor>;

    /// Returns the router's float32 logits, and the routes.
    fn route(&mut self, router: &Router, x: &Tensor) -> Result<(Tensor, Routes)>;

    /// Whether `dispatch` and `combine` implement expert parallelism, with an all-gather and a reduce-scatter. If not,
    /// the layer calls `expert_parallel_forward`.
    fn gathers_rows_for_experts(&self) -> bool {
        false
    }

    /// Returns a row of `x` for each pair of a token and an expert, sorted by expert. With an `expert_partition`, the
    /// rows are every rank's pairs for this rank's experts.
    fn dispatch(
        &mut self,
        router: &Router,
        expert_partition: Option<&AxisPartition>,
        x: &Tensor,
        routes: &Routes,
    ) -> Result<(Tensor, Self::Dispatch)>;

    /// Returns the experts' outputs for this rank's pairs, using one all-to-all to dispatch and one to combine.
    fn expert_parallel_forward(
        &mut self,
        router: &Router,
        experts: LocalExperts,
        x: &Tensor,
        routes: &Routes,
    ) -> Result<(Tensor, Self::Dispatch)>;

    /// Computes a grouped GEMM, and adds the `bias`. Without a `dispatch`, the groups are of equal size.
    fn matmul_groups(
        &mut self,
        a: &Tensor,
        b: Stack,
        bias: Option<Tensor>,
        dispatch: Option<&Self::Dispatch>,
    ) -> Result<Tensor>;

    /// Returns each token's weighted sum of its rows of `x`. Without a `dispatch`, the rows are in token order.
    fn combine(&mut self, x: &Tensor, weights: &Tensor, dispatch: Option<&Self::Dispatch>) -> Result<Tensor>;

    fn scale(&mut self, x: &Tensor, factor: f32) -> Result<Tensor> {
        if factor == 1.0 { Ok(x.clone()) } else { self.activate(Activation::Linear(factor), x, None) }
    }

    /// Copies a view of `[rows, n, width]` into a contiguous `[rows, n × width]`.
    fn flatten(&mut self, view: Tensor) -> Result<Tensor> {
        Ok(self.concatenate(&[view])?.flatten_from(1)?)
    }
}
