//! A forward pass over a pack with what its backward pass needs, and that backward pass.

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_dist::Group;

use crate::layers::{Backward, BlockSaved, Forward, Outputs};
use crate::model::Model;
use crate::params::Gradients;
use crate::pass::pack::{Pack, Sequence};
use crate::pass::packed::Packed;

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
        Self::of(model, Packed::new(model, pack, model.params.ranks.sequence)?)
    }

    fn of(model: &'a Model, mut pass: Packed<'a>) -> Result<Self> {
        let mut blocks = Vec::new();
        let [hidden, features] = model.decoder.forward(&model.params, &mut pass, |saved| {
            blocks.push(if model.recompute { Kept::Input(saved.input) } else { Kept::All(saved.into()) });
        })?;
        Ok(Self { model, pass, blocks, hidden, features })
    }

    /// From `d`, the gradient of the features.
    pub fn backward(self, mut d: Tensor, sums: &Gradients) -> Result<()> {
        let Self { model, mut pass, mut blocks, hidden, .. } = self;
        let rt = model.runtime();
        let decoder = &model.decoder;
        d = rt.scale(&d, decoder.scale)?;
        decoder.norm.backward(rt, sums, &hidden, &d, None)?;
        model.params.walk(Some(sums), |layer| {
            let block = &decoder.blocks[layer];
            pass.enter(layer);
            let saved = match blocks.pop().context("a block's activations are missing")? {
                Kept::All(saved) => *saved,
                Kept::Input(input) => model.flops.repeat(|| block.forward(&mut pass, layer, input))?,
            };
            d = block.backward(Backward { rt, sums, layout: pass.layout() }, saved, &d)?;
            Ok(())
        })?;
        decoder.embedding.backward(rt, sums, &pass.slice.tokens, &pass.slice.positions, &d)
    }
}

impl Model {
    /// What other ranks need of one that has no work: a pass that adds nothing to any `sums`.
    pub(crate) fn idle_pass(&self, sums: Option<&Gradients>) -> Result<()> {
        if !self.params.spreads_experts() {
            self.params.walk(None, |_| Ok(()))?;
            return sums.map_or(Ok(()), |sums| self.params.walk(Some(sums), |_| Ok(())));
        }
        // Its experts serve the others as in any pass, so it makes one, over a token that counts for nothing.
        let pack = Pack::new(&[Sequence { prompt: &[0], response: &[0] }], false)?;
        let mut pass = Packed::new(self, &pack, Group::default())?;
        pass.slice.counted = Outputs::default();
        let Some(sums) = sums else { return self.decoder.forward(&self.params, &mut pass, drop).map(drop) };
        let tape = Tape::of(self, pass)?;
        let d = tape.features.zeros_like()?;
        tape.backward(d, sums)
    }
}
