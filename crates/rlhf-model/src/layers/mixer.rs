//! The part of a block that lets a token see those before it.

use anyhow::{Result, bail};
use candle_core::Tensor;
use rlhf_kernels::Cache;

use crate::layers::attend::AttendSaved;
use crate::layers::attention::{Attention, AttentionSaved};
use crate::layers::convolution::{ShortConvolution, ShortConvolutionSaved};
use crate::layers::delta_net::{DeltaNet, DeltaNetSaved};
use crate::layers::forward::Forward;
use crate::layers::latent::{LatentAttention, LatentSaved};
use crate::layers::layout::Backward;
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
    /// From `[tokens, hidden]` to `[wanted, hidden]`.
    pub fn forward<F: Forward>(&self, pass: &mut F, x: Tensor) -> Result<(Tensor, MixerSaved<F::Attended>)> {
        match self {
            Self::Attention(it) => it.forward(pass, x).map(|(y, saved)| (y, MixerSaved::Attention(saved))),
            Self::Latent(it) => it.forward(pass, x).map(|(y, saved)| (y, MixerSaved::Latent(saved))),
            Self::DeltaNet(it) => it.forward(pass, x).map(|(y, saved)| (y, MixerSaved::DeltaNet(saved))),
            Self::Convolution(it) => it.forward(pass, x).map(|(y, saved)| (y, MixerSaved::Convolution(saved))),
        }
    }

    pub fn backward(
        &self,
        back: Backward,
        x: impl FnOnce() -> Result<Tensor>,
        saved: MixerSaved<AttendSaved>,
        d: &Tensor,
    ) -> Result<Tensor> {
        match (self, saved) {
            (Self::Attention(it), MixerSaved::Attention(saved)) => it.backward(back, x, saved, d),
            (Self::Latent(it), MixerSaved::Latent(saved)) => it.backward(back, x, saved, d),
            (Self::DeltaNet(it), MixerSaved::DeltaNet(saved)) => it.backward(back, x, saved, d),
            (Self::Convolution(it), MixerSaved::Convolution(saved)) => it.backward(back, x, saved, d),
            _ => bail!("a mixer was given another's activations"),
        }
    }

    pub fn cache(&self) -> Cache {
        match self {
            Self::Attention(it) => it.attend.cache(),
            Self::Latent(it) => it.attend.cache(),
            Self::DeltaNet(it) => it.cache(),
            Self::Convolution(it) => it.cache(),
        }
    }

    pub fn linears(&self) -> Vec<&Linear> {
        let (projection, output) = match self {
            Self::Attention(it) => (&it.projection, &it.output),
            Self::DeltaNet(it) => (&it.projection, &it.output),
            Self::Convolution(it) => (&it.projection, &it.output),
            Self::Latent(it) => {
                let narrowing = it.narrowing.iter().map(|(linear, _)| linear);
                return narrowing.chain([&it.query, &it.compress, &it.output]).collect();
            }
        };
        projection.linears.iter().chain([output]).collect()
    }

    /// About how many activations it keeps of each token.
    pub fn saved_width(&self) -> usize {
        match self {
            Self::Attention(it) => it.saved_width(),
            Self::Latent(it) => it.saved_width(),
            Self::DeltaNet(it) => it.saved_width(),
            Self::Convolution(it) => 4 * it.convolution.channels,
        }
    }
}
