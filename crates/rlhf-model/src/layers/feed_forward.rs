//! The part of a block that works on each token separately: a dense MLP or an MoE layer.

use anyhow::{Result, bail};
use candle_core::Tensor;

use crate::layers::experts::{Experts, ExpertsSaved, PackedDispatch};
use crate::layers::forward::Forward;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::mlp::{Mlp, MlpSaved};

pub(crate) enum FeedForward {
    Dense(Mlp),
    Experts(Box<Experts>),
}

pub(crate) enum FeedForwardSaved<Dispatch> {
    Dense(MlpSaved),
    Experts(Box<ExpertsSaved<Dispatch>>),
}

impl From<Experts> for FeedForward {
    fn from(experts: Experts) -> Self {
        Self::Experts(experts.into())
    }
}

const MISMATCH: &str = "a feed-forward layer was given the activations of another kind of layer";

impl FeedForward {
    /// Runs the part of the forward pass that the backward pass needs.
    pub fn start_forward<F: Forward>(&self, pass: &mut F, x: &Tensor) -> Result<FeedForwardSaved<F::Dispatch>> {
        Ok(match self {
            Self::Dense(mlp) => FeedForwardSaved::Dense(mlp.start_forward(pass, x)?),
            Self::Experts(experts) => FeedForwardSaved::Experts(Box::new(experts.start_forward(pass, x)?)),
        })
    }

    /// Finishes the forward pass, and returns the layer's output.
    pub fn finish_forward<F: Forward>(&self, pass: &mut F, saved: &FeedForwardSaved<F::Dispatch>) -> Result<Tensor> {
        match (self, saved) {
            (Self::Dense(layer), FeedForwardSaved::Dense(saved)) => layer.finish_forward(pass, saved),
            (Self::Experts(layer), FeedForwardSaved::Experts(saved)) => layer.finish_forward(pass, saved),
            _ => bail!(MISMATCH),
        }
    }

    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: FeedForwardSaved<PackedDispatch>,
        d: &Tensor,
    ) -> Result<Tensor> {
        match (self, saved) {
            (Self::Dense(layer), FeedForwardSaved::Dense(saved)) => layer.backward(back, x, saved, d),
            (Self::Experts(layer), FeedForwardSaved::Experts(saved)) => layer.backward(back, x, *saved, d),
            _ => bail!(MISMATCH),
        }
    }

    pub fn experts(&self) -> Option<&Experts> {
        if let Self::Experts(experts) = self { Some(experts) } else { None }
    }

    /// Returns the MLP that every token goes through: the dense one, or an MoE layer's shared expert.
    pub fn dense(&self) -> Option<&Mlp> {
        match self {
            Self::Dense(mlp) => Some(mlp),
            Self::Experts(layer) => layer.shared.as_ref(),
        }
    }

    pub fn linears(&self) -> Vec<&Linear> {
        match self {
            Self::Dense(layer) => layer.linears().collect(),
            Self::Experts(layer) => layer.linears().collect(),
        }
    }

    /// Estimates the number of activations that are saved for each token.
    pub fn saved_width(&self, hidden: usize) -> usize {
        match self {
            Self::Dense(layer) => layer.saved_width(),
            Self::Experts(layer) => layer.saved_width(hidden),
        }
    }
}
