//! The operations that a forward pass is built from. Each layer is written once against this trait, so the sampler and
//! the trainer compute the same thing. A packed batch runs each operation immediately, and a decode step turns it into
//! an [`Op`](rlhf_kernels::Op).

use std::sync::Arc;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Activation, DeltaInput, Filter, Indices, MambaInput, NgramHash, Qkv, Routes, Stack};

use crate::layers::core_attention::{CoreAttention, CoreAttentionSaved};
use crate::layers::embedding::{Embedding, Table};
use crate::layers::expert_parallel::LocalExperts;
use crate::layers::experts::PackedDispatch;
use crate::layers::indexer::IndexerOutput;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::projection::Projection;
use crate::layers::router::Router;
use crate::layers::runtime::Runtime;
use crate::params::AxisPartition;

/// The types that a kind of forward pass saves.
pub(crate) trait SavedTypes {
    /// What attention saves for the backward pass.
    type Attention;
    /// How an MoE layer's rows were sorted by expert.
    type Dispatch;
}

/// What a packed batch saves. Only it has a backward pass.
pub(crate) enum PackedSaved {}

impl SavedTypes for PackedSaved {
    type Attention = CoreAttentionSaved;
    type Dispatch = PackedDispatch;
}

pub(crate) type AttentionSavedBy<F> = <<F as Forward>::Saved as SavedTypes>::Attention;
pub(crate) type DispatchOf<F> = <<F as Forward>::Saved as SavedTypes>::Dispatch;

/// Activations are `[rows, _]`.
pub(crate) trait Forward {
    type Saved: SavedTypes;

    fn runtime(&self) -> Runtime<'_>;

    /// Returns the largest number of tokens that any row attends to, if no later pass continues these sequences.
    fn longest_context(&self) -> Option<usize> {
        None
    }

    /// Returns this rank's part of the rows' embeddings, before they are all-reduced and scaled.
    fn embed(&mut self, embedding: &Embedding) -> Result<Tensor>;

    /// Returns this rank's part of the embeddings of the rows' n-grams. A packed batch also returns their rows of the
    /// table.
    fn embed_ngrams(&mut self, table: &Table, hash: &Arc<NgramHash>) -> Result<(Tensor, Indices)>;

    /// Announces that the operations that follow belong to this block.
    fn enter_block(&mut self, layer: usize);

    /// Returns the block's output rows of `x`. These are all the rows, except in the last block of a packed batch.
    fn select_output_rows(&self, x: &Tensor) -> Result<Tensor>;

    /// Adds `residual` to `x` in place, and returns the normalised sum. Without a `norm`, it returns the sum.
    fn norm(&mut self, norm: Option<&Norm>, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor>;

    /// Computes `x += y`, where `y` is one row or has the shape of `x`.
    fn add(&mut self, x: &Tensor, y: &Tensor) -> Result<()>;

    /// All-reduces `x` in place over the tensor-parallel group.
    fn all_reduce(&mut self, x: &Tensor) -> Result<()>;

    fn linear(&mut self, linear: &Linear, x: &Tensor) -> Result<Tensor>;

    fn linear_in_float32(&mut self, linear: &Linear, x: &Tensor) -> Result<Tensor>;

    /// The results may be column ranges of one matrix. Only `activate`, `attend`, `concatenate` and `contiguous` accept
    /// such views.
    fn project(&mut self, projection: &Projection, x: &Tensor) -> Result<Vec<Tensor>>;

    fn activate(&mut self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor>;

    /// Concatenates views of rank 3 along their last axis, into a contiguous tensor.
    fn concatenate(&mut self, parts: &[Tensor]) -> Result<Tensor>;

    /// Applies the model's RoPE with this index to `x`, in place.
    fn rotate(&mut self, x: &Tensor, rope: usize) -> Result<()>;

    /// Adds the `biases` of the queries, keys and values, and then runs `attend`. With an `indexer`, it is sparse.
    fn attend(
        &mut self,
        attend: &CoreAttention,
        qkv: Qkv,
        biases: [Option<Tensor>; 3],
        indexer: Option<IndexerOutput>,
    ) -> Result<(Tensor, AttentionSavedBy<Self>)>;

    /// Attends with rotated queries to the keys and values of the earlier layer that has the same cache.
    fn attend_to_shared(&mut self, attend: &CoreAttention, query: Tensor) -> Result<(Tensor, AttentionSavedBy<Self>)>;

    /// This and the next two are recurrent. `cache` is the index of the cache that holds their states in decoding.
    fn convolve(&mut self, x: &Tensor, filter: &Filter, cache: usize) -> Result<Tensor>;

    fn delta_rule(&mut self, input: &DeltaInput, cache: usize) -> Result<Tensor>;

    fn selective_scan(&mut self, input: &MambaInput, cache: usize) -> Result<Tensor>;

    /// This and the next two call the [`Kernels`](rlhf_kernels::Kernels) of the same names.
    fn gated_mean(&mut self, gate: &Tensor, x: &Tensor, streams: usize) -> Result<Tensor>;

    fn broadcast_streams(&mut self, x: &Tensor, weights: &Tensor, residual: Option<&Tensor>) -> Result<Tensor>;

    fn dot_streams(&mut self, x: &Tensor, y: &Tensor) -> Result<Tensor>;

    /// Selects each row's experts from the router's float32 logits.
    fn route(&mut self, router: &Router, logits: &Tensor) -> Result<Routes>;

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
    ) -> Result<(Tensor, DispatchOf<Self>)>;

    /// Returns the experts' outputs for this rank's pairs, using one all-to-all to dispatch and one to combine.
    fn expert_parallel_forward(
        &mut self,
        router: &Router,
        experts: LocalExperts,
        x: &Tensor,
        routes: &Routes,
    ) -> Result<(Tensor, DispatchOf<Self>)>;

    /// Computes a grouped GEMM, and adds the `bias`. Without a `dispatch`, the groups are of equal size.
    fn matmul_groups(
        &mut self,
        a: &Tensor,
        b: Stack,
        bias: Option<Tensor>,
        dispatch: Option<&DispatchOf<Self>>,
    ) -> Result<Tensor>;

    /// Returns each token's weighted sum of its rows of `x`. Without a `dispatch`, the rows are in token order.
    fn combine(&mut self, x: &Tensor, weights: &Tensor, dispatch: Option<&DispatchOf<Self>>) -> Result<Tensor>;

    fn scale(&mut self, x: &Tensor, factor: f32) -> Result<Tensor> {
        if factor == 1.0 { Ok(x.clone()) } else { self.activate(Activation::Linear(factor), x, None) }
    }

    /// Returns a column range of a matrix as a contiguous tensor, which may or may not be a copy.
    fn contiguous(&mut self, x: &Tensor) -> Result<Tensor> {
        if x.is_contiguous() { Ok(x.clone()) } else { self.flatten(x.unsqueeze(1)?) }
    }

    /// Copies a view of `[rows, n, width]` into a contiguous `[rows, n × width]`.
    fn flatten(&mut self, view: Tensor) -> Result<Tensor> {
        Ok(self.concatenate(&[view])?.flatten_from(1)?)
    }
}
