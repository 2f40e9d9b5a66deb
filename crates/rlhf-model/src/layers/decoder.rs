//! The whole decoder, with the one loop over its blocks that scoring, training and sampling share.

use anyhow::Result;
use candle_core::Tensor;

use crate::layers::block::{Block, BlockSaved, Forward};
use crate::layers::embedding::Embedding;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::params::Params;

pub(crate) struct Decoder {
    pub embedding: Embedding,
    pub blocks: Vec<Block>,
    pub norm: Norm,
    pub head: Linear,
}

impl Decoder {
    /// The last block's result and its norm, which is the head's input: each `[wanted, hidden]`. `visit` is given each
    /// block's index and activations.
    pub fn forward<F: Forward>(
        &self,
        params: &Params,
        pass: &mut F,
        mut visit: impl FnMut(usize, BlockSaved<F::Mixed, F::Expanded>) -> Result<()>,
    ) -> Result<[Tensor; 2]> {
        let mut x = pass.embed(&self.embedding)?;
        params.walk(None, |layer| {
            let block = &self.blocks[layer];
            let saved = block.forward(pass, layer, x.clone())?;
            x = pass.contract(&block.feed_forward, &saved.expanded, &saved.middle)?;
            visit(layer, saved)
        })?;
        pass.norm(&self.norm, &x, None).map(|features| [x, features])
    }
}
