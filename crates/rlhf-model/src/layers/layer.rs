//! Every kind of layer that a block can have. A *mixer* lets a token see the tokens before it, and is attention or a
//! recurrent layer. The feed-forward layers work on each token separately.

use anyhow::{Context, Result, bail};
use candle_core::Tensor;
use rlhf_kernels::BlockSparsity;

use crate::layers::attention::{Attention, AttentionSaved};
use crate::layers::convolution::{ShortConvolution, ShortConvolutionSaved};
use crate::layers::core_attention::CoreAttention;
use crate::layers::delta_net::{DeltaNet, DeltaNetSaved};
use crate::layers::experts::{Experts, ExpertsSaved};
use crate::layers::forward::{Forward, PackedSaved, SavedTypes};
use crate::layers::latent::{LatentAttention, LatentSaved};
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::mamba::{Mamba, MambaSaved};
use crate::layers::mlp::{Mlp, MlpSaved};
use crate::layers::ngrams::{NgramLayer, NgramSaved};
use crate::layers::per_layer::{PerLayerGate, PerLayerGateSaved};
use crate::layers::shared_kv::{SharedKvAttention, SharedKvSaved};
use crate::layers::sublayer::{Sublayer, SublayerSaved};

pub(crate) enum Layer {
    Attention(Box<Attention>),
    SharedKv(Box<SharedKvAttention>),
    Latent(Box<LatentAttention>),
    DeltaNet(Box<DeltaNet>),
    Mamba(Box<Mamba>),
    Convolution(ShortConvolution),
    Mlp(Mlp),
    Experts(Box<Experts>),
    /// The sum of several feed-forward layers of the same input, each with its own norms.
    Parallel(Vec<Sublayer>),
    PerLayerGate(PerLayerGate),
    Ngrams(Box<NgramLayer>),
}

pub(crate) enum LayerSaved<S: SavedTypes> {
    Attention(AttentionSaved<S::Attention>),
    SharedKv(SharedKvSaved<S::Attention>),
    Latent(LatentSaved<S::Attention>),
    DeltaNet(DeltaNetSaved),
    Mamba(MambaSaved),
    Convolution(ShortConvolutionSaved),
    Mlp(MlpSaved),
    Experts(Box<ExpertsSaved<S::Dispatch>>),
    Parallel(Vec<SublayerSaved<S>>),
    PerLayerGate(PerLayerGateSaved),
    Ngrams(Box<NgramSaved>),
}

/// What a layer may need besides its input.
#[derive(Clone, Copy)]
pub(crate) struct LayerContext<'a> {
    /// The per-layer embeddings of all blocks, if the model has them.
    pub per_layer: Option<&'a Tensor>,
    /// Whether the output is wanted. Activation checkpointing may need only the saved activations.
    pub needs_output: bool,
}

impl From<Experts> for Layer {
    fn from(experts: Experts) -> Self {
        Self::Experts(experts.into())
    }
}

impl Layer {
    /// Maps `[rows, hidden]` to the same shape, except that a mixer returns only the output rows. The output may be
    /// missing if it is not needed. The layer takes `x` by value, to free it as early as possible.
    pub fn forward<F: Forward>(
        &self,
        pass: &mut F,
        x: Tensor,
        context: LayerContext,
    ) -> Result<(Option<Tensor>, LayerSaved<F::Saved>)> {
        fn wrap<T, S: SavedTypes>(
            (y, saved): (Tensor, T),
            variant: impl FnOnce(T) -> LayerSaved<S>,
        ) -> (Option<Tensor>, LayerSaved<S>) {
            (Some(y), variant(saved))
        }
        Ok(match self {
            Self::Attention(layer) => wrap(layer.forward(pass, x)?, LayerSaved::Attention),
            Self::SharedKv(layer) => wrap(layer.forward(pass, x)?, LayerSaved::SharedKv),
            Self::Latent(layer) => wrap(layer.forward(pass, x)?, LayerSaved::Latent),
            Self::DeltaNet(layer) => wrap(layer.forward(pass, x)?, LayerSaved::DeltaNet),
            Self::Mamba(layer) => wrap(layer.forward(pass, x)?, LayerSaved::Mamba),
            Self::Convolution(layer) => wrap(layer.forward(pass, x)?, LayerSaved::Convolution),
            Self::Ngrams(layer) => wrap(layer.forward(pass, &x)?, |saved| LayerSaved::Ngrams(saved.into())),
            Self::PerLayerGate(layer) => {
                let embeddings = context.per_layer.context("the model has no per-layer embeddings")?;
                wrap(layer.forward(pass, &x, embeddings)?, LayerSaved::PerLayerGate)
            }
            Self::Mlp(layer) => {
                let saved = layer.start_forward(pass, &x)?;
                drop(x);
                let y = context.needs_output.then(|| layer.finish_forward(pass, &saved)).transpose()?;
                (y, LayerSaved::Mlp(saved))
            }
            Self::Experts(layer) => {
                let saved = layer.start_forward(pass, &x)?;
                drop(x);
                let y = context.needs_output.then(|| layer.finish_forward(pass, &saved)).transpose()?;
                (y, LayerSaved::Experts(saved.into()))
            }
            Self::Parallel(branches) => {
                let mut sum = None;
                let mut all_saved = Vec::new();
                for branch in branches {
                    let (y, saved) = branch.forward(pass, x.clone().into(), context)?;
                    match (&sum, y) {
                        (Some(sum), Some(y)) => pass.add(sum, &y)?,
                        (_, y) => sum = y,
                    }
                    all_saved.push(saved);
                }
                (sum, LayerSaved::Parallel(all_saved))
            }
        })
    }

    /// Returns the gradient of the input, and leaves `d` unchanged. `x` recomputes the input, and is called as late as
    /// possible to save memory.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: &dyn Fn() -> Result<Tensor>,
        saved: LayerSaved<PackedSaved>,
        d: &Tensor,
    ) -> Result<Tensor> {
        match (self, saved) {
            (Self::Attention(layer), LayerSaved::Attention(saved)) => layer.backward(back, x, saved, d),
            (Self::SharedKv(layer), LayerSaved::SharedKv(saved)) => layer.backward(back, x, saved, d),
            (Self::Latent(layer), LayerSaved::Latent(saved)) => layer.backward(back, x, saved, d),
            (Self::DeltaNet(layer), LayerSaved::DeltaNet(saved)) => layer.backward(back, x, saved, d),
            (Self::Mamba(layer), LayerSaved::Mamba(saved)) => layer.backward(back, x, saved, d),
            (Self::Convolution(layer), LayerSaved::Convolution(saved)) => layer.backward(back, x, saved, d),
            (Self::Mlp(layer), LayerSaved::Mlp(saved)) => layer.backward(back, x, saved, d),
            (Self::Experts(layer), LayerSaved::Experts(saved)) => layer.backward(back, x, *saved, d),
            (Self::PerLayerGate(layer), LayerSaved::PerLayerGate(saved)) => layer.backward(back, x, saved, d),
            (Self::Ngrams(layer), LayerSaved::Ngrams(saved)) => layer.backward(back, x, *saved, d),
            (Self::Parallel(branches), LayerSaved::Parallel(all_saved)) => {
                let mut sum = None;
                for (branch, saved) in branches.iter().zip(all_saved) {
                    sum = Some(branch.backward(back, saved, d, sum)?);
                }
                sum.context("a parallel layer has no branches")
            }
            _ => bail!("a layer was given the activations of another kind of layer"),
        }
    }

    pub fn is_mixer(&self) -> bool {
        self.attention().is_some() || matches!(self, Self::DeltaNet(_) | Self::Mamba(_) | Self::Convolution(_))
    }

    /// Whether each tensor-parallel rank computes a partial output and a partial gradient, which are all-reduced.
    pub fn is_tensor_parallel(&self) -> bool {
        !matches!(self, Self::Parallel(_) | Self::PerLayerGate(_) | Self::Ngrams(_))
    }

    /// Whether [`forward`](Self::forward) leaves out an output that is not needed.
    pub fn can_skip_output(&self) -> bool {
        matches!(self, Self::Mlp(_) | Self::Experts(_))
    }

    pub fn attention(&self) -> Option<&CoreAttention> {
        match self {
            Self::Attention(layer) => Some(&layer.attend),
            Self::SharedKv(layer) => Some(&layer.attend),
            Self::Latent(layer) => Some(&layer.attend),
            _ => None,
        }
    }

    pub fn sparsity(&self) -> Option<BlockSparsity> {
        let Self::Attention(layer) = self else { return None };
        layer.indexer.as_ref().map(|indexer| indexer.sparsity)
    }

    pub fn experts(&self) -> Option<&Experts> {
        if let Self::Experts(experts) = self { Some(experts) } else { None }
    }

    /// Returns the MLP that every token goes through: the dense one, or an MoE layer's shared expert.
    pub fn dense_mlp(&self) -> Option<&Mlp> {
        match self {
            Self::Mlp(mlp) => Some(mlp),
            Self::Experts(layer) => layer.shared.as_ref(),
            _ => None,
        }
    }

    pub fn linears(&self) -> Vec<&Linear> {
        match self {
            Self::Attention(layer) => layer.linears().collect(),
            Self::SharedKv(layer) => vec![&layer.query, &layer.output],
            Self::Latent(layer) => layer.linears().collect(),
            Self::DeltaNet(layer) => layer.projection.linears.iter().chain([&layer.output]).collect(),
            Self::Mamba(layer) => layer.projection.linears.iter().chain([&layer.output]).collect(),
            Self::Convolution(layer) => layer.projection.linears.iter().chain([&layer.output]).collect(),
            Self::Mlp(layer) => layer.linears().collect(),
            Self::Experts(layer) => layer.linears().collect(),
            Self::Parallel(branches) => branches.iter().flat_map(Sublayer::linears).collect(),
            Self::PerLayerGate(layer) => vec![&layer.gate, &layer.output],
            Self::Ngrams(layer) => vec![&layer.key, &layer.value],
        }
    }

    /// Estimates the number of activations that are saved for each token.
    pub fn saved_width(&self, hidden: usize) -> usize {
        match self {
            Self::Attention(layer) => layer.saved_width(),
            Self::SharedKv(layer) => 3 * layer.attend.heads.query_width(),
            Self::Latent(layer) => layer.saved_width(),
            Self::DeltaNet(layer) => layer.saved_width(),
            Self::Mamba(layer) => layer.saved_width(),
            Self::Convolution(layer) => 4 * layer.convolution.channels,
            Self::Mlp(layer) => layer.saved_width(),
            Self::Experts(layer) => layer.saved_width(hidden),
            Self::Parallel(branches) => branches.iter().map(|branch| branch.saved_width(hidden) - hidden).sum(),
            Self::PerLayerGate(layer) => 2 * layer.columns.len(),
            Self::Ngrams(layer) => layer.saved_width(hidden),
        }
    }
}
