//! The dense feed-forward layer, from `x [tokens, hidden]` to the same shape: `down(activation(gate(x)) × up(x))`.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Activation;

use crate::layers::linear::Linear;
use crate::layers::runtime::Runtime;
use crate::params::Gradients;

pub(crate) struct Mlp {
    pub activation: Activation,
    pub gate: Linear,
    pub up: Option<Linear>,
    pub down: Linear,
}

/// Each `[tokens, intermediate]`. The activation is cheap, and is computed again.
pub(crate) struct MlpSaved {
    pub gate: Tensor,
    pub up: Option<Tensor>,
}

impl Mlp {
    /// The forward pass's first half, which is all that recomputation needs.
    pub fn expand(&self, rt: Runtime, x: &Tensor) -> Result<MlpSaved> {
        let up = self.up.as_ref().map(|up| up.forward(rt, x)).transpose()?;
        Ok(MlpSaved { gate: self.gate.forward(rt, x)?, up })
    }

    pub fn contract(&self, rt: Runtime, MlpSaved { gate, up }: &MlpSaved) -> Result<Tensor> {
        self.down.forward(rt, &rt.kernels.activate(self.activation, gate, up.as_ref())?)
    }

    /// From the gradient of the output to that of `x`, which is computed again once it is needed.
    pub fn backward(
        &self,
        rt: Runtime,
        sums: &Gradients,
        x: impl FnOnce() -> Result<Tensor>,
        MlpSaved { gate, up }: MlpSaved,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let activated = || rt.kernels.activate(self.activation, &gate, up.as_ref());
        let d_gate = self.down.backward(rt, sums, &activated()?, d_y, None)?;
        rt.kernels.activate_backward(self.activation, &d_gate, &gate, up.as_ref())?;
        let x = x()?;
        let d_x = self.gate.backward(rt, sums, &x, &d_gate, None)?;
        let (Some(linear), Some(d_up)) = (&self.up, &up) else { return Ok(d_x) };
        linear.backward(rt, sums, &x, d_up, Some(d_x))
    }
}
