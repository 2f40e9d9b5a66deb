//! A causal convolution of each channel; and LFM2's mixer, which is one between two gates:
//! `output(after × convolve(before × x))`, where all three are projections of the input.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Activation, Cache};

use crate::layers::forward::Forward;
use crate::layers::layout::Backward;
use crate::layers::linear::Linear;
use crate::layers::projection::Projection;
use crate::params::Id;

pub(crate) struct Convolution {
    /// `[channels, 1, taps]`
    pub weight: Id,
    pub bias: Option<Id>,
    pub channels: usize,
    pub taps: usize,
}

impl Convolution {
    pub fn state_width(&self) -> usize {
        (self.taps - 1) * self.channels
    }

    pub fn forward(&self, pass: &mut impl Forward, x: &Tensor) -> Result<Tensor> {
        let weight = pass.runtime().tensor(self.weight);
        let bias = self.bias.map(|bias| pass.runtime().tensor(bias));
        let y = pass.convolve(x, &weight)?;
        bias.map_or(Ok(()), |bias| pass.add(&y, &bias)).map(|()| y)
    }

    pub fn backward(&self, Backward { rt, sums, layout }: Backward, x: &Tensor, d: &Tensor) -> Result<Tensor> {
        if let Some(d_bias) = self.bias.and_then(|bias| sums.get(bias)) {
            rt.kernels.add_rows(&d_bias, d)?;
        }
        Ok(rt.kernels.convolve_backward(
            d,
            x,
            &rt.tensor(self.weight),
            layout.scan()?,
            sums.get(self.weight).as_ref(),
        )?)
    }
}

pub(crate) struct ShortConvolution {
    /// To the gate before, the gate after, and what is convolved.
    pub projection: Projection,
    pub convolution: Convolution,
    pub output: Linear,
}

/// Each `[tokens, channels]`.
pub(crate) struct ShortConvolutionSaved {
    before: Tensor,
    after: Tensor,
    inner: Tensor,
    convolved: Tensor,
}

const PRODUCT: Activation = Activation::Linear(1.0);

impl ShortConvolution {
    pub fn cache(&self) -> Cache {
        Cache::State([self.convolution.state_width(), 0])
    }

    pub fn forward(&self, pass: &mut impl Forward, x: Tensor) -> Result<(Tensor, ShortConvolutionSaved)> {
        let parts = pass.project(&self.projection, &x)?;
        let before = parts[0].clone();
        let after = pass.flatten(parts[1].unsqueeze(1)?)?;
        let inner = parts[2].clone();
        let gated = pass.activate(PRODUCT, &before, Some(&inner))?;
        let convolved = self.convolution.forward(pass, &gated)?;
        let y = pass.activate(PRODUCT, &after, Some(&convolved))?;
        Ok((pass.linear(&self.output, &pass.select(&y)?)?, ShortConvolutionSaved { before, after, inner, convolved }))
    }

    /// From the gradient of the output to that of `x`, which is computed again once it is needed.
    pub fn backward(
        &self,
        back @ Backward { rt, sums, layout }: Backward,
        x: impl FnOnce() -> Result<Tensor>,
        ShortConvolutionSaved { before, after, inner, convolved }: ShortConvolutionSaved,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let y = layout.select(rt, &rt.kernels.activate(PRODUCT, &after, Some(&convolved))?)?;
        let d_after = layout.select_backward(rt, self.output.backward(rt, sums, &y, d_y, None)?, after.dim(0)?)?;
        // Each of these turns its last argument into its own gradient.
        rt.kernels.activate_backward(PRODUCT, &d_after, &after, Some(&convolved))?;
        let d_before =
            self.convolution.backward(back, &rt.kernels.activate(PRODUCT, &before, Some(&inner))?, &convolved)?;
        rt.kernels.activate_backward(PRODUCT, &d_before, &before, Some(&inner))?;
        self.projection.backward(rt, sums, &x()?, &[d_before, d_after, inner])
    }
}
