//! The experts' MLP on rows that are sorted by expert: `down(activation(gate(x)) × up(x))`, or `down(activation(up(x)))`
//! if it has no gate.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Activation;

use crate::layers::grouped_linear::{GroupedLinear, GroupedOps, GroupedWeights};
use crate::layers::layout::BackwardContext;
use crate::layers::runtime::Runtime;

/// `Linear` is either a layer's parameters, or their current weights.
pub(crate) struct ExpertMlp<Linear = GroupedLinear> {
    pub activation: Activation,
    /// The gate if there is one, and then the up projection.
    pub inputs: Vec<Linear>,
    pub down: Linear,
}

/// The results of the input projections, each `[sorted rows, expert width]`.
pub(crate) struct ExpertMlpSaved(Vec<Tensor>);

impl ExpertMlp {
    pub fn weights(&self, rt: Runtime) -> ExpertMlp<GroupedWeights> {
        let inputs = self.inputs.iter().map(|linear| linear.weights(rt)).collect();
        ExpertMlp { activation: self.activation, inputs, down: self.down.weights(rt) }
    }

    /// Returns the gradient of the sorted rows, which `x` recomputes.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: ExpertMlpSaved,
        d_y: Tensor,
        starts: &[usize],
    ) -> Result<Tensor> {
        let kernels = back.rt.kernels;
        let ExpertMlpSaved(mut parts) = saved;
        let activated = kernels.activate(self.activation, &parts[0], parts.get(1))?;
        let d_first = self.down.backward(back, &activated, &d_y, None, starts)?;
        // This overwrites the second part with its gradient, so that `parts` ends up with both gradients.
        kernels.activate_backward(self.activation, &d_first, &parts[0], parts.get(1))?;
        parts[0] = d_first;
        drop((d_y, activated));
        let x = x()?;
        let mut d_x = self.inputs[0].backward(back, &x, &parts[0], None, starts)?;
        for (linear, d) in self.inputs.iter().zip(&parts).skip(1) {
            d_x = linear.backward(back, &x, d, Some(d_x), starts)?;
        }
        Ok(d_x)
    }
}

impl<Linear> ExpertMlp<Linear> {
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.inputs.iter().chain([&self.down])
    }
}

impl ExpertMlp<GroupedWeights> {
    /// Maps `x [sorted rows, width]` to the same shape. It takes `x` by value, to free it as early as possible.
    pub(super) fn forward(&self, ops: &mut impl GroupedOps, x: Tensor) -> Result<(Tensor, ExpertMlpSaved)> {
        let parts = self.inputs.iter().map(|linear| linear.forward(ops, &x)).collect::<Result<Vec<_>>>()?;
        drop(x);
        let activated = ops.activate(self.activation, &parts[0], parts.get(1))?;
        Ok((self.down.forward(ops, &activated)?, ExpertMlpSaved(parts)))
    }

    /// Returns the FLOPs of the GEMMs on this many rows.
    pub fn flops(&self, rows: usize) -> u64 {
        self.linears().map(|linear| linear.flops(rows)).sum()
    }
}
