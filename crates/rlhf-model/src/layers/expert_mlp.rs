//! The experts' gated MLP, `down(activation(gate(x)) × up(x))`, on rows that are sorted by expert. Each of the three
//! linear layers is one grouped GEMM.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Activation, Stack};

/// The current weights of one linear layer of each of this rank's experts.
pub(crate) struct GroupedWeights {
    /// `[inputs, outputs]` for each expert.
    pub matrices: Stack,
    /// `[experts × outputs]`
    pub bias: Option<Tensor>,
}

/// The current weights of this rank's experts. It borrows nothing, so a decode step's operations can own it.
pub(crate) struct ExpertMlp {
    pub activation: Activation,
    pub gate: GroupedWeights,
    pub up: GroupedWeights,
    pub down: GroupedWeights,
}

/// The activations that the backward pass needs, each `[sorted rows, expert width]`.
pub(crate) struct ExpertMlpSaved {
    pub gate: Tensor,
    pub up: Tensor,
}

/// Runs the MLP's operations, and knows which rows belong to each expert.
pub(super) trait ExpertOps {
    fn linear(&mut self, weights: &GroupedWeights, x: &Tensor) -> Result<Tensor>;

    fn activate(&mut self, activation: Activation, gate: &Tensor, up: &Tensor) -> Result<Tensor>;
}

impl ExpertMlp {
    /// Maps `x [sorted rows, hidden]` to the same shape. It takes `x` by value, to free it as early as possible.
    pub(super) fn forward(&self, ops: &mut impl ExpertOps, x: Tensor) -> Result<(Tensor, ExpertMlpSaved)> {
        let gate = ops.linear(&self.gate, &x)?;
        let up = ops.linear(&self.up, &x)?;
        drop(x);
        let activated = ops.activate(self.activation, &gate, &up)?;
        let y = ops.linear(&self.down, &activated)?;
        Ok((y, ExpertMlpSaved { gate, up }))
    }

    /// Returns the FLOPs of the three GEMMs on this many rows.
    pub fn flops(&self, rows: usize) -> u64 {
        let flops = |layer: &GroupedWeights| {
            let [inputs, outputs] = layer.matrices.dims();
            2 * (rows * inputs * outputs) as u64
        };
        flops(&self.gate) + flops(&self.up) + flops(&self.down)
    }
}
