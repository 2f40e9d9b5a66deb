//! Tokens of a pack that the KV cache holds. A pass computes only the other, *fresh* rows, and attention sees both.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Indices, Kernels, Qkv};

pub(crate) struct Past<'a> {
    /// Each block's keys and values, `[slots, key heads × size]`.
    pub cache: &'a [[Tensor; 2]],
    /// `[cached]`: rows of the pack, and the slot of each.
    pub cached: Indices,
    pub slots: Indices,
    /// `[fresh]`
    pub fresh: Indices,
}

impl Past<'_> {
    /// From `[fresh, _]` to `[tokens, _]`. The cached rows' queries are zeros, whose results are dropped.
    pub fn join(&self, kernels: &dyn Kernels, layer: usize, Qkv { query, key, value }: &Qkv) -> Result<Qkv> {
        let join = |x: &Tensor, table: Option<&Tensor>| {
            let whole = kernels.zeros(&(self.cached.len() + self.fresh.len(), x.dim(1)?).into(), x.dtype())?;
            kernels.scatter(&whole, &self.fresh, x)?;
            if let Some(table) = table {
                kernels.scatter(&whole, &self.cached, &kernels.gather(table, &self.slots)?)?;
            }
            anyhow::Ok(whole)
        };
        let [keys, values] = &self.cache[layer];
        Ok(Qkv { query: join(query, None)?, key: join(key, Some(keys))?, value: join(value, Some(values))? })
    }
}
