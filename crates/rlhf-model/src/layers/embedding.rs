//! The input embedding, from `[tokens]` ids and positions to `[tokens, hidden]`.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Indices, gather_within};

use crate::layers::runtime::Runtime;
use crate::params::{Gradients, Id};

pub(crate) struct Embedding {
    /// `[vocabulary, hidden]`. With tensor parallelism this rank has only some rows, and other tokens give zeros until
    /// the all-reduce.
    pub tokens: Id,
    /// The token id of this rank's first row.
    // RENAME: first_token
    pub first: usize,
    /// `[context, hidden]`, if the model has learned position embeddings.
    pub positions: Option<Id>,
    /// The decoder multiplies the result by this.
    pub scale: f32,
}

impl Embedding {
    pub fn forward(&self, rt: Runtime, tokens: &Indices, positions: &Indices) -> Result<Tensor> {
        let x = gather_within(rt.kernels, &rt.tensor(self.tokens), self.first, tokens)?;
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
            let [local_tokens, rows] = tokens.within(self.first..self.first + d_table.dim(0)?);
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
