//! The embedding: from `[tokens]` ids and positions to `[tokens, hidden]`.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Indices;

use crate::layers::runtime::Runtime;
use crate::params::{Gradients, Id};

pub(crate) struct Embedding {
    /// `[vocabulary, hidden]`
    pub tokens: Id,
    /// `[context, hidden]`, where positions are learned.
    pub positions: Option<Id>,
    /// The decoder multiplies the result by this.
    pub scale: f32,
}

impl Embedding {
    pub fn forward(&self, rt: Runtime, tokens: &Indices, positions: &Indices) -> Result<Tensor> {
        let x = rt.kernels.gather(&rt.tensor(self.tokens), tokens)?;
        if let Some(table) = self.positions {
            rt.kernels.add(&x, &rt.kernels.gather(&rt.tensor(table), positions)?)?;
        }
        Ok(x)
    }

    pub fn backward(
        &self,
        rt: Runtime,
        sums: &Gradients,
        tokens: &Indices,
        positions: &Indices,
        d: &Tensor,
    ) -> Result<()> {
        let d = &rt.scale(d, self.scale)?;
        for (table, rows) in [(Some(self.tokens), tokens), (self.positions, positions)] {
            if let Some(d_table) = table.and_then(|table| sums.get(table)) {
                rt.kernels.scatter_add(&d_table, rows, d)?;
            }
        }
        Ok(())
    }
}
