//! The part of a block that works on each token alone.

use anyhow::{Result, bail};
use candle_core::Tensor;

use crate::layers::experts::{Experts, ExpertsSaved, Sorted};
use crate::layers::forward::Forward;
use crate::layers::layout::Backward;
use crate::layers::linear::Linear;
use crate::layers::mlp::{Mlp, MlpSaved};

pub(crate) enum FeedForward {
    Dense(Mlp),
    Experts(Box<Experts>),
}

pub(crate) enum FeedForwardSaved<Sorting> {
    Dense(MlpSaved),
    Experts(Box<ExpertsSaved<Sorting>>),
}

impl From<Experts> for FeedForward {
    fn from(experts: Experts) -> Self {
        Self::Experts(experts.into())
    }
}

const MISMATCH: &str = "a feed-forward layer was given another's activations";

impl FeedForward {
    /// All of the forward pass that the backward one needs.
    pub fn expand<F: Forward>(&self, pass: &mut F, x: &Tensor) -> Result<FeedForwardSaved<F::Sorting>> {
        match self {
            Self::Dense(it) => it.expand(pass, x).map(FeedForwardSaved::Dense),
            Self::Experts(it) => it.expand(pass, x).map(|saved| FeedForwardSaved::Experts(saved.into())),
        }
    }

    pub fn contract<F: Forward>(&self, pass: &mut F, saved: &FeedForwardSaved<F::Sorting>) -> Result<Tensor> {
        match (self, saved) {
            (Self::Dense(it), FeedForwardSaved::Dense(saved)) => it.contract(pass, saved),
            (Self::Experts(it), FeedForwardSaved::Experts(saved)) => it.contract(pass, saved),
            _ => bail!(MISMATCH),
        }
    }

    pub fn backward(
        &self,
        back: Backward,
        x: impl FnOnce() -> Result<Tensor>,
        saved: FeedForwardSaved<Sorted>,
        d: &Tensor,
    ) -> Result<Tensor> {
        match (self, saved) {
            (Self::Dense(it), FeedForwardSaved::Dense(saved)) => it.backward(back, x, saved, d),
            (Self::Experts(it), FeedForwardSaved::Experts(saved)) => it.backward(back, x, *saved, d),
            _ => bail!(MISMATCH),
        }
    }

    pub fn experts(&self) -> Option<&Experts> {
        if let Self::Experts(experts) = self { Some(experts) } else { None }
    }

    /// The MLP that every token goes through.
    pub fn dense(&self) -> Option<&Mlp> {
        match self {
            Self::Dense(mlp) => Some(mlp),
            Self::Experts(it) => it.shared.as_ref(),
        }
    }

    pub fn linears(&self) -> Vec<&Linear> {
        match self {
            Self::Dense(it) => it.linears().collect(),
            Self::Experts(it) => it.linears().collect(),
        }
    }

    /// About how many activations it keeps of each token.
    pub fn saved_width(&self, hidden: usize) -> usize {
        match self {
            Self::Dense(it) => it.saved_width(),
            Self::Experts(it) => it.saved_width(hidden),
        }
    }
}
