//! Attention from its queries, keys and values on: `attend(rotate(norm(query, key)), value)`.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Cache, Heads, Qkv};

use crate::layers::layout::{Backward, Layout};
use crate::layers::norm::Norm;
use crate::layers::runtime::Runtime;
use crate::layers::ulysses::ByHeads;
use crate::params::{Id, Parts};

pub(crate) struct Attend {
    pub heads: Heads,
    /// Of the queries and of the keys: of each head, or across all.
    pub norms: Option<[Norm; 2]>,
    /// This rank's columns of both, if the norms are given all ranks'.
    pub own: Option<[Parts; 2]>,
    /// Which of the model's rotary embeddings.
    pub rope: Option<usize>,
    /// `[query heads]`
    pub sinks: Option<Id>,
    /// Whether the keys are also the values.
    pub is_latent: bool,
}

pub(crate) struct AttendSaved {
    /// The queries and keys before their norms.
    raw: Option<[Tensor; 2]>,
    by_heads: ByHeads,
}

impl Attend {
    pub fn cache(&self) -> Cache {
        self.heads.window.map_or(if self.is_latent { Cache::Latent } else { Cache::Pages }, Cache::Window)
    }

    /// Gives `[tokens, query heads × size]`. `exchange` is given the input as a cache holds it, and may add rows.
    pub fn forward(
        &self,
        rt: Runtime,
        mut qkv: Qkv,
        layout: Layout,
        exchange: impl FnOnce(Qkv) -> Result<Qkv>,
    ) -> Result<(Tensor, AttendSaved)> {
        let mut raw = None;
        if let Some([query_norm, key_norm]) = &self.norms {
            raw = Some([qkv.query.clone(), qkv.key.clone()]);
            (qkv.query, qkv.key) = (query_norm.forward(rt, &qkv.query, None)?, key_norm.forward(rt, &qkv.key, None)?);
        }
        if let Some([queries, keys]) = &self.own {
            (qkv.query, qkv.key) = (queries.take(qkv.query, 1)?, keys.take(qkv.key, 1)?);
        }
        self.rotate(rt, &qkv, layout, false)?;
        let (attended, by_heads) = layout.ulysses.forward(rt, &exchange(qkv)?, self.heads, self.sinks)?;
        Ok((attended, AttendSaved { raw, by_heads }))
    }

    /// If it is latent, the key's gradient has the value's in it.
    pub fn backward(&self, Backward { rt, sums, layout }: Backward, saved: &AttendSaved, d: &Tensor) -> Result<Qkv> {
        let mut d = layout.ulysses.backward(rt, sums, &saved.by_heads, d, self.sinks)?;
        if self.is_latent {
            rt.kernels.add(&d.key, &d.value)?;
        }
        self.rotate(rt, &d, layout, true)?;
        if let Some([queries, keys]) = &self.own {
            (d.query, d.key) = (queries.take_backward(&d.query, 1)?, keys.take_backward(&d.key, 1)?);
        }
        if let (Some([query_norm, key_norm]), Some([query, key])) = (&self.norms, &saved.raw) {
            query_norm.backward(rt, sums, query, &d.query, None)?;
            key_norm.backward(rt, sums, key, &d.key, None)?;
        }
        Ok(d)
    }

    /// In place. The inverse is the backward pass.
    fn rotate(&self, rt: Runtime, Qkv { query, key, .. }: &Qkv, layout: Layout, inverse: bool) -> Result<()> {
        let Some(rope) = self.rope else { return Ok(()) };
        Ok([query, key].into_iter().try_for_each(|x| rt.kernels.rotate(x, &layout.rotations[rope], inverse))?)
    }
}
