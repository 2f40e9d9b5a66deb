//! Qwen4's hyper-connections, in which each token has several residual streams. From the normalised streams `x [rows,
//! streams × hidden]`:
//!
//! ```text
//! layer's input = mean over the streams of sigmoid(up(silu(down(x) / streams))) × x
//! write weights = 2 × sigmoid(write(x) / streams)
//! ```
//!
//! Each stream then gets the layer's output times its write weight.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Activation::{Sigmoid, Silu};

use crate::layers::forward::Forward;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::runtime::Runtime;
use crate::params::Gradients;

/// Mixes the streams into one, through a low-rank gate.
pub(crate) struct StreamMixer {
    pub streams: usize,
    pub down: Linear,
    pub up: Linear,
}

pub(crate) struct StreamMixerSaved {
    /// The input of the SiLU.
    low_rank: Tensor,
    /// The gate's logits, `[rows, streams × hidden]`.
    gate: Tensor,
}

pub(crate) struct HyperConnection {
    pub mixer: StreamMixer,
    pub write: Linear,
}

pub(crate) struct HyperConnectionSaved {
    mixer: StreamMixerSaved,
    /// float32 `[rows, streams]`, as are their logits.
    pub write_weights: Tensor,
    write_logits: Tensor,
}

impl StreamMixer {
    fn share(&self) -> f32 {
        (self.streams as f32).recip()
    }

    pub fn forward(&self, pass: &mut impl Forward, x: &Tensor) -> Result<(Tensor, StreamMixerSaved)> {
        let projected = pass.linear(&self.down, x)?;
        let low_rank = pass.scale(&projected, self.share())?;
        let activated = pass.activate(Silu, &low_rank, None)?;
        let gate = pass.linear(&self.up, &activated)?;
        let mixed = pass.gated_mean(&gate, x, self.streams)?;
        Ok((mixed, StreamMixerSaved { low_rank, gate }))
    }

    /// Returns the gradient of `x`.
    pub fn backward(
        &self,
        rt: Runtime,
        grads: &Gradients,
        x: &Tensor,
        saved: &StreamMixerSaved,
        d_mixed: &Tensor,
    ) -> Result<Tensor> {
        let StreamMixerSaved { low_rank, gate } = saved;
        let shares = Tensor::full(self.share(), (1, self.streams), x.device())?.contiguous()?;
        let d_gate = rt.kernels.broadcast_streams(d_mixed, &shares, None)?;
        // `activate_backward` overwrites its last argument with that argument's gradient.
        let d_x = rt.copy(x)?;
        rt.kernels.activate_backward(Sigmoid, &d_gate, gate, Some(&d_x))?;
        let activated = rt.kernels.activate(Silu, low_rank, None)?;
        let d_low_rank = self.up.backward(rt, grads, &activated, &d_gate, None)?;
        rt.kernels.activate_backward(Silu, &d_low_rank, low_rank, None)?;
        self.down.backward(rt, grads, x, &rt.scale(&d_low_rank, self.share())?, Some(d_x))
    }

    pub fn linears(&self) -> [&Linear; 2] {
        [&self.down, &self.up]
    }
}

impl HyperConnection {
    /// Returns the layer's input.
    pub fn read(&self, pass: &mut impl Forward, x: &Tensor) -> Result<(Tensor, HyperConnectionSaved)> {
        let (mixed, mixer) = self.mixer.forward(pass, x)?;
        let projected = pass.linear_in_float32(&self.write, x)?;
        let write_logits = pass.scale(&projected, self.mixer.share())?;
        let gates = pass.activate(Sigmoid, &write_logits, None)?;
        let write_weights = pass.scale(&gates, 2.0)?;
        Ok((mixed, HyperConnectionSaved { mixer, write_weights, write_logits }))
    }

    /// Recomputes the layer's input.
    pub fn mix_again(&self, rt: Runtime, x: &Tensor, saved: &HyperConnectionSaved) -> Result<Tensor> {
        Ok(rt.kernels.gated_mean(&saved.mixer.gate, x, self.mixer.streams)?)
    }

    /// Returns the gradient of `x`, from those of the layer's input and of the write weights.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: &Tensor,
        saved: HyperConnectionSaved,
        d_mixed: &Tensor,
        d_weights: &Tensor,
    ) -> Result<Tensor> {
        let rt = back.rt;
        let d_x = self.mixer.backward(rt, back.grads, x, &saved.mixer, d_mixed)?;
        rt.kernels.activate_backward(Sigmoid, d_weights, &saved.write_logits, None)?;
        let d_projected = rt.scale(d_weights, 2.0 * self.mixer.share())?;
        self.write.backward(rt, back.grads, x, &d_projected, Some(d_x))
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.mixer.linears().into_iter().chain([&self.write])
    }

    /// Estimates the number of activations that are saved for each token: the streams and their gate.
    pub fn saved_width(&self, hidden: usize) -> usize {
        2 * self.mixer.streams * hidden
    }
}
