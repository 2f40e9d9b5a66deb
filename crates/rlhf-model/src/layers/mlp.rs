//! The dense feed-forward layer, from `x [tokens, hidden]` to the same shape: `down(activation(gate(x)) × up(x))`.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Activation;

use crate::layers::forward::Forward;
use crate::layers::layout::Backward;
use crate::layers::linear::Linear;
use crate::layers::projection::Projection;

pub(crate) struct Mlp {
    pub activation: Activation,
    /// To the gate, and to `up` if there is one.
    pub projection: Projection,
    pub down: Linear,
}

/// Those, each `[tokens, intermediate]`. The activation is cheap, and is computed again.
pub(crate) struct MlpSaved(Vec<Tensor>);

impl Mlp {
    /// The forward pass's first half, which is all that recomputation needs.
    pub fn expand(&self, pass: &mut impl Forward, x: &Tensor) -> Result<MlpSaved> {
        pass.project(&self.projection, x).map(MlpSaved)
    }

    pub fn contract(&self, pass: &mut impl Forward, MlpSaved(parts): &MlpSaved) -> Result<Tensor> {
        let activated = pass.activate(self.activation, &parts[0], parts.get(1))?;
        pass.linear(&self.down, &activated)
    }

    /// From the gradient of the output to that of `x`, which is computed again once it is needed.
    pub fn backward(
        &self,
        Backward { rt, sums, .. }: Backward,
        x: impl FnOnce() -> Result<Tensor>,
        MlpSaved(mut parts): MlpSaved,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let activated = || rt.kernels.activate(self.activation, &parts[0], parts.get(1));
        let d_gate = self.down.backward(rt, sums, &activated()?, d_y, None)?;
        rt.kernels.activate_backward(self.activation, &d_gate, &parts[0], parts.get(1))?;
        parts[0] = d_gate;
        self.projection.backward(rt, sums, &x()?, &parts)
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.projection.linears.iter().chain([&self.down])
    }

    pub fn saved_width(&self) -> usize {
        2 * self.projection.widths[0]
    }
}
