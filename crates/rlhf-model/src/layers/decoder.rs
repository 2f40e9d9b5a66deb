//! The whole decoder. Scoring, training and sampling share its one loop over the blocks.

use anyhow::Result;
use candle_core::Tensor;

use crate::layers::block::{BlockSaved, DecoderBlock};
use crate::layers::embedding::Embedding;
use crate::layers::forward::Forward;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::router::Router;
use crate::params::{AxisPartition, ParamStore};

pub(crate) struct Decoder {
    pub embedding: Embedding,
    pub ropes: Vec<RopeTable>,
    pub blocks: Vec<DecoderBlock>,
    pub norm: Norm,
    /// The factor that the head's input is multiplied by.
    pub scale: f32,
    pub head: Linear,
    /// Each rank's part of the vocabulary, if the head is tensor-parallel.
    pub vocabulary: Option<AxisPartition>,
}

/// The frequencies of a RoPE, on the host.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RopeTable {
    /// The frequency of each rotated pair, in radians per position.
    pub frequencies: Vec<f32>,
    /// Scales the rotated elements, as YaRN's attention factor does.
    pub factor: f32,
}

impl Decoder {
    /// Returns the last block's result and the head's input, each `[output rows, hidden]`. `visit` receives each
    /// block's saved activations.
    pub fn forward<F: Forward>(
        &self,
        params: &ParamStore,
        pass: &mut F,
        mut visit: impl FnMut(BlockSaved<F::AttentionSaved, F::Dispatch>),
    ) -> Result<[Tensor; 2]> {
        let embedded = pass.embed(&self.embedding)?;
        pass.all_reduce(&embedded)?;
        let mut x = pass.scale(&embedded, self.embedding.scale)?;
        drop(embedded);
        params.for_each_block(None, |layer| {
            let saved = self.blocks[layer].forward(pass, layer, x.clone())?;
            x = self.blocks[layer].finish(pass, &saved)?;
            visit(saved);
            Ok(())
        })?;
        let normed = pass.norm(Some(&self.norm), &x, None)?;
        let features = pass.scale(&normed, self.scale)?;
        Ok([x, features])
    }

    pub fn routers(&self) -> impl Iterator<Item = &Router> {
        self.blocks.iter().filter_map(|block| Some(&block.feed_forward.layer.experts()?.router))
    }
}
