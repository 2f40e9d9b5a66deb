//! A transformer block, from `input [tokens, hidden]` to `result [output rows, hidden]`:
//!
//! ```text
//! middle = input  + after(mixer(before(input)))
//! result = middle + after(feed_forward(before(middle)))
//! ```
//!
//! With tensor parallelism, each layer's output and the gradient of its input are all-reduced.

use anyhow::{Context, Result};
use candle_core::Tensor;

use crate::layers::core_attention::CoreAttentionSaved;
use crate::layers::experts::PackedDispatch;
use crate::layers::feed_forward::{FeedForward, FeedForwardSaved};
use crate::layers::forward::Forward;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::mixer::{Mixer, MixerSaved};
use crate::layers::norm::Norm;
use crate::layers::runtime::Runtime;
use crate::params::ParamId;

pub(crate) struct DecoderBlock {
    pub mixer: Sublayer<Mixer>,
    pub feed_forward: Sublayer<FeedForward>,
}

/// A layer, with the norm before it and the operation after it.
pub(crate) struct Sublayer<Layer> {
    pub before: Option<Norm>,
    pub layer: Layer,
    pub after: PostOp,
}

/// What is applied to a layer's output before it is added to the residual stream.
pub(crate) enum PostOp {
    Scale(f32),
    Norm(Norm),
}

/// The activations that a block's backward pass needs. The norms are cheap, so their outputs are recomputed.
pub(crate) struct BlockSaved<Attended = CoreAttentionSaved, Dispatch = PackedDispatch> {
    pub input: Tensor,
    mixer: MixerSaved<Attended>,
    middle: Tensor,
    feed_forward: FeedForwardSaved<Dispatch>,
    /// Each layer's output is saved only if a norm follows it.
    mixer_output: Option<Tensor>,
    feed_forward_output: Option<Tensor>,
}

impl<Layer> Sublayer<Layer> {
    pub fn has_norm_after(&self) -> bool {
        matches!(self.after, PostOp::Norm(_))
    }

    fn norms(&self) -> impl Iterator<Item = &Norm> {
        let after = if let PostOp::Norm(norm) = &self.after { Some(norm) } else { None };
        self.before.iter().chain(after)
    }

    fn after(&self, pass: &mut impl Forward, y: &Tensor) -> Result<Tensor> {
        match &self.after {
            PostOp::Scale(factor) => pass.scale(y, *factor),
            PostOp::Norm(norm) => pass.norm(Some(norm), y, None),
        }
    }

    /// Returns the gradient of the layer's output `y`. It leaves `d` unchanged, since the residual path needs it too.
    fn after_backward(&self, back: BackwardContext, y: Option<Tensor>, d: &Tensor) -> Result<Tensor> {
        match &self.after {
            PostOp::Scale(factor) => back.rt.scale(d, *factor),
            PostOp::Norm(norm) => {
                let y = y.context("a norm's input was not saved")?;
                let d_y = back.rt.kernels.convert(d, d.dtype())?;
                norm.backward(back.rt, back.grads, &y, &d_y, None)?;
                Ok(d_y)
            }
        }
    }

    /// Recomputes the layer's input from the residual stream `x`.
    fn input(&self, rt: Runtime, x: &Tensor) -> Result<Tensor> {
        match &self.before {
            Some(norm) => norm.forward(rt, x, None),
            None => Ok(x.clone()),
        }
    }

    /// Overwrites `d`, this rank's partial gradient of the layer's input, with the gradient of the residual stream `x`.
    fn before_backward(&self, back: BackwardContext, x: &Tensor, d: &Tensor, d_residual: &Tensor) -> Result<()> {
        back.rt.all_reduce(d)?;
        match &self.before {
            Some(norm) => norm.backward(back.rt, back.grads, x, d, Some(d_residual)),
            None => Ok(back.rt.kernels.add(d, d_residual)?),
        }
    }
}

impl DecoderBlock {
    /// Runs the part of the forward pass that the backward pass needs, which is all that activation checkpointing
    /// recomputes. [`finish`](Self::finish) runs the rest.
    pub fn forward<F: Forward>(
        &self,
        pass: &mut F,
        layer: usize,
        input: Tensor,
    ) -> Result<BlockSaved<F::AttentionSaved, F::Dispatch>> {
        let Self { mixer, feed_forward } = self;
        pass.enter_block(layer);
        let x = pass.norm(mixer.before.as_ref(), &input, None)?;
        let (y, mixer_saved) = mixer.layer.forward(pass, x)?;
        pass.all_reduce(&y)?;
        let middle = mixer.after(pass, &y)?;
        // The norm first adds the residual to `middle`, in place.
        let x = pass.norm(feed_forward.before.as_ref(), &middle, Some(&pass.select_output_rows(&input)?))?;
        let feed_forward_saved = feed_forward.layer.start_forward(pass, &x)?;
        let feed_forward_output = if feed_forward.has_norm_after() {
            Some(self.feed_forward_output(pass, &feed_forward_saved)?)
        } else {
            None
        };
        Ok(BlockSaved {
            input,
            mixer: mixer_saved,
            middle,
            feed_forward: feed_forward_saved,
            mixer_output: mixer.has_norm_after().then_some(y),
            feed_forward_output,
        })
    }

    fn feed_forward_output<F: Forward>(&self, pass: &mut F, saved: &FeedForwardSaved<F::Dispatch>) -> Result<Tensor> {
        let y = self.feed_forward.layer.finish_forward(pass, saved)?;
        pass.all_reduce(&y)?;
        Ok(y)
    }

    /// Finishes the forward pass, and returns the block's result.
    pub fn finish<F: Forward>(
        &self,
        pass: &mut F,
        saved: &BlockSaved<F::AttentionSaved, F::Dispatch>,
    ) -> Result<Tensor> {
        let y = match &saved.feed_forward_output {
            Some(y) => y.clone(),
            None => self.feed_forward_output(pass, &saved.feed_forward)?,
        };
        let result = self.feed_forward.after(pass, &y)?;
        pass.add_residual(&result, &saved.middle)?;
        Ok(result)
    }

    /// Returns the gradient of the block's input, from `d`, the gradient of its result.
    pub fn backward(&self, back: BackwardContext, saved: BlockSaved, d: &Tensor) -> Result<Tensor> {
        let Self { mixer, feed_forward } = self;
        let BackwardContext { rt, layout, .. } = back;
        let BlockSaved { input, middle, .. } = saved;
        let d_y = feed_forward.after_backward(back, saved.feed_forward_output, d)?;
        let d_middle =
            feed_forward.layer.backward(back, || feed_forward.input(rt, &middle), saved.feed_forward, &d_y)?;
        feed_forward.before_backward(back, &middle, &d_middle, d)?;
        drop((middle, d_y));

        let d_y = mixer.after_backward(back, saved.mixer_output, &d_middle)?;
        let d_input = mixer.layer.backward(back, || mixer.input(rt, &input), saved.mixer, &d_y)?;
        let d_residual = layout.select_backward(rt, d_middle, input.dim(0)?)?;
        mixer.before_backward(back, &input, &d_input, &d_residual)?;
        Ok(d_input)
    }

    /// Returns the norms before and after the two layers, and not those inside them.
    pub fn norms(&self) -> impl Iterator<Item = &Norm> {
        self.mixer.norms().chain(self.feed_forward.norms())
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.mixer.layer.linears().into_iter().chain(self.feed_forward.layer.linears())
    }

    /// Returns the groups of weights that share an input, and that a decode step can multiply in one fused GEMM.
    pub fn fusable_weights(&self) -> impl Iterator<Item = Vec<ParamId>> {
        let mut groups = Vec::new();
        if let Mixer::Attention(attention) = &self.mixer.layer
            && !attention.is_gated
        {
            groups.extend(attention.projection.fusable_weights());
        }
        // A decode step adds attention's biases after the fused GEMM, but not an MLP's.
        if let Some(mlp) = self.feed_forward.layer.dense()
            && mlp.projection.linears[0].bias.is_none()
        {
            groups.extend(mlp.projection.fusable_weights());
        }
        groups.into_iter()
    }

    /// Estimates the number of activations that are saved for each token.
    pub fn saved_width(&self, hidden: usize) -> usize {
        let outputs = usize::from(self.mixer.has_norm_after()) + usize::from(self.feed_forward.has_norm_after());
        self.mixer.layer.saved_width() + self.feed_forward.layer.saved_width(hidden) + (2 + outputs) * hidden
    }
}
