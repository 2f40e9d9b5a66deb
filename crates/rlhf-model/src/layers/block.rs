//! A decoder block: a sequence of sublayers, from `[tokens, hidden]` to `[output rows, hidden]`. Most families have a
//! mixer and then a feed-forward layer. A block is the unit of activation checkpointing and of FSDP.

use anyhow::{Context, Result};
use candle_core::Tensor;

use crate::layers::forward::{Forward, PackedSaved, SavedTypes};
use crate::layers::layer::{Layer, LayerContext};
use crate::layers::layout::BackwardContext;
use crate::layers::sublayer::{Residual, Sublayer, SublayerSaved};
use crate::params::ParamId;

pub(crate) struct DecoderBlock {
    /// At most one of them is a mixer.
    pub sublayers: Vec<Sublayer>,
    /// `[1]`: a constant that multiplies the block's result.
    pub scale: Option<ParamId>,
}

/// The activations that a block's backward pass needs.
pub(crate) struct BlockSaved<S: SavedTypes = PackedSaved> {
    pub input: Tensor,
    sublayers: Vec<SublayerSaved<S>>,
}

impl DecoderBlock {
    pub fn new(sublayers: impl Into<Vec<Sublayer>>) -> Self {
        Self { sublayers: sublayers.into(), scale: None }
    }

    /// Returns the block's result. `per_layer` has the per-layer embeddings, if the model has any.
    pub fn forward<F: Forward>(
        &self,
        pass: &mut F,
        input: Residual,
        per_layer: Option<&Tensor>,
    ) -> Result<(Residual, BlockSaved<F::Saved>)> {
        let (result, saved) = self.run(pass, input, LayerContext { per_layer, needs_output: true })?;
        let mut result = result.context("a block has no result")?;
        if let Some(scale) = self.scale {
            let scale = pass.runtime().tensor(scale).reshape((1, 1))?;
            let sum = result.sum(pass)?;
            result = pass.broadcast_streams(&sum, &scale, None)?.into();
        } else if self.sublayers.len() == 1 {
            // The addend is the previous block's result, whose buffers a decode step reuses for the next block.
            result = result.sum(pass)?.into();
        }
        Ok((result, saved))
    }

    /// Runs only the part of the forward pass that the backward pass needs, for activation checkpointing.
    pub fn recompute<F: Forward>(
        &self,
        pass: &mut F,
        input: Tensor,
        per_layer: Option<&Tensor>,
    ) -> Result<BlockSaved<F::Saved>> {
        let (_, saved) = self.run(pass, input.into(), LayerContext { per_layer, needs_output: false })?;
        Ok(saved)
    }

    fn run<F: Forward>(
        &self,
        pass: &mut F,
        mut residual: Residual,
        context: LayerContext,
    ) -> Result<(Option<Residual>, BlockSaved<F::Saved>)> {
        // A mixer selects the output rows. Without one, no other row is needed at all.
        let mut unselected = None;
        if !self.has_mixer() {
            let input = residual.sum(pass)?;
            residual = pass.select_output_rows(&input)?.into();
            unselected = Some(input);
        }
        let mut residual = Some(residual);
        let mut sublayers = Vec::new();
        for (index, sublayer) in self.sublayers.iter().enumerate() {
            let needs_output = context.needs_output || index + 1 < self.sublayers.len();
            let input = residual.context("a sublayer has no input")?;
            let (y, saved) = sublayer.forward(pass, input, LayerContext { needs_output, ..context })?;
            residual = y.map(|y| sublayer.add_residual(pass, y, &saved)).transpose()?;
            sublayers.push(saved);
        }
        let input = unselected.unwrap_or_else(|| sublayers[0].input.clone());
        Ok((residual, BlockSaved { input, sublayers }))
    }

    /// Returns the gradient of the block's input, from `d`, the gradient of its result.
    pub fn backward(&self, back: BackwardContext, saved: BlockSaved, mut d: Tensor) -> Result<Tensor> {
        let rt = back.rt;
        let rows = saved.input.dim(0)?;
        if let Some(scale) = self.scale {
            d = rt.kernels.broadcast_streams(&d, &rt.tensor(scale).reshape((1, 1))?, None)?;
        }
        for (sublayer, saved) in self.sublayers.iter().zip(saved.sublayers).rev() {
            d = sublayer.backward_with_residual(back, saved, &d)?;
        }
        if self.has_mixer() { Ok(d) } else { back.layout.select_backward(rt, d, rows) }
    }

    fn has_mixer(&self) -> bool {
        self.sublayers.iter().any(|sublayer| sublayer.layer.is_mixer())
    }

    /// Returns every sublayer, including the nested ones.
    pub fn all_sublayers(&self) -> impl Iterator<Item = &Sublayer> {
        self.sublayers.iter().flat_map(Sublayer::with_branches)
    }

    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.all_sublayers().map(|sublayer| &sublayer.layer)
    }

    /// Returns the groups of weights that share an input, and that a decode step can multiply in one fused GEMM.
    pub fn fusable_weights(&self) -> impl Iterator<Item = Vec<ParamId>> {
        self.layers().filter_map(|layer| match layer {
            Layer::Attention(attention) if attention.accepts_views() => attention.projection.fusable_weights(),
            _ => layer.dense_mlp()?.projection.fusable_weights(),
        })
    }

    /// Estimates the number of activations that are saved for each token.
    pub fn saved_width(&self, hidden: usize) -> usize {
        self.sublayers.iter().map(|sublayer| sublayer.saved_width(hidden)).sum()
    }
}
