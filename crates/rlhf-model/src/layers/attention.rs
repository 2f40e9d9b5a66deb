//! Causal self-attention, from `x [tokens, hidden]` to `[wanted, hidden]`: `output(attend(rotate(project(x))))`.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Qkv;

use crate::layers::layout::Layout;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::runtime::Runtime;
use crate::layers::ulysses::ByHeads;
use crate::params::Gradients;

pub(crate) struct Attention {
    pub projection: Projection,
    /// For each query head and each key head.
    pub head_norms: Option<[Norm; 2]>,
    pub output: Linear,
}

/// To queries, keys and values.
#[derive(Clone)]
pub(crate) enum Projection {
    Separate([Linear; 3]),
    Fused(Linear),
}

impl Projection {
    pub fn linears(&self) -> &[Linear] {
        match self {
            Self::Separate(linears) => linears,
            Self::Fused(linear) => std::slice::from_ref(linear),
        }
    }
}

pub(crate) struct AttentionSaved {
    /// Rotated, as the KV cache holds them.
    pub qkv: Qkv,
    /// The queries and keys before their head norms.
    raw: Option<[Tensor; 2]>,
    by_heads: ByHeads,
    /// `[tokens, query heads × size]`
    attended: Tensor,
}

impl Attention {
    /// It takes `x`, to free that before attending.
    pub fn forward(&self, rt: Runtime, x: Tensor, layout: Layout) -> Result<(Tensor, AttentionSaved)> {
        let [mut query, mut key, value] = match &self.projection {
            Projection::Separate([query, key, value]) => {
                [query.forward(rt, &x)?, key.forward(rt, &x)?, value.forward(rt, &x)?]
            }
            Projection::Fused(linear) => {
                let thirds = linear.forward(rt, &x)?.chunk(3, 1)?;
                [thirds[0].contiguous()?, thirds[1].contiguous()?, thirds[2].contiguous()?]
            }
        };
        drop(x);
        let mut raw = None;
        if let Some([query_norm, key_norm]) = &self.head_norms {
            raw = Some([query.clone(), key.clone()]);
            (query, key) = (query_norm.forward(rt, &query, None)?, key_norm.forward(rt, &key, None)?);
        }
        let mut qkv = Qkv { query, key, value };
        layout.rotate(rt, &qkv, false)?;
        if let Some((past, layer)) = layout.past {
            qkv = past.join(rt.kernels, layer, &qkv)?;
        }
        let (mut attended, by_heads) = layout.ulysses.forward(rt, &qkv)?;
        if let Some((past, _)) = layout.past {
            attended = rt.kernels.gather(&attended, &past.fresh)?;
        }
        Ok((self.output.forward(rt, &layout.select(rt, &attended)?)?, AttentionSaved { qkv, raw, by_heads, attended }))
    }

    /// From the gradient of the output to that of `x`, which is computed again once it is needed.
    pub fn backward(
        &self,
        rt: Runtime,
        sums: &Gradients,
        x: impl FnOnce() -> Result<Tensor>,
        saved: &AttentionSaved,
        d_y: &Tensor,
        layout: Layout,
    ) -> Result<Tensor> {
        let d_attended = self.output.backward(rt, sums, &layout.select(rt, &saved.attended)?, d_y, None)?;
        let d_attended = layout.select_backward(rt, d_attended, saved.attended.dim(0)?)?;
        let d = layout.ulysses.backward(rt, &saved.by_heads, &d_attended)?;
        layout.rotate(rt, &d, true)?;
        if let (Some([query_norm, key_norm]), Some([query, key])) = (&self.head_norms, &saved.raw) {
            query_norm.backward(rt, sums, query, &d.query, None)?;
            key_norm.backward(rt, sums, key, &d.key, None)?;
        }
        let x = x()?;
        match &self.projection {
            Projection::Separate([query, key, value]) => {
                let d_x = query.backward(rt, sums, &x, &d.query, None)?;
                let d_x = key.backward(rt, sums, &x, &d.key, Some(d_x))?;
                value.backward(rt, sums, &x, &d.value, Some(d_x))
            }
            Projection::Fused(linear) => {
                linear.backward(rt, sums, &x, &Tensor::cat(&[d.query, d.key, d.value], 1)?, None)
            }
        }
    }
}
