//! The embedding: from `[tokens]` ids and positions to `[tokens, hidden]`.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Indices, gather_within};

use crate::layers::runtime::Runtime;
use crate::params::{Gradients, Id};

pub(crate) struct Embedding {
    /// `[vocabulary, hidden]`, of which this rank has the rows from the `first` on. The others give zeros here.
    pub tokens: Id,
    pub first: usize,
    /// `[context, hidden]`, where positions are learned.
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
        sums: &Gradients,
        tokens: &Indices,
        positions: &Indices,
        d: &Tensor,
    ) -> Result<()> {
        let d = &rt.scale(d, self.scale)?;
        if let Some(d_table) = sums.get(self.tokens) {
            let [places, rows] = tokens.within(self.first..self.first + d_table.dim(0)?);
            match rows.len() {
                0 => {}
                count if count == tokens.len() => rt.kernels.scatter_add(&d_table, &rows, d)?,
                _ => rt.kernels.scatter_add(&d_table, &rows, &rt.kernels.gather(d, &places)?)?,
            }
        }
        if let Some(d_table) = self.positions.and_then(|table| sums.get(table)) {
            rt.kernels.scatter_add(&d_table, positions, d)?;
        }
        Ok(())
    }
}
