//! Qwen4's n-gram embeddings, from the normalised streams `x [tokens, streams × hidden]` to the same shape. Each
//! stream takes as much of the embedding as it agrees with the embedding's key:
//!
//! ```text
//! gate  = sigmoid(signed_root(x · key_norm(key(embedding)) / √hidden))
//! gated = gate × value(embedding)
//! y     = gated + silu(convolve(convolution_norm(gated)))
//! ```

use std::sync::Arc;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Activation::{Sigmoid, SignedRoot, Silu};
use rlhf_kernels::{Indices, NgramHash};

use crate::layers::convolution::Convolution;
use crate::layers::embedding::Table;
use crate::layers::forward::Forward;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;

pub(crate) struct NgramLayer {
    pub hash: Arc<NgramHash>,
    pub table: Table,
    /// The width of a token's embedding, which is one row of the table for each head of the hash.
    pub width: usize,
    pub streams: usize,
    pub key: Linear,
    pub value: Linear,
    pub key_norm: Norm,
    pub convolution_norm: Norm,
    pub convolution: Convolution,
}

pub(crate) struct NgramSaved {
    /// The rows of the table, `[tokens × heads]`.
    entries: Indices,
    embedding: Tensor,
    /// The key before its norm.
    key: Tensor,
    value: Tensor,
    /// float32 `[tokens, streams]`, as are the next two.
    score: Tensor,
    root: Tensor,
    gate: Tensor,
    convolved: Tensor,
}

impl NgramLayer {
    /// Returns a view of `x [tokens, streams × width]` with a row for each stream.
    fn by_stream(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.reshape((x.dim(0)? * self.streams, ()))?)
    }

    pub fn forward(&self, pass: &mut impl Forward, x: &Tensor) -> Result<(Tensor, NgramSaved)> {
        let (embedding, entries) = pass.embed_ngrams(&self.table, &self.hash)?;
        pass.all_reduce(&embedding)?;
        let key = pass.linear(&self.key, &embedding)?;
        let value = pass.linear(&self.value, &embedding)?;
        let normed_key = pass.norm(Some(&self.key_norm), &key, None)?;
        let products = pass.dot_streams(&self.by_stream(&normed_key)?, &self.by_stream(x)?)?;
        let score = pass.scale(&products.reshape(((), self.streams))?, score_scale(&value)?)?;
        let root = pass.activate(SignedRoot, &score, None)?;
        let gate = pass.activate(Sigmoid, &root, None)?;

        let gated = pass.broadcast_streams(&value, &gate, None)?;
        let normed = pass.norm(Some(&self.convolution_norm), &gated, None)?;
        let convolved = self.convolution.forward(pass, &normed)?;
        let y = pass.activate(Silu, &convolved, None)?;
        pass.add(&y, &gated)?;
        Ok((y, NgramSaved { entries, embedding, key, value, score, root, gate, convolved }))
    }

    /// Returns the gradient of the input, which `x` recomputes.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: NgramSaved,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let BackwardContext { rt, grads, .. } = back;
        let kernels = rt.kernels;
        let NgramSaved { entries, embedding, key, value, score, root, gate, convolved } = saved;
        let gated = kernels.broadcast_streams(&value, &gate, None)?;
        let d_convolved = rt.copy(d_y)?;
        kernels.activate_backward(Silu, &d_convolved, &convolved, None)?;
        let normed = self.convolution_norm.forward(rt, &gated, None)?;
        let d_gated = self.convolution.backward(back, &normed, &d_convolved)?;
        self.convolution_norm.backward(rt, grads, &gated, &d_gated, Some(d_y))?;

        let d_score = kernels.dot_streams(&d_gated, &value)?;
        kernels.activate_backward(Sigmoid, &d_score, &root, None)?;
        kernels.activate_backward(SignedRoot, &d_score, &score, None)?;
        let d_products = self.by_stream(&rt.scale(&d_score, score_scale(&value)?)?)?;
        let times_d_products = |other: &Tensor| {
            anyhow::Ok(kernels.broadcast_streams(&self.by_stream(other)?, &d_products, None)?.reshape(key.shape())?)
        };
        let d_key = times_d_products(&x()?)?;
        self.key_norm.backward(rt, grads, &key, &d_key, None)?;

        let d_embedding = self.key.backward(rt, grads, &embedding, &d_key, None)?;
        let d_value = rt.sum_streams(&d_gated, &gate)?;
        let d_embedding = self.value.backward(rt, grads, &embedding, &d_value, Some(d_embedding))?;
        self.table.backward(rt, grads, &entries, &d_embedding.reshape((entries.len(), ()))?)?;
        times_d_products(&self.key_norm.forward(rt, &key, None)?)
    }

    pub fn saved_width(&self, hidden: usize) -> usize {
        self.width + 3 * self.streams * hidden
    }
}

fn score_scale(value: &Tensor) -> Result<f32> {
    Ok((value.dim(1)? as f32).powf(-0.5))
}
