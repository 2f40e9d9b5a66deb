//! Whole passes over a [`Pack`]: scoring, and the forward and backward passes of training.
//!
//! Results and derivatives have one entry for each of the pack's outputs.

use std::ops::Range;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use rlhf_kernels::{Rotation, TokenGradient, TokenStats};

use crate::block::{Layout, Saved};
use crate::{Gradients, Model, Pack, rope};

/// Logits in a chunk: 64 MiB of them.
const CHUNK: usize = 1 << 24;
/// Chunks that are kept for the backward pass. It computes the rest again.
const KEPT_CHUNKS: usize = 4;
/// The most logits that exist at once.
pub(crate) const MOST_LOGITS: usize = (KEPT_CHUNKS + 1) * CHUNK;

impl Model {
    pub fn token_stats(&self, pack: &Pack, temperature: f32) -> Result<Vec<TokenStats>> {
        Ok(self.describe(&self.infer(pack, |_, _| Ok(()))?, pack, temperature, 0)?.0)
    }

    pub fn values(&self, pack: &Pack) -> Result<Vec<f32>> {
        Ok(self.outputs(pack)?.squeeze(1)?.to_vec1()?)
    }

    /// The head's whole result, `[outputs, vocabulary or 1]`. For logits, that suits few outputs.
    pub fn outputs(&self, pack: &Pack) -> Result<Tensor> {
        self.decoder.head.forward(self, &self.infer(pack, |_, _| Ok(()))?)
    }

    pub fn policy_pass<'a>(&'a self, pack: &'a Pack, temperature: f32) -> Result<PolicyPass<'a>> {
        let tape = Tape::record(self, pack)?;
        let (stats, logits) = self.describe(&tape.features, pack, temperature, KEPT_CHUNKS)?;
        Ok(PolicyPass { stats, tape, logits, temperature })
    }

    pub fn value_pass<'a>(&'a self, pack: &'a Pack) -> Result<ValuePass<'a>> {
        let tape = Tape::record(self, pack)?;
        Ok(ValuePass { values: self.decoder.head.forward(self, &tape.features)?.squeeze(1)?.to_vec1()?, tape })
    }

    /// `[tokens, hidden]`, and the rotation for those positions.
    pub(crate) fn embed(&self, tokens: &[u32], positions: &[u32]) -> Result<(Tensor, Option<Rotation>)> {
        let x = self.kernels.gather(self.tensor(self.decoder.embedding), tokens)?;
        if let Some(table) = self.decoder.positions {
            self.kernels.add(&x, &self.kernels.gather(self.tensor(table), positions)?)?;
        }
        let rotation = self.config.rope.as_ref().map(|rope| rope::rotation(rope, positions, x.device()));
        Ok((x, rotation.transpose()?))
    }

    /// The head's input, `[outputs, hidden]`. `visit` is given each block's index and activations.
    pub(crate) fn infer(&self, pack: &Pack, visit: impl FnMut(usize, Saved) -> Result<()>) -> Result<Tensor> {
        self.decoder.norm.forward(self, &self.run_blocks(pack, visit)?.0)
    }

    fn run_blocks(
        &self,
        pack: &Pack,
        mut visit: impl FnMut(usize, Saved) -> Result<()>,
    ) -> Result<(Tensor, Option<Rotation>)> {
        let (mut x, rotation) = self.embed(&pack.tokens, &pack.positions)?;
        for (layer, block) in self.decoder.blocks.iter().enumerate() {
            let saved = block.forward(self, x, self.layout(pack, rotation.as_ref(), layer))?;
            x = block.contract(self, &saved.mlp)?;
            visit(layer, saved)?;
        }
        Ok((x, rotation))
    }

    fn layout<'a>(&self, pack: &'a Pack, rotation: Option<&'a Rotation>, layer: usize) -> Layout<'a> {
        Layout {
            segments: &pack.segments,
            rotation,
            wanted: (layer + 1 == self.config.layers).then_some(&pack.predictors),
        }
    }

    /// Equal runs of outputs whose logits fit a chunk.
    fn chunks(&self, outputs: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let count = outputs.div_ceil((CHUNK / self.config.vocabulary).max(1));
        (0..count).map(move |index| outputs * index / count..outputs * (index + 1) / count)
    }

    /// The statistics of every output, and the first `keep` chunks of logits.
    fn describe(
        &self,
        features: &Tensor,
        pack: &Pack,
        temperature: f32,
        keep: usize,
    ) -> Result<(Vec<TokenStats>, Vec<Tensor>)> {
        let (mut stats, mut kept) = (Vec::new(), Vec::new());
        for rows in self.chunks(pack.targets.len()) {
            let logits = self.decoder.head.forward(self, &features.narrow(0, rows.start, rows.len())?)?;
            stats.extend(self.kernels.token_stats(&logits, &pack.targets[rows], temperature)?);
            if kept.len() < keep {
                kept.push(logits);
            }
        }
        Ok((stats, kept))
    }
}

/// A forward pass of a language model that awaits its derivatives.
pub struct PolicyPass<'a> {
    pub stats: Vec<TokenStats>,
    tape: Tape<'a>,
    logits: Vec<Tensor>,
    temperature: f32,
}

impl PolicyPass<'_> {
    /// Adds to `sums` the gradient of a loss with these derivatives by each log-probability and each entropy.
    pub fn backward(self, d_log_probs: &[f32], d_entropy: &[f32], sums: &Gradients) -> Result<()> {
        let Self { stats, tape, logits, temperature } = self;
        ensure!(
            d_log_probs.len() == stats.len() && d_entropy.len() == stats.len(),
            "expected a derivative for each output"
        );
        let (model, targets, mut kept) = (tape.model, &tape.pack.targets, logits.into_iter());
        let row = |at: usize| TokenGradient {
            target: targets[at],
            stats: stats[at],
            d_log_prob: d_log_probs[at],
            d_entropy: d_entropy[at],
        };

        let mut d_features = Vec::new();
        for rows in model.chunks(stats.len()) {
            let features = tape.features.narrow(0, rows.start, rows.len())?;
            let logits = kept.next().map_or_else(|| model.decoder.head.forward(model, &features), Ok)?;
            model.kernels.token_stats_backward(&logits, &rows.map(row).collect::<Vec<_>>(), temperature)?;
            d_features.push(model.decoder.head.backward(model, sums, &features, &logits, None)?);
        }
        tape.backward(Tensor::cat(&d_features, 0)?, sums)
    }
}

/// A forward pass of a value model that awaits its derivatives.
pub struct ValuePass<'a> {
    pub values: Vec<f32>,
    tape: Tape<'a>,
}

impl ValuePass<'_> {
    /// Adds to `sums` the gradient of a loss with this derivative by each value.
    pub fn backward(self, d_values: &[f32], sums: &Gradients) -> Result<()> {
        let (model, features) = (self.tape.model, &self.tape.features);
        let d_values = Tensor::new(d_values, features.device())?.reshape((self.values.len(), 1))?;
        let d_features = model.decoder.head.backward(model, sums, features, &d_values, None)?;
        self.tape.backward(d_features, sums)
    }
}

/// A forward pass up to the head, with what its backward pass needs.
struct Tape<'a> {
    model: &'a Model,
    pack: &'a Pack,
    rotation: Option<Rotation>,
    blocks: Vec<Kept>,
    /// `[outputs, hidden]`, before the final norm.
    hidden: Tensor,
    /// `[outputs, hidden]`, after it.
    features: Tensor,
}

enum Kept {
    All(Saved),
    Input(Tensor),
}

impl<'a> Tape<'a> {
    fn record(model: &'a Model, pack: &'a Pack) -> Result<Self> {
        let mut blocks = Vec::new();
        let (hidden, rotation) = model.run_blocks(pack, |_, saved| {
            blocks.push(if model.recompute { Kept::Input(saved.input) } else { Kept::All(saved) });
            Ok(())
        })?;
        Ok(Self { model, pack, rotation, blocks, features: model.decoder.norm.forward(model, &hidden)?, hidden })
    }

    fn backward(self, mut d: Tensor, sums: &Gradients) -> Result<()> {
        let Self { model, pack, rotation, blocks, hidden, .. } = self;
        let decoder = &model.decoder;
        decoder.norm.backward(model, sums, &hidden, &d)?;
        for (layer, kept) in blocks.into_iter().enumerate().rev() {
            let (block, layout) = (&decoder.blocks[layer], model.layout(pack, rotation.as_ref(), layer));
            let saved = match kept {
                Kept::All(saved) => saved,
                Kept::Input(input) => block.forward(model, input, layout)?,
            };
            d = block.backward(model, sums, saved, &d, layout)?;
        }
        for (table, rows) in [(Some(decoder.embedding), &pack.tokens), (decoder.positions, &pack.positions)] {
            if let Some(d_table) = table.and_then(|table| sums.get(table)) {
                model.kernels.scatter_add(d_table, rows, &d)?;
            }
        }
        Ok(())
    }
}
