//! Mamba-2, from `x [tokens, hidden]` to `[output rows, hidden]`:
//!
//! ```text
//! gate, xbc, interval = projection(x)
//! y = output(norm(silu(gate) × selective_scan(silu(convolve(xbc)), interval)))
//! ```

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Activation::Silu;
use rlhf_kernels::{MambaHeads, MambaInput, MambaParameterGradients};

use crate::layers::convolution::Convolution;
use crate::layers::forward::Forward;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::projection::{Projection, into_array};
use crate::layers::runtime::Runtime;
use crate::params::ParamId;

pub(crate) struct Mamba {
    pub heads: MambaHeads,
    pub projection: Projection,
    /// Its cache also holds the scan's states.
    pub convolution: Convolution,
    /// `[heads]`, as are the next two.
    pub log_rate: ParamId,
    pub interval_bias: ParamId,
    pub skip: ParamId,
    pub interval_limits: [f32; 2],
    /// Normalises each group of heads.
    pub norm: Norm,
    pub output: Linear,
}

/// The activations that the backward pass needs, each `[tokens, _]`.
pub(crate) struct MambaSaved {
    gate: Tensor,
    /// The scan's inputs before the convolution.
    xbc: Tensor,
    interval: Tensor,
    convolved: Tensor,
    scanned: Tensor,
}

impl Mamba {
    fn scan_input(&self, rt: Runtime, xbc: Tensor, interval: &Tensor) -> MambaInput {
        MambaInput {
            heads: self.heads,
            xbc,
            interval: interval.clone(),
            log_rate: rt.tensor(self.log_rate),
            interval_bias: rt.tensor(self.interval_bias),
            skip: rt.tensor(self.skip),
            interval_limits: self.interval_limits,
        }
    }

    pub fn forward(&self, pass: &mut impl Forward, x: Tensor) -> Result<(Tensor, MambaSaved)> {
        let [gate, xbc, interval] = into_array(pass.project(&self.projection, &x)?)?;
        drop(x);
        let gate = pass.contiguous(&gate)?;
        let xbc = pass.contiguous(&xbc)?;
        let interval = pass.contiguous(&interval)?;
        let convolved = self.convolution.forward(pass, &xbc)?;
        let activated = pass.activate(Silu, &convolved, None)?;
        let input = self.scan_input(pass.runtime(), activated, &interval);
        let scanned = pass.selective_scan(&input, self.convolution.cache)?;
        let gated = pass.activate(Silu, &gate, Some(&scanned))?;
        let normed = pass.norm(Some(&self.norm), &pass.select_output_rows(&gated)?, None)?;
        let y = pass.linear(&self.output, &normed)?;
        Ok((y, MambaSaved { gate, xbc, interval, convolved, scanned }))
    }

    /// Returns the gradient of the input, which `x` recomputes.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: MambaSaved,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let BackwardContext { rt, grads, layout, .. } = back;
        let MambaSaved { gate, xbc, interval, convolved, scanned } = saved;
        let gated = layout.select_output_rows(rt, &rt.kernels.activate(Silu, &gate, Some(&scanned))?)?;
        let d_gated = self.output.backward(rt, grads, &self.norm.forward(rt, &gated, None)?, d_y, None)?;
        self.norm.backward(rt, grads, &gated, &d_gated, None)?;
        drop(gated);
        let d_gate = layout.select_backward(rt, d_gated, gate.dim(0)?)?;
        // This overwrites `scanned` with its gradient.
        rt.kernels.activate_backward(Silu, &d_gate, &gate, Some(&scanned))?;
        let d_scanned = scanned;

        let input = self.scan_input(rt, rt.kernels.activate(Silu, &convolved, None)?, &interval);
        let [log_rate, interval_bias, skip] = [self.log_rate, self.interval_bias, self.skip].map(|id| grads.get(id));
        let gradients = MambaParameterGradients {
            log_rate: log_rate.as_ref(),
            interval_bias: interval_bias.as_ref(),
            skip: skip.as_ref(),
        };
        let d_input = rt.kernels.selective_scan_backward(&d_scanned, &input, layout.scan()?, gradients)?;
        let d_convolved = d_input.xbc;
        rt.kernels.activate_backward(Silu, &d_convolved, &convolved, None)?;
        let d_xbc = self.convolution.backward(back, &xbc, &d_convolved)?;
        self.projection.backward(rt, grads, &x()?, &[d_gate, d_xbc, d_input.interval])
    }

    pub fn saved_width(&self) -> usize {
        2 * (self.heads.width() + self.heads.inner_width())
    }
}
