//! The whole decoder, with the one loop over its blocks that scoring, training and sampling share.

use anyhow::Result;
use candle_core::Tensor;

use crate::layers::block::{Block, BlockSaved};
use crate::layers::embedding::Embedding;
use crate::layers::forward::Forward;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::router::Router;
use crate::params::{Params, Parts};

pub(crate) struct Decoder {
    pub embedding: Embedding,
    pub ropes: Vec<RopeTable>,
    pub blocks: Vec<Block>,
    pub norm: Norm,
    /// Multiplies the head's input.
    pub scale: f32,
    pub head: Linear,
    /// The head's outputs, if ranks divide them.
    pub vocabulary: Option<Parts>,
}

/// A rotary embedding.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RopeTable {
    /// In radians for each position, for each pair that turns.
    pub frequencies: Vec<f32>,
    /// Lengthens what it turns.
    pub factor: f32,
}

impl Decoder {
    /// The last block's result, and the head's input: each `[wanted, hidden]`. `visit` is given each block's
    /// activations.
    pub fn forward<F: Forward>(
        &self,
        params: &Params,
        pass: &mut F,
        mut visit: impl FnMut(BlockSaved<F::Attended, F::Sorting>),
    ) -> Result<[Tensor; 2]> {
        let embedded = pass.embed(&self.embedding)?;
        pass.sum_shares(&embedded)?;
        let mut x = pass.scale(&embedded, self.embedding.scale)?;
        drop(embedded);
        params.walk(None, |layer| {
            let saved = self.blocks[layer].forward(pass, layer, x.clone())?;
            x = self.blocks[layer].finish(pass, &saved)?;
            visit(saved);
            Ok(())
        })?;
        let normed = pass.norm(Some(&self.norm), &x, None)?;
        pass.scale(&normed, self.scale).map(|features| [x, features])
    }

    pub fn routers(&self) -> impl Iterator<Item = &Router> {
        self.blocks.iter().filter_map(|block| Some(&block.feed_forward.layer.experts()?.router))
    }
}
