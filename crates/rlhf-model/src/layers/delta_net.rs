//! Gated DeltaNet, from `x [tokens, hidden]` to `[output rows, hidden]`:
//!
//! ```text
//! qkv, gate, strength, interval = projection(x)
//! y = output(silu(gate) × norm(delta_rule(silu(convolve(qkv)), interval, strength)))
//! ```

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Activation::Silu;
use rlhf_kernels::{CacheKind, DeltaHeads, DeltaInput, DeltaParameterGradients};

use crate::layers::convolution::Convolution;
use crate::layers::forward::Forward;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::projection::{Projection, into_array};
use crate::layers::runtime::Runtime;
use crate::params::ParamId;

pub(crate) struct DeltaNet {
    pub heads: DeltaHeads,
    /// Projects to four results: the queries, keys and values together; the gate; the strength; and the interval.
    pub projection: Projection,
    pub convolution: Convolution,
    /// `[value heads]`, as is `interval_bias`.
    pub log_rate: ParamId,
    pub interval_bias: ParamId,
    /// Normalises each value head.
    pub norm: Norm,
    pub output: Linear,
}

/// The activations that the backward pass needs, each `[tokens, _]`.
pub(crate) struct DeltaNetSaved {
    /// The queries, keys and values before the convolution.
    qkv: Tensor,
    gate: Tensor,
    strength: Tensor,
    interval: Tensor,
    convolved: Tensor,
    delta_output: Tensor,
}

impl DeltaNet {
    pub fn cache(&self) -> CacheKind {
        CacheKind::State([self.convolution.state_width(), self.heads.state_width()])
    }

    fn delta_input(&self, rt: Runtime, qkv: Tensor, strength: &Tensor, interval: &Tensor) -> DeltaInput {
        DeltaInput {
            heads: self.heads,
            qkv,
            interval: interval.clone(),
            strength: strength.clone(),
            log_rate: rt.tensor(self.log_rate),
            interval_bias: rt.tensor(self.interval_bias),
        }
    }

    pub fn forward(&self, pass: &mut impl Forward, x: Tensor) -> Result<(Tensor, DeltaNetSaved)> {
        let [qkv, gate, strength, interval] = into_array(pass.project(&self.projection, &x)?)?;
        let convolved = self.convolution.forward(pass, &qkv)?;
        let activated = pass.activate(Silu, &convolved, None)?;
        let delta_output = pass.delta_rule(&self.delta_input(pass.runtime(), activated, &strength, &interval))?;
        let normed = pass.norm(Some(&self.norm), &delta_output, None)?;
        let gated = pass.activate(Silu, &gate, Some(&normed))?;
        let y = pass.linear(&self.output, &pass.select_output_rows(&gated)?)?;
        Ok((y, DeltaNetSaved { qkv, gate, strength, interval, convolved, delta_output }))
    }

    /// Returns the gradient of the input. `x` recomputes the input, and is called as late as possible to save memory.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: DeltaNetSaved,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let BackwardContext { rt, layout, .. } = back;
        let DeltaNetSaved { qkv, gate, strength, interval, convolved, delta_output } = saved;
        let normed = self.norm.forward(rt, &delta_output, None)?;
        let gated = layout.select_output_rows(rt, &rt.kernels.activate(Silu, &gate, Some(&normed))?)?;
        let d_gated = self.output.backward(rt, back.grads, &gated, d_y, None)?;
        let d_gate = layout.select_backward(rt, d_gated, gate.dim(0)?)?;
        // This overwrites `normed` with its gradient.
        rt.kernels.activate_backward(Silu, &d_gate, &gate, Some(&normed))?;
        let d_delta_output = normed;
        self.norm.backward(rt, back.grads, &delta_output, &d_delta_output, None)?;

        let activated = rt.kernels.activate(Silu, &convolved, None)?;
        let input = self.delta_input(rt, activated, &strength, &interval);
        let d_log_rate = back.grads.get(self.log_rate);
        let d_interval_bias = back.grads.get(self.interval_bias);
        let gradients =
            DeltaParameterGradients { log_rate: d_log_rate.as_ref(), interval_bias: d_interval_bias.as_ref() };
        let d_input = rt.kernels.delta_rule_backward(&d_delta_output, &input, layout.scan()?, gradients)?;
        let d_convolved = d_input.qkv;
        rt.kernels.activate_backward(Silu, &d_convolved, &convolved, None)?;
        let d_qkv = self.convolution.backward(back, &qkv, &d_convolved)?;
        self.projection.backward(rt, back.grads, &x()?, &[d_qkv, d_gate, d_input.strength, d_input.interval])
    }

    pub fn saved_width(&self) -> usize {
        2 * (self.heads.width() + self.heads.value_width())
    }
}
