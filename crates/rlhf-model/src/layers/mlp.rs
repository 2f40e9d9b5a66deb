//! The dense feed-forward layer, from `x [tokens, hidden]` to the same shape: `down(activation(gate(x)) × up(x))`.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Activation;

use crate::layers::forward::Forward;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::projection::Projection;

pub(crate) struct Mlp {
    pub activation: Activation,
    /// Projects to the gate, and to `up` if the MLP is gated.
    pub projection: Projection,
    pub down: Linear,
}

/// The projection's results, each `[tokens, intermediate]`. The activation is cheap, and is recomputed.
pub(crate) struct MlpSaved(Vec<Tensor>);

impl Mlp {
    /// Runs the first half of the forward pass, which is all that the backward pass needs.
    pub fn start_forward(&self, pass: &mut impl Forward, x: &Tensor) -> Result<MlpSaved> {
        pass.project(&self.projection, x).map(MlpSaved)
    }

    /// Finishes the forward pass, and returns the layer's output.
    pub fn finish_forward(&self, pass: &mut impl Forward, MlpSaved(parts): &MlpSaved) -> Result<Tensor> {
        let activated = pass.activate(self.activation, &parts[0], parts.get(1))?;
        pass.linear(&self.down, &activated)
    }

    /// Returns the gradient of the input. `x` recomputes the input, and is called as late as possible to save memory.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: MlpSaved,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let rt = back.rt;
        let MlpSaved(mut parts) = saved;
        let activated = rt.kernels.activate(self.activation, &parts[0], parts.get(1))?;
        let d_gate = self.down.backward(rt, back.grads, &activated, d_y, None)?;
        drop(activated);
        // This overwrites `up` with its gradient, so that `parts` ends up with both gradients.
        rt.kernels.activate_backward(self.activation, &d_gate, &parts[0], parts.get(1))?;
        parts[0] = d_gate;
        self.projection.backward(rt, back.grads, &x()?, &parts)
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.projection.linears.iter().chain([&self.down])
    }

    pub fn saved_width(&self) -> usize {
        self.projection.widths.iter().sum::<usize>()
    }
}
