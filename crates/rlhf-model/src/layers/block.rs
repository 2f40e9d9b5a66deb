//! A block, from `input [tokens, hidden]` to `result [wanted, hidden]`:
//!
//! ```text
//! middle = input  + mixer(norm(input))
//! result = middle + feed_forward(norm(middle))
//! ```

use anyhow::Result;
use candle_core::Tensor;

use crate::layers::attention::{Attention, AttentionSaved};
use crate::layers::embedding::Embedding;
use crate::layers::layout::Layout;
use crate::layers::linear::Linear;
use crate::layers::mlp::{Mlp, MlpSaved};
use crate::layers::norm::Norm;
use crate::layers::runtime::Runtime;
use crate::params::{Gradients, Id};

pub(crate) struct Block {
    pub mixer_norm: Norm,
    pub mixer: Mixer,
    pub feed_forward_norm: Norm,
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

/// How the parts of a forward pass are carried out: at once on a pack, or as the operations of a decoding step.
pub(crate) trait Forward {
    /// What the mixer and the feed-forward leave for later.
    type Mixed;
    type Expanded;

    fn embed(&mut self, embedding: &Embedding) -> Result<Tensor>;

    /// Adds `residual` to `x` first.
    fn norm(&mut self, norm: &Norm, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor>;

    /// The output has only the rows that are wanted of this block, and `select` takes the same from another tensor.
    fn mix(&mut self, layer: usize, mixer: &Mixer, x: Tensor) -> Result<(Tensor, Self::Mixed)>;
    fn select(&self, layer: usize, x: &Tensor) -> Result<Tensor>;

    /// The feed-forward's two halves. The second adds `residual` to its result, or has the next `norm` do so.
    fn expand(&mut self, feed_forward: &FeedForward, x: &Tensor) -> Result<Self::Expanded>;
    fn contract(&mut self, feed_forward: &FeedForward, x: &Self::Expanded, residual: &Tensor) -> Result<Tensor>;
}

/// Of a pack, this is what the backward pass needs. Norms are cheap, and are computed again instead.
pub(crate) struct BlockSaved<Mixed = AttentionSaved, Expanded = MlpSaved> {
    pub input: Tensor,
    pub mixed: Mixed,
    pub middle: Tensor,
    pub expanded: Expanded,
}

impl Block {
    /// All of the forward pass but [`Forward::contract`], which recomputation can skip.
    pub fn forward<F: Forward>(
        &self,
        pass: &mut F,
        layer: usize,
        input: Tensor,
    ) -> Result<BlockSaved<F::Mixed, F::Expanded>> {
        let x = pass.norm(&self.mixer_norm, &input, None)?;
        let (middle, mixed) = pass.mix(layer, &self.mixer, x)?;
        let x = pass.norm(&self.feed_forward_norm, &middle, Some(&pass.select(layer, &input)?))?;
        Ok(BlockSaved { input, mixed, middle, expanded: pass.expand(&self.feed_forward, &x)? })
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
