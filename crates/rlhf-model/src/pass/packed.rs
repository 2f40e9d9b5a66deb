//! The decoder's pass over a pack, as far as the head, and back.

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_dist::Group;
use rlhf_kernels::{Indices, Rotation};

use crate::layers::{AttentionSaved, BlockSaved, Embedding, FeedForward, Forward, Layout, Mixer, MlpSaved, Norm, Past};
use crate::model::Model;
use crate::params::Gradients;
use crate::pass::pack::Pack;
use crate::pass::slice::Slice;

/// Computes each part of the forward pass at once.
pub(crate) struct Packed<'a> {
    model: &'a Model,
    pub slice: Slice,
    rotation: Option<Rotation>,
    past: Option<Past<'a>>,
}

impl<'a> Packed<'a> {
    /// The ranks of `group` divide the tokens.
    pub fn new(model: &'a Model, pack: &Pack, group: Group) -> Result<Self> {
        let slice = Slice::new(model.config.heads, pack, group);
        let rotation =
            model.frequencies.as_ref().map(|it| model.kernels().rotation(it, &slice.positions)).transpose()?;
        Ok(Self { model, slice, rotation, past: None })
    }

    /// On this rank alone, where `cache` holds each sequence's start in the slots that `reads` has for it.
    pub fn after(model: &'a Model, mut pack: Pack, cache: &'a [[Tensor; 2]], reads: &[Vec<u32>]) -> Result<Self> {
        let mut slots = vec![None; pack.token_count()];
        for (sequence, reads) in reads.iter().enumerate() {
            pack.rows_of(sequence).zip(reads).for_each(|(row, &slot)| slots[row as usize] = Some(slot));
        }
        pack.predictors.iter().for_each(|&row| slots[row as usize] = None);
        let (cached, fresh): (Vec<usize>, Vec<usize>) = (0..slots.len()).partition(|&row| slots[row].is_some());
        if cached.is_empty() {
            return Self::new(model, &pack, Group::default());
        }
        pack.keep_rows(&fresh);
        let [cached, fresh] = [cached, fresh].map(Indices::from_iter);
        let past = Some(Past { cache, cached, slots: slots.into_iter().flatten().collect(), fresh });
        Ok(Self { past, ..Self::new(model, &pack, Group::default())? })
    }

    /// The head's input, `[outputs, hidden]`. `visit` is given each block's index and activations.
    pub fn infer(&mut self, visit: impl FnMut(usize, BlockSaved) -> Result<()>) -> Result<Tensor> {
        self.model.decoder.forward(&self.model.params, self, visit).map(|[_, features]| features)
    }

    fn layout(&self, layer: usize) -> Layout<'_> {
        let wanted = (layer + 1 == self.model.config.layers).then_some(&self.slice.predictors);
        let past = self.past.as_ref().map(|past| (past, layer));
        Layout { ulysses: &self.slice.ulysses, rotation: self.rotation.as_ref(), wanted, past }
    }
}

impl Forward for Packed<'_> {
    type Mixed = AttentionSaved;
    type Expanded = MlpSaved;

    fn embed(&mut self, embedding: &Embedding) -> Result<Tensor> {
        embedding.forward(self.model.runtime(), &self.slice.tokens, &self.slice.positions)
    }

    fn norm(&mut self, norm: &Norm, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        norm.forward(self.model.runtime(), x, residual)
    }

    fn mix(&mut self, layer: usize, Mixer::Attention(attention): &Mixer, x: Tensor) -> Result<(Tensor, Self::Mixed)> {
        attention.forward(self.model.runtime(), x, self.layout(layer))
    }

    fn select(&self, layer: usize, x: &Tensor) -> Result<Tensor> {
        self.layout(layer).select(self.model.runtime(), x)
    }

    fn expand(&mut self, FeedForward::Dense(mlp): &FeedForward, x: &Tensor) -> Result<MlpSaved> {
        mlp.expand(self.model.runtime(), x)
    }

    fn contract(&mut self, FeedForward::Dense(mlp): &FeedForward, x: &MlpSaved, residual: &Tensor) -> Result<Tensor> {
        let result = mlp.contract(self.model.runtime(), x)?;
        Ok(self.model.kernels().add(&result, residual).map(|()| result)?)
    }
}

/// A forward pass, with what its backward pass needs.
pub(super) struct Tape<'a> {
    pub model: &'a Model,
    pub pass: Packed<'a>,
    blocks: Vec<Kept>,
    /// `[outputs, hidden]`, before the final norm and after it.
    hidden: Tensor,
    pub features: Tensor,
}

enum Kept {
    All(Box<BlockSaved>),
    Input(Tensor),
}

impl<'a> Tape<'a> {
    pub fn record(model: &'a Model, pack: &Pack) -> Result<Self> {
        let (mut pass, mut blocks) = (Packed::new(model, pack, model.params.ranks.sequence)?, Vec::new());
        let [hidden, features] = model.decoder.forward(&model.params, &mut pass, |_, saved| {
            blocks.push(if model.recompute { Kept::Input(saved.input) } else { Kept::All(saved.into()) });
            Ok(())
        })?;
        Ok(Self { model, pass, blocks, hidden, features })
    }

    /// From `d`, the gradient of the features.
    pub fn backward(self, mut d: Tensor, sums: &Gradients) -> Result<()> {
        let Self { model, mut pass, mut blocks, hidden, .. } = self;
        let (rt, decoder) = (model.runtime(), &model.decoder);
        decoder.norm.backward(rt, sums, &hidden, &d, None)?;
        model.params.walk(Some(sums), |layer| {
            let block = &decoder.blocks[layer];
            let saved = match blocks.pop().context("a block's activations are missing")? {
                Kept::All(saved) => *saved,
                Kept::Input(input) => model.flops.repeat(|| block.forward(&mut pass, layer, input))?,
            };
            d = block.backward(rt, sums, saved, &d, pass.layout(layer))?;
            Ok(())
        })?;
        decoder.embedding.backward(rt, sums, &pass.slice.tokens, &pass.slice.positions, &d)
    }
}
