//! The part of a block that lets a token see the tokens before it: attention, or a recurrent layer.

use anyhow::{Result, bail};
use candle_core::Tensor;
use rlhf_kernels::CacheKind;

use crate::layers::attention::{Attention, AttentionSaved};
use crate::layers::convolution::{ShortConvolution, ShortConvolutionSaved};
use crate::layers::core_attention::CoreAttentionSaved;
use crate::layers::delta_net::{DeltaNet, DeltaNetSaved};
use crate::layers::forward::Forward;
use crate::layers::latent::{LatentAttention, LatentSaved};
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;

pub(crate) enum Mixer {
    Attention(Attention),
    Latent(Box<LatentAttention>),
    DeltaNet(DeltaNet),
    Convolution(ShortConvolution),
}

pub(crate) enum MixerSaved<Attended> {
    Attention(AttentionSaved<Attended>),
    Latent(LatentSaved<Attended>),
    DeltaNet(DeltaNetSaved),
    Convolution(ShortConvolutionSaved),
}

impl Mixer {
    /// Maps `[tokens, hidden]` to `[output rows, hidden]`.
    pub fn forward<F: Forward>(&self, pass: &mut F, x: Tensor) -> Result<(Tensor, MixerSaved<F::AttentionSaved>)> {
        match self {
            Self::Attention(layer) => layer.forward(pass, x).map(|(y, saved)| (y, MixerSaved::Attention(saved))),
            Self::Latent(layer) => layer.forward(pass, x).map(|(y, saved)| (y, MixerSaved::Latent(saved))),
            Self::DeltaNet(layer) => layer.forward(pass, x).map(|(y, saved)| (y, MixerSaved::DeltaNet(saved))),
            Self::Convolution(layer) => layer.forward(pass, x).map(|(y, saved)| (y, MixerSaved::Convolution(saved))),
        }
    }

    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: MixerSaved<CoreAttentionSaved>,
        d: &Tensor,
    ) -> Result<Tensor> {
        match (self, saved) {
            (Self::Attention(layer), MixerSaved::Attention(saved)) => layer.backward(back, x, saved, d),
            (Self::Latent(layer), MixerSaved::Latent(saved)) => layer.backward(back, x, saved, d),
            (Self::DeltaNet(layer), MixerSaved::DeltaNet(saved)) => layer.backward(back, x, saved, d),
            (Self::Convolution(layer), MixerSaved::Convolution(saved)) => layer.backward(back, x, saved, d),
            _ => bail!("a mixer was given the activations of another kind of layer"),
        }
    }

    /// Returns what the layer caches for each sequence during decoding.
    pub fn cache(&self) -> CacheKind {
        match self {
            Self::Attention(layer) => layer.attend.cache(),
            Self::Latent(layer) => layer.attend.cache(),
            Self::DeltaNet(layer) => layer.cache(),
            Self::Convolution(layer) => layer.cache(),
        }
    }

    pub fn linears(&self) -> Vec<&Linear> {
        let (projection, output) = match self {
            Self::Attention(layer) => (&layer.projection, &layer.output),
            Self::DeltaNet(layer) => (&layer.projection, &layer.output),
            Self::Convolution(layer) => (&layer.projection, &layer.output),
            Self::Latent(layer) => {
                let narrowing = layer.query_down.iter().map(|(linear, _)| linear);
                return narrowing.chain([&layer.query, &layer.kv_down, &layer.output]).collect();
            }
        };
        projection.linears.iter().chain([output]).collect()
    }

    /// Estimates the number of activations that are saved for each token.
    pub fn saved_width(&self) -> usize {
        match self {
            Self::Attention(layer) => layer.saved_width(),
            Self::Latent(layer) => layer.saved_width(),
            Self::DeltaNet(layer) => layer.saved_width(),
            Self::Convolution(layer) => 4 * layer.convolution.channels,
        }
    }
}
