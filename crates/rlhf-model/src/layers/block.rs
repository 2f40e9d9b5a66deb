//! A block, from `input [tokens, hidden]` to `result [wanted, hidden]`:
//!
//! ```text
//! middle = input  + after(mixer(before(input)))
//! result = middle + after(feed_forward(before(middle)))
//! ```
//!
//! Ranks that split each matrix add up their shares of each layer's output, and of its input's gradient.

use anyhow::Result;
use candle_core::Tensor;

use crate::layers::attend::AttendSaved;
use crate::layers::experts::Sorted;
use crate::layers::feed_forward::{FeedForward, FeedForwardSaved};
use crate::layers::forward::Forward;
use crate::layers::layout::Backward;
use crate::layers::linear::Linear;
use crate::layers::mixer::{Mixer, MixerSaved};
use crate::layers::norm::Norm;
use crate::layers::runtime::Runtime;
use crate::params::Id;

pub(crate) struct Block {
    pub mixer: Around<Mixer>,
    pub feed_forward: Around<FeedForward>,
}

/// A layer, with what is done to its input and to its output.
pub(crate) struct Around<Layer> {
    pub before: Option<Norm>,
    pub layer: Layer,
    pub after: After,
}

pub(crate) enum After {
    Scale(f32),
    Norm(Norm),
}

/// Of a pack, this is what the backward pass needs. Norms are cheap, and are computed again instead.
pub(crate) struct BlockSaved<Attended = AttendSaved, Sorting = Sorted> {
    pub input: Tensor,
    mixed: MixerSaved<Attended>,
    middle: Tensor,
    expanded: FeedForwardSaved<Sorting>,
    /// Each layer's output, if a norm follows it.
    outputs: [Option<Tensor>; 2],
}

impl<Layer> Around<Layer> {
    pub fn has_norm_after(&self) -> bool {
        matches!(self.after, After::Norm(_))
    }

    fn norms(&self) -> impl Iterator<Item = &Norm> {
        self.before.iter().chain(if let After::Norm(norm) = &self.after { Some(norm) } else { None })
    }

    fn after(&self, pass: &mut impl Forward, y: &Tensor) -> Result<Tensor> {
        match &self.after {
            After::Scale(factor) => pass.scale(y, *factor),
            After::Norm(norm) => pass.norm(Some(norm), y, None),
        }
    }

    /// The gradient of the layer's output `y`. `d` stays as it is, for the residual.
    fn after_backward(&self, Backward { rt, sums, .. }: Backward, y: Option<Tensor>, d: &Tensor) -> Result<Tensor> {
        match (&self.after, y) {
            (After::Norm(norm), Some(y)) => {
                let d_y = rt.kernels.convert(d, d.dtype())?;
                norm.backward(rt, sums, &y, &d_y, None).map(|()| d_y)
            }
            (After::Scale(factor), _) => rt.scale(d, *factor),
            (After::Norm(_), None) => anyhow::bail!("a norm's input was not kept"),
        }
    }

    /// The layer's input, computed again.
    fn input(&self, rt: Runtime, x: &Tensor) -> Result<Tensor> {
        self.before.as_ref().map_or(Ok(x.clone()), |norm| norm.forward(rt, x, None))
    }

    /// Turns `d`, this rank's share of the gradient of the layer's input, into that of `x`.
    fn before_backward(
        &self,
        Backward { rt, sums, .. }: Backward,
        x: &Tensor,
        d: &Tensor,
        d_residual: &Tensor,
    ) -> Result<()> {
        rt.sum_shares(d)?;
        match &self.before {
            Some(norm) => norm.backward(rt, sums, x, d, Some(d_residual)),
            None => Ok(rt.kernels.add(d, d_residual)?),
        }
    }
}

impl Block {
    /// All of the forward pass that the backward one needs, which is all that recomputation does.
    pub fn forward<F: Forward>(
        &self,
        pass: &mut F,
        layer: usize,
        input: Tensor,
    ) -> Result<BlockSaved<F::Attended, F::Sorting>> {
        let Self { mixer, feed_forward } = self;
        pass.enter(layer);
        let x = pass.norm(mixer.before.as_ref(), &input, None)?;
        let (y, mixed) = mixer.layer.forward(pass, x)?;
        pass.sum_shares(&y)?;
        let middle = mixer.after(pass, &y)?;
        let x = pass.norm(feed_forward.before.as_ref(), &middle, Some(&pass.select(&input)?))?;
        let expanded = feed_forward.layer.expand(pass, &x)?;
        let output = feed_forward.has_norm_after().then(|| self.contract(pass, &expanded)).transpose()?;
        Ok(BlockSaved { input, mixed, middle, expanded, outputs: [mixer.has_norm_after().then_some(y), output] })
    }

    fn contract<F: Forward>(&self, pass: &mut F, expanded: &FeedForwardSaved<F::Sorting>) -> Result<Tensor> {
        let y = self.feed_forward.layer.contract(pass, expanded)?;
        pass.sum_shares(&y).map(|()| y)
    }

    /// The rest.
    pub fn finish<F: Forward>(&self, pass: &mut F, saved: &BlockSaved<F::Attended, F::Sorting>) -> Result<Tensor> {
        let y = saved.outputs[1].clone().map_or_else(|| self.contract(pass, &saved.expanded), Ok)?;
        let result = self.feed_forward.after(pass, &y)?;
        pass.add_residual(&result, &saved.middle).map(|()| result)
    }

    /// From the gradient of the block's result to that of its input.
    pub fn backward(
        &self,
        back @ Backward { rt, layout, .. }: Backward,
        saved: BlockSaved,
        d: &Tensor,
    ) -> Result<Tensor> {
        let Self { mixer, feed_forward } = self;
        let BlockSaved { input, mixed, middle, expanded, outputs } = saved;
        let [of_mixer, of_feed_forward] = outputs;
        let d_y = feed_forward.after_backward(back, of_feed_forward, d)?;
        let d_middle = feed_forward.layer.backward(back, || feed_forward.input(rt, &middle), expanded, &d_y)?;
        feed_forward.before_backward(back, &middle, &d_middle, d)?;
        drop((middle, d_y));

        let d_y = mixer.after_backward(back, of_mixer, &d_middle)?;
        let d_input = mixer.layer.backward(back, || mixer.input(rt, &input), mixed, &d_y)?;
        let d_residual = layout.select_backward(rt, d_middle, input.dim(0)?)?;
        mixer.before_backward(back, &input, &d_input, &d_residual).map(|()| d_input)
    }

    /// Those around its layers.
    pub fn norms(&self) -> impl Iterator<Item = &Norm> {
        self.mixer.norms().chain(self.feed_forward.norms())
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.mixer.layer.linears().into_iter().chain(self.feed_forward.layer.linears())
    }

    /// The weights of layers with one input, which decoding can multiply as one matrix. It adds only attention's biases
    /// afterwards.
    pub fn joinable(&self) -> impl Iterator<Item = Vec<Id>> {
        let attention = match &self.mixer.layer {
            Mixer::Attention(attention) if !attention.is_gated => Some(&attention.projection),
            _ => None,
        };
        let mlp = self.feed_forward.layer.dense().map(|mlp| &mlp.projection).filter(|it| it.linears[0].bias.is_none());
        attention.into_iter().chain(mlp).filter_map(|projection| projection.fusable_weights())
    }

    /// About how many activations it keeps of each token.
    pub fn saved_width(&self, hidden: usize) -> usize {
        let outputs = usize::from(self.mixer.has_norm_after()) + usize::from(self.feed_forward.has_norm_after());
        self.mixer.layer.saved_width() + self.feed_forward.layer.saved_width(hidden) + (2 + outputs) * hidden
    }
}
