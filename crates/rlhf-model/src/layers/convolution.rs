//! A causal depthwise convolution, and LFM2's short-convolution mixer, which puts one between two gates:
//! `output(output_gate × convolve(input_gate × value))`. The gates and the value are projections of the input.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Activation, Filter};

use crate::layers::forward::Forward;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::projection::{Projection, into_array};
use crate::layers::runtime::Runtime;
use crate::params::ParamId;

pub(crate) struct Convolution {
    /// `[channels, 1, taps]`
    pub weight: ParamId,
    pub bias: Option<ParamId>,
    pub channels: usize,
    pub dilation: usize,
    /// The index of the cache whose first table holds each sequence's last inputs.
    pub cache: usize,
}

impl Convolution {
    fn filter(&self, rt: Runtime) -> Filter {
        Filter { weight: rt.tensor(self.weight), dilation: self.dilation }
    }

    pub fn forward(&self, pass: &mut impl Forward, x: &Tensor) -> Result<Tensor> {
        let filter = self.filter(pass.runtime());
        let bias = self.bias.map(|bias| pass.runtime().tensor(bias));
        let y = pass.convolve(x, &filter, self.cache)?;
        if let Some(bias) = bias {
            pass.add(&y, &bias)?;
        }
        Ok(y)
    }

    pub fn backward(&self, back: BackwardContext, x: &Tensor, d: &Tensor) -> Result<Tensor> {
        let BackwardContext { rt, layout, .. } = back;
        if let Some(d_bias) = self.bias.and_then(|bias| back.grads.get(bias)) {
            rt.kernels.add_rows(&d_bias, d)?;
        }
        let d_weight = back.grads.get(self.weight);
        Ok(rt.kernels.convolve_backward(d, x, &self.filter(rt), layout.scan()?, d_weight.as_ref())?)
    }
}

pub(crate) struct ShortConvolution {
    /// Projects to the input gate, the output gate and the value.
    pub projection: Projection,
    pub convolution: Convolution,
    pub output: Linear,
}

/// The activations that the backward pass needs, each `[tokens, channels]`.
pub(crate) struct ShortConvolutionSaved {
    input_gate: Tensor,
    output_gate: Tensor,
    value: Tensor,
    convolved: Tensor,
}

const PRODUCT: Activation = Activation::PRODUCT;

impl ShortConvolution {
    pub fn forward(&self, pass: &mut impl Forward, x: Tensor) -> Result<(Tensor, ShortConvolutionSaved)> {
        let [input_gate, output_gate, value] = into_array(pass.project(&self.projection, &x)?)?;
        let output_gate = pass.flatten(output_gate.unsqueeze(1)?)?;
        let gated_input = pass.activate(PRODUCT, &input_gate, Some(&value))?;
        let convolved = self.convolution.forward(pass, &gated_input)?;
        let gated_output = pass.activate(PRODUCT, &output_gate, Some(&convolved))?;
        let y = pass.linear(&self.output, &pass.select_output_rows(&gated_output)?)?;
        Ok((y, ShortConvolutionSaved { input_gate, output_gate, value, convolved }))
    }

    /// Returns the gradient of the input. `x` recomputes the input, and is called as late as possible to save memory.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: ShortConvolutionSaved,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let BackwardContext { rt, layout, .. } = back;
        let ShortConvolutionSaved { input_gate, output_gate, value, convolved } = saved;
        let gated_output =
            layout.select_output_rows(rt, &rt.kernels.activate(PRODUCT, &output_gate, Some(&convolved))?)?;
        let d_gated_output = self.output.backward(rt, back.grads, &gated_output, d_y, None)?;
        let d_output_gate = layout.select_backward(rt, d_gated_output, output_gate.dim(0)?)?;
        // `activate_backward` overwrites its last argument with that argument's gradient.
        rt.kernels.activate_backward(PRODUCT, &d_output_gate, &output_gate, Some(&convolved))?;
        let d_convolved = convolved;
        let gated_input = rt.kernels.activate(PRODUCT, &input_gate, Some(&value))?;
        let d_input_gate = self.convolution.backward(back, &gated_input, &d_convolved)?;
        drop(gated_input);
        rt.kernels.activate_backward(PRODUCT, &d_input_gate, &input_gate, Some(&value))?;
        let d_value = value;
        self.projection.backward(rt, back.grads, &x()?, &[d_input_gate, d_output_gate, d_value])
    }
}
