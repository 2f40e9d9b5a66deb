//! A block, from `input [tokens, hidden]` to `result [wanted, hidden]`:
//!
//! ```text
//! middle = input  + mixer(norm(input))
//! result = middle + feed_forward(norm(middle))
//! ```

use anyhow::Result;
use candle_core::Tensor;

use crate::layers::attention::{Attention, AttentionSaved};
use crate::layers::layout::Layout;
use crate::layers::linear::Linear;
use crate::layers::mlp::{Mlp, MlpSaved};
use crate::layers::norm::Normalizer;
use crate::layers::runtime::Runtime;
use crate::params::Id;
use crate::params::gradients::Gradients;

pub(crate) struct Block {
    pub mixer_norm: Normalizer,
    pub mixer: Mixer,
    pub feed_forward_norm: Normalizer,
    pub feed_forward: FeedForward,
}

/// Lets a token see those before it.
pub(crate) enum Mixer {
    Attention(Attention),
}

/// Works on each token alone.
pub(crate) enum FeedForward {
    Dense(Mlp),
}

/// What the backward pass needs. Norms are cheap, and are computed again instead.
pub(crate) struct BlockSaved {
    pub input: Tensor,
    pub mixed: AttentionSaved,
    middle: Tensor,
    expanded: MlpSaved,
}

impl Block {
    /// All of the forward pass but its last product, [`contract`](Self::contract), which recomputation can skip.
    pub fn forward(&self, rt: Runtime, input: Tensor, layout: Layout) -> Result<BlockSaved> {
        let (Mixer::Attention(attention), FeedForward::Dense(mlp)) = (&self.mixer, &self.feed_forward);
        let (middle, mixed) = attention.forward(rt, self.mixer_norm.forward(rt, &input, None)?, layout)?;
        let x = self.feed_forward_norm.forward(rt, &middle, Some(&layout.select(rt, &input)?))?;
        Ok(BlockSaved { input, mixed, middle, expanded: mlp.expand(rt, &x)? })
    }

    pub fn contract(&self, rt: Runtime, saved: &BlockSaved) -> Result<Tensor> {
        let FeedForward::Dense(mlp) = &self.feed_forward;
        let result = mlp.contract(rt, &saved.expanded)?;
        rt.kernels.add(&result, &saved.middle)?;
        Ok(result)
    }

    /// From the gradient of the block's result to that of its input.
    pub fn backward(
        &self,
        rt: Runtime,
        sums: &Gradients,
        saved: BlockSaved,
        d: &Tensor,
        layout: Layout,
    ) -> Result<Tensor> {
        let (Mixer::Attention(attention), FeedForward::Dense(mlp)) = (&self.mixer, &self.feed_forward);
        let BlockSaved { input, mixed, middle, expanded } = saved;
        let d_middle = mlp.backward(rt, sums, || self.feed_forward_norm.forward(rt, &middle, None), expanded, d)?;
        self.feed_forward_norm.backward(rt, sums, &middle, &d_middle, Some(d))?;
        drop(middle);

        let x = || self.mixer_norm.forward(rt, &input, None);
        let d_input = attention.backward(rt, sums, x, &mixed, &d_middle, layout)?;
        let d_residual = layout.select_backward(rt, d_middle, input.dim(0)?)?;
        self.mixer_norm.backward(rt, sums, &input, &d_input, Some(&d_residual)).map(|()| d_input)
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let (Mixer::Attention(attention), FeedForward::Dense(mlp)) = (&self.mixer, &self.feed_forward);
        attention.projection.linears().iter().chain([&attention.output, &mlp.gate]).chain(&mlp.up).chain([&mlp.down])
    }

    /// The weights of layers with one input, which decoding can multiply as one matrix. It adds only attention's biases
    /// afterwards.
    pub fn joinable(&self) -> impl Iterator<Item = Vec<Id>> {
        let (Mixer::Attention(attention), FeedForward::Dense(mlp)) = (&self.mixer, &self.feed_forward);
        let mlp = [&mlp.gate].into_iter().chain(&mlp.up).filter(|linear| linear.bias.is_none()).collect();
        let is_plain = |linear: &&Linear| linear.adapter.is_none() && !linear.inputs_first;
        let groups: [Vec<&Linear>; 2] = [attention.projection.linears().iter().collect(), mlp];
        let joinable = groups.into_iter().filter(move |group| group.len() > 1 && group.iter().all(is_plain));
        joinable.map(|group| group.iter().map(|linear| linear.weight).collect())
    }
}
