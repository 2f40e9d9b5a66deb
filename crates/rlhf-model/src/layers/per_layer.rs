//! Gemma 4's per-layer embeddings. Each token has a short embedding for every block, which that block gates with the
//! residual stream `x` and projects back into it:
//!
//! ```text
//! embeddings = (norm(projection(input embedding) / √hidden) + table[token] × √width) / √2
//! y          = output(activation(gate(x)) × the block's columns of embeddings)
//! ```

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Activation, Indices, concatenate};

use crate::layers::embedding::Embedding;
use crate::layers::forward::Forward;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;

pub(crate) struct PerLayerEmbeddings {
    pub embedding: Embedding,
    pub projection: Linear,
    /// Normalises each block's columns.
    pub norm: Norm,
    /// The width of all blocks' embeddings together.
    pub width: usize,
}

pub(crate) struct PerLayerSaved {
    /// `[tokens, blocks × width]`
    pub embeddings: Tensor,
    input: Tensor,
    /// The input of the norm.
    projected: Tensor,
}

impl PerLayerEmbeddings {
    /// `input` is the model's input embedding, `[tokens, hidden]`.
    pub fn forward(&self, pass: &mut impl Forward, input: &Tensor) -> Result<PerLayerSaved> {
        let unscaled = pass.linear(&self.projection, input)?;
        let projected = pass.scale(&unscaled, (input.dim(1)? as f32).powf(-0.5))?;
        let sum = pass.norm(Some(&self.norm), &projected, None)?;
        let looked_up = self.embedding.forward(pass)?;
        pass.add(&sum, &looked_up)?;
        Ok(PerLayerSaved { embeddings: pass.scale(&sum, FRAC_1_SQRT_2)?, input: input.clone(), projected })
    }

    /// Adds the gradient of the input to `d_input`, and returns that. Every block's backward pass must have run.
    pub fn backward(
        &self,
        back: BackwardContext,
        tokens: &Indices,
        saved: PerLayerSaved,
        d_input: Tensor,
    ) -> Result<Tensor> {
        let BackwardContext { rt, grads, shared, .. } = back;
        let PerLayerSaved { input, projected, .. } = saved;
        let mut d_blocks = shared.per_layer.take();
        d_blocks.reverse();
        let d_sum = rt.scale(&concatenate(&d_blocks)?, FRAC_1_SQRT_2)?;
        self.embedding.table.backward(rt, grads, tokens, &rt.scale(&d_sum, self.embedding.scale)?)?;
        self.norm.backward(rt, grads, &projected, &d_sum, None)?;
        let d_unscaled = rt.scale(&d_sum, (input.dim(1)? as f32).powf(-0.5))?;
        self.projection.backward(rt, grads, &input, &d_unscaled, Some(d_input))
    }
}

/// The layer through which a block takes its embedding. It comes after the block's mixer.
pub(crate) struct PerLayerGate {
    /// The block's columns of the per-layer embeddings.
    pub columns: Range<usize>,
    pub activation: Activation,
    pub gate: Linear,
    pub output: Linear,
}

/// Each is `[output rows, width]`.
pub(crate) struct PerLayerGateSaved {
    gate: Tensor,
    embedding: Tensor,
    tokens: usize,
}

impl PerLayerGate {
    pub fn forward(
        &self,
        pass: &mut impl Forward,
        x: &Tensor,
        embeddings: &Tensor,
    ) -> Result<(Tensor, PerLayerGateSaved)> {
        let own = pass.contiguous(&embeddings.narrow(1, self.columns.start, self.columns.len())?)?;
        let embedding = pass.select_output_rows(&own)?;
        let gate = pass.linear(&self.gate, x)?;
        let gated = pass.activate(self.activation, &gate, Some(&embedding))?;
        let y = pass.linear(&self.output, &gated)?;
        Ok((y, PerLayerGateSaved { gate, embedding, tokens: embeddings.dim(0)? }))
    }

    /// Returns the gradient of the input, which `x` recomputes.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: PerLayerGateSaved,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let BackwardContext { rt, grads, layout, shared } = back;
        let PerLayerGateSaved { gate, embedding, tokens } = saved;
        let gated = rt.kernels.activate(self.activation, &gate, Some(&embedding))?;
        let d_gate = self.output.backward(rt, grads, &gated, d_y, None)?;
        // `activate_backward` overwrites its last argument, which may be a view of every block's embeddings.
        let d_embedding = rt.copy(&embedding)?;
        rt.kernels.activate_backward(self.activation, &d_gate, &gate, Some(&d_embedding))?;
        shared.per_layer.borrow_mut().push(layout.select_backward(rt, d_embedding, tokens)?);
        self.gate.backward(rt, grads, &x()?, &d_gate, None)
    }
}
