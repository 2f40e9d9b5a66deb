//! Embeddings, from `[tokens]` ids and positions to `[tokens, width]`.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Indices, embedding_lookup};

use crate::layers::forward::Forward;
use crate::layers::runtime::Runtime;
use crate::params::{Gradients, ParamId};

/// An embedding table. With tensor parallelism this rank has only some rows, and the others give zeros until the
/// all-reduce.
pub(crate) struct Table {
    /// `[rows, width]`
    pub weight: ParamId,
    /// The index of this rank's first row in the whole table.
    pub first_row: usize,
}

impl Table {
    pub fn lookup(&self, rt: Runtime, rows: &Indices) -> Result<Tensor> {
        Ok(embedding_lookup(rt.kernels, &rt.tensor(self.weight), self.first_row, rows)?)
    }

    pub fn backward(&self, rt: Runtime, grads: &Gradients, rows: &Indices, d: &Tensor) -> Result<()> {
        let Some(d_table) = grads.get(self.weight) else { return Ok(()) };
        let [lookups, local_rows] = rows.within(self.first_row..self.first_row + d_table.dim(0)?);
        if !local_rows.is_empty() {
            let d_local = if local_rows.len() == rows.len() { d.clone() } else { rt.kernels.gather(d, &lookups)? };
            rt.kernels.scatter_add(&d_table, &local_rows, &d_local)?;
        }
        Ok(())
    }
}

pub(crate) struct Embedding {
    /// It has a row for each token of the vocabulary.
    pub table: Table,
    /// `[context, hidden]`, if the model has learned position embeddings.
    pub positions: Option<ParamId>,
    /// Multiplies the result.
    pub scale: f32,
}

impl Embedding {
    pub fn forward(&self, pass: &mut impl Forward) -> Result<Tensor> {
        let embedded = pass.embed(self)?;
        pass.all_reduce(&embedded)?;
        pass.scale(&embedded, self.scale)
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
        self.table.backward(rt, grads, tokens, d)?;
        if let Some(d_table) = self.positions.and_then(|table| grads.get(table)) {
            rt.kernels.scatter_add(&d_table, positions, d)?;
        }
        Ok(())
    }
}
