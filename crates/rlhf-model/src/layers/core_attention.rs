//! The core of an attention layer, after the QKV projection: QK norm, RoPE, and attention itself.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{BlockSelection, Heads, Qkv};

use crate::layers::layout::{BackwardContext, TokenLayout};
use crate::layers::norm::Norm;
use crate::layers::runtime::Runtime;
use crate::layers::ulysses::UlyssesSaved;
use crate::params::{AxisPartition, ParamId};

pub(crate) struct CoreAttention {
    pub heads: Heads,
    /// The norms of the queries and of the keys. Each normalises either one head at a time, or all heads together.
    pub norms: Option<[Norm; 2]>,
    /// This rank's columns of the queries and of the keys. It is set under tensor parallelism when the norms span all
    /// heads, so that every rank must project them all.
    pub local_columns: Option<[AxisPartition; 2]>,
    /// The index of its RoPE among the model's.
    pub rope: Option<usize>,
    /// The attention sinks, `[query heads]`.
    pub sinks: Option<ParamId>,
    /// Whether the keys are also the values, as in MLA.
    pub is_latent: bool,
    /// The index of its KV cache.
    pub cache: usize,
    /// Whether later layers attend to its keys and values too.
    pub shares_kv: bool,
}

pub(crate) struct CoreAttentionSaved {
    /// The queries and keys before their norms.
    before_norms: Option<[Tensor; 2]>,
    attention: UlyssesSaved,
}

impl CoreAttention {
    /// Plain attention, with no norms or RoPE.
    pub fn new(heads: Heads, cache: usize) -> Self {
        Self {
            heads,
            norms: None,
            local_columns: None,
            rope: None,
            sinks: None,
            is_latent: false,
            cache,
            shares_kv: false,
        }
    }

    /// Returns `[tokens, query heads × size]`. `exchange` receives the input after the norms and RoPE, as a KV cache
    /// stores it. In a prefill it writes to the cache, and adds the rows of cached prefixes.
    pub fn forward(
        &self,
        rt: Runtime,
        mut qkv: Qkv,
        layout: TokenLayout,
        selection: Option<BlockSelection>,
        exchange: impl FnOnce(Qkv) -> Result<Qkv>,
    ) -> Result<(Tensor, CoreAttentionSaved)> {
        let mut before_norms = None;
        if let Some([query_norm, key_norm]) = &self.norms {
            before_norms = Some([qkv.query.clone(), qkv.key.clone()]);
            qkv.query = query_norm.forward(rt, &qkv.query, None)?;
            qkv.key = key_norm.forward(rt, &qkv.key, None)?;
        }
        if let Some([queries, keys]) = &self.local_columns {
            qkv.query = queries.take(qkv.query, 1)?;
            qkv.key = keys.take(qkv.key, 1)?;
        }
        self.rotate(rt, &qkv, layout, false)?;
        let (attended, attention) = layout.ulysses.forward(rt, &exchange(qkv)?, self.heads, self.sinks, selection)?;
        Ok((attended, CoreAttentionSaved { before_norms, attention }))
    }

    /// Attends to an earlier layer's keys and values. The queries have been rotated.
    pub fn forward_to_shared(
        &self,
        rt: Runtime,
        qkv: &Qkv,
        layout: TokenLayout,
    ) -> Result<(Tensor, CoreAttentionSaved)> {
        let (attended, attention) = layout.ulysses.forward(rt, qkv, self.heads, self.sinks, None)?;
        Ok((attended, CoreAttentionSaved { before_norms: None, attention }))
    }

    /// Returns the gradient of the queries before RoPE, and leaves those of the keys and values for their own layer.
    pub fn backward_to_shared(&self, back: BackwardContext, saved: &CoreAttentionSaved, d: &Tensor) -> Result<Tensor> {
        let BackwardContext { rt, layout, .. } = back;
        let d = layout.ulysses.backward(rt, back.grads, &saved.attention, d, self.sinks)?;
        self.add_shared_gradients(back, &d)?;
        back.shared.keys_and_values.borrow_mut().insert(self.cache, [d.key, d.value]);
        if let Some(rope) = self.rope {
            rt.kernels.rotate(&d.query, &layout.rotations[rope], true)?;
        }
        Ok(d.query)
    }

    /// Adds to `d` the gradients that later layers have left for the same keys and values.
    fn add_shared_gradients(&self, back: BackwardContext, d: &Qkv) -> Result<()> {
        if let Some([d_key, d_value]) = back.shared.keys_and_values.borrow_mut().remove(&self.cache) {
            back.rt.kernels.add(&d.key, &d_key)?;
            back.rt.kernels.add(&d.value, &d_value)?;
        }
        Ok(())
    }

    /// Returns the gradients of the queries, keys and values. In MLA, the keys' gradient includes the values'.
    pub fn backward(&self, back: BackwardContext, saved: &CoreAttentionSaved, d: &Tensor) -> Result<Qkv> {
        let BackwardContext { rt, layout, .. } = back;
        let mut d = layout.ulysses.backward(rt, back.grads, &saved.attention, d, self.sinks)?;
        self.add_shared_gradients(back, &d)?;
        if self.is_latent {
            rt.kernels.add(&d.key, &d.value)?;
        }
        self.rotate(rt, &d, layout, true)?;
        if let Some([queries, keys]) = &self.local_columns {
            d.query = queries.take_backward(&d.query, 1)?;
            d.key = keys.take_backward(&d.key, 1)?;
        }
        if let (Some([query_norm, key_norm]), Some([query, key])) = (&self.norms, &saved.before_norms) {
            query_norm.backward(rt, back.grads, query, &d.query, None)?;
            key_norm.backward(rt, back.grads, key, &d.key, None)?;
        }
        Ok(d)
    }

    /// Applies RoPE to the queries and keys in place. The inverse rotation is the backward pass.
    fn rotate(&self, rt: Runtime, qkv: &Qkv, layout: TokenLayout, inverse: bool) -> Result<()> {
        if let Some(rope) = self.rope {
            rt.kernels.rotate(&qkv.query, &layout.rotations[rope], inverse)?;
            rt.kernels.rotate(&qkv.key, &layout.rotations[rope], inverse)?;
        }
        Ok(())
    }
}
