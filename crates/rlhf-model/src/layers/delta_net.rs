//! The gated delta-net, from `x [tokens, hidden]` to `[wanted, hidden]`:
//! `output(silu(gate) × norm(delta_rule(silu(convolve(qkv)), interval, strength)))`, all four projections of `x`.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Activation::Silu;
use rlhf_kernels::{Cache, DeltaHeads, DeltaInput};

use crate::layers::convolution::Convolution;
use crate::layers::forward::Forward;
use crate::layers::layout::Backward;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::projection::Projection;
use crate::layers::runtime::Runtime;
use crate::params::Id;

pub(crate) struct DeltaNet {
    pub heads: DeltaHeads,
    /// To the queries, keys and values together; the gate; the strength; and the interval.
    pub projection: Projection,
    pub convolution: Convolution,
    /// Each `[value heads]`.
    pub log_rate: Id,
    pub interval_bias: Id,
    /// Of each value head.
    pub norm: Norm,
    pub output: Linear,
}

/// Each `[tokens, _]`.
pub(crate) struct DeltaNetSaved {
    projected: Vec<Tensor>,
    convolved: Tensor,
    recalled: Tensor,
}

impl DeltaNet {
    pub fn cache(&self) -> Cache {
        Cache::State([self.convolution.state_width(), self.heads.state_width()])
    }

    fn input(&self, rt: Runtime, qkv: Tensor, projected: &[Tensor]) -> DeltaInput {
        let strength = projected[2].clone();
        let interval = projected[3].clone();
        let log_rate = rt.tensor(self.log_rate);
        let interval_bias = rt.tensor(self.interval_bias);
        DeltaInput { heads: self.heads, qkv, interval, strength, log_rate, interval_bias }
    }

    pub fn forward(&self, pass: &mut impl Forward, x: Tensor) -> Result<(Tensor, DeltaNetSaved)> {
        let projected = pass.project(&self.projection, &x)?;
        let convolved = self.convolution.forward(pass, &projected[0])?;
        let qkv = pass.activate(Silu, &convolved, None)?;
        let recalled = pass.delta_rule(&self.input(pass.runtime(), qkv, &projected))?;
        let normed = pass.norm(Some(&self.norm), &recalled, None)?;
        let y = pass.activate(Silu, &projected[1], Some(&normed))?;
        Ok((pass.linear(&self.output, &pass.select(&y)?)?, DeltaNetSaved { projected, convolved, recalled }))
    }

    /// From the gradient of the output to that of `x`, which is computed again once it is needed.
    pub fn backward(
        &self,
        back @ Backward { rt, sums, layout }: Backward,
        x: impl FnOnce() -> Result<Tensor>,
        DeltaNetSaved { projected, convolved, recalled }: DeltaNetSaved,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let gate = &projected[1];
        let normed = self.norm.forward(rt, &recalled, None)?;
        let y = layout.select(rt, &rt.kernels.activate(Silu, gate, Some(&normed))?)?;
        let d_gate = layout.select_backward(rt, self.output.backward(rt, sums, &y, d_y, None)?, gate.dim(0)?)?;
        rt.kernels.activate_backward(Silu, &d_gate, gate, Some(&normed))?;
        let d_recalled = normed;
        self.norm.backward(rt, sums, &recalled, &d_recalled, None)?;

        let input = self.input(rt, rt.kernels.activate(Silu, &convolved, None)?, &projected);
        let gradients = [sums.get(self.log_rate), sums.get(self.interval_bias)];
        let [d_convolved, d_interval, d_strength] = rt.kernels.delta_rule_backward(
            &d_recalled,
            &input,
            layout.scan()?,
            gradients.each_ref().map(Option::as_ref),
        )?;
        rt.kernels.activate_backward(Silu, &d_convolved, &convolved, None)?;
        let d_qkv = self.convolution.backward(back, &projected[0], &d_convolved)?;
        self.projection.backward(rt, sums, &x()?, &[d_qkv, d_gate, d_strength, d_interval])
    }

    pub fn saved_width(&self) -> usize {
        2 * (self.heads.width() + self.heads.value_width())
    }
}
