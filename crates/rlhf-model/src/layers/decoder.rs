//! The whole decoder. Scoring, training and sampling share its one loop over the blocks.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use rlhf_kernels::{Indices, PositionTemperature};

use crate::layers::block::{BlockSaved, DecoderBlock};
use crate::layers::embedding::Embedding;
use crate::layers::experts::Experts;
use crate::layers::forward::Forward;
use crate::layers::hyper_connection::{StreamMixer, StreamMixerSaved};
use crate::layers::layer::Layer;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::per_layer::{PerLayerEmbeddings, PerLayerSaved};
use crate::layers::router::Router;
use crate::layers::runtime::Runtime;
use crate::layers::sublayer::Residual;
use crate::params::{AxisPartition, Gradients, ParamStore};

pub(crate) struct Decoder {
    pub embedding: Embedding,
    pub per_layer: Option<PerLayerEmbeddings>,
    pub ropes: Vec<RopeTable>,
    pub blocks: Vec<DecoderBlock>,
    pub norm: Norm,
    /// Mixes the residual streams into the head's input, if the model has several. Each starts as the embedding.
    pub stream_mixer: Option<StreamMixer>,
    /// The factor that the head's input is multiplied by.
    pub scale: f32,
    pub head: Linear,
    /// Soft-capping, which replaces each logit `z` by `cap × tanh(z / cap)`.
    pub logit_cap: Option<f32>,
    /// Each rank's part of the vocabulary, if the head is tensor-parallel.
    pub vocabulary: Option<AxisPartition>,
}

/// A [`Rope`](rlhf_kernels::Rope) whose frequencies are on the host.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RopeTable {
    pub frequencies: Vec<f32>,
    pub factor: f32,
    pub head_size: usize,
    pub delay: usize,
    pub temperature: PositionTemperature,
}

impl RopeTable {
    pub fn new(frequencies: Vec<f32>, head_size: usize) -> Self {
        Self { frequencies, factor: 1.0, head_size, delay: 0, temperature: PositionTemperature::NONE }
    }
}

/// The activations outside the blocks that the backward pass needs.
pub(crate) struct DecoderSaved {
    per_layer: Option<PerLayerSaved>,
    /// The input of the final norm, `[output rows, _]`.
    hidden: Tensor,
    stream_mixer: Option<StreamMixerSaved>,
}

impl DecoderSaved {
    pub fn per_layer_embeddings(&self) -> Option<&Tensor> {
        self.per_layer.as_ref().map(|saved| &saved.embeddings)
    }
}

impl Decoder {
    /// Returns the head's input, `[output rows, hidden]`. `visit` receives each block's saved activations.
    pub fn forward<F: Forward>(
        &self,
        params: &ParamStore,
        pass: &mut F,
        mut visit: impl FnMut(BlockSaved<F::Saved>),
    ) -> Result<(Tensor, DecoderSaved)> {
        let mut x = self.embedding.forward(pass)?;
        let per_layer = self.per_layer.as_ref().map(|embeddings| embeddings.forward(pass, &x)).transpose()?;
        if self.streams() > 1 {
            x = pass.concatenate(&vec![x.unsqueeze(1)?; self.streams()])?.flatten_from(1)?;
        }

        let mut residual = Some(Residual::from(x));
        params.for_each_block(None, |layer| {
            pass.enter_block(layer);
            let input = residual.take().context("a block has no input")?;
            let embeddings = per_layer.as_ref().map(|saved| &saved.embeddings);
            let (result, saved) = self.blocks[layer].forward(pass, input, embeddings)?;
            residual = Some(result);
            visit(saved);
            Ok(())
        })?;

        let [hidden, mut features] = residual.context("a block has no result")?.normalize(pass, Some(&self.norm))?;
        let mut stream_mixer = None;
        if let Some(mixer) = &self.stream_mixer {
            let (mixed, saved) = mixer.forward(pass, &features)?;
            features = mixed;
            stream_mixer = Some(saved);
        }
        Ok((pass.scale(&features, self.scale)?, DecoderSaved { per_layer, hidden, stream_mixer }))
    }

    /// Returns the gradient of the last block's result, from `d`, the gradient of the head's input.
    pub fn output_backward(&self, rt: Runtime, grads: &Gradients, saved: &DecoderSaved, d: &Tensor) -> Result<Tensor> {
        let mut d = rt.scale(d, self.scale)?;
        if let Some((mixer, mixer_saved)) = self.stream_mixer.as_ref().zip(saved.stream_mixer.as_ref()) {
            d = mixer.backward(rt, grads, &self.norm.forward(rt, &saved.hidden, None)?, mixer_saved, &d)?;
        }
        self.norm.backward(rt, grads, &saved.hidden, &d, None)?;
        Ok(d)
    }

    /// Backpropagates `d`, the gradient of the first block's input, to the embeddings.
    pub fn input_backward(
        &self,
        back: BackwardContext,
        saved: DecoderSaved,
        tokens: &Indices,
        positions: &Indices,
        mut d: Tensor,
    ) -> Result<()> {
        let rt = back.rt;
        if self.streams() > 1 {
            d = rt.sum_streams(&d, &Tensor::ones((d.dim(0)?, self.streams()), DType::F32, d.device())?)?;
        }
        if let Some((embeddings, saved)) = self.per_layer.as_ref().zip(saved.per_layer) {
            d = embeddings.backward(back, tokens, saved, d)?;
        }
        self.embedding.backward(rt, back.grads, tokens, positions, &d)
    }

    /// Returns the number of residual streams.
    pub fn streams(&self) -> usize {
        self.stream_mixer.as_ref().map_or(1, |mixer| mixer.streams)
    }

    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.blocks.iter().flat_map(DecoderBlock::layers)
    }

    pub fn moe_layers(&self) -> impl Iterator<Item = &Experts> {
        self.layers().filter_map(Layer::experts)
    }

    pub fn routers(&self) -> impl Iterator<Item = &Router> {
        self.moe_layers().map(|layer| &layer.router)
    }

    /// Whether the head is the embedding's parameter.
    pub fn is_tied(&self) -> bool {
        self.head.weight == self.embedding.table.weight
    }
}
