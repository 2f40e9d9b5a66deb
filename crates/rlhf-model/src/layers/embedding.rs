//! The input embedding, from `[tokens]` ids and positions to `[tokens, hidden]`.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Indices, embedding_lookup};

use crate::layers::runtime::Runtime;
use crate::params::{Gradients, ParamId};

pub(crate) struct Embedding {
    /// `[vocabulary, hidden]`. With tensor parallelism this rank has only some rows, and other tokens give zeros until
    /// the all-reduce.
    pub tokens: ParamId,
    /// The token id of this rank's first row.
    pub first_token: usize,
    /// `[context, hidden]`, if the model has learned position embeddings.
    pub positions: Option<ParamId>,
    /// The decoder multiplies the result by this.
    pub scale: f32,
}

impl Embedding {
    pub fn forward(&self, rt: Runtime, tokens: &Indices, positions: &Indices) -> Result<Tensor> {
        let x = embedding_lookup(rt.kernels, &rt.tensor(self.tokens), self.first_token, tokens)?;
        if let Some(table) = self.positions {
            rt.kernels.add(&x, &rt.kernels.gather(&rt.tensor(table), positions)?)?;
        }
        Ok(x)
    }

    pub fn backward(
        &self,
        rt: Runtime,
        grads: &Gradients,
        tokens: &Indices,
        positions: &Indices,
        d: &Tensor,
    ) -> Result<()> {
        let d = &rt.scale(d, self.scale)?;
        if let Some(d_table) = grads.get(self.tokens) {
            let [local_tokens, rows] = tokens.within(self.first_token..self.first_token + d_table.dim(0)?);
            if !rows.is_empty() {
                let d_local =
                    if rows.len() == tokens.len() { d.clone() } else { rt.kernels.gather(d, &local_tokens)? };
                rt.kernels.scatter_add(&d_table, &rows, &d_local)?;
            }
        }
        if let Some(d_table) = self.positions.and_then(|table| grads.get(table)) {
            rt.kernels.scatter_add(&d_table, positions, d)?;
        }
        Ok(())
    }
}
